"""Runs a model with a stopwatch around every task, and adds the laps up by step and kernel."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np

from simdrt.generation.options import Options
from simdrt.generation.sampler import Sampler
from simdrt.kernels.launch import FEW_ROWS, MAX_ROWS
from simdrt.lab.busy import OtherWork
from simdrt.lab.lessons.profile_report import Event, KernelTime, Profile
from simdrt.lab.lessons.stopwatch import Lap, timed
from simdrt.lab.lessons.traffic import FLOAT, bytes_moved
from simdrt.lab.work import DECODE, PREFILL, Phase, Work, random_tokens
from simdrt.runtime.plan import Plan, Step
from simdrt.system import cpus, libc
from simdrt.transformer.engine import Engine, Feed

N_RUNS = 3  # of each phase, for the spread
MAX_TRACED_PASSES = 16  # of each phase, which keeps a trace to a few megabytes
TOKENS_PER_COUNT = 128
SAMPLING = "sampling", "sample"


class _Watched:
    """A copy of a plan, whose tasks leave laps."""

    def __init__(self, plan: Plan, n_threads: int, engine: Engine) -> None:
        listed = [(i, t) for i, step in enumerate(plan.steps) for t in (*step.setup, *step.tasks)]
        self.tasks, self.step_of = [task for _, task in listed], np.array([i for i, _ in listed])
        self.names = [(plan.steps[i].name, str(task.kernel)) for i, task in listed]
        self.laps = np.zeros((len(listed), n_threads), Lap.dtype)
        laps, target = iter(self.laps), engine.target

        def watched(step: Step) -> Step:
            setup = [timed(task, next(laps), target) for task in step.setup]
            return Step(step.name, [timed(task, next(laps), target) for task in step.tasks], setup)

        self.plan = Plan([watched(step) for step in plan.steps], target)

    def seconds(self, laps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a pass's laps, for each task: a thread's mean time at work, and its time waiting.

        A step lasts from the end of the one before it. Its waiting is put down to its last task.
        """
        busy, starts = laps["busy"].mean(axis=1), laps["start"]
        firsts = np.flatnonzero(np.diff(self.step_of, prepend=-1))
        ends = np.maximum.reduceat(laps["stop"].max(axis=1), firsts)
        lengths, waiting = np.diff(ends, prepend=starts[starts > 0].min()), np.zeros(len(busy))
        waiting[[*firsts[1:] - 1, -1]] = lengths - np.add.reduceat(busy, firsts)
        return busy / libc.ticks_per_second(), waiting / libc.ticks_per_second()


class _Pass(NamedTuple):
    watched: _Watched
    laps: np.ndarray
    n_positions: int
    seconds: float
    sampling_seconds: float  # 0 if there was none


@dataclass
class _Tally:
    seconds: np.ndarray = field(default_factory=lambda: np.zeros(N_RUNS))
    waiting: float = 0
    n_bytes: int = 0


