"""The one way from a chat's messages and options to a generation, with a chat's defaults.

Python, the commands and the server's routes only collect what their caller gave.
"""

import bisect
import contextlib
import functools
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from simdrt.chat import channels
from simdrt.chat import dialect as dialects
from simdrt.chat.dialect import Message, Reasoning
from simdrt.chat.messages import checked_messages, involve_tools, pictures_in
from simdrt.chat.pictures import Illustrated, Picture
from simdrt.chat.prompt import Sight, prompt_ids
from simdrt.chat.reply import ReplyPlan, ReplyReader
from simdrt.chat.tools import Tool, checked_tools, chosen, names_one
from simdrt.checks import TooLong, about, flag
from simdrt.generation.generation import Generation
from simdrt.generation.generator import Generator
from simdrt.generation.options import (
    CHAT_SAMPLING,
    DEFAULT_MAX_TOKENS,
    MAX_FACTOR,
    MAX_REPLY_TOKENS,
    Given,
    Options,
    checked_options,
)
from simdrt.generation.output import Piece, Reply
from simdrt.tokenizer.base import say_once

logger = logging.getLogger(__name__)


N_OPENING_TOKENS = 4  # at a prompt's end, that hold any marker with which it opens the reply

# What a turn takes besides the options, and the defaults. `Model.chat` documents the first three.
SETTINGS: Given = {
    "tools": (),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "continue_final_message": False,  # "auto": if it is the assistant's
    "template_vars": {},
    "n": 1,  # how many answers will be drawn
    "streams_calls": False,  # their arguments, as they are written
    "max_reasoning_tokens": None,
    "reasoning_effort": None,  # OpenAI's; only a model with channels has levels
}

# A grammar alone would leave the model to guess what the fields mean, and when it is done.
FORM_TEXTS = {
    "json_schema": "Your final answer must be only a JSON value on one line, with no code fence, "
    "that fits this schema:\n",
    "choices": "Answer with exactly one of these: ",
    "regex": "Your answer must match this regular expression: ",
    "grammar": "Your answer must follow this grammar:\n",
}


