"""What every request for new tokens has in common, and every chat."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from simdrt import checks
from simdrt.chat.messages import checked_messages
from simdrt.chat.turn import Turn, can_reason, fitting_turn
from simdrt.generation.generation import Generation
from simdrt.generation.generator import Generator
from simdrt.generation.options import CHECKS, DRAW_OPTIONS, FORM_KINDS, Given, checked_options
from simdrt.generation.output import CallPart, Piece
from simdrt.server.wire import CACHE_OWNERS, ApiError, Fields, Json, blaming, notice_ignored
from simdrt.server.worker import Updates
from simdrt.tokenizer.codec import checked_ids

MAX_CHOICES = 32  # n times the prompts: an eighth of the queue, so one request cannot fill it
MAX_TOP_LOGPROBS, MAX_BIAS = 20, 100  # OpenAI's
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256  # the whole batch waits while stop texts are searched
WHOLE_CONTEXT = 0  # as `steps`
UNSET = ("seed", -1), ("top_k", -1)  # as llama.cpp's and vLLM's clients mean it
USAGE = "simdrt.usage"  # where an endpoint leaves it, in the request's scope

SAMPLING = *DRAW_OPTIONS, "repeat_last_n", "stop", "ignore_eos", *FORM_KINDS


DROPPED = "X-Dropped-Messages"  # a header of the reply

AnyModel = TypeVar("AnyModel")


class Service(NamedTuple, Generic[AnyModel]):
    """A model in memory, as its requests see it."""

    model: AnyModel
    model_id: str
    flags: Given  # options for every request that does not give its own


class Usage(NamedTuple):
    n_prompt: int
    n_cached: int
    n_new: int
    n_forced: int


class ApiRequest(ABC):
    """One request: reads its fields, makes its generations, and words their pieces."""

    MEDIA_TYPE = "text/event-stream"  # of its stream

    def __init__(self, fields: Fields, service: Service[Generator]) -> None:
        """Quick. What takes time is left to `prepare`."""
        self._service, self._model, self._n_prompts, self._n = service, service.model, 1, 1
        self._given = {  # as the library names it, which fills in the defaults
            **service.flags,
            **_sampling(fields, self._model.config.vocab_size),
            "steps": WHOLE_CONTEXT,
            "cache_salt": repr(owner) if (owner := fields.take_all(CACHE_OWNERS)) else None,
            "cache_prompt": fields.flag("cache_prompt", default=True),
        }
        self._names: dict[str, str] = {}  # of the fields, where they differ from those
        self.is_streamed = fields.flag("stream")
        self.generations: list[Generation] = []
        self.headers: dict[str, str] = {}  # of the reply
        self._read(fields)
        fields.refuse_the_rest()

    @property
    def n_choices(self) -> int:
        return self._n_prompts * self._n

    def prepare(self) -> None:
        """A generation for each choice: a prompt's n, with consecutive seeds, then the next's."""
        with blaming(None, self._names):
            self.generations = self._generations()

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.generations[:: self._n]
        return Usage(
            n_prompt=sum(len(first.prompt_ids) for first in firsts),
            n_cached=sum(first.n_cached for first in firsts),
            n_new=sum(len(each.tokens) - len(each.prompt_ids) for each in self.generations),
            n_forced=sum(each.n_forced for each in self.generations),
        )

    def timings(self) -> Json:
        """Of the first choice, in llama.cpp's words."""
        first, timings = self.generations[0], Json()
        done = first.completion()
        for phase, n_tokens, seconds, speed in (
            ("prompt", len(done.prompt_ids) - first.n_cached, first.prefill_seconds, None),
            ("predicted", len(done.token_ids), first.decode_seconds, done.decode_tps),
        ):
            speed = n_tokens / seconds if speed is None and seconds else speed or 0.0
            timings |= {f"{phase}_n": n_tokens, f"{phase}_ms": 1000 * seconds}
            timings[f"{phase}_per_second"] = speed
        return timings

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def stream(self, updates: Updates) -> AsyncIterator[str]:
        """Its events. Those of one update are sent in one write."""

    @abstractmethod
    def error_event(self, error: ApiError) -> str:
        """Once a stream has begun, it is too late for a status."""

    @abstractmethod
    def _read(self, fields: Fields) -> None:
        """Takes the fields that only this kind has."""

    @abstractmethod
    def _generations(self) -> list[Generation]: ...

    def _token_bytes(self, token: int) -> bytes:
        tokenizer = self._model.tokenizer  # a model's embedding may be padded past it
        return tokenizer.codec.piece(token) if token < tokenizer.vocab_size else b""

    def _set_format(self, given: Any, param: str) -> None:
        with blaming(param, {"json_schema": param}):
            if (schema := _schema_in(given)) is not None:
                for other in self._given.keys() & FORM_KINDS:
                    raise ValueError(f"an answer has one form, and {other} gives another")
                self._given["json_schema"], self._names["json_schema"] = schema, param
                checked_options(self._given)


def _schema_in(format: Any) -> Any:
    match format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict() | bool() as schema}:
            return schema
        case {"type": "json_object", **others} if not any(others.values()):
            return {"type": "object"}
    raise ValueError('its type must be "text", "json_object", or "json_schema" with a schema')