class _Recorder:
    def __init__(self, engine: Engine) -> None:
        self._engine, tuning = engine.retuned(engine.tuning), engine.tuning
        self._watched: dict[Plan, _Watched] = {}
        for max_rows, plan in self._engine.plans.items():
            n_threads = tuning.decode_threads if max_rows == 1 else tuning.prefill_threads
            watched = _Watched(plan, n_threads, engine)
            self._engine.plans[max_rows], self._watched[watched.plan] = watched.plan, watched
        greedy, vocab_size = Options(temperature=0), engine.config.vocab_size
        self._sampler = Sampler(greedy, vocab_size, engine.target, self._engine.team)
        self.cache, self.events = engine.new_cache(), list[Event]()
        self.tallies: dict[tuple[Phase, str, str], _Tally] = defaultdict(_Tally)
        self.wall_seconds: dict[Phase, float] = defaultdict(float)

    def run(self, phase: Phase, tokens: list[int], run: int) -> None:
        if phase == DECODE:
            # Counting is slow, and would let the team fall asleep between tokens.
            for first in range(0, len(tokens), TOKENS_PER_COUNT):
                passes = [self.timed([token], True) for token in tokens[first:][:TOKENS_PER_COUNT]]
                self._count(phase, passes, run, is_traced=first == 0)
            return
        for first in range(0, len(tokens), MAX_ROWS):
            done = self.timed(tokens[first:][:MAX_ROWS], first + MAX_ROWS >= len(tokens))
            self._count(phase, [done], run, is_traced=first < MAX_TRACED_PASSES * MAX_ROWS)

    def timed(self, tokens: list[int], is_sampled: bool) -> _Pass:
        watched = self._watched[self._engine.plan_for(len(tokens))]
        words = watched.laps.view(np.int64)
        words.fill(0)
        start = perf_counter()
        rows = self._engine.run_pass([Feed(self.cache, tokens, n_wanted=int(is_sampled))])
        middle = perf_counter()
        if is_sampled:
            self._sampler.choose(rows[0], self.cache.tokens)
        stop, laps = perf_counter(), words.copy().view(Lap.dtype)
        return _Pass(
            watched, laps, len(self.cache.tokens), stop - start, (stop - middle) * is_sampled
        )

    def _count(self, phase: Phase, passes: list[_Pass], run: int, is_traced: bool) -> None:
        """The passes are of one plan and one number of rows."""
        watched = passes[0].watched
        busy, waiting = np.sum([watched.seconds(each.laps) for each in passes], axis=0)
        n_positions = sum(each.n_positions for each in passes) // len(passes)
        for index, task in enumerate(watched.tasks):
            tally = self.tallies[phase, *watched.names[index]]
            tally.seconds[run] += busy[index] + waiting[index]
            tally.waiting += waiting[index]
            tally.n_bytes += len(passes) * bytes_moved(task, n_positions)
        sampling = self.tallies[phase, *SAMPLING]
        sampling.seconds[run] += sum(each.sampling_seconds for each in passes)
        n_sampled = sum(each.sampling_seconds > 0 for each in passes)
        sampling.n_bytes += n_sampled * self._engine.config.vocab_size * FLOAT
        self.wall_seconds[phase] += sum(each.seconds for each in passes) / N_RUNS
        for each in passes[: MAX_TRACED_PASSES if is_traced and run == N_RUNS - 1 else 0]:
            self.events += _events(phase, each)


def _events(phase: Phase, done: _Pass) -> Iterator[Event]:
    tick = 1 / libc.ticks_per_second()
    for task, thread in zip(*np.nonzero(done.laps["stop"]), strict=True):
        lap, (step, kernel) = done.laps[task, thread], done.watched.names[task]
        yield Event(phase, step, kernel, int(thread), lap["start"] * tick, lap["stop"] * tick)


def record(name: str, engine: Engine, work: Work) -> Profile:
    recorder = _Recorder(engine)
    tokens = random_tokens(work.depth + max(work.n_tokens.values()), engine.config.vocab_size)
    if work.depth:
        engine.feed(recorder.cache, tokens[: work.depth])
        recorder.cache.snapshot(work.depth)
    others = OtherWork(max(engine.tuning.decode_threads, engine.tuning.prefill_threads))
    with others.watch():
        for phase, count in work.n_tokens.items():
            n_warm_up = min(count, FEW_ROWS + 1) if phase == PREFILL else 1
            for run in range(N_RUNS):
                recorder.cache.truncate(work.depth)
                recorder.timed(tokens[work.depth :][:n_warm_up], True)
                recorder.cache.truncate(work.depth)
                recorder.run(phase, tokens[work.depth :][:count], run)
    rows = [
        KernelTime(
            phase=phase,
            step=step,
            kernel=kernel,
            seconds=(seconds := float(tally.seconds.mean())),
            samples=tally.seconds.tolist(),
            share=seconds / recorder.wall_seconds[phase],
            gbps=tally.n_bytes / N_RUNS / seconds / 1e9 if seconds else 0.0,
            waiting_seconds=float(tally.waiting) / N_RUNS,
        )
        for (phase, step, kernel), tally in recorder.tallies.items()
    ]
    return Profile(
        model=name,
        cpu=cpus.cpu_name(),
        n_threads=engine.team.n_threads,
        n_prefill_threads=engine.tuning.prefill_threads,
        n_tokens=work.n_tokens,
        wall_seconds=dict(recorder.wall_seconds),
        rows=rows,
        is_busy=others.is_busy,
        _events=recorder.events,
        _kernels=engine.kernels,
        _target=engine.target,
    )