class Turn:
    """The assistant's next one. A complaint says which argument it is `about`."""

    def __init__(self, model: Generator, messages: Any, given: Given) -> None:
        self._model, tokenizer = model, model.tokenizer
        settings = {k: v if given.get(k) is None else given[k] for k, v in SETTINGS.items()}
        given = checked_options(given) | settings
        options = Options.among(given)  # until the prompt shows which defaults apply
        with about("tools"):
            tools = checked_tools(given["tools"])
            if tools and options.ignore_eos:
                raise ValueError("ignore_eos does not go with tools: a call has an end")
        with about("tool_choice"):
            callable_tools, must_call = chosen(tools, given["tool_choice"])
        with about("messages"):
            messages = checked_messages(messages)
            _refuse_if_far_too_long(model, messages, tools)
            pictures = pictures_in(messages)
            earlier_text = _text_to_continue(messages[-1], given["continue_final_message"])
            if earlier_text is not None and (options.form_kinds or must_call):
                raise ValueError(
                    "a message that is continued cannot be held to a form, or made to call"
                )

        form, template = options.form(), tokenizer.template(bool(tools), bool(pictures))
        variables = {"tools": None, "documents": None, **given["template_vars"]}
        variables["messages"], dialect = messages, None
        if tools or involve_tools(messages):
            dialect = dialects.dialect_of(template, **tokenizer.named_tokens)
            if form and not dialect.style.opening:  # a call would look like a JSON answer
                dialect = dialects.Dialect()
            variables["tools"] = [tool.for_template(dialect.shows_schemas) for tool in tools]
        if options.think is not None:
            variables["enable_thinking"] = options.think
        has_channels = dialects.has_channels(tokenizer, template)
        if has_channels and (effort := given["reasoning_effort"]):
            variables.setdefault("reasoning_effort", channels.NEAREST_EFFORTS.get(effort, effort))
        is_parallel = flag("parallel_tool_calls", given["parallel_tool_calls"])
        self._plan = ReplyPlan(
            markers=dialects.markers_of(tokenizer),
            form=form,
            style=dialect.style if dialect else dialects.GENERIC_STYLE,
            tools=callable_tools,
            must_call=must_call,
            may_call_many=is_parallel and not names_one(given["tool_choice"]),
            earlier_text=earlier_text,
            streams_calls=given["streams_calls"],
            has_channels=has_channels,
        )
        self._bans: dict[int, float] = {}
        with about("messages"):
            continues, form_text = earlier_text is not None, _form_text(model, options)
            sight = Sight(model, pictures, options) if pictures else None
            self.prompt_ids = prompt_ids(
                tokenizer, template, variables, dialect, continues, form_text, sight
            )
            self._plan_reasoning(dialects.reasoning_of(tokenizer, template), options.think)
            model.prompt_ids(self.prompt_ids)

        # Greedy reasoning runs in circles.
        has_right_answer = bool(form or tools) and not self._plan.reasoning
        self.options = Options.among(given, _defaults(model, given), has_right_answer)
        if (limit := given["max_reasoning_tokens"]) is not None and (tags := self._plan.reasoning):
            closing, others = self._plan.markers[tags.closing], self.options.rules
            self.options.rules = ReasoningBudget(limit, closing, self._is_reasoning, others).apply
        self._grammar = None
        if form or tools:
            from simdrt.chat.grammar import reply_grammar  # imports llguidance

            with about("tools"):
                self._grammar = reply_grammar(self._plan)

    def generation(self, seed: int | None = None) -> Generation:
        """This `seed` only takes the place of the options': it does not ask for a draw."""
        seed, model = self.options.seed if seed is None else seed, self._model
        options = replace(self.options, seed=seed, logit_bias=self.options.logit_bias | self._bans)
        kind = channels.ChannelReader if self._plan.has_channels else ReplyReader
        reader = kind(model.tokenizer, self._plan, options.stop, f"{seed} {self.prompt_ids}")
        return model.start(self.prompt_ids, options, reader, self._grammar)

    def _plan_reasoning(self, reasoning: Reasoning | None, think: bool | None) -> None:
        if not reasoning:
            if think:
                with about("think"):
                    raise ValueError("reasoning was asked for, and the model's template has none")
            return
        if self._plan.has_channels:
            return self._plan_channels(reasoning if think is not False else None)
        last_tag, markers = self._last_tag(reasoning), self._plan.markers
        if think is False:  # which some templates take no notice of
            self._bans[markers[reasoning.opening]] = -math.inf
            if last_tag == reasoning.opening:
                self.prompt_ids.append(markers[reasoning.closing])
        elif last_tag != reasoning.closing:
            self._plan = self._plan._replace(reasoning=reasoning, is_reasoning=bool(last_tag))

    def _plan_channels(self, reasoning: Reasoning | None) -> None:
        """With tools, it is the grammar that leaves reasoning out."""
        plan, continues = self._plan, self._plan.earlier_text is not None
        if is_opened := not (reasoning or plan.tools or continues):
            parts = ["", dialects.CHANNEL, "final", dialects.MESSAGE, ""]
            self.prompt_ids += self._model.tokenizer.codec.encode_parts(parts, plan.markers)
        self._plan = plan._replace(
            reasoning=None if continues else reasoning, is_answering=is_opened or continues
        )

    def _is_reasoning(self, reply: Sequence[int]) -> bool:
        """After these tokens."""
        plan = self._plan
        if plan.has_channels:
            return channels.is_reasoning(self._model.tokenizer, plan.markers, reply)
        assert plan.reasoning
        opening, closing = (plan.markers[tag] for tag in plan.reasoning.tags)
        return closing not in reply and (plan.is_reasoning or opening in reply)

    def _last_tag(self, reasoning: Reasoning) -> str | None:
        """With which the prompt has opened or closed the reasoning, if it has done either."""
        if (text := self._plan.earlier_text) is not None:
            return max(reversed(reasoning.tags), key=text.rfind)
        end = self._model.tokenizer.decode(self.prompt_ids[-N_OPENING_TOKENS:], special=True)
        return next(
            filter(end.rstrip().removesuffix(reasoning.label).endswith, reasoning.tags), None
        )


class ReasoningBudget(NamedTuple):
    """A sampler's rule, which closes the reasoning after so many tokens."""

    limit: int
    closing: int
    is_reasoning: Callable[[Sequence[int]], bool]  # after a reply's first tokens
    other_rules: Callable[..., None] | None

    def apply(self, logits: Any, history: Sequence[int], n_prompt: int) -> None:
        if self.other_rules:
            self.other_rules(logits, history, n_prompt)
        if len(history) - n_prompt >= self.limit and self.is_reasoning(history[n_prompt:]):
            logits[self.closing] += MAX_FACTOR


