"""Renders a model's chat template in a sandbox, as `transformers` does."""

import datetime
import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from simdrt.errors import SimdrtError
from simdrt.tokenizer.base import Tokenizer, checked_text, marker_pattern

# llama2.c's form, for a model with no template of its own.
LLAMA_2 = (
    "{% set has_system = messages and messages[0].role == 'system' %}"
    "{% if messages[1:]|selectattr('role', 'eq', 'system')|list or messages[-1].role == 'system' %}"
    "{{ raise_exception('a system message must come first, and before a user message') }}"
    "{% endif %}"
    "{% for message in messages[1 if has_system else 0:] %}"
    "{% if message.role == 'assistant' %}{{ message.content }}{{ eos_token }}"
    "{% else %}{{ bos_token }}[INST] "
    "{% if has_system and loop.first %}<<SYS>>\n{{ messages[0].content }}\n<</SYS>>\n\n{% endif %}"
    "{{ message.content }} [/INST]{% endif %}"
    "{% endfor %}"
)

MAX_EXTRA_CHARACTERS = 2**22  # that a template may write, beyond four times what it is given
PRIVATE_USE = 0xF0000  # characters that no template writes
ESCAPED_CHARACTER = re.compile(r"\\U[0-9a-f]{8}")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's interface)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, Sequence) else abs(x) for x in (left, right)]
        if sizes[0] * sizes[1] > (MAX_EXTRA_CHARACTERS if operator == "*" else 1024):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _Refusal(Exception):
    """The template's own complaint about the messages."""


def _refuse(message: str) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)  # Jinja's own escapes HTML


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda layout: datetime.datetime.now().strftime(layout)
    return sandbox.from_string(source)


def render(source: str, variables: Mapping[str, Any]) -> str:
    parts, room = [], MAX_EXTRA_CHARACTERS + 4 * len(repr(variables))
    try:
        for part in _compiled(source).generate(variables):
            parts.append(part)
            if (room := room - len(part)) < 0:
                raise SecurityError("it writes too much text")
    except _Refusal as refusal:
        raise ValueError(f"the model's chat template refuses these messages: {refusal}") from None
    except Exception as error:  # a template can raise anything
        raise SimdrtError(f"the model's chat template is broken: {error}") from error
    return "".join(parts)


def chat_ids(tokenizer: Tokenizer, variables: dict[str, Any]) -> list[int]:
    """Only the template's own control markers become control tokens; the caller's stay text.

    The caller's are swapped for unused characters while the template runs.
    """
    markers, used = tokenizer._markers(), set(ESCAPED_CHARACTER.findall(ascii(variables)))
    unused = (c for c in map(chr, itertools.count(PRIVATE_USE)) if ascii(c)[1:-1] not in used)
    pattern, stand_ins = marker_pattern(markers), defaultdict[str, str](unused.__next__)

    def hide(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: stand_ins[found[0]], checked_text(value))
        if isinstance(value, Mapping):
            return {hide(key): hide(item) for key, item in value.items()}
        return [hide(item) for item in value] if isinstance(value, list | tuple) else value

    spelled = {"bos_token": tokenizer.bos_id, "eos_token": next(iter(tokenizer._end_ids), None)}
    defaults = {
        name: tokenizer.decode([t], special=True) for name, t in spelled.items() if t is not None
    }
    text = render(tokenizer._chat_template or LLAMA_2, defaults | hide(variables))
    if not stand_ins:
        return tokenizer.encode(text, bos=False, special=True)
    originals, ids = str.maketrans({c: marker for marker, c in stand_ins.items()}), list[int]()
    # Some vocabularies add a space at the very start only, and some after every marker.
    marker = next(iter(markers))
    is_spaced = tokenizer.encode(marker + "a", bos=False, special=True)[1:] == tokenizer.encode(
        "a", bos=False
    )
    for part in pattern.split(text):
        if part in markers:
            ids.append(markers[part])
        else:
            part = tokenizer._stripped(part.translate(originals), after=ids)
            ids += tokenizer._encode_continuation(part, is_spaced or not ids)
    return ids
