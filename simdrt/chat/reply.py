"""What a reply may hold, and how its tokens split into reasoning, the answer and tool calls.

Its grammar and its reader are both made from one `ReplyPlan`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from simdrt.chat.dialect import REASONINGS, CallStyle, Message, Reasoning
from simdrt.chat.tools import CallParser, CallStreamer, Tool, in_openai_form
from simdrt.errors import SimdrtError
from simdrt.generation.output import FinishReason, Piece, StopText, TokenLogprob
from simdrt.tokenizer.base import StreamDecoder, Tokenizer

if TYPE_CHECKING:
    from simdrt.constraints.forms import Form


class ReplyPlan(NamedTuple):
    """First reasoning, if any. Then text or a form, or calls; free text may also lead to calls."""

    markers: dict[str, int]
    form: "Form | None"
    style: CallStyle
    tools: list[Tool]  # that it may call
    must_call: bool
    may_call_many: bool
    earlier_text: str | None  # of a message that it continues
    reasoning: Reasoning | None = None  # if the template asks for it
    is_reasoning: bool = False  # the prompt has opened it
    streams_calls: bool = False
    has_channels: bool = False  # see channels.py
    is_answering: bool = False  # there, the prompt has opened the final message

    @property
    def reasonings(self) -> list[Reasoning]:
        """The kinds that may come. A model may reason unasked, where its answer is free."""
        if self.form or self.must_call:
            return [self.reasoning] if self.reasoning else []
        return [each for each in REASONINGS if {*each.tags} <= {*self.markers}]

    @property
    def call_starts(self) -> list[str]:
        """Where no tag opens a call, only a tool's name tells it from an answer in JSON."""
        before, _, after = self.style.call.partition("$name")
        return [self.style.opening or before + tool.name + after[0] for tool in self.tools]

    @property
    def calls_come_alone(self) -> bool:
        return bool(self.form) or self.must_call or not self.style.opening


class Trimmer:
    """Drops a label and blank lines from a stream's start, and holds back the spaces at its end."""

    def __init__(self, label: str = "") -> None:
        self._label, self._has_begun, self.held = label, False, ""

    def add(self, piece: str) -> str:
        text = self.held + piece
        if not self._has_begun:
            if self._label.startswith(text):
                self.held = text
                return ""
            text, self._label = text.removeprefix(self._label).lstrip("\n"), ""
            self._has_begun = bool(text)
        shown = text.rstrip()
        self.held = text[len(shown) :]
        return shown


