"""Searches this CPU's best tile shapes, prefetch distance and thread counts, one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats import FORMATS
from simdrt.kernels.buffers import Tuning
from simdrt.lab.timing import OtherWork, gain_of
from simdrt.lab.workloads import DECODE, PREFILL, Passes, Phase, passes_of, rates_of
from simdrt.model import tuning_file
from simdrt.model.loading import ModelSpec
from simdrt.model.model import Model
from simdrt.progress import progress_bar
from simdrt.runtime.threads import usable_cpus
from simdrt.system import cpus

COMPARISON_SECONDS = 7.0
MIN_GAIN = 1.02  # among several candidates, noise alone makes one look a little better


@dataclass(frozen=True)
class Rates:
    """Tokens/s, from turns taken after the search, so that its luck is not counted."""

    before: float
    after: float


@dataclass(frozen=True)
class Tuned:
    default: Tuning
    best: Tuning
    gains: dict[Phase, Rates]


def tune(spec: ModelSpec) -> Tuned:
    """Stores the winners. `spec` has the untuned settings."""
    # A file that cannot be read or written is refused before the long work.
    tuning_file.store(spec.workload, tuning_file.read_entries().get(spec.workload))
    engine = Model(replace(spec, gives_way=False)).engine
    default = best = passes_of(engine)
    knobs, gains = list(_knobs(spec)), {}
    with progress_bar("Tuning", len(knobs) + 2, shown=spec.options.progress) as advance:
        for phase, name, values in knobs:
            rivals = [_changed(best, **{name: value}) for value in values]
            if rivals := [rival for rival in rivals if _differs(rival, best)]:
                best = _winner(best, rivals, phase)
            advance(1)
        for phase in DECODE, PREFILL:
            names = [name for of, name, _ in knobs if of == phase]
            untuned = {name: getattr(spec.tuning, name) for name in names}
            samples = _compare([default, best], phase)
            before, after = np.median(samples, axis=1).tolist()
            is_changed = best.engine.tuning != replace(best.engine.tuning, **untuned)
            if not is_changed or after <= before or _gain(samples[1], samples[0]) < MIN_GAIN:
                best, after = _changed(best, **untuned), before
            gains[phase] = Rates(before, after)
            advance(1)
    tuning_file.store(
        spec.workload, None if best.engine.tuning == spec.tuning else best.engine.tuning
    )
    return Tuned(spec.tuning, best.engine.tuning, gains)


def _knobs(spec: ModelSpec) -> Iterator[tuple[Phase, str, list[Any]]]:
    cores, most = cpus.cores(), usable_cpus()
    counts = {1, cores.n_performance // 2, *cores}
    threads = sorted({min(max(count, 1), most) for count in counts})
    yield DECODE, "decode_threads", threads
    yield DECODE, "streams", [1, 2, 4, 6]
    yield DECODE, "prefetch_bytes", [0, 512, 2048, 4096]
    yield PREFILL, "prefill_threads", threads
    # A quantised cell has two sums, so its best tile may be half as large.
    n_sums = spec.target.n_accumulators
    sizes = [n_sums // 2 if FORMATS[spec.main_format].is_quantized else 0, n_sums * 2 // 3]
    tiles = [(n, size // n) for size in (*sizes, n_sums) for n in (1, 2, 3, 4) if size % n == 0]
    yield PREFILL, "tile", [(n, t) for n, t in tiles if max(n, 2) <= t <= 12]


def _changed(candidate: Passes, **changes: Any) -> Passes:
    engine = candidate.engine
    return passes_of(engine.retuned(replace(engine.tuning, **changes)), like=candidate)


def _differs(a: Passes, b: Passes) -> bool:
    """A setting may only spell out what the rules chose. It would then win or lose by noise."""
    first, second = a.engine, b.engine
    threads = [
        (each.tuning.decode_threads, each.tuning.prefill_threads) for each in (first, second)
    ]
    return first.kernels != second.kernels or threads[0] != threads[1]


def _compare(candidates: list[Passes], phase: Phase) -> list[list[float]]:
    rates = rates_of(candidates, phase, COMPARISON_SECONDS, others := OtherWork())
    if others.is_busy:
        raise SimdrtError(
            "the machine is busy: other programs are using its cores, so nothing was tuned. "
            "Close them, and run this again"
        )
    return rates


def _gain(rates: Sequence[float], over: Sequence[float]) -> float:
    gain = gain_of(rates, over)
    return gain.ratio if gain.is_clear else 1


def _winner(holder: Passes, rivals: list[Passes], phase: Phase) -> Passes:
    held, *others = _compare([holder, *rivals], phase)
    gains = [_gain(rates, held) for rates in others]
    return rivals[np.argmax(gains)] if max(gains) >= MIN_GAIN else holder
