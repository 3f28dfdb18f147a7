"""A chat's prompt: the template's text, with nothing lost, and only its own tags as markers."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from simdrt.chat import dialect as dialects
from simdrt.chat.channels import one_call_at_a_time
from simdrt.chat.dialect import CallStyle, Dialect, Habits, Message, habits_of
from simdrt.chat.messages import joined, with_runs_joined
from simdrt.chat.pictures import PLACE, Picture
from simdrt.checks import TooLong, about
from simdrt.engine.pictures import tokens_in
from simdrt.errors import SimdrtError
from simdrt.generation.generator import Generator
from simdrt.generation.options import Options
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.chat_template import Escaper, turn_tags
from simdrt.tokenizer.codec import TAG


class Sight:
    """A chat's pictures, as one model sees them. Its template writes a marker for each."""

    def __init__(self, model: Generator, pictures: Mapping[str, Picture], options: Options) -> None:
        self._vision, self._marker, self._parts = (vision := model.vision), vision.marker, {}
        context, n_tokens = model.config.context_length, 0
        for place, picture in pictures.items():  # decoding takes time, so it stops when it can
            self._parts[place] = vision.parts(picture, options.cache_salt, options.cache_prompt)
            if (n_tokens := n_tokens + tokens_in(self._parts[place])) > context:
                raise TooLong(
                    f"the pictures have {n_tokens} tokens or more, and the context holds {context}"
                )
        texts = (each for parts in self._parts.values() for each in parts if isinstance(each, str))
        self.tags = {self._marker, *TAG.findall("".join(texts))}

    def as_parts(self, messages: list[Message]) -> list[Message]:
        """A message that has pictures gets a list for its content, as templates expect."""
        self._in_order, out = list[list[Any]](), []
        for message in messages:
            pieces = list(filter(None, PLACE.split(message["content"])))
            self._in_order += (shown := [self._parts[p] for p in pieces if p in self._parts])
            parts = [
                {"type": "image"} if p in self._parts else {"type": "text", "text": p}
                for p in pieces
            ]
            out.append(message | {"content": parts} if shown else message)
        return out

    def encode(self, encode: Callable[[str], list[int]], rendered: str) -> list[int]:
        """While the text is encoded, a marker stands for each tile."""
        marker, (text, *rest) = self._marker, rendered.split(self._marker)
        if len(rest) != len(self._in_order):
            raise ValueError("the model's chat template has no place for these pictures")
        for parts, after in zip(self._in_order, rest, strict=True):
            text += "".join(each if isinstance(each, str) else marker for each in parts) + after
        # Some models' marker also opens the tile, and that one stays.
        stands_for = iter(
            [
                meant
                for parts in self._in_order
                for each in parts
                for meant in ([None] * each.count(marker) if isinstance(each, str) else [each])
            ]
        )
        ids = list[int]()
        for token in encode(text):
            tile = next(stands_for, None) if token == self._vision.marker_id else None
            ids += self._vision.tokens(tile) if tile else [token]
        return ids