def fitting_turn(
    model: Generator, checked: list[Message], given: Given, context: int, first: int = 0
) -> tuple[Turn, int]:
    """Leaves the oldest turns out until there is room for an answer, but no system message.

    It also gives the index of the first message of the rest, which is `first` at least.
    """
    usual = DEFAULT_MAX_TOKENS if "steps" in given else MAX_REPLY_TOKENS
    room = min(given.get("max_tokens") or usual, context // 4)

    @functools.cache
    def turn_from(start: int) -> Turn:
        system = [each for each in checked[:start] if each["role"] == "system"]
        return Turn(model, system + checked[start:], given)

    def fits(start: int) -> bool:
        with contextlib.suppress(TooLong):
            return len(turn_from(start).prompt_ids) + room <= context
        return False

    starts = [n for n in range(first + 1, len(checked)) if checked[n]["role"] == "user"]
    if starts and not fits(first):
        first = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    return turn_from(first), first


def can_reason(model: Generator) -> bool:
    return bool(dialects.reasoning_of(model.tokenizer, model.tokenizer.template()))


def reply_of(generation: Generation) -> Reply:
    done, pieces = generation.completion(), generation.pieces
    return Reply(
        **vars(done),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
        message=pieces[-1].message or {},
    )


def _defaults(model: Generator, given: Given) -> Given:
    defaults = CHAT_SAMPLING | {"repeat_last_n": -1} | dict(model.recommended_sampling)
    if "repeat_penalty" in given:  # the caller's has its own window
        del defaults["repeat_last_n"]
    return defaults if "steps" in given else defaults | {"max_tokens": MAX_REPLY_TOKENS}


def _form_text(model: Generator, options: Options) -> str:
    for kind in options.form_kinds:
        form = getattr(options, kind)
        if kind == "json_schema":  # however its file was laid out
            form = json.dumps(json.loads(form), ensure_ascii=False)
        elif kind == "choices":
            form = ", ".join(f'"{choice}"' if "," in choice else choice for choice in form)
        text = FORM_TEXTS[kind] + form
        if len(model.tokenizer.encode(text)) <= model.config.context_length // 2:
            return text
        say_once("a form would take over half of the context, so the model is not told it")
    return ""


def _refuse_if_far_too_long(model: Generator, messages: list[Message], tools: list[Tool]) -> None:
    """Before the template and the tokenizer spend time."""
    model.short_text(json.dumps([messages, tools], ensure_ascii=False, default=str))
    n_parts = sum(len(message.get("tool_calls", [message])) for message in messages)
    if n_parts > (n_tokens := model.config.context_length):
        raise TooLong(
            f"there are {n_parts} messages and calls, and the context holds {n_tokens} tokens"
        )


def _text_to_continue(last: Message, continues: Any) -> str | None:
    is_assistants = last["role"] == "assistant"
    if not (is_assistants if continues == "auto" else flag("continue_final_message", continues)):
        return None
    if not is_assistants or "tool_calls" in last:
        raise ValueError("only a last message of the assistant's, with no calls, can be continued")
    return last["content"]


class Conversation:
    """A chat's messages, and a KV cache that lasts from turn to turn."""

    def __init__(self, model: Generator, given: Given, system: str | None = None) -> None:
        """`given` is as for a `Turn`."""
        self._model, self._given, self._cache = model, given, model.engine.new_cache()
        # An empty turn shows which defaults apply, and fixes the seed.
        self.options = Turn(model, [{"role": "user", "content": ""}], given).options
        self.system, self._n_answers = system, 0
        self.clear()

    @property
    def messages(self) -> list[Message]:
        return self._opening() + self.turns

    def clear(self) -> None:
        self.turns: list[Message] = []
        self.pictures: list[Picture] = []  # for the next question
        self._first = 0  # of the turns that the model still reads

    def attach(self, picture: Picture) -> None:
        """It is refused now, if it will be."""
        self._model.vision.parts(picture, self.options.cache_salt)
        self.pictures.append(picture)

    def replace_messages(self, checked: list[Message]) -> None:
        self.clear()
        self.system, self.turns = None, checked
        if checked and checked[0]["role"] == "system":
            self.system = self.turns.pop(0)["content"]

    def answer(self, message: str) -> Iterator[Piece]:
        """However it ends, what was said stays in the conversation."""
        content = Illustrated.of([*self.pictures, message]) if self.pictures else message
        question = {"role": "user", "content": content}
        # Each answer has an RNG of its own, and the seed still decides the whole conversation.
        self.last = self._fitting_turn(question).generation(self.options.seed + self._n_answers)
        self._n_answers, self.pictures = self._n_answers + 1, []
        said = {"role": "assistant", "content": ""}
        self.turns += [question, said]
        for piece in self._model.pieces(self.last, self._cache):
            said["content"] += piece.text
            if piece.reasoning:
                said["reasoning_content"] = said.get("reasoning_content", "") + piece.reasoning
            yield piece

    def _opening(self) -> list[Message]:
        return [{"role": "system", "content": self.system}] if self.system else []

    def _fitting_turn(self, question: Message) -> Turn:
        messages, context = [*self.messages, question], self._model.config.context_length
        before = self._first + (n_opening := len(self._opening()))
        # A question that is too long alone raises, and so costs no turns.
        turn, first = fitting_turn(self._model, messages, self._given, context, before)
        if n_turns := sum(each["role"] == "user" for each in messages[before + 1 : first + 1]):
            logger.warning(
                "the context is full, so the model forgets the oldest turns: %d", n_turns
            )
        self._first = first - n_opening
        return turn
