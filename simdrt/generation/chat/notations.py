"""The ways of writing a call's arguments: each has a grammar, a reader and a writer.

JSON's grammar is the tool's own schema. The others' hold only the syntax.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Arguments = dict[str, Any]

BARE_KEY = r"[\w$@.-]+"
QUOTE = '<|"|>'
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
LEXEME = re.compile(
    rf"{re.escape(QUOTE)}(?P<raw>.*?){re.escape(QUOTE)}"
    r"""|(?P<quoted>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
    rf"|(?P<key>{BARE_KEY})[:=]|True|False|None",
    re.DOTALL,
)
PARAMETER = re.compile(r"<parameter=([^>]+)>\n(.*?)\n</parameter>\n", re.DOTALL)

TERMINALS = r"""
SCALAR: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?|[Tt]rue|[Ff]alse|None|null/
"""
PYTHON_RULES = r"""
arguments: (KEY "=" value (", " KEY "=" value)*)?
value: STRING | SCALAR | "[" (value (", " value)*)? "]" | "{" (entry (", " entry)*)? "}"
entry: STRING ": " value
STRING: "\"" (/[^"\\\x00-\x1f]/ | ESCAPE)* "\"" | "'" (/[^'\\\x00-\x1f]/ | ESCAPE)* "'"
ESCAPE: /\\(["'\\nrt]|u[0-9a-fA-F]{4})/
"""
BARE_KEY_RULES = """
arguments: (KEY ":" value ("," KEY ":" value)*)?
value: $quote TEXT $quote | SCALAR | "[" (value ("," value)*)? "]" | "{" arguments "}"
"""
XML_RULES = r"""
arguments: ("<parameter=" KEY ">\n" value)*
value[lazy]: TEXT "\n</parameter>\n"
"""


class Notation(NamedTuple):
    rules: str | None  # in Lark, for `arguments`
    read: Callable[[str, Arguments], Arguments]  # a text and its schema; ValueError if it is cut
    write: Callable[[Arguments], str]
    key: str = BARE_KEY  # a pattern for the parameters' names, which the rules call KEY


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_literal(text: str) -> Any:
    """Respells it as JSON."""

    def respelled(found: re.Match[str]) -> str:
        if found["quoted"]:
            with contextlib.suppress(SyntaxError):
                return json.dumps(ast.literal_eval(found[0]))
        if found["raw"] is not None:
            return json.dumps(found["raw"])
        return f'"{found["key"]}":' if found["key"] else CONSTANTS.get(found[0], found[0])

    return json.loads(LEXEME.sub(respelled, text))


def _read_pairs(text: str, schema: Arguments) -> Arguments:
    return _read_literal(f"{{{text}}}")


def _write_python(arguments: Arguments) -> str:
    return ", ".join(f"{key}={_to_json(value)}" for key, value in arguments.items())


def _write_bare_keys(arguments: Arguments) -> str:
    def written(value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{_write_bare_keys(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return QUOTE + value + QUOTE if isinstance(value, str) else _to_json(value)

    return ",".join(f"{key}:{written(value)}" for key, value in arguments.items())


def _read_xml(text: str, schema: Arguments) -> Arguments:
    """Texts have no quotes here, so only the schema can tell 42 from "42"."""
    from simdrt.constraints.schemas import misfit

    def value_of(key: str, raw: str) -> Any:
        definitions = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
        own = json.dumps(definitions | {"allOf": [schema.get("properties", {}).get(key, {})]})
        if misfit(own, raw) or (raw in ("null", "None") and not misfit(own, None)):
            for read in json.loads, _read_literal:
                with contextlib.suppress(ValueError):
                    return read(raw)
        return raw

    if PARAMETER.sub("", text):
        raise ValueError("a parameter is not closed")
    return {key: value_of(key, raw) for key, raw in PARAMETER.findall(text)}


def _write_xml(arguments: Arguments) -> str:
    texts = {key: v if isinstance(v, str) else _to_json(v) for key, v in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())


NOTATIONS = {
    "json": Notation(None, lambda text, schema: json.loads(text), _to_json),
    "python": Notation(PYTHON_RULES + TERMINALS, _read_pairs, _write_python),
    "bare_keys": Notation(BARE_KEY_RULES + TERMINALS, _read_pairs, _write_bare_keys),
    "xml": Notation(XML_RULES + TERMINALS, _read_xml, _write_xml, key=r"[^>\n]+"),
}
