"""Runs a model with a stopwatch around every task, and adds the laps up by step and kernel."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Unpack

import numpy as np

from simdrt.checkpoints.sources import DEFAULT_MODEL
from simdrt.checks import spelled_out
from simdrt.codegen.targets import Target
from simdrt.engine.encoder_engine import count_tokens, in_passes
from simdrt.engine.engine import Engine, Feed
from simdrt.generation.options import Options
from simdrt.generation.sampler import Sampler
from simdrt.kernels.buffers import FEW_ROWS, PASS_ROWS
from simdrt.lab.listings import legend, listings_of
from simdrt.lab.models import AnyModel, changes_of, for_timing, fusions_off, spec_of
from simdrt.lab.probes import Watched
from simdrt.lab.reports import COLOURS, Report, Table, figure
from simdrt.lab.timing import OtherWork
from simdrt.lab.traffic import FLOAT, bytes_moved, flops_of
from simdrt.lab.workloads import PREFILL, Phase, Work, random_texts, random_tokens, work_of
from simdrt.model.loading import Loading, PathLike
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Plan
from simdrt.system import cpus, libc
from simdrt.system.files import atomic_output

N_RUNS = 3  # of each phase, for the spread
MAX_TRACED_PASSES = 16  # of each phase, which keeps a trace to a few megabytes
TOKENS_PER_COUNT = 128
SAMPLING = "sampling", "sample"


@dataclass(frozen=True, kw_only=True)
class KernelTime:
    """One kernel in one kind of step, over all the layers and tokens of a phase."""

    phase: Phase
    step: str
    kernel: str
    seconds: float  # of the wall clock, waiting included: the mean of the samples
    samples: list[float]
    share: float  # of the phase's wall time
    gbps: float
    gflops: float  # of matrices and of attention, where a multiply and an add are two
    waiting_seconds: float  # for which the mean thread had no chunk


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile(Report):
    model: str
    cpu: str
    n_threads: int
    n_prefill_threads: int
    no_fuse: list[str]
    changes: list[str]  # a user's code that ran in it
    n_tokens: dict[Phase, int]
    wall_seconds: dict[Phase, float]
    rows: list[KernelTime]
    is_busy: bool = False
    _events: list[dict[str, Any]]  # as a trace has them
    _kernels: list[Kernel]
    _target: Target

    @property
    def _subject(self) -> str:
        return self.model + "".join(
            f" ({each})" for each in fusions_off(self.no_fuse) + self.changes
        )

    def _tables(self) -> list[Table]:
        tables = []
        for phase, wall in self.wall_seconds.items():
            rows = [["step", "kernel", "ms", "share", "GB/s", "waiting"]]
            for row in self._rows_of(phase):
                waiting = f"{row.waiting_seconds / row.seconds:.0%}" if row.waiting_seconds else ""
                figures = figure(row.seconds * 1e3), f"{row.share:.1%}", f"{row.gbps:.1f}", waiting
                rows.append([row.step, row.kernel, *figures])
            count, total = self.n_tokens[phase], sum(row.share for row in self._rows_of(phase))
            title = f"{self._subject}, {phase}: {count} tokens in {figure(wall * 1e3)} ms"
            note = f"The rows add up to {total:.1%} of the wall time; the rest is Python."
            notes = [note, *legend(self._kernels) * (phase == list(self.wall_seconds)[-1])]
            tables.append(Table(f"{title}, {figure(count / wall)} tokens/s", rows, notes, (0, 1)))
        return tables

    def plot(self) -> Any:
        heights = [len(self._rows_of(phase)) + 1 for phase in self.wall_seconds]
        title = f"{self._subject} on {self.cpu}: means, with the fastest and slowest run"
        plot = self._figure(10, 1.2 + 0.3 * sum(heights), title)
        panels = plot.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, phase in zip(panels, self.wall_seconds, strict=True):
            rows, unit = self._rows_of(phase), 1e6 / self.n_tokens[phase]
            places, waiting = range(len(rows)), [row.waiting_seconds * unit for row in rows]
            working = [(row.seconds - row.waiting_seconds) * unit for row in rows]
            errors = [[abs(end(r.samples) - r.seconds) * unit for r in rows] for end in (min, max)]
            axes.barh(places, working, color=COLOURS[0], label="working")
            axes.barh(places, waiting, left=working, xerr=errors, color=COLOURS[1], label="waiting")
            axes.set_yticks(places, [f"{r.step} ({r.kernel.partition('[')[0]})" for r in rows])
            axes.set(title=phase.capitalize(), xlabel="µs a token", ylim=(len(rows) - 0.5, -0.5))
        panels[0].legend()
        return plot

    def save_trace(self, path: PathLike) -> None:
        """Each phase's first passes, in Chrome's JSON format, which Perfetto opens."""
        origin = min(each["ts"] for each in self._events)
        events = [each | {"ts": round(each["ts"] - origin, 3)} for each in self._events]
        for thread in sorted({each["tid"] for each in events}):
            names = {"name": "thread_name", "args": {"name": f"thread {thread - 1}"}}
            events.append({"ph": "M", "pid": 1, "tid": thread, **names})
        with atomic_output(Path(path)) as scratch:
            scratch.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))

    def assembly(self, kernel: str, *, whole: bool = False) -> str:
        """The inner loops, or the `whole` code, of the kernels whose names start with `kernel`."""
        return listings_of(kernel, self._kernels, self._target, whole)

    def _rows_of(self, phase: Phase) -> list[KernelTime]:
        return [row for row in self.rows if row.phase == phase]


class _Pass(NamedTuple):
    watched: Watched
    laps: np.ndarray
    n_positions: int
    seconds: float
    sampling_seconds: float = 0  # 0 if there was none


@dataclass
class _Tally:
    seconds: np.ndarray = field(default_factory=lambda: np.zeros(N_RUNS))
    waiting: float = 0
    n_bytes: int = 0
    flops: int = 0

    def row(self, phase: Phase, step: str, kernel: str, wall_seconds: float) -> KernelTime:
        seconds, nanoseconds = float(self.seconds.mean()), float(self.seconds.sum()) * 1e9 or 1
        return KernelTime(
            phase=phase,
            step=step,
            kernel=kernel,
            seconds=seconds,
            samples=self.seconds.tolist(),
            share=seconds / wall_seconds,
            gbps=self.n_bytes / nanoseconds,
            gflops=self.flops / nanoseconds,
            waiting_seconds=float(self.waiting) / N_RUNS,
        )


class _Recorder:
    """Runs passes on an engine of its own, whose plans are watched."""

    def __init__(self, engine: Any, depth: int = 0) -> None:
        self.engine = engine = engine.retuned(tuning := engine.tuning)
        self._watched, self._depth = dict[Plan, Watched](), depth
        for max_rows, plan in engine.plans.items():
            n_threads = tuning.decode_threads if max_rows == 1 else tuning.prefill_threads
            watched = Watched(plan, n_threads, engine.target)
            engine.plans[max_rows], self._watched[watched.plan] = watched.plan, watched
        if isinstance(engine, Engine):
            self.cache, greedy = engine.new_cache(), Options(temperature=0)
            self._sampler = Sampler(greedy, engine.config.vocab_size, engine.target, engine.team)
            if depth:
                engine.feed(self.cache, random_tokens(depth, engine.config.vocab_size))
                self.cache.snapshot(depth)

    def passes(self, phase: Phase, n_tokens: int) -> Iterator[list[_Pass]]:
        """Warms up, and runs them in groups of one plan and one number of rows."""
        config = self.engine.config
        if not isinstance(self.engine, Engine):
            batches = list(in_passes(random_texts(n_tokens, config)))
            self.engine.run_pass(batches[0])
            yield from ([self._timed(batch, count_tokens(batch), 0)] for batch in batches)
            return
        tokens = random_tokens(self._depth + n_tokens, config.vocab_size)[self._depth :]
        self.cache.truncate(self._depth)
        self.feed(tokens[: FEW_ROWS + 1 if phase == PREFILL else 1], is_sampled=True)
        self.cache.truncate(self._depth)
        size = PASS_ROWS if phase == PREFILL else TOKENS_PER_COUNT
        for first in range(0, n_tokens, size):
            some = tokens[first : first + size]
            if phase == PREFILL:
                yield [self.feed(some, is_sampled=first + size >= n_tokens)]
            else:  # counting is slow, and would let the team fall asleep between tokens
                yield [self.feed([token], is_sampled=True) for token in some]

    def feed(self, tokens: list[int], is_sampled: bool) -> _Pass:
        feeds, n_earlier = [Feed(self.cache, tokens, int(is_sampled))], len(self.cache.tokens)
        return self._timed(feeds, len(tokens), n_earlier, is_sampled)

    def _timed(
        self, batch: list[Any], n_rows: int, n_earlier: int, is_sampled: bool = False
    ) -> _Pass:
        watched = self._watched[self.engine.plan_for(n_rows)]
        watched.reset()
        start = perf_counter()
        rows = self.engine.run_pass(batch)
        middle = perf_counter()
        if is_sampled:
            self._sampler.choose(rows[0], self.cache.tokens)
        stop, laps = perf_counter(), watched.copy_of_laps()
        return _Pass(watched, laps, n_earlier + n_rows, stop - start, (stop - middle) * is_sampled)


def _count(tallies: dict[tuple[str, str], _Tally], passes: list[_Pass], run: int) -> None:
    """The spans in the plan's tasks must still be those of these passes."""
    watched = passes[0].watched
    busy, waiting = np.sum([watched.seconds(each.laps) for each in passes], axis=0)
    n_positions = sum(each.n_positions for each in passes) // len(passes)
    for index, task in enumerate(watched.tasks):
        tally = tallies[watched.names[index]]
        tally.seconds[run] += busy[index] + waiting[index]
        tally.waiting += waiting[index]
        tally.n_bytes += len(passes) * bytes_moved(task, n_positions)
        tally.flops += len(passes) * flops_of(task, n_positions)


