"""A chat's prompt: the template's text, in which only the template's own tags are markers."""

from collections.abc import Mapping
from typing import Any

from simdrt.errors import SimdrtError
from simdrt.generation.chat.dialect import GENERIC_TAGS, Dialect, markers_of, reasoning_of
from simdrt.generation.chat.messages import spelled_out
from simdrt.tokenizer.base import TAG, Tokenizer
from simdrt.tokenizer.chat_template import Escaper


def prompt_ids(
    tokenizer: Tokenizer,
    template: str,
    given: Mapping[str, Any],
    dialect: Dialect | None,
    continues: bool,
) -> list[int]:
    """`given` is the template's variables. There is a `dialect` if the chat involves tools."""
    guarded = _guarded_tags(tokenizer, template, dialect) if dialect else ()
    escaper = Escaper(tokenizer, template, given, guarded)
    variables = escaper.hide(given) | {"add_generation_prompt": not continues}
    if dialect:
        reasoning = reasoning_of(tokenizer, template)
        for hidden, message in zip(variables["messages"], given["messages"], strict=True):
            if reasoning and message["role"] == "assistant":  # templates look for its tags there
                hidden["content"] = escaper.hide(message["content"], but=reasoning.tags)
        tools = variables["tools"] if isinstance(variables["tools"], list) else []
        variables["messages"] = spelled_out(variables["messages"], tools, dialect)
        variables["tools"] = (tools or None) if dialect.lists_tools else None
    end = escaper.unused_character()
    if continues:
        variables["messages"][-1]["content"] += end + " "  # which shows if the template trims it
    try:
        *said, rest = escaper.render(variables).split(end)
    except SimdrtError as error:
        if dialect:  # it has rendered the samples, so the cause is in what it was given
            raise ValueError(f"tools: on these, {error}") from None
        raise
    if not continues:
        return escaper.encode(rest)
    if not said:
        raise ValueError("the model's chat template drops the message that is to be continued")
    text = said[0] + "".join(part.removeprefix(" ") for part in said[1:])  # if it is written twice
    return escaper.encode(text if rest.startswith(" ") else text.rstrip())


def _guarded_tags(tokenizer: Tokenizer, template: str, dialect: Dialect) -> set[str]:
    """What frames a turn, a call or a result, be it a token or not."""
    in_template = {*TAG.findall(template)} & {*tokenizer._tags}
    return {*in_template, *markers_of(tokenizer), *GENERIC_TAGS, *dialect.turn_tags}