def _sampling(fields: Fields, vocab_size: int) -> Json:
    given = fields.take_all(SAMPLING)
    with blaming("stop"):
        _check_stops(given.get("stop", []))
    with blaming(None):
        given = checked_options({k: v for k, v in given.items() if (k, v) not in UNSET})
    with blaming("repetition_penalty"):  # vLLM's, with no window
        if (penalty := fields.take("repetition_penalty")) is not None:
            penalty = CHECKS["repeat_penalty"]("repetition_penalty", penalty)
            if given.setdefault("repeat_penalty", penalty) not in (1, penalty) and penalty != 1:
                raise ValueError("it contradicts repeat_penalty; give one of them")
            if penalty != 1:
                given = {"repeat_last_n": -1} | given | {"repeat_penalty": penalty}
    if given.get("top_p") == 0:  # OpenAI keeps the likeliest token; `generate` would keep them all
        given["top_k"] = 1
    with blaming("logit_bias"):
        return given | {"logit_bias": _biases(fields.take("logit_bias", {}), vocab_size)}


def _check_stops(stop: Any) -> None:
    texts = stop if isinstance(stop, list) else [stop]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("stop must be a text or a list of texts")
    if len(texts) > MAX_STOPS or any(len(text) > MAX_STOP_CHARACTERS for text in texts):
        raise ValueError(f"stop takes up to {MAX_STOPS} texts of {MAX_STOP_CHARACTERS} characters")


def _biases(given: Any, vocab_size: int) -> dict[int, float]:
    """JSON's keys are texts, so the ids come as digits."""
    if not isinstance(given, dict) or not all(key.isdecimal() for key in given):
        raise TypeError('logit_bias must map token ids to numbers, as in {"42": -100}')
    ids = checked_ids(map(int, given), vocab_size)
    biases = [checks.number("a bias", bias, -MAX_BIAS, MAX_BIAS) for bias in given.values()]
    return dict(zip(ids, biases, strict=True))


EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
MAX_TEMPLATE_CHARACTERS = 1024  # its variables are switches, and must not carry a second prompt


class TurnRequest(ApiRequest):
    """A chat. Each API reads its fields into `_given` and `_messages`; `Turn` does the rest."""

    _messages: Any  # in OpenAI's form
    _truncates = False  # leaves the oldest turns out of a chat that does not fit

    def _read_turn(self, fields: Fields, effort: Any, effort_param: str) -> None:
        template_vars = fields.take("chat_template_kwargs", {})
        is_flat = isinstance(template_vars, dict) and not checks.is_deeper(template_vars, 1)
        if not is_flat or len(repr(template_vars)) > MAX_TEMPLATE_CHARACTERS:
            message = "chat_template_kwargs must be an object of flags, numbers and short texts"
            raise ApiError(400, message, param="chat_template_kwargs")
        self._given |= fields.take_all(["tools", "tool_choice"]) | {
            "parallel_tool_calls": fields.flag("parallel_tool_calls", default=True),
            "continue_final_message": fields.flag("continue_final_message"),
            "template_vars": template_vars,
            "streams_calls": self.is_streamed,
        }
        if (truncation := fields.take("truncation")) is not None:
            if truncation not in ("auto", "disabled"):
                raise ApiError(400, "truncation must be auto or disabled", param="truncation")
            self._truncates = truncation == "auto"
        think = fields.flag("think", default=None)
        if effort is not None:
            if effort not in EFFORTS:
                message = f"{effort_param} must be one of {', '.join(EFFORTS)}"
                raise ApiError(400, message, param=effort_param)
            if think == (effort == "none"):
                raise ApiError(400, f"think contradicts {effort_param}", param="think")
            if effort == "none" or can_reason(self._model):
                think = effort != "none"
                self._given["reasoning_effort"] = effort
            else:  # clients send one by default
                notice_ignored(effort_param)
        if think is not None:
            self._given["think"] = think

    def _read_logprobs(self, fields: Fields) -> None:
        wants_logprobs = fields.flag("logprobs")
        n_top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS) or 0
        if n_top and not wants_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        self._given["logprobs"] = n_top if wants_logprobs else None

    def _described(self, pieces: Sequence[Piece]) -> list[Json]:
        """Their log-probabilities."""
        return [
            self._token(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._token(*alternative) for alternative in entry.top.items()]}
            for piece in pieces
            if (entry := piece.logprob)
        ]

    def _token(self, token: int, logprob: float) -> Json:
        piece = self._token_bytes(token)
        spelling = piece.decode(errors="backslashreplace")
        return {"token": spelling, "logprob": logprob, "bytes": list(piece)}

    def _generations(self) -> list[Generation]:
        turn = self._turn()
        return [turn.generation(turn.options.seed + index) for index in range(self._n)]

    def _turn(self) -> Turn:
        if not self._truncates:
            return Turn(self._model, self._messages, self._given)
        with checks.about("messages"):
            messages = checked_messages(self._messages)
        context = self._given["steps"] or self._model.config.context_length
        turn, first = fitting_turn(self._model, messages, self._given, context)
        self.headers[DROPPED] = str(sum(each["role"] != "system" for each in messages[:first]))
        return turn

    def _call_parts(self, piece: Piece) -> tuple[CallPart, ...]:
        """A call that is not streamed has one."""
        if self._given["streams_calls"]:
            return piece.call_parts
        calls = [
            (call, json.dumps(call.arguments, ensure_ascii=False)) for call in piece.tool_calls
        ]
        return tuple(CallPart(0, call.id, call.name, arguments, True) for call, arguments in calls)