def prompt_ids(
    tokenizer: Tokenizer,
    template: str,
    given: Mapping[str, Any],
    dialect: Dialect | None,
    continues: bool,
    form_text: str,
    sight: "Sight | None" = None,
) -> list[int]:
    """`given` is the template's variables. There is a `dialect` if the chat involves tools."""
    guarded = _guarded_tags(tokenizer, template, dialect) if dialect else set()
    guarded |= sight.tags if sight else set()
    escaper = Escaper(
        tokenizer.codec, tokenizer.named_tokens, template, [given, form_text], guarded
    )
    variables = escaper.hide(given) | {"add_generation_prompt": not continues}
    habits, messages = habits_of(template, **tokenizer.named_tokens), variables["messages"]
    instructions = [form_text := escaper.hide(form_text)]
    if dialect:
        reasoning = dialects.reasoning_of(tokenizer, template)
        if reasoning is dialects.ANALYSIS:
            messages = one_call_at_a_time(messages)
        elif reasoning:
            for hidden, message in zip(messages, given["messages"], strict=True):
                if message["role"] == "assistant":  # templates look for its tags there
                    hidden["content"] = escaper.hide(message["content"], but=reasoning.tags)
        messages = _spelled_out(messages, dialect, form_text or dialects.AFTER_RESULTS)
        if (tools := variables["tools"]) and not dialect.lists_tools:
            listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            instructions.insert(0, dialects.INSTRUCTIONS.substitute(tools=listing))
        tools = _veiled(tools, escaper.veil()) if dialect.drops_keywords else tools
        variables["tools"] = tools if tools and dialect.lists_tools else None
    messages = _with_system(messages, instructions, habits)
    if habits.needs_alternation:
        messages = with_runs_joined(messages, "system", "user", "assistant")
    end = escaper.unused_character()
    if continues:
        messages[-1]["content"] += end + " "  # which shows if the template trims it
    encode: Callable[[str], list[int]] = escaper.encode
    if sight:
        messages, encode = sight.as_parts(messages), functools.partial(sight.encode, encode)
    try:
        *said, rest = escaper.render(variables | {"messages": messages}).split(end)
    except SimdrtError as error:
        if dialect:  # it has rendered the samples
            with about("tools"):
                raise ValueError(f"tools: on these, {error}") from None
        raise
    if not continues:
        is_closed = messages[-1]["role"] == "tool" and rest.endswith(habits.turn_end)
        return encode(rest + habits.reply_opening * is_closed)
    if not said:
        raise ValueError("the model's chat template drops the message that is to be continued")
    text = said[0] + "".join(part.removeprefix(" ") for part in said[1:])  # if it is written twice
    return encode(text if rest.startswith(" ") else text.rstrip())


def _guarded_tags(tokenizer: Tokenizer, template: str, dialect: Dialect) -> set[str]:
    """The tokens with a meaning, and the texts that open or close a turn, a call or a result."""
    tokens = {*TAG.findall(template), *dialects.KNOWN_TAGS} & {*tokenizer.codec.tags}
    call = TAG.findall(dialect.style.calls.replace("$call", dialect.style.call, 1))
    closing = [tag for tag in call if tag.replace("/", "", 1) == dialect.style.opening]
    is_hermes = dialect.style == dialects.GENERIC_STYLE  # whose models know these tags anyway
    result = [tag for tag in dialects.RESULT_TAGS if is_hermes or tag in template]
    turns = turn_tags(template, **tokenizer.named_tokens)
    return {*tokens, dialect.style.opening, *closing, *result, *turns} - {""}


def _with_system(messages: list[Message], instructions: list[str], habits: Habits) -> list[Message]:
    """Ends the first system message with the instructions, and puts each where it is not lost."""
    system, others = list[Message](), list[Message]()
    for message in messages:
        stays = message["role"] != "system" or (others and habits.writes_later_system)
        (others if stays else system).append(message)
    system += [{"role": "system", "content": text} for text in instructions if text]
    if not system:
        return others
    if habits.writes_system and (habits.keeps_system or messages[-1]["role"] == "user"):
        return [joined(system), *others]
    if others and others[0]["role"] == "user":
        return [joined([*system, others[0]]), *others[1:]]
    return [joined(system) | {"role": "user"}, *others]


def _spelled_out(messages: list[Message], dialect: Dialect, request: str) -> list[Message]:
    """Writes into their text the calls and results that the template would drop."""
    out = list[Message]()
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        if role == "tool" and not dialect.writes_results:  # as one turn, since turns must alternate
            results = [dialects.RESULT.substitute(result=message["content"]) for message in run]
            out.append({"role": "user", "content": "\n".join([*results, request])})
        else:
            out += run if dialect.writes_calls else (_with_calls(m, dialect.style) for m in run)
    return out


def _with_calls(message: Message, style: CallStyle) -> Message:
    if "tool_calls" not in message:
        return message
    parts = message["content"], style.written(message["tool_calls"])
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, parts))}


def _veiled(schema: Any, veil: str, has_names: bool = False) -> Any:
    """With a `veil` on each property's name, no template takes `type` for the keyword."""
    if isinstance(schema, dict):
        return {
            key + veil * has_names: _veiled(value, veil, key == "properties" and not has_names)
            for key, value in schema.items()
        }
    return [_veiled(item, veil) for item in schema] if isinstance(schema, list) else schema