class ReplyReader:
    """Stop texts apply to the answer's free text alone."""

    def __init__(
        self, tokenizer: Tokenizer, plan: ReplyPlan, stops: Sequence[str], salt: str
    ) -> None:
        self._plan, self._tokenizer = plan, tokenizer
        self._decoder = self._new_decoder(is_new_text=plan.earlier_text is None)
        self._stop = StopText(() if plan.form else stops)
        self.has_stopped, self._has_begun = False, plan.earlier_text is not None
        self._text = self._reasoning = ""

        self._openings = {plan.markers[each.opening]: each for each in plan.reasonings}
        self._closing_ids = {plan.markers[each.closing] for each in plan.reasonings}
        self._thoughts = Trimmer(plan.reasoning.label if plan.reasoning else "")
        self._is_reasoning, self._follows_reasoning = plan.is_reasoning, False

        parser = CallStreamer if plan.streams_calls else CallParser
        self._parser, self._is_calling = parser(plan.style, plan.tools, salt), False
        forms = filter(None, [plan.form, *(tool.form(plan.style.notation) for tool in plan.tools)])
        self.keys: Sequence[str] = [key for form in forms for key in form.keys]
        self._calls_id = plan.markers.get(plan.style.opening) if plan.tools else None
        self._calls_text = StopText([*{*plan.call_starts}] if self._calls_id is None else [])
        self._gap = ""  # the answer's last spaces, which a call would end it without

    def add(self, token: int, logprob: TokenLogprob | None = None) -> Piece:
        piece, text = Piece("", token, logprob), self._decoder.add(token)
        if self._is_calling or token == self._calls_id:
            self._is_calling, piece.tool_calls = True, self._parser.add(text)
        elif token in self._openings and self._may_open(token):
            self._is_reasoning, self._thoughts = True, Trimmer(self._openings[token].label)
        elif token in self._closing_ids and self._is_reasoning:
            self._think(self._calls_text.flush(), piece)
            self._is_reasoning, self._follows_reasoning = False, True
            self._decoder = self._new_decoder(is_new_text=True)
        elif token not in self._tokenizer.codec.control_ids:
            self._add_text(text, piece)
        elif not self._is_reasoning:
            self._show(self._stop.add_marker(self._tokenizer.codec.spelling(token)), piece)
            if not self._has_begun:
                self._decoder = self._new_decoder(is_new_text=True)
        if self._is_calling:
            piece.call_parts = self._parser.parts()
        return piece

    def finish(self, reason: FinishReason) -> Piece:
        piece, stop, plan = Piece("", None), self._stop, self._plan
        if self._is_calling:
            self._parser.add(self._decoder.flush())
            piece.call_parts = self._parser.parts()
        elif not stop.found:
            self._add_text(self._decoder.flush(), piece)
        if self._is_reasoning:
            self._think(self._calls_text.flush(), piece)
        if not stop.found:
            gap = "" if self._is_calling else self._gap
            rest = stop.end(gap + self._calls_text.flush())
            rest += self._parser.leftovers(is_cut=reason == "length")
            piece.text, self._text = piece.text + rest, self._text + rest
        piece.finish_reason, piece.stop_text = "stop" if stop.found else reason, stop.match
        if reason == "stop" and self._parser.calls:
            piece.finish_reason = "tool_calls"
        elif reason == "stop" and plan.must_call:
            raise SimdrtError(
                f"a call was required, and the model's does not fit: {self._parser.problem}"
            )
        elif reason == "stop" and plan.form and not self._is_calling:
            plan.form.require_fit(self._text)
        piece.message = self._message()
        return piece

    def _new_decoder(self, is_new_text: bool) -> StreamDecoder:
        """A space that the vocabulary puts before the first word is no part of free text."""
        is_at_start = is_new_text and not self._plan.form
        return StreamDecoder(self._tokenizer, special=True, is_at_start=is_at_start)

    def _may_open(self, token: int) -> bool:
        """Within an answer, a tag that is shown may be its subject. One that is hidden cannot."""
        is_at_start = not (self._text.strip() or self._follows_reasoning)
        return not self._is_reasoning and (
            is_at_start or token in self._tokenizer.codec.control_ids
        )

    def _think(self, text: str, piece: Piece) -> None:
        shown = self._thoughts.add(text)
        piece.reasoning, self._reasoning = piece.reasoning + shown, self._reasoning + shown

    def _begin_spelled_calls(self, piece: Piece) -> None:
        if self._calls_text.found and not self._is_calling:
            self._is_calling, piece.tool_calls = True, self._parser.add(self._calls_text.flush())

    def _add_text(self, text: str, piece: Piece) -> None:
        if self._is_reasoning:
            self._think(self._calls_text.add(text) if self._plan.style.opening else text, piece)
            return self._begin_spelled_calls(piece)
        self._has_begun = True
        if self._follows_reasoning and not (self._text or self._gap):
            text = text.lstrip("\n")
        text = self._calls_text.add(text)
        if text and self._plan.calls_come_alone:  # it has begun otherwise, so none will come
            text, self._calls_text = text + self._calls_text.flush(), StopText([])
        self._begin_spelled_calls(piece)
        if self._plan.tools:
            spaced = self._gap + text
            text, self._gap = spaced.rstrip(), spaced[len(spaced.rstrip()) :]
        self._show(self._stop.add(text), piece)

    def _show(self, text: str, piece: Piece) -> None:
        piece.text, self._text, self.has_stopped = text, self._text + text, self._stop.found

    def _message(self) -> Message:
        content = (self._plan.earlier_text or "") + self._text
        calls = list(map(in_openai_form, self._parser.calls))
        parts = {"reasoning_content": self._reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": content} | {k: v for k, v in parts.items() if v}