def _events(phase: Phase, done: _Pass) -> Iterator[dict[str, Any]]:
    tick_us = 1e6 / libc.ticks_per_second()
    for task, thread in np.argwhere(done.laps["stop"]).tolist():
        lap, (step, kernel) = done.laps[task, thread], done.watched.names[task]
        times = {
            "ts": lap["start"] * tick_us,
            "dur": round((lap["stop"] - lap["start"]) * tick_us, 3),
        }
        names = {"name": f"{step} ({kernel.partition('[')[0]})", "args": {"kernel": kernel}}
        yield {"ph": "X", "pid": 1, "tid": thread + 1, "cat": phase, **names, **times}


@spelled_out
def profile(
    model: AnyModel = DEFAULT_MODEL,
    *,
    prompt_tokens: int | None = None,
    max_tokens: int | None = None,
    depth: int = 0,
    **options: Unpack[Loading],
) -> Profile:
    """Where the time goes, kernel by kernel: of reading, and unless it encodes, of decoding."""
    spec = spec_of(model, options)
    work = work_of(spec, locals())
    return record(for_timing(model, spec), work)


def record(model: Any, work: Work, after_run: Callable[[], object] = lambda: None) -> Profile:
    engine, others, recorder = model.engine, OtherWork(), _Recorder(model.engine, work.depth)
    rows, events, walls = list[KernelTime](), [], dict.fromkeys(work.n_tokens, 0.0)
    for phase, n_tokens in work.n_tokens.items():
        tallies, traced = defaultdict[tuple[str, str], _Tally](_Tally), list[_Pass]()
        with others.watch(max(engine.tuning.decode_threads, engine.tuning.prefill_threads)):
            for run in range(N_RUNS):
                traced.clear()
                for passes in recorder.passes(phase, n_tokens):
                    _count(tallies, passes, run)
                    for each in (each for each in passes if each.sampling_seconds):
                        tallies[SAMPLING].seconds[run] += each.sampling_seconds
                        tallies[SAMPLING].n_bytes += engine.config.vocab_size * FLOAT
                    walls[phase] += sum(each.seconds for each in passes) / N_RUNS
                    traced += passes[: MAX_TRACED_PASSES - len(traced)]
                after_run()
        events += [event for each in traced for event in _events(phase, each)]
        rows += [tally.row(phase, *names, walls[phase]) for names, tally in tallies.items()]
    return Profile(
        model=model.spec.name,
        changes=changes_of(model),
        cpu=cpus.cpu_name(),
        n_threads=engine.team.n_threads,
        n_prefill_threads=engine.tuning.prefill_threads,
        no_fuse=sorted(engine.no_fuse),
        n_tokens=work.n_tokens,
        wall_seconds=walls,
        rows=rows,
        is_busy=others.is_busy,
        _events=events,
        _kernels=engine.kernels,
        _target=engine.target,
    )
