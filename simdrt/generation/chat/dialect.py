"""How one model calls tools and reasons, as its chat template shows. `styles.toml` has the data."""

import functools
import tomllib
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from simdrt.errors import SimdrtError
from simdrt.generation.chat.notations import NOTATIONS, QUOTE, Notation
from simdrt.tokenizer.base import TAG, Tokenizer
from simdrt.tokenizer.chat_template import render, template_of

Message = dict[str, Any]

ID_LENGTH = 9  # letters or digits: some templates accept no other id for a call


class CallStyle(NamedTuple):
    sign: str
    calls: str
    call: str
    notation: str = "json"

    @property
    def arguments(self) -> Notation:
        return NOTATIONS[self.notation]

    @property
    def opening(self) -> str:
        """Empty where nothing announces a call, so that it can only be the whole answer."""
        found = TAG.match(self.calls)
        return found[0] if found else ""

    @property
    def layout(self) -> tuple[str, str | None, str]:
        """What stands before the calls, between two if there can be two, and after them."""
        before, *between, after = self.calls.split("$call")
        return before, between[0] if between else None, after

    def written(self, calls: Sequence[Message]) -> str:
        before, between, after = self.layout
        texts = [
            Template(self.call).substitute(
                id=call["id"],
                name=call["function"]["name"],
                arguments=self.arguments.write(call["function"]["arguments"]),
            )
            for call in calls
        ]
        return before + (between or "\n").join(texts) + after


class Reasoning(NamedTuple):
    opening: str
    closing: str
    label: str = ""  # follows the opening


_DATA = tomllib.loads(Path(__file__).with_name("styles.toml").read_text("utf-8"))
STYLES = {name: CallStyle(**fields) for name, fields in _DATA["styles"].items()}
REASONINGS = [Reasoning(**fields) for fields in _DATA["reasoning"]]
GENERIC_STYLE = STYLES["hermes"]
INSTRUCTIONS, RESULT = Template(_DATA["instructions"]), Template(_DATA["results"])

# What the generic prompt gives a meaning to, whether or not the vocabulary has tokens for them.
GENERIC_TAGS = frozenset(TAG.findall(INSTRUCTIONS.template))
KNOWN_TAGS = GENERIC_TAGS.union(
    [QUOTE],
    *(TAG.findall(f"{style.calls} {style.call}") for style in STYLES.values()),
    *((each.opening, each.closing) for each in REASONINGS),
)


class Dialect(NamedTuple):
    """What a template does by itself. The rest is written into the messages' text."""

    style: CallStyle
    lists_tools: bool
    writes_calls: bool
    writes_results: bool
    has_system: bool


def markers_of(tokenizer: Tokenizer) -> dict[str, int]:
    """The known tags that it has a token for. Only that token counts, and not its spelling."""
    return {tag: token for tag, token in tokenizer._tags.items() if tag in KNOWN_TAGS}


def reasoning_of(tokenizer: Tokenizer) -> Reasoning | None:
    for each in REASONINGS:
        tags = each.opening, each.closing
        if any(map(template_of(tokenizer).__contains__, tags)) and {*tags} <= {*tokenizer._tags}:
            return each
    return None


@functools.lru_cache(maxsize=8)
def dialect_of(template: str) -> Dialect:
    """Renders samples, and looks for their parts in the text."""

    def rendered(*messages: Message, **more: Any) -> str:
        marks = {"bos_token": "", "eos_token": "", "add_generation_prompt": True}
        try:
            return render(template, {"messages": list(messages), **marks, **more})
        except (ValueError, SimdrtError):
            return ""

    question, id = {"role": "user", "content": "?"}, "a" * ID_LENGTH
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    function = {"name": "f", "description": "THE_TOOL", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": {"x": "THE_CALL"}}}
    listing, exchange = (
        rendered(question, tools=tools),
        rendered(
            question,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "THE_RESULT", "tool_call_id": id, "name": "f"},
            tools=tools,
        ),
    )
    has_system = "THE_RULES" in rendered({"role": "system", "content": "THE_RULES"}, question)
    for style in STYLES.values():
        if "THE_TOOL" in listing and style.sign in listing + exchange:
            return Dialect(
                style, True, "THE_CALL" in exchange, "THE_RESULT" in exchange, has_system
            )
    return generic(has_system)


def generic(has_system: bool) -> Dialect:
    return Dialect(GENERIC_STYLE, False, False, False, has_system)
