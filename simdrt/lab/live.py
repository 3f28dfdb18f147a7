"""Measures a model that others are using: one token's timeline, and a race against fewer fusions.

Making a measurement compiles, and may be done in any thread. Its `slices` are for the thread that
runs the model, which serves the others between them. It runs on engines of its own, which share
only the weights and the pool of KV pages.
"""

import copy
import itertools
import statistics
from collections.abc import Callable, Collection, Generator, Mapping
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from simdrt.engine.engine import Engine
from simdrt.graph.fusion import KINDS
from simdrt.graph.operations import Node, Normalize, Project, lower
from simdrt.kernels.rows import PAGE
from simdrt.lab import probes, timing
from simdrt.lab.models import steps_of
from simdrt.lab.timing import Gain, OtherWork, Sample, Side, short_turn
from simdrt.lab.traffic import bytes_moved
from simdrt.lab.workloads import random_tokens
from simdrt.runtime import linker
from simdrt.system import libc

Result = TypeVar("Result")
Slices = Generator[None, None, Result]  # each takes two passes, or a few milliseconds

# Someone is waiting for these. A slow model takes longer, for the fewest rounds that mean anything.
CONTEXT_SECONDS, TIMELINE_SECONDS, RACE_SECONDS = 0.3, 0.7, 4.0

# The timed token ends the first page, or comes as far as CONTEXT_SECONDS allow.
MAX_POSITION = PAGE - 1
N_TOKENS = 16  # that are timed in turn, so that a mixture does not keep its experts in a cache

MAX_READ_BYTES = 2**29  # far more than a CPU's caches hold, so a longer read would be no slower
SIGMAS = 3  # a race is run again and again, and at the usual 2, one in 20 would mislead

BEFORE_LAYERS, AFTER_LAYERS = "embedding", "classifier"


class TimedStep(NamedTuple):
    """Times are in microseconds from the token's start."""

    name: str
    kind: str  # as a fusion's pattern calls it, or "other"
    part: str  # of the model: "layer 0" and so on
    start: float
    stop: float
    n_bytes: int
    threads: list[tuple[float, float] | None]  # from its first chunk to its last, if it had any


class Timeline(NamedTuple):
    steps: list[TimedStep]  # of the token whose time was the median
    samples_us: list[float]
    position: int
    read_gbps: float  # of the fastest plain read of the weights, in turns with the tokens
    steps_saved: dict[str, int]  # by each fusion that the model uses
    is_busy: bool


class Runner(NamedTuple):
    n_steps: int
    samples_us: list[float]  # the two runners' nth samples were taken together


class Race(NamedTuple):
    fused: Runner
    unfused: Runner
    gain: Gain
    verdict: str
    has_same_bits: bool
    is_busy: bool


class _Decoder:
    """Decodes at one position again and again, on any engine of one model."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._cache, self.position = engine, engine.new_cache(), 0
        self._tokens = itertools.cycle(random_tokens(N_TOKENS, engine.config.vocab_size))

    def fill_context(self) -> Slices[None]:
        deadline = perf_counter() + CONTEXT_SECONDS
        for token in itertools.islice(self._tokens, self._engine.config.context_length - 1):
            self._engine.step(self._cache, token)
            self.position += 1
            yield
            if self.position == MAX_POSITION or perf_counter() > deadline:
                break
        self._cache.snapshot(self.position)

    def logits(self, engine: Engine) -> np.ndarray:
        self._cache.truncate(self.position)
        return engine.step(self._cache, 0)

    def seconds(self, engine: Engine, count: int) -> float:
        total = 0.0
        for token in itertools.islice(self._tokens, count):
            self._cache.truncate(self.position)
            total += timing.seconds_of(partial(engine.step, self._cache, token))
        return total


def timeline(served: Engine, no_fuse: Collection[str]) -> Slices[Timeline]:
    """With these fusions off, besides any that are already."""
    engine, saved = _for_one_row(served, no_fuse), steps_saved(served)
    memory = engine.weights.memory[: min(engine.bytes_per_token, MAX_READ_BYTES)]
    team, target, labels = engine.team, engine.target, _labels(engine)
    reads = probes.read_tasks(memory, team.n_threads)
    linker.load_kernels([probes.stopwatch, *(task.kernel for task in reads)], target)
    watched = probes.Watched(engine.plans[1], team.n_threads, target)
    engine.plans[1] = watched.plan

    def slices() -> Slices[Timeline]:
        decoder, others, passes = _Decoder(engine), OtherWork(), list[np.ndarray]()

        def token() -> float:
            for _ in range(2):  # the first wakes the team
                watched.reset()
                decoder.seconds(engine, 1)
            passes.append(laps := watched.copy_of_laps())
            return float(np.ptp(watched.bounds(laps))) * 1e6 / libc.ticks_per_second()

        with others.watch(team.n_threads):
            yield from decoder.fill_context()
            sides = [token]
            for task in reads:
                sides.append(probes.rate_of(team, target, task, memory.nbytes))
                yield
            turns = _take_turns(dict(enumerate(sides)), probes.N_TRIAL_ROUNDS, TIMELINE_SECONDS)
            samples, *rates = (yield from turns).values()
        laps = passes[samples.index(statistics.median_low(samples))]
        steps = _timed_steps(watched, laps, labels, decoder.position + 1)
        read_gbps = max(map(max, rates))  # a median that stalls have slowed is no limit to a step
        return Timeline(steps, samples, decoder.position, read_gbps, saved, others.is_busy)

    return slices()


def race(served: Engine, no_fuse: Collection[str]) -> Slices[Race]:
    """The model as it is served, against the same with these fusions off."""
    if steps_of(served, {*served.no_fuse, *no_fuse}) == steps_of(served, served.no_fuse):
        used = ", ".join(steps_saved(served)) or "none"
        raise ValueError(f"no_fuse must name a fusion that this model uses: {used}")
    engines = _for_one_row(served, ()), _for_one_row(served, no_fuse)

    def slices() -> Slices[Race]:
        decoder, others, sides = _Decoder(engines[0]), OtherWork(), {}
        with others.watch(served.tuning.decode_threads):
            yield from decoder.fill_context()
            has_same_bits = len({decoder.logits(engine).tobytes() for engine in engines}) == 1
            for engine in engines:
                yield
                sides[engine] = short_turn(partial(decoder.seconds, engine))
            samples = yield from _take_turns(sides, timing.FEWEST_FOR_95, RACE_SECONDS)
        fused, unfused = (Runner(len(each.plans[1].steps), samples[each]) for each in engines)
        gain, is_busy = timing.gain_of(unfused.samples_us, fused.samples_us, SIGMAS), others.is_busy
        return Race(fused, unfused, gain, gain.verdict(is_busy), has_same_bits, is_busy)

    return slices()


def steps_saved(engine: Engine) -> dict[str, int]:
    """By each fusion that changes a token's pass, while the others stay as they are."""
    fused = steps_of(engine, engine.no_fuse)
    without = {each.name: steps_of(engine, {each.name, *engine.no_fuse}) for each in engine.fusions}
    return {name: len(steps) - len(fused) for name, steps in without.items() if steps != fused}


