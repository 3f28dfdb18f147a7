"""Reads and writes JSON values, and a call's arguments in each model's notation.

`constraints/schema_grammar.py` has the same notations, under the same names, for their grammars.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from simdrt.checks import read_json, unique_keys

Arguments = dict[str, Any]

QUOTE = '<|"|>'
WORDS = {"True": "true", "False": "false", "None": "null"}
SCALAR = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|[Tt]rue|[Ff]alse|None|null"
RAW_TEXT = rf"{re.escape(QUOTE)}.*?{re.escape(QUOTE)}"
QUOTED_TEXT = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
VALUE_START = rf"""["'\[{{]|{re.escape(QUOTE)}|(?:{SCALAR})[,}}]"""
MARK_OR_ATOM = re.compile(rf" *(?:([\[\]{{}},])|({RAW_TEXT}|{QUOTED_TEXT}|{SCALAR}))", re.S)
# A quoted key and its sign; or a bare one, up to the first sign that a value follows.
# An empty object has neither.
KEY = r"(?s)(?!(?<={{) *}})\s*(?:({0})\s*[:=]|(.+?){1}(?={2}))"
ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|.)|\"", re.S)
PARAMETER = re.compile(r"<parameter=(.*?)>\n(.*?)\n</parameter>\n", re.S)
# A parameter that is still being written, and may yet be a number, a word, a list or an object.
OPEN_LITERAL = re.compile(r"<parameter=[^\n]*>\n *(?:[\[{].*|[\w.+-]* *(?:\n(?:<.*)?)?)", re.S)
CUT, HALF_A_PAIR = "\uffff", re.compile("[\ud800-\udbff]$")
MAX_READINGS = 256  # each parameter that may or may not be a text doubles them


class Notation(NamedTuple):
    # From a text and its schema, to what it may mean, likeliest first. ValueError if it is cut.
    read: Callable[[str, str], Iterable[Arguments]]
    write: Callable[[Arguments], str]
    text_ends: tuple[str, ...] = ()  # what closes a text value; none in JSON itself

    def begun(self, text: str, schema: str) -> str:
        """Of arguments that are cut short, as much JSON as is sure to be the start of theirs.

        Only a text can be long. So it closes the one that is open, and cuts the JSON there.
        """
        if not self.text_ends:
            return text
        if OPEN_LITERAL.fullmatch(text[text.rfind("<parameter=") :]):
            return ""
        for end in self.text_ends:
            with contextlib.suppress(ValueError, RecursionError):
                readings = self.read(without_start_of(end, text) + CUT + end, schema)
                [reading] = {*map(_to_json, readings)}
                return HALF_A_PAIR.sub("", reading.rpartition(CUT)[0])
        return ""

    def whole(self, text: str, arguments: Arguments) -> str:
        """The JSON that `begun` gave the start of."""
        return _to_json(arguments) if self.text_ends else text


def without_start_of(end: str, text: str) -> str:
    """The text, less what may be the start of `end`."""
    starts = (end[:n] for n in range(len(end), 0, -1))
    return text.removesuffix(next(filter(text.endswith, starts), ""))


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_literal(text: str, sign: str = ":") -> Any:
    """A value in a notation like Python's, respelled as JSON. A bare key ends with `sign`."""
    key = re.compile(KEY.format(f"{RAW_TEXT}|{QUOTED_TEXT}", sign, VALUE_START))
    parts, brackets, at = list[str](), list[str](), 0
    while at < len(text):
        if brackets[-1:] == ["{"] and parts[-1] in ("{", ",") and (found := key.match(text, at)):
            parts.append(json.dumps(found[2] or _atom(found[1])) + ":")
        elif found := MARK_OR_ATOM.match(text, at):
            parts.append(found[1] or json.dumps(_atom(found[2])))
        else:
            raise ValueError("it is cut short")
        at = found.end()
        if parts[-1] in ("[", "{"):
            brackets.append(parts[-1])
        elif parts[-1] in ("]", "}"):
            del brackets[-1:]
    return read_json(" ".join(parts))


def _atom(text: str) -> Any:
    def in_json(found: re.Match[str]) -> str:
        code = found[1] or '"'  # a bare one, between single quotes
        if len(code) > 1:  # Python's \x and \U
            return json.dumps(chr(int(code[1:], 16)))[1:-1]
        return code if code == "'" else f"\\{code}"

    if text.startswith(QUOTE):
        return text[len(QUOTE) : -len(QUOTE)]
    if text[0] in "\"'":
        return json.loads(f'"{ESCAPE.sub(in_json, text[1:-1])}"', strict=False)
    return json.loads(WORDS.get(text, text))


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


def _read_xml(text: str, schema: str) -> Iterator[Arguments]:
    """Texts have no quotes here, so only the schema can tell 42 from "42". 42 is likelier."""
    from simdrt.constraints.schemas import Cases, may_be, schemas_at

    if PARAMETER.sub("", text):
        raise ValueError("a parameter is not closed")
    written, cases = unique_keys(PARAMETER.findall(text)), Cases(root := json.loads(schema))
    for case in cases.of([root]):
        options = []
        for key, raw in written.items():
            own = cases.of(schemas_at(case, key))
            options.append([each for each in _meanings(raw) if may_be(own, each)] or [raw])
        for values in itertools.islice(itertools.product(*options), MAX_READINGS):
            yield dict(zip(written, values, strict=True))


def _meanings(raw: str) -> Iterator[Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if not isinstance(value := _read_literal(raw), str):
            yield value
    yield raw


def _write_xml(arguments: Arguments) -> str:
    texts = {key: v if isinstance(v, str) else _to_json(v) for key, v in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())


NOTATIONS = {
    "json": Notation(lambda text, _: [read_json(text)], _to_json),
    "python": Notation(
        lambda text, _: [_read_literal(f"{{{text}}}", "=")], _write_python, ('"', "'")
    ),
    "bare_keys": Notation(
        lambda text, _: [_read_literal(f"{{{text}}}")], _write_bare_keys, (QUOTE,)
    ),
    "xml": Notation(_read_xml, _write_xml, ("\n</parameter>\n",)),
}
