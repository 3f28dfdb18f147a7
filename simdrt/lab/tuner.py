"""Searches this CPU's best tile shapes, prefetch distance and thread counts, one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats import FORMATS
from simdrt.generation import tuning_file
from simdrt.generation.loading import Blueprint, PathLike, build
from simdrt.kernels.launch import Tuning
from simdrt.lab.race import DECODE, PREFILL, Phase
from simdrt.lab.runners import random_tokens
from simdrt.progress import progress_bar
from simdrt.runtime import system
from simdrt.runtime.threads import usable_cpus
from simdrt.transformer.engine import Engine

SECONDS_A_CONTEST = 7.0
MIN_ROUNDS = 3

# Noise makes some candidate look best in any contest. It must win by this much, and this often.
MIN_GAIN, MIN_WIN_SHARE = 1.02, 0.65

# Short turns see the same moods of a noisy machine. 96 rows are whole tiles of most heights.
N_READ, N_DECODED = 96, 6


@dataclass(frozen=True)
class Gain:
    """Tokens/s, from turns taken after the search, so that its luck is not counted."""

    before: float
    after: float


@dataclass(frozen=True)
class Tuned:
    default: Tuning
    best: Tuning
    gains: dict[Phase, Gain]


def tune(blueprint: Blueprint, tokenizer: PathLike | None, progress: bool) -> Tuned:
    """Stores the winners. `blueprint` has the untuned settings."""
    # A file that cannot be read or written is refused before the long work.
    tuning_file.store(blueprint.workload, tuning_file.read_entries().get(blueprint.workload))
    default = best = _Contestant(build(blueprint, tokenizer, (), progress)._engine)
    knobs, gains = list(_knobs(blueprint)), {}
    with progress_bar("Tuning", len(knobs) + 2, shown=progress) as advance:
        for phase, name, values in knobs:
            others = [value for value in values if value != getattr(best.tuning, name)]
            if rivals := [best.with_changes(**{name: value}) for value in others]:
                best = _winner(best, rivals, phase)
            advance(1)
        for phase in DECODE, PREFILL:
            names = [name for of, name, _ in knobs if of == phase]
            untuned = {name: getattr(default.tuning, name) for name in names}
            before, after = np.median(_contest([default, best], phase), axis=1).tolist()
            if after <= before or best.tuning == replace(best.tuning, **untuned):
                best, after = best.with_changes(**untuned), before
            gains[phase] = Gain(before, after)
            advance(1)
    tuning_file.store(blueprint.workload, None if best.tuning == default.tuning else best.tuning)
    return Tuned(default.tuning, best.tuning, gains)


def _knobs(blueprint: Blueprint) -> Iterator[tuple[Phase, str, list[Any]]]:
    cores, most = system.cores(), usable_cpus()
    counts = {1, cores.n_performance // 2, cores.n_performance, cores.n_physical, cores.n_logical}
    threads = sorted({min(max(count, 1), most) for count in counts})
    yield DECODE, "decode_threads", threads
    yield DECODE, "streams", [1, 2, 4]
    yield DECODE, "prefetch_bytes", [0, 512, 2048, 4096]
    yield PREFILL, "prefill_threads", threads
    # A quantised cell has two sums, so its best tile may be half as large.
    n_sums = blueprint.target.n_accumulators
    sizes = [n_sums // 2 if FORMATS[blueprint.main_format].is_quantized else 0, n_sums * 2 // 3]
    tiles = [(n, size // n) for size in (*sizes, n_sums) for n in (1, 2, 3, 4) if size % n == 0]
    yield PREFILL, "tile", [(n, t) for n, t in tiles if max(n, 2) <= t <= 12]


class _Contestant:
    def __init__(self, engine: Engine, expected: np.ndarray | None = None) -> None:
        self._engine, self.tuning, self._cache = engine, engine.tuning, engine.new_cache()
        if (n_tokens := min(N_READ, engine.config.context_length - N_DECODED - 1)) < 2:
            raise SimdrtError("this model's context is too short to time")
        self._prompt = random_tokens(n_tokens, engine.config.vocab_size)
        engine.feed(self._cache, self._prompt)
        self._logits = engine.step(self._cache, 0).copy()
        if expected is not None and not np.array_equal(self._logits, expected, equal_nan=True):
            raise SimdrtError(f"{self.tuning} changed the logits, which is a bug in simdrt")

    def with_changes(self, **changes: Any) -> "_Contestant":
        return _Contestant(self._engine.retuned(replace(self.tuning, **changes)), self._logits)

    def rate(self, phase: Phase) -> float:
        engine, cache = self._engine, self._cache
        del cache.tokens[len(self._prompt) if phase == DECODE else 0 :]  # its pages stay
        if phase == DECODE:
            engine.step(cache, 0)  # wakes the team
        start = perf_counter()
        if phase == DECODE:
            for _ in range(N_DECODED):
                engine.step(cache, 0)
        else:
            engine.feed(cache, self._prompt)
        return (N_DECODED if phase == DECODE else len(self._prompt)) / (perf_counter() - start)


def _contest(contestants: list[_Contestant], phase: Phase) -> np.ndarray:
    """Rates, shaped (contestants, rounds)."""
    rounds: list[list[float]] = []
    deadline = perf_counter() + SECONDS_A_CONTEST
    while len(rounds) < MIN_ROUNDS or perf_counter() < deadline:
        order = -1 if len(rounds) % 2 else 1
        rounds.append([contestant.rate(phase) for contestant in contestants[::order]][::order])
    return np.transpose(rounds)


def _winner(holder: _Contestant, rivals: list[_Contestant], phase: Phase) -> _Contestant:
    rates = _contest([holder, *rivals], phase)
    ratios = rates[1:] / rates[0]
    best = int(np.median(ratios, axis=1).argmax())
    is_clear = np.median(ratios[best]) >= MIN_GAIN and (ratios[best] > 1).mean() >= MIN_WIN_SHARE
    return rivals[best] if is_clear else holder