def _for_one_row(served: Engine, no_fuse: Collection[str]) -> Engine:
    """The other plans would take more compiling, and far more memory."""
    engine = copy.copy(served)
    engine.plan_sizes = (1,)
    return engine.retuned(served.tuning, {*served.no_fuse, *no_fuse})


def _take_turns(
    sides: Mapping[Side, Callable[[], Sample]], n_rounds: int, seconds: float
) -> Slices[dict[Side, list[Sample]]]:
    samples: dict[Side, list[Sample]] = {side: [] for side in sides}
    for side in itertools.chain.from_iterable(timing.rounds(sides, n_rounds, seconds)):
        yield
        samples[side].append(sides[side]())
    return samples


def _labels(engine: Engine) -> list[tuple[str, str]]:
    """Each step's kind and part. One that uses no weights is in the part of the one before."""
    nodes, _ = engine.operations(engine.no_fuse)
    layers = list(map(_layer_of, nodes))
    last = max((place for place, layer in enumerate(layers) if layer), default=-1)
    kinds, labels, part = {kind: word for word, kind in KINDS.items()}, [], BEFORE_LAYERS
    for place, (node, steps) in enumerate(lower(nodes, engine.frame(1))):
        is_past_layers = place > last and isinstance(node, Project | Normalize)
        part = AFTER_LAYERS if is_past_layers else layers[place] or part
        labels += [(kinds.get(type(node), "other"), part)] * len(steps)
    return labels


def _layer_of(node: Node) -> str | None:
    """A layer's weights have its index before their names."""
    weight = node.outputs[0].matrix if isinstance(node, Project) else getattr(node, "gain", "")
    index = weight.partition(".")[0]
    return f"layer {index}" if index.isdecimal() else None


def _timed_steps(
    watched: probes.Watched, laps: np.ndarray, labels: list[tuple[str, str]], n_positions: int
) -> list[TimedStep]:
    bounds, firsts, tick_us = watched.bounds(laps), watched.firsts, 1e6 / libc.ticks_per_second()

    def in_us(ticks: np.ndarray) -> Any:
        return ((ticks - bounds[0]) * tick_us).round(3).tolist()

    # A thread that had no part in a task left zeros there.
    starts = in_us(np.minimum.reduceat(np.where(laps["start"], laps["start"], bounds[-1]), firsts))
    stops, ends = in_us(np.maximum.reduceat(laps["stop"], firsts)), in_us(bounds)
    sizes = np.add.reduceat([bytes_moved(task, n_positions) for task in watched.tasks], firsts)
    steps = []
    for at, (step, label) in enumerate(zip(watched.plan.steps, labels, strict=True)):
        spans = [(a, b) if a <= b else None for a, b in zip(starts[at], stops[at], strict=True)]
        steps.append(TimedStep(step.name, *label, ends[at], ends[at + 1], int(sizes[at]), spans))
    return steps
