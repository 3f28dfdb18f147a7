"""What generating and scoring return, and how new tokens become pieces of text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from simdrt.tokenizer.base import StreamDecoder

if TYPE_CHECKING:
    from simdrt.constraints.forms import Form

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """Natural logarithms, from the model's own logits: before temperature, penalty and bias."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at that position, likeliest first


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str  # for the `tool_call_id` of the message that carries the result
    name: str
    arguments: dict[str, Any]  # which fit the tool's schema


class CallPart(NamedTuple):
    """More of a call that is being written."""

    place: int  # among the reply's calls
    id: str
    name: str
    arguments: str  # a call's parts add up to its arguments, in JSON
    is_first: bool


@dataclass(slots=True)
class Piece:
    """A stream gives one for each token, and a last one that says why it ended."""

    text: str  # whole characters; empty while a character or a possible stop text is incomplete
    token_id: int | None  # None in the last piece
    logprob: TokenLogprob | None = None
    finish_reason: FinishReason | None = None
    # Only in a chat:
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # those that this token completes
    message: dict[str, Any] | None = None  # in the last piece
    # Only for the server:
    call_parts: tuple[CallPart, ...] = field(default=(), repr=False)
    stop_text: str | None = field(default=None, repr=False)  # that ended a chat's answer


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str  # without the prompt or the stop text
    token_ids: list[int]  # the new ones, without an end-of-text token
    prompt_ids: list[int]
    finish_reason: FinishReason
    seed: int
    logprobs: list[TokenLogprob] | None  # one for each of `token_ids`, if asked for
    # In a batch, both rates are one sequence's share, and a shared prefix is left out.
    prefill_tps: float  # prompt tokens a second, up to the choice of the first new token
    decode_tps: float  # tokens a second after that; 0 if there were none
    n_drafted: int  # draft tokens that speculation checked
    n_accepted: int  # those of them that were right, and so saved a pass
    n_forced: int = 0  # tokens that the answer's form fixed


@dataclass(frozen=True, kw_only=True)
class Reply(Completion):
    """Its text is the answer alone. Its tokens are all that the model wrote."""

    reasoning: str
    tool_calls: list[ToolCall]
    message: dict[str, Any]  # the assistant's turn in OpenAI's form, to go back into the messages


@dataclass(frozen=True, kw_only=True)
class Score:
    logprob: float  # of the whole continuation
    token_logprobs: list[float]
    token_ids: list[int]


STAND_INS = range(0xD800, 0xE000)  # surrogates, which no text has


class StopText:
    """Ends a stream at a stop text, which may arrive split over several pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False
        self._spelled, self._stand_ins = stops, dict[str, str]()

    def add_marker(self, marker: str) -> str:
        """A control token is never shown, and counts only for the stops that spell all of it."""
        if marker not in self._stand_ins:
            if not marker or not any(marker in stop for stop in self._spelled):
                return ""
            self._stand_ins[marker] = stand_in = chr(
                STAND_INS[len(self._stand_ins) % len(STAND_INS)]
            )
            replaced = [
                stop.replace(marker, stand_in) for stop in self._stops[-len(self._spelled) :]
            ]
            self._stops = [*self._spelled, *replaced]
        return self.add(self._stand_ins[marker])

    def add(self, piece: str) -> str:
        """What is safe to show: all before a stop, and nothing that may be the start of one."""
        if not self._stops:
            return piece
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.found, self._held = True, text[min(starts) :]
            return self._shown(text[: min(starts)])
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return self._shown(text[:safe])

    def end(self, piece: str) -> str:
        """As `add`, for the last piece."""
        shown = self.add(piece)
        return shown if self.found else shown + self.flush()

    @property
    def match(self) -> str | None:
        """The one that was found, as it was given."""
        if not self.found:
            return None
        found = next(filter(self._held.startswith, self._stops), "")
        return found.translate({ord(stand_in): m for m, stand_in in self._stand_ins.items()})

    def flush(self) -> str:
        """What it holds: the start of a possible stop, or all from a found one on."""
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._stand_ins else text


class Reader(Protocol):
    has_stopped: bool  # at a stop text
    keys: Sequence[str]  # that a JSON object in the text may have, for drafts

    def add(self, token: int, logprob: TokenLogprob | None = None) -> Piece: ...

    def finish(self, reason: FinishReason) -> Piece:
        """The last piece, with all that was held back."""


class TextReader:
    def __init__(self, decoder: StreamDecoder, stops: Sequence[str], form: "Form | None") -> None:
        self.keys: Sequence[str] = form.keys if form else ()
        self._decoder, self._stop = decoder, StopText(stops)
        self._has_stops, self.has_stopped = bool(stops), False
        self._form, self._text = form, ""

    def add(self, token: int, logprob: TokenLogprob | None = None) -> Piece:
        text = self._decoder.add(token)
        if self._has_stops:
            marker = self._decoder.hidden_spelling(token)
            text = self._stop.add_marker(marker) if marker else self._stop.add(text)
            self.has_stopped = self._stop.found
        elif self._form:  # which has no stop texts
            self._text += text
        return Piece(text, token, logprob)

    def finish(self, reason: FinishReason) -> Piece:
        stop = self._stop  # the last character may complete a stop text
        rest = "" if stop.found else stop.end(self._decoder.flush())
        if self._form and reason == "stop":
            self._form.require_fit(self._text)
        return Piece(rest, None, finish_reason="stop" if stop.found else reason)
