"""The options of one generation, checked."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from simdrt.checks import flag, integer, number
from simdrt.tokenizer.base import checked_text

DEFAULT_MAX_TOKENS = 256
DEFAULT_TEMPERATURE, DEFAULT_TOP_P = 1.0, 0.9
SPECULATE_CHOICES = "auto", "off"
MAX_FACTOR = 1e30  # anything larger would overflow a float32 logit


@dataclass(kw_only=True)
class Options:
    """`Model.generate` documents these."""

    max_tokens: int | None = None
    steps: int | None = None
    temperature: float = DEFAULT_TEMPERATURE
    top_p: float = DEFAULT_TOP_P
    top_k: int = 0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    seed: Any = None
    stop: Any = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    logit_bias: Any = None
    speculate: str = "auto"
    draft: Any = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """The options in a function's arguments or a command's flags, which have the same names."""
        return cls(
            **{
                field.name: arguments[field.name]
                for field in fields(cls)
                if field.name in arguments
            }
        )

    def __post_init__(self) -> None:
        if isinstance(self.logprobs, bool):  # a natural way to ask for no alternatives
            self.logprobs = 0 if self.logprobs else None
        for name in "max_tokens", "steps", "logprobs":
            if getattr(self, name) is not None:
                setattr(self, name, integer(name, getattr(self, name), low=0))
        self.temperature = number("temperature", self.temperature, 0, MAX_FACTOR)
        self.top_p = number("top_p", self.top_p, 0, 1)
        self.top_k = integer("top_k", self.top_k, low=0)
        self.min_p = number("min_p", self.min_p, 0, 1)
        self.repeat_penalty = number("repeat_penalty", self.repeat_penalty, 0.01, 100)
        self.seed = _random_seed() if self.seed is None else integer("seed", self.seed)
        self.stop = _stop_texts(self.stop)
        self.ignore_eos = flag("ignore_eos", self.ignore_eos)
        self.logit_bias = _biases(self.logit_bias)
        if self.speculate not in SPECULATE_CHOICES:
            raise ValueError(f"speculate must be 'auto' or 'off', not {self.speculate!r}")

    def token_limit(self, n_prompt: int, context_length: int) -> int:
        """How many new tokens there may be. The last one is never fed, so it needs no position."""
        limits = [min(self.steps or context_length, context_length) - n_prompt + 1]
        if self.max_tokens is not None:
            limits.append(self.max_tokens)
        elif self.steps is None:
            limits.append(DEFAULT_MAX_TOKENS)
        return max(0, min(limits))


def _random_seed() -> int:
    """One that llama2.c accepts too: a positive C int."""
    return int.from_bytes(os.urandom(4)) % (2**31 - 1) + 1


def _stop_texts(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    texts = tuple(map(checked_text, [stop] if isinstance(stop, str) else stop or ()))
    if "" in texts:
        raise ValueError("a stop text must not be empty")
    return texts


def _biases(logit_bias: Mapping[int, float] | None) -> dict[int, float]:
    if logit_bias is None:
        return {}
    if not isinstance(logit_bias, Mapping):
        raise TypeError(
            f"logit_bias must map token ids to numbers, not be a {type(logit_bias).__name__}"
        )
    return {
        integer("a token id in logit_bias", token): number("a bias", bias, -math.inf, MAX_FACTOR)
        for token, bias in logit_bias.items()
    }
