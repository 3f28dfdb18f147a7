"""The assistant's next turn in a chat: its prompt, and what its reply may hold."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from simdrt.checks import flag
from simdrt.generation.chat import dialect as dialects
from simdrt.generation.chat.dialect import Message, Reasoning
from simdrt.generation.chat.messages import checked_messages, involve_tools, spelled_out
from simdrt.generation.chat.plan import ReplyPlan
from simdrt.generation.chat.reader import ReplyReader
from simdrt.generation.chat.tools import checked_tools, chosen
from simdrt.generation.generation import Generation
from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.options import Options
from simdrt.generation.results import Reply
from simdrt.tokenizer.base import TAG
from simdrt.tokenizer.chat_template import Escaper, template_of

N_OPENING_TOKENS = 4  # at a prompt's end, that hold any marker with which it opens the reply


class Turn:
    """`Model.chat` documents the arguments. Without `splits`, reasoning stays in the text unless
    there are tools, a form or `think`: what was released before those goes on as it did."""

    SETTINGS = "tools", "tool_choice", "parallel_tool_calls"

    def __init__(
        self,
        model: LoadedModel,
        messages: Any,
        options: Options,
        *,
        tools: Any = None,
        tool_choice: Any = "auto",
        parallel_tool_calls: bool = True,
        continue_final_message: bool | None = False,  # None: if it is the assistant's
        template_vars: Mapping[str, Any] | None = None,
        splits: bool = True,
    ) -> None:
        self._model, tokenizer = model, model.tokenizer
        self._messages = checked_messages(messages)
        self._tools = checked_tools(() if tools is None else tools)
        callable_tools, must_call = chosen(self._tools, tool_choice)
        model.short_text(json.dumps([self._messages, self._tools], ensure_ascii=False, default=str))
        if self._tools and options.ignore_eos:
            raise ValueError("ignore_eos does not go with tools: a call has an end")

        form, reasoning = options.form(), dialects.reasoning_of(tokenizer)
        self._think = options.think
        if self._think and not reasoning:
            raise ValueError("reasoning was asked for, and this model's chat template has none")
        self._earlier_text = None
        if continue_final_message is None:
            continue_final_message = self._messages[-1]["role"] == "assistant"
        if flag("continue_final_message", continue_final_message):
            self._earlier_text = _text_to_continue(self._messages[-1], bool(form or must_call))

        self._dialect = None
        if self._tools or involve_tools(self._messages):
            self._dialect = dialects.dialect_of(template_of(tokenizer))
            if form and not self._dialect.style.opening:  # a call would look like a JSON answer
                self._dialect = dialects.generic(self._dialect.has_system)
        self.prompt_ids = self._prompt_ids(template_vars or {}, reasoning)

        markers, self._banned = dialects.markers_of(tokenizer), dict[int, float]()
        is_reasoning = self._is_reasoning(reasoning) if reasoning else False
        if reasoning and self._think is False:  # which some templates take no notice of
            self.prompt_ids += [markers[reasoning.closing]] * bool(is_reasoning)
            self._banned, is_reasoning = {markers[reasoning.opening]: -math.inf}, False
        is_split = splits or self._tools or form or self._think is not None
        self._plan = ReplyPlan(
            markers=markers,
            reasoning=reasoning if is_split and is_reasoning is not False else None,
            is_reasoning=bool(is_split and is_reasoning),
            form=form,
            style=self._dialect.style if self._dialect else dialects.GENERIC_STYLE,
            tools=callable_tools,
            must_call=must_call,
            may_call_many=flag("parallel_tool_calls", parallel_tool_calls)
            and (not must_call or tool_choice == "required"),
            earlier_text=self._earlier_text,
        )
        self._grammar = None
        if form or self._tools:
            from simdrt.generation.chat.grammar import reply_grammar  # imports llguidance

            self._grammar = reply_grammar(self._plan)

    def generation(self, options: Options) -> Generation:
        """The options are those that it was made with, but for the seed."""
        model, salt = self._model, f"{options.seed} {self.prompt_ids}"
        options = replace(options, logit_bias=options.logit_bias | self._banned)
        reader = ReplyReader(model.tokenizer, self._plan, options.stop, salt)
        return model.start(model.prompt_ids(self.prompt_ids), options, reader, self._grammar)

    def _prompt_ids(
        self, template_vars: Mapping[str, Any], reasoning: Reasoning | None
    ) -> list[int]:
        tokenizer, dialect = self._model.tokenizer, self._dialect
        given = {"tools": None, "documents": None, **template_vars, "messages": self._messages}
        if self._tools:
            given["tools"] = [tool.for_template() for tool in self._tools]
        if self._think is not None:
            given["enable_thinking"] = self._think
        escaper = Escaper(tokenizer, given, self._guarded_tags() if dialect else ())
        variables = escaper.hide(given)
        if dialect:
            for ours, theirs in zip(variables["messages"], self._messages, strict=True):
                if reasoning and theirs["role"] == "assistant":  # templates look for these in it
                    ours["content"] = escaper.hide(theirs["content"], but=reasoning[:2])
            tools = variables["tools"] if self._tools else None
            variables["messages"] = spelled_out(variables["messages"], tools or [], dialect)
            variables["tools"] = tools if dialect.lists_tools else None
        if self._earlier_text is None:
            return escaper.encode(escaper.render(variables | {"add_generation_prompt": True}))
        variables["messages"][-1]["content"] += (end := escaper.unused_character())
        text, found, _ = escaper.render(variables | {"add_generation_prompt": False}).partition(end)
        if not found:
            raise ValueError("the model's chat template drops the message that is to be continued")
        return escaper.encode(text)

    def _guarded_tags(self) -> set[str]:
        """What frames a call or a result. In the caller's text, it must not look like that."""
        tokenizer = self._model.tokenizer
        in_template = {*TAG.findall(template_of(tokenizer))} & {*tokenizer._tags}
        return in_template | {*dialects.markers_of(tokenizer), *dialects.GENERIC_TAGS}

    def _is_reasoning(self, reasoning: Reasoning) -> bool | None:
        """Whether the prompt has opened the reasoning or closed it; None if it has not said."""
        if (text := self._earlier_text) is not None:
            return text.rfind(reasoning.opening) > text.rfind(reasoning.closing)
        end = self._model.tokenizer.decode(
            self.prompt_ids[-N_OPENING_TOKENS:], special=True
        ).rstrip()
        if end.endswith(reasoning.closing):
            return False
        return True if end.removesuffix(reasoning.label).endswith(reasoning.opening) else None


def reply_of(generation: Generation) -> Reply:
    done, pieces = generation.completion(), generation.pieces
    return Reply(
        **vars(done),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
        message=pieces[-1].message or {},
    )


def _text_to_continue(last: Message, is_constrained: bool) -> str:
    if last["role"] != "assistant" or "tool_calls" in last:
        raise ValueError("only a last message of the assistant's, with no calls, can be continued")
    if is_constrained:
        raise ValueError("a message that is continued cannot be held to a form, or made to call")
    return last["content"]
