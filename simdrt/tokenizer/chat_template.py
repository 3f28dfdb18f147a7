"""Renders a model's chat template in a sandbox, as `transformers` does."""

import contextlib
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
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError, safe_range

from simdrt.checks import TooLong
from simdrt.errors import SimdrtError
from simdrt.tokenizer.codec import TAG, Codec, checked_text, marker_pattern

NAMED = tomllib.loads(Path(__file__).with_name("templates.toml").read_text("utf-8"))

MAX_EXTRA_CHARACTERS = 2**22  # that a template may write, beyond four times what it is given
# Some look at all the earlier messages for each one, as Gemma 4's does. This lets it have 2,000.
MAX_RANGE_STEPS = 2**21
PRIVATE_USE = 0xF0000  # characters that no template writes
ESCAPED_CHARACTER = re.compile(r"\\U[0-9a-f]{8}")
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"  # of a message
REASONING_TAG = re.compile("think|channel", re.IGNORECASE)  # templates look for these in messages


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's interface)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)  # what it sets stays inside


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


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML, and takes other arguments."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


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
    if "'image'" in source and _takes_only_parts(source):
        variables = {**variables, "messages": list(map(_in_parts, variables["messages"]))}
    return _render(source, variables)


@functools.lru_cache(maxsize=8)
def _takes_only_parts(source: str) -> bool:
    """Such as SmolVLM's first template, which would drop a plain text without a word."""
    message = {"role": "user", "content": "TEXT"}
    with contextlib.suppress(ValueError, SimdrtError):
        plain, listed = (_render(source, {"messages": [m]}) for m in (message, _in_parts(message)))
        return "TEXT" in listed and "TEXT" not in plain
    return False


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    is_text = isinstance(text := message.get("content"), str)
    return {**message, "content": [{"type": "text", "text": text}]} if is_text else message


def _render(source: str, variables: Mapping[str, Any]) -> str:
    parts, room = [], MAX_EXTRA_CHARACTERS + 4 * len(repr(variables))
    n_steps = 0

    def counted_range(*bounds: int) -> range:
        nonlocal n_steps
        if (n_steps := n_steps + len(steps := safe_range(*bounds))) > MAX_RANGE_STEPS:
            raise TooLong("there are too many messages for the model's chat template")
        return steps

    try:
        for part in _compiled(source).generate(variables, range=counted_range):
            parts.append(part)
            if (room := room - len(part)) < 0:
                raise SecurityError("it writes too much text")
    except _Refusal as refusal:
        raise ValueError(f"the model's chat template refuses these messages: {refusal}") from None
    except (TooLong, MemoryError):
        raise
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


def named_or_own(template: str) -> str:
    if "{" not in template and template.strip() not in NAMED:
        raise SimdrtError(
            f"the model's chat template is only the name {template!r:.60}; "
            f"give a Jinja file with --chat-template, or one of {', '.join(NAMED)}"
        )
    return NAMED.get(template.strip(), template)


def sample(template: str, chat: Sequence[Any], variables: Mapping[str, Any]) -> str:
    """The text of a made-up chat, or "" if it is refused. A role stands for a message, TEXT_n."""
    messages = [
        {"role": each, "content": f"TEXT_{n}"} if isinstance(each, str) else each
        for n, each in enumerate(chat)
    ]
    usual = {"bos_token": "", "eos_token": "", "tools": None}
    try:
        return render(template, {**usual, **variables, "messages": messages})
    except (ValueError, SimdrtError):
        return ""


@functools.lru_cache(maxsize=8)
def turn_tags(template: str, /, **special_tokens: str) -> frozenset[str]:
    """What looks like a marker in the text of some plain chats. It may refuse a system message."""
    chats = ["user", "assistant", "user"], ["system", "user", "assistant", "user"]
    variables = {**special_tokens, "add_generation_prompt": True}
    return frozenset(t for chat in chats for t in TAG.findall(sample(template, chat, variables)))


class Escaper:
    """Only the template's own markers become tokens; the caller's stay text.

    The caller's are swapped for unused characters while the template runs. Markers are the control
    tokens, the tokens that frame a turn, and any of `tags`. A tag that is no token gets an escape.
    """

    def __init__(
        self,
        codec: Codec,
        named_tokens: Mapping[str, str],
        template: str,
        given: object,
        tags: Collection[str] = (),
    ) -> None:
        self._codec, self._named_tokens, self._template = codec, named_tokens, template
        framing = turn_tags(template, **named_tokens)
        guarded = {*tags, *(tag for tag in framing if not REASONING_TAG.search(tag))}
        self._markers = {tag: token for tag, token in codec.tags.items() if tag in guarded}
        self._markers |= codec.markers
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

    def veil(self) -> str:
        """A text that the template sees, and the prompt does not have. It changes no order."""
        return self._stand_ins.setdefault("", " " + self.unused_character())

    def render(self, variables: Mapping[str, Any]) -> str:
        messages = list(map(_for_template, variables["messages"]))
        return render(self._template, {**self._named_tokens, **variables, "messages": messages})

    def encode(self, text: str) -> list[int]:
        parts = marker_pattern(self._markers).split(text)
        originals = {}
        for tag, stand_in in self._stand_ins.items():
            tag = tag if not tag or tag in self._markers else f"{tag[0]} {tag[1:]}"
            originals[stand_in] = originals[_escaped(stand_in)] = tag  # the second, from `repr`
            originals[json.dumps(stand_in)[1:-1]] = json.dumps(tag)[1:-1]
        pattern = marker_pattern(originals)
        parts[::2] = [pattern.sub(lambda m: originals[m[0]], part) for part in parts[::2]]
        return self._codec.encode_parts(list(map(checked_text, parts)), self._markers)


def _for_template(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates test whether a key is there, and know reasoning by any of its names."""
    message = {key: value for key, value in message.items() if value is not None}
    if key := next(filter(message.__contains__, REASONING_KEYS), None):
        return dict.fromkeys(REASONING_KEYS, message[key]) | message
    return message


def _escaped(character: str) -> str:
    return ascii(character)[1:-1]
