"""What the two kinds of completion have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from simdrt import checks
from simdrt.generation.generation import Generation
from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.options import Options
from simdrt.generation.results import Piece
from simdrt.server.fields import Fields
from simdrt.server.wire import Json, blaming
from simdrt.tokenizer.base import checked_ids

MAX_CHOICES = 32  # n times the prompts: an eighth of the queue, so one request cannot fill it
MAX_TOP_LOGPROBS, MAX_BIAS = 20, 100  # OpenAI's
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256  # the whole batch waits while stop texts are searched
TOO_LONG = "context_length_exceeded"  # the code on which clients shorten a conversation

SAMPLING = "temperature", "top_p", "top_k", "min_p", "repeat_penalty", "seed", "stop", "ignore_eos"


class ApiRequest(ABC):
    """One request: reads its fields, makes its generations, and words their pieces as choices."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, fields: Fields, model: LoadedModel, defaults: Options) -> None:
        """Quick. What takes time is left to `generations`."""
        self._model, self._n_prompts = model, 1
        self._n = fields.integer("n", 1, MAX_CHOICES) or 1
        self._options = _sampling(fields, defaults, model.config.vocab_size)
        self.is_streamed = fields.flag("stream")
        self.streams_usage = _includes_usage(fields.take("stream_options", {}))
        self._read(fields)
        fields.refuse_the_rest()

    @property
    def n_choices(self) -> int:
        return self._n_prompts * self._n

    def generations(self) -> list[Generation]:
        """One for each choice: a prompt's n, with consecutive seeds, then the next prompt's."""
        prompts, options = self._encode(), self._options
        with blaming(None):
            return [
                self._model.generation(ids, replace(options, seed=options.seed + offset))
                for ids in prompts
                for offset in range(self._n)
            ]

    def usage(self, generations: Sequence[Generation]) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = generations[:: self._n]
        n_prompt = sum(len(generation.prompt_ids) for generation in firsts)
        n_new = sum(p.token_id is not None for generation in generations for p in generation.pieces)
        return {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_new,
            "total_tokens": n_prompt + n_new,
            "prompt_tokens_details": {"cached_tokens": sum(first.n_reused for first in firsts)},
        }

    @abstractmethod
    def whole_choice(self, index: int, pieces: Sequence[Piece]) -> Json: ...

    @abstractmethod
    def opening_chunks(self) -> list[Json]:
        """The choices that a stream starts with, before any token."""

    @abstractmethod
    def chunk(self, index: int, piece: Piece) -> Json: ...

    @abstractmethod
    def _read(self, fields: Fields) -> None:
        """Takes the fields that only this kind has."""

    @abstractmethod
    def _encode(self) -> list[list[int]]:
        """Each prompt's ids."""

    def _token_bytes(self, token: int) -> bytes:
        tokenizer = self._model.tokenizer  # a model's embedding may be padded past it
        return tokenizer._piece(token) if token < tokenizer.vocab_size else b""


def _sampling(fields: Fields, options: Options, vocab_size: int) -> Options:
    given = fields.take_all(SAMPLING)
    with blaming("stop"):
        _check_stops(given.get("stop", []))
    for name, value in given.items():  # one at a time, to know which is at fault
        with blaming(name):
            options = replace(options, **{name: value})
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


def _includes_usage(stream_options: Any) -> bool:
    with blaming("stream_options"):
        if not isinstance(stream_options, dict):
            raise TypeError("stream_options must be an object")
        value = stream_options.get("include_usage")
        return value is not None and checks.flag("include_usage", value)
