"""What every request for new tokens has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from simdrt import checks
from simdrt.generation.generation import Generation
from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.options import FORM_KINDS, Options
from simdrt.generation.results import Piece
from simdrt.server.fields import CACHE_OWNERS, Fields
from simdrt.server.wire import ApiError, Json, blaming
from simdrt.tokenizer.base import checked_ids

MAX_CHOICES = 32  # n times the prompts: an eighth of the queue, so one request cannot fill it
MAX_TOP_LOGPROBS, MAX_BIAS = 20, 100  # OpenAI's
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256  # the whole batch waits while stop texts are searched
TOO_LONG = "context_length_exceeded"  # the code on which clients shorten a conversation
WHOLE_CONTEXT = 0  # as `steps`
UNSET_BY_MINUS_ONE = "seed", "top_k"  # as llama.cpp's and vLLM's clients mean it

SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos"),
    *("repeat_penalty", "frequency_penalty", "presence_penalty", *FORM_KINDS),
)

Starter = Callable[[Options], Generation]  # of one prompt


class Service(NamedTuple):
    """What the server was started with."""

    model: LoadedModel
    model_id: str
    defaults: Options
    splits_reasoning: bool


class Usage(NamedTuple):
    n_prompt: int
    n_cached: int
    n_new: int
    n_forced: int


class ApiRequest(ABC):
    """One request: reads its fields, makes its generations, and words their pieces."""

    def __init__(self, fields: Fields, service: Service) -> None:
        """Quick. What takes time is left to `prepare`."""
        self._service, self._model, self._n_prompts, self._n = service, service.model, 1, 1
        defaults = replace(
            service.defaults,
            steps=WHOLE_CONTEXT,
            seed=None,  # a new random one
            cache_salt=repr(owner) if (owner := fields.take_all(CACHE_OWNERS)) else None,
            cache_prompt=fields.flag("cache_prompt", default=True),
        )
        self._options = _sampling(fields, defaults, self._model.config.vocab_size)
        self._form_param = next(iter(self._options.form_kinds), None)
        self.is_streamed = fields.flag("stream")
        self.generations: list[Generation] = []
        self._read(fields)
        fields.refuse_the_rest()

    @property
    def n_choices(self) -> int:
        return self._n_prompts * self._n

    def prepare(self) -> None:
        """A generation for each choice: a prompt's n, with consecutive seeds, then the next's."""
        with blaming(self._form_param):
            self._options.form()
        starters, options = self._starters(), self._options
        with blaming(None):
            self.generations = [
                start(replace(options, seed=options.seed + offset))
                for start in starters
                for offset in range(self._n)
            ]

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = self.generations[:: self._n]
        return Usage(
            n_prompt=sum(len(first.prompt_ids) for first in firsts),
            n_cached=sum(first.n_reused for first in firsts),
            n_new=sum(len(each.tokens) - len(each.prompt_ids) for each in self.generations),
            n_forced=sum(each.n_forced for each in self.generations),
        )

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening_events(self) -> str: ...

    @abstractmethod
    def events(self, index: int, piece: Piece) -> str: ...

    @abstractmethod
    def closing_events(self) -> str: ...

    @abstractmethod
    def error_event(self, error: ApiError) -> str:
        """Once a stream has begun, it is too late for a status."""

    @abstractmethod
    def _read(self, fields: Fields) -> None:
        """Takes the fields that only this kind has."""

    @abstractmethod
    def _starters(self) -> list[Starter]: ...

    def _set_format(self, given: Any, param: str) -> None:
        with blaming(param):
            if (schema := _schema_in(given)) is not None:
                if self._form_param:
                    raise ValueError(
                        f"an answer has one form, and {self._form_param} gives another"
                    )
                self._options, self._form_param = replace(self._options, json_schema=schema), param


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


def _sampling(fields: Fields, options: Options, vocab_size: int) -> Options:
    given = fields.take_all(SAMPLING)
    given = {
        k: value for k, value in given.items() if not (k in UNSET_BY_MINUS_ONE and value == -1)
    }
    with blaming("stop"):
        _check_stops(given.get("stop", []))
    for name, value in given.items():  # one at a time, to know which is at fault
        with blaming(name):
            options = replace(options, **{name: value})
    with blaming("repetition_penalty"):  # vLLM's, with no window
        penalty = checks.number("repetition_penalty", fields.take("repetition_penalty", 1), 0)
        if penalty != 1:
            if given.get("repeat_penalty", 1) not in (1, penalty):
                raise ValueError("it contradicts repeat_penalty; give one of them")
            options = replace(options, repeat_penalty=penalty, penalizes_whole_text=True)
    if options.top_p == 0:  # OpenAI keeps the likeliest token; `generate` would keep them all
        options = replace(options, top_k=1)
    with blaming("logit_bias"):
        return replace(options, logit_bias=_biases(fields.take("logit_bias", {}), vocab_size))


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
