"""What generating and scoring return."""

from dataclasses import dataclass
from typing import Any, Literal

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
