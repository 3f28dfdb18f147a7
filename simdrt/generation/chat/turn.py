"""The assistant's next turn in a chat: its prompt, and what its reply may hold."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from simdrt.checks import flag
from simdrt.generation.chat import dialect as dialects
from simdrt.generation.chat.dialect import Message, Reasoning
from simdrt.generation.chat.messages import checked_messages, involve_tools
from simdrt.generation.chat.plan import ReplyPlan
from simdrt.generation.chat.prompt import prompt_ids
from simdrt.generation.chat.reader import ReplyReader
from simdrt.generation.chat.tools import checked_tools, chosen
from simdrt.generation.generation import Generation
from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.options import Options
from simdrt.generation.results import Reply
from simdrt.tokenizer.chat_template import template_of

N_OPENING_TOKENS = 4  # at a prompt's end, that hold any marker with which it opens the reply


class Turn:
    SETTINGS = "tools", "tool_choice", "parallel_tool_calls"

    def __init__(
        self,
        model: LoadedModel,
        messages: Any,
        options: Options,
        *,
        tools: Any = (),
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        continue_final_message: bool | None = False,  # None: if it is the assistant's
        template_vars: Mapping[str, Any] | None = None,
        splits: bool = True,  # reasoning from the answer; tools, a form or `think` always do
    ) -> None:
        """`Model.chat` documents the arguments."""
        self._model, tokenizer = model, model.tokenizer
        messages, tools = checked_messages(messages), checked_tools(tools)
        model.short_text(json.dumps([messages, tools], ensure_ascii=False, default=str))
        if tools and options.ignore_eos:
            raise ValueError("ignore_eos does not go with tools: a call has an end")
        form, (callable_tools, must_call) = options.form(), chosen(tools, tool_choice)
        may_call_many = flag("parallel_tool_calls", parallel_tool_calls)
        earlier_text = _text_to_continue(messages[-1], continue_final_message)
        if earlier_text is not None and (form or must_call):
            raise ValueError(
                "a message that is continued cannot be held to a form, or made to call"
            )

        dialect, template = None, template_of(tokenizer, bool(tools))
        variables = {
            "tools": None,
            "documents": None,
            **(template_vars or {}),
            "messages": messages,
        }
        if tools or involve_tools(messages):
            dialect = dialects.dialect_of(template, **tokenizer._named_tokens())
            if form and not dialect.style.opening:  # a call would look like a JSON answer
                dialect = dialect.generic()
            variables["tools"] = [tool.for_template(dialect.shows_schemas) for tool in tools]
        if options.think is not None:
            variables["enable_thinking"] = options.think
        self.prompt_ids = prompt_ids(
            tokenizer, template, variables, dialect, earlier_text is not None
        )

        self._plan = ReplyPlan(
            markers=dialects.markers_of(tokenizer),
            form=form,
            style=dialect.style if dialect else dialects.GENERIC_STYLE,
            tools=callable_tools,
            must_call=must_call,
            may_call_many=may_call_many and tool_choice in ("auto", "required"),
            earlier_text=earlier_text,
        )
        self._bans: dict[int, float] = {}
        if splits or tools or form or options.think is not None:
            self._plan_reasoning(dialects.reasoning_of(tokenizer, template), options.think)
        self._grammar = None
        if form or tools:
            from simdrt.generation.chat.grammar import reply_grammar  # imports llguidance

            self._grammar = reply_grammar(self._plan)

    def generation(self, options: Options) -> Generation:
        """The options are those that it was made with, but for the seed."""
        model, salt = self._model, f"{options.seed} {self.prompt_ids}"
        options = replace(options, logit_bias=options.logit_bias | self._bans)
        reader = ReplyReader(model.tokenizer, self._plan, options.stop, salt)
        return model.start(model.prompt_ids(self.prompt_ids), options, reader, self._grammar)

    def _plan_reasoning(self, reasoning: Reasoning | None, think: bool | None) -> None:
        if not reasoning:
            if think:
                raise ValueError("reasoning was asked for, and this model's chat template has none")
            return
        last_tag, markers = self._last_tag(reasoning), self._plan.markers
        if think is False:  # which some templates take no notice of
            self._bans[markers[reasoning.opening]] = -math.inf
            if last_tag == reasoning.opening:
                self.prompt_ids.append(markers[reasoning.closing])
        elif last_tag != reasoning.closing:
            self._plan = self._plan._replace(reasoning=reasoning, is_reasoning=bool(last_tag))

    def _last_tag(self, reasoning: Reasoning) -> str | None:
        """With which the prompt has opened or closed the reasoning, if it has done either."""
        if (text := self._plan.earlier_text) is not None:
            return max(reversed(reasoning.tags), key=text.rfind)
        end = self._model.tokenizer.decode(self.prompt_ids[-N_OPENING_TOKENS:], special=True)
        return next(
            filter(end.rstrip().removesuffix(reasoning.label).endswith, reasoning.tags), None
        )


def reply_of(generation: Generation) -> Reply:
    done, pieces = generation.completion(), generation.pieces
    return Reply(
        **vars(done),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
        message=pieces[-1].message or {},
    )


def _text_to_continue(last: Message, continues: bool | None) -> str | None:
    is_assistants = last["role"] == "assistant"
    if not (is_assistants if continues is None else flag("continue_final_message", continues)):
        return None
    if not is_assistants or "tool_calls" in last:
        raise ValueError("only a last message of the assistant's, with no calls, can be continued")
    return last["content"]
