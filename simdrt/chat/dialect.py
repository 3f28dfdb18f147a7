"""What a chat template does and leaves undone, as rendering some samples shows.

`styles.toml` has the ways in which models call tools and reason.
"""

import functools
import tomllib
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from simdrt.chat.notations import NOTATIONS, QUOTE, Notation
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.chat_template import sample
from simdrt.tokenizer.codec import TAG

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

    @property
    def tags(self) -> tuple[str, str]:
        return self.opening, self.closing


_DATA = tomllib.loads(Path(__file__).with_name("styles.toml").read_text("utf-8"))
STYLES = {name: CallStyle(**fields) for name, fields in _DATA["styles"].items()}
REASONINGS = [Reasoning(**fields) for fields in _DATA["reasoning"]]
GENERIC_STYLE = STYLES["hermes"]
START, CHANNEL, MESSAGE, END = HARMONY_TAGS = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
HARMONY, ANALYSIS = CallStyle(**_DATA["harmony"]), Reasoning(CHANNEL, END)
CONSTRAIN = "<|constrain|>"  # which may come before a message's type
INSTRUCTIONS, RESULT = Template(_DATA["instructions"]), Template(_DATA["result"])
AFTER_RESULTS = _DATA["after_results"]
RESULT_TAGS = _DATA["result_tags"]

# These have a meaning whether or not the vocabulary has tokens for them.
GENERIC_TAGS = frozenset(TAG.findall(INSTRUCTIONS.template) + RESULT_TAGS)
KNOWN_TAGS = GENERIC_TAGS.union(
    [QUOTE, CONSTRAIN, *HARMONY_TAGS],
    *(TAG.findall(f"{style.calls} {style.call}") for style in STYLES.values()),
    *(each.tags for each in REASONINGS),
)


class Dialect(NamedTuple):
    """What a template does with tools by itself. The rest is written into the messages' text."""

    style: CallStyle = GENERIC_STYLE
    lists_tools: bool = False
    shows_schemas: bool = True  # whole, and not only each parameter's type
    writes_calls: bool = False
    writes_results: bool = False
    drops_keywords: bool = False  # a tool's parameter that has the name of a schema's keyword


def markers_of(tokenizer: Tokenizer) -> dict[str, int]:
    """The known tags that it has a token for. Only that token counts, and not its spelling."""
    return {tag: token for tag, token in tokenizer.codec.tags.items() if tag in KNOWN_TAGS}


def has_channels(tokenizer: Tokenizer, template: str) -> bool:
    return all(tag in template and tag in tokenizer.codec.tags for tag in HARMONY_TAGS)


def reasoning_of(tokenizer: Tokenizer, template: str) -> Reasoning | None:
    if has_channels(tokenizer, template):
        return ANALYSIS
    known = (each for each in REASONINGS if {*each.tags} <= tokenizer.codec.tags.keys())
    return next((each for each in known if any(tag in template for tag in each.tags)), None)


@functools.lru_cache(maxsize=8)
def dialect_of(template: str, /, **special_tokens: str) -> Dialect:
    """Renders samples, and looks for their parts in the text."""

    def rendered(*chat: str | Message, name: str = "x") -> str:
        detail = [{"const": "THE_DETAIL"}]
        parameter = {"type": "string", "description": "THE_PARAMETER", "anyOf": detail}
        parameters = {"type": "object", "properties": {name: parameter}}
        function = {"name": "f", "description": "THE_TOOL", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        variables = {**special_tokens, "tools": tools, "add_generation_prompt": True}
        return sample(template, chat, variables)

    id = "a" * ID_LENGTH
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": {"x": "THE_CALL"}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": "THE_RESULT", "tool_call_id": id, "name": "f"}
    listing, exchange = rendered("user"), rendered("user", calling, result)
    for style in *STYLES.values(), HARMONY:
        if "THE_TOOL" in listing and style.sign in listing + exchange:
            return Dialect(
                style=style,
                lists_tools=True,
                shows_schemas="THE_DETAIL" in listing,
                writes_calls="THE_CALL" in exchange,
                writes_results="THE_RESULT" in exchange,
                drops_keywords="THE_PARAMETER" in listing
                and "THE_PARAMETER" not in rendered("user", name="type"),
            )
    return Dialect()


class Habits(NamedTuple):
    """What a template would drop, in any chat."""

    writes_system: bool
    writes_later_system: bool  # in the middle of a chat
    keeps_system: bool  # when the last message is not the user's
    needs_alternation: bool  # it refuses two messages of one role together
    turn_end: str  # what follows a user's message
    reply_opening: str  # and then comes before the assistant's


@functools.lru_cache(maxsize=8)
def habits_of(template: str, /, **special_tokens: str) -> Habits:
    def rendered(*roles: str) -> str:
        return sample(template, roles, special_tokens)

    chat = "user", "assistant", "user"
    turn_end = rendered("user").partition("TEXT_0")[2]
    gap, reply, _ = rendered(*chat).partition("TEXT_0")[2].partition("TEXT_1")
    later = rendered("system", "user", "assistant", "system", "user")
    answered = rendered("system", "user", "assistant")
    return Habits(
        writes_system="TEXT_0" in (rendered("system", *chat) or rendered("system", "user"))
        or not reply,
        writes_later_system="TEXT_0" in later and "TEXT_3" in later,
        keeps_system="TEXT_0" in answered or not answered,
        needs_alternation=bool(reply) and not rendered("user", "user"),
        turn_end=turn_end,
        reply_opening=gap.removeprefix(turn_end) if reply and gap.startswith(turn_end) else "",
    )
