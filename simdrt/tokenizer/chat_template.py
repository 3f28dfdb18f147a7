"""Renders a model's chat template in a sandbox, as `transformers` does."""

import datetime
import functools
import itertools
import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.meta import find_undeclared_variables
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from simdrt.errors import SimdrtError
from simdrt.tokenizer.base import Tokenizer, checked_text, marker_pattern

NAMED = tomllib.loads(Path(__file__).with_name("templates.toml").read_text("utf-8"))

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


def require_template(source: str) -> str:
    """One that never reads the messages would give every chat the same prompt."""
    try:
        names = find_undeclared_variables(_compiled(source).environment.parse(source))
    except (jinja2.TemplateError, RecursionError) as error:
        raise SimdrtError(f"it is not a Jinja template: {error}") from None
    if "messages" not in names:
        raise SimdrtError("it is not a chat template: it does not use `messages`")
    return source


def template_of(tokenizer: Tokenizer) -> str:
    """A file may hold a template's name in place of its text."""
    own = tokenizer._chat_template or "llama2"
    return NAMED.get(own, own)


def chat_ids(tokenizer: Tokenizer, variables: dict[str, Any]) -> list[int]:
    escaper = Escaper(tokenizer, variables)
    return escaper.encode(escaper.render(escaper.hide(variables)))


class Escaper:
    """Only the template's own control markers become control tokens; the caller's stay text.

    The caller's are swapped for unused characters while the template runs. So are other `tags`.
    Of those, one that is a token is then spelled in pieces, and one that is not gets an escape.
    """

    def __init__(self, tokenizer: Tokenizer, given: object, tags: Collection[str] = ()) -> None:
        self._tokenizer, self._markers = tokenizer, tokenizer._markers()
        self._pattern = marker_pattern({*self._markers, *tags})
        used = set(ESCAPED_CHARACTER.findall(ascii(given)))
        unused = (c for c in map(chr, itertools.count(PRIVATE_USE)) if _escaped(c) not in used)
        self.unused_character = unused.__next__
        self._stand_ins = defaultdict[str, str](self.unused_character)

    def hide(self, value: Any, but: Collection[str] = ()) -> Any:
        if isinstance(value, str):
            stand_ins, text = self._stand_ins, checked_text(value)
            return self._pattern.sub(lambda m: m[0] if m[0] in but else stand_ins[m[0]], text)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def render(self, variables: Mapping[str, Any]) -> str:
        tokenizer = self._tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": next(iter(tokenizer._end_ids), None)}
        spelled = {k: tokenizer.decode([t], special=True) for k, t in ids.items() if t is not None}
        return render(template_of(tokenizer), spelled | {**variables})

    def encode(self, text: str) -> list[int]:
        tokenizer, markers = self._tokenizer, self._markers
        if not self._stand_ins:
            return tokenizer.encode(text, bos=False, special=True)
        cut, originals, ids = self.unused_character(), {}, list[int]()
        for tag, stand_in in self._stand_ins.items():
            text = text.replace(_escaped(stand_in), stand_in)  # as `repr` has it
            joint = "" if tag in markers else cut if tag in tokenizer._tags else " "
            originals[ord(stand_in)] = tag[0] + joint + tag[1:]
        # Some vocabularies add a space at the very start only, and some after every marker.
        sample = tokenizer.encode(next(iter(markers), "") + "a", bos=False, special=True)
        is_spaced = sample[1:] == tokenizer.encode("a", bos=False)
        for part in marker_pattern(markers).split(text):
            if part in markers:
                ids.append(markers[part])
                continue
            first, *others = tokenizer._stripped(part.translate(originals), after=ids).split(cut)
            ids += tokenizer._encode_continuation(first, is_spaced or not ids)
            ids += [token for other in others for token in tokenizer._encode_continuation(other)]
        return ids


def _escaped(character: str) -> str:
    return ascii(character)[1:-1]
