"""Chooses each token. With the same seed, it draws what llama2.c draws."""

from collections.abc import Sequence

import numpy as np

from simdrt.codegen.structs import address_of
from simdrt.codegen.targets import Target
from simdrt.errors import SimdrtError
from simdrt.formats.format import round_up
from simdrt.generation.options import MAX_FACTOR, Options
from simdrt.kernels.sampling import NOT_FINITE, STRIDE, SampleArgs, sample
from simdrt.runtime import linker
from simdrt.runtime.kernel import Kernel
from simdrt.tokenizer.base import checked_ids

SAMPLE_KERNEL = Kernel(sample)

REPEAT_WINDOW = 64  # the last tokens that the repeat penalty applies to, as in llama.cpp
MASK_64 = 2**64 - 1
STATE_FOR_ZERO = 0x9E3779B97F4A7C15  # xorshift never leaves a state of 0


class RNG:
    """llama2.c's generator, xorshift64*."""

    def __init__(self, seed: int) -> None:
        self._state = seed & MASK_64 or STATE_FOR_ZERO

    def next_bits(self) -> int:
        """24 random bits."""
        state = self._state
        state ^= state >> 12
        state ^= state << 25 & MASK_64
        state ^= state >> 27
        self._state = state
        return (state * 0x2545F4914F6CDD1D & MASK_64) >> 40


class Sampler:
    def __init__(self, options: Options, vocab_size: int, target: Target) -> None:
        self.rng, self._repeat_penalty = RNG(options.seed), options.repeat_penalty
        self._biased = checked_ids(options.logit_bias, vocab_size)
        self._biases = np.array([*options.logit_bias.values()]).clip(-MAX_FACTOR).astype(np.float32)
        if np.count_nonzero(self._biases == -MAX_FACTOR) == vocab_size:
            raise ValueError("logit_bias bans every token")
        self._is_greedy = options.temperature < 1 / MAX_FACTOR
        size, self._token = round_up(vocab_size, STRIDE), np.zeros(1, np.int64)
        self._logits: np.ndarray | None = None
        self._args = SampleArgs(
            n_tokens=vocab_size,
            size=size,
            temperature=0 if self._is_greedy else options.temperature,
            top_p=options.top_p or 1,
            min_p=options.min_p,
            top_k=options.top_k if options.top_k < vocab_size else 0,
            weights=np.empty(size, np.float32),
            ranked=np.empty(size + 1, np.int64),  # `gather` writes before it counts
            spare=np.empty(size, np.int64),
            token=self._token,
        )
        self._address = address_of(self._args)
        self._sample = linker.entry_point(SAMPLE_KERNEL, target, n_integers=1)

    def choose(self, logits: np.ndarray, history: Sequence[int]) -> int:
        """Changes `logits`, which must have room behind them up to a multiple of STRIDE."""
        if self._repeat_penalty != 1:
            recent = list(set(history[-REPEAT_WINDOW:]))
            logits[recent] *= np.where(
                logits[recent] > 0, 1 / self._repeat_penalty, self._repeat_penalty
            )
        if self._biased:
            logits[self._biased] += self._biases
        if logits is not self._logits:
            self._args.logits = self._logits = logits
        self._sample(self._address, 0 if self._is_greedy else self.rng.next_bits())
        token = self._token.item()
        if token == NOT_FINITE:
            raise not_finite()
        return token


def not_finite() -> SimdrtError:
    return SimdrtError(
        "the model gave NaN or infinite logits: its weights are damaged, or overflow"
    )


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """In float64, along the last axis."""
    shifted = finite(logits).astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def finite(logits: np.ndarray) -> np.ndarray:
    if not (np.isfinite(logits.max()) and np.isfinite(logits.min())):
        raise not_finite()
    return logits
