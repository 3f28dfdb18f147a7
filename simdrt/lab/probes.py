"""Kernels that only measure: a plain read, plain arithmetic, an empty step and a stopwatch."""

import itertools
import statistics
from collections.abc import Callable

import numpy as np

from simdrt import codegen, simd
from simdrt.codegen.targets import Target
from simdrt.kernels.tiling import CHUNK_BYTES
from simdrt.lab.timing import short_turn, steps_timer, take_turns
from simdrt.runtime import linker
from simdrt.runtime.plan import Plan, Step, Task
from simdrt.runtime.protocol import WORDS_PER_LINE, now, share
from simdrt.runtime.team import Team
from simdrt.simd import BYTE, F32, I32, I64, WIDTH, Struct, array, pointer, scalar
from simdrt.system import libc

STREAMS, PREFETCH_BYTES = (1, 2, 4, 8), (0, 2048)  # which of them is best depends on the CPU
READ_UNIT = max(STREAMS) * WIDTH * 4  # a multiple of this many bytes is read whole
N_TRIAL_ROUNDS = 5  # to choose among the ways to reach a limit
N_TURNS = 20_000  # of the arithmetic's loop, in a chunk: about a tenth of a millisecond
MAX_SPINS = 1000  # tens of microseconds; a thread that is later than that has no core

Rate = Callable[[], float]  # a short turn, which gives billions a second


class ReadArgs(Struct):
    words = pointer(I32)
    stream_lines = scalar(I64)  # cache lines in each stream
    ahead = scalar(I64)  # in words
    sums = pointer(I32)  # one for each chunk, or LLVM would drop the loads


@simd.kernel
def read(
    args: ReadArgs, chunk: int, n_chunks: int, thread: int, *, n_streams: int, prefetches: bool
) -> None:
    """Reads memory and does next to nothing else: the limit for any matvec."""
    streams = simd.along_n(args.words, n_streams, args.stream_lines * WIDTH)
    sums, ahead = simd.to_int(simd.zeros(n_streams, 1)), args.ahead
    for line in range(*share(args.stream_lines, chunk, n_chunks)):
        if prefetches:
            simd.prefetch(streams, line * WIDTH + ahead)
        sums += simd.load(streams, line * WIDTH)
    args.sums[chunk] = simd.reduce_add(sums)


def read_task(words: np.ndarray, n_streams: int, prefetch_bytes: int, sums: np.ndarray) -> Task:
    """Reads as many of the words as make equal streams of whole cache lines."""
    args = ReadArgs(
        words=words,
        stream_lines=len(words) // WIDTH // n_streams,
        ahead=prefetch_bytes // words.itemsize,
        sums=sums,
    )
    return Task(read[n_streams, prefetch_bytes > 0], args, len(sums))


def read_tasks(memory: np.ndarray, n_threads: int) -> list[Task]:
    """Each way to read it all. Chunks are large, since every new one starts its streams cold."""
    n_each = min(max(1, memory.nbytes // (16 * CHUNK_BYTES * n_threads)), 16)
    words, sums = memory.view(np.int32), np.zeros(n_each * n_threads, np.int32)
    ways = itertools.product(STREAMS, PREFETCH_BYTES)
    return [read_task(words, n, ahead, sums) for n, ahead in ways]


def read_rate(team: Team, target: Target, memory: np.ndarray, progress: bool) -> Rate:
    """GB/s."""
    tasks = [(task, memory.nbytes) for task in read_tasks(memory, team.n_threads)]
    return _fastest(team, target, tasks, progress)


def rate_of(team: Team, target: Target, task: Task, amount: int) -> Rate:
    """Of a task that does this amount of work."""
    turn = short_turn(steps_timer(team.run, [Step("", [task])], target))
    return lambda: amount / turn() / 1e3


def _fastest(team: Team, target: Target, tasks: list[tuple[Task, int]], progress: bool) -> Rate:
    """Each task has its amount of work."""
    linker.load_kernels([task.kernel for task, _ in tasks], target, progress=progress)
    ways = [rate_of(team, target, *each) for each in tasks]
    rates = take_turns({rate: rate for rate in ways}, N_TRIAL_ROUNDS)
    return max(rates, key=lambda rate: statistics.median(rates[rate]))


class ProductArgs(Struct):
    values = pointer(F32)  # a vector for each sum
    n_turns = scalar(I64)  # in all the chunks
    sums = pointer(F32)  # as many for each chunk


@simd.kernel
def products(
    args: ProductArgs, chunk: int, n_chunks: int, thread: int, *, n: int, of_bytes: bool
) -> None:
    """Touches no memory, and so runs as fast as the CPU can issue multiplies.

    Each sum is its own next input, or LLVM would compute it once. There are enough to hide that.
    """
    sums, factor = simd.load(simd.along_n(args.values, n), 0), simd.load(args.values, 0)
    for _ in range(*share(args.n_turns, chunk, n_chunks)):
        if of_bytes:  # with weights of 4 bits, which no target multiplies more slowly than others
            totals = simd.as_int(sums)
            sums = simd.as_float(simd.dot_add(4, totals, simd.as_int(factor), totals))
        else:
            sums = simd.fma(sums, factor, factor)
    simd.store(simd.along_n(args.sums + chunk * n * WIDTH, n), 0, sums)


def product_task(n_sums: int, n_chunks: int, of_bytes: bool) -> tuple[Task, int]:
    """With its FLOP. A lane of bytes has four products."""
    values = np.full(n_sums * WIDTH, 0.5, np.float32)
    args = ProductArgs(values=values, n_turns=n_chunks * N_TURNS, sums=np.tile(values, n_chunks))
    flops = 2 * n_chunks * N_TURNS * len(values) * (4 if of_bytes else 1)
    return Task(products[n_sums, of_bytes], args, n_chunks), flops


def product_rate(team: Team, target: Target, of_bytes: bool, progress: bool) -> Rate:
    """GFLOP/s. Some targets need registers beside the sums."""
    counts = target.n_accumulators * 2 // 3, target.n_accumulators
    tasks = [product_task(n_sums, 8 * team.n_threads, of_bytes) for n_sums in counts]
    return _fastest(team, target, tasks, progress)


class NoopArgs(Struct):
    n_arrived = pointer(I64)  # in all the steps so far
    max_spins = scalar(I64)


@simd.kernel
def noop(args: NoopArgs, chunk: int, n_chunks: int, thread: int) -> None:
    """Does nothing, on every thread: what a step costs before any work.

    The caller would take all of a step's empty chunks before another thread saw them. So each of
    these waits until the others have been taken.
    """
    everyone = (codegen.atomic_add(args.n_arrived, 1) // n_chunks + 1) * n_chunks
    for _ in range(args.max_spins):
        if codegen.atomic_load(args.n_arrived) >= everyone:
            break
        codegen.pause()


def noop_task(n_threads: int, waits: bool) -> Task:
    """It need not wait where each thread is dealt its chunk, as `prange` does."""
    args = NoopArgs(n_arrived=np.zeros(WORDS_PER_LINE, np.int64), max_spins=MAX_SPINS * waits)
    return Task(noop, args, n_threads)


class Lap(Struct):
    """One thread's part in one task, in the clock's ticks. It starts as zeros."""

    start = scalar(I64)
    stop = scalar(I64)
    busy = scalar(I64)
    padding = array(I64, 13)  # keeps threads off each other's cache lines


class StopwatchArgs(Struct):
    kernel = scalar(I64)
    args = pointer(BYTE)
    clock = scalar(I64)
    laps = pointer(Lap)  # one a thread


@simd.kernel
def stopwatch(args: StopwatchArgs, chunk: int, n_chunks: int, thread: int) -> None:
    """Times another kernel's chunks. A plan that is not being profiled has no trace of it."""
    start = now(args.clock)
    codegen.call(args.kernel, (simd.address(args.args), chunk, n_chunks, thread))
    stop, lap = now(args.clock), args.laps + thread
    lap.start, lap.stop, lap.busy = lap.start or start, stop, lap.busy + (stop - start)


def timed(task: Task, laps: np.ndarray, target: Target) -> Task:
    address = linker.entry_address(task.kernel, target)
    args = StopwatchArgs(kernel=address, args=task.args, clock=libc.CLOCK.address, laps=laps)
    return task._replace(kernel=stopwatch, args=args)


class Watched:
    """A copy of a plan, whose tasks leave laps."""

    def __init__(self, plan: Plan, n_threads: int, target: Target) -> None:
        listed = [(i, t) for i, step in enumerate(plan.steps) for t in (*step.setup, *step.tasks)]
        self.tasks = [task for _, task in listed]
        self.names = [(plan.steps[i].name, str(task.kernel)) for i, task in listed]
        self.firsts = np.flatnonzero(np.diff([i for i, _ in listed], prepend=-1))  # of each step
        self.laps = np.zeros((len(listed), n_threads), Lap.dtype)
        laps = iter(self.laps)

        def watched(step: Step) -> Step:
            setup = [timed(task, next(laps), target) for task in step.setup]
            tasks = [timed(task, next(laps), target) for task in step.tasks]
            return step._replace(tasks=tasks, setup=setup)

        self.plan = Plan([watched(step) for step in plan.steps], target)

    def reset(self) -> None:
        self.laps.view(np.int64).fill(0)  # much faster than field by field

    def copy_of_laps(self) -> np.ndarray:
        return self.laps.view(np.int64).copy().view(Lap.dtype)

    def bounds(self, laps: np.ndarray) -> np.ndarray:
        """When a pass began, and each step ended. A step lasts from the end of the one before."""
        starts, ends = laps["start"], np.maximum.reduceat(laps["stop"].max(axis=1), self.firsts)
        return np.insert(ends, 0, starts[starts > 0].min())

    def seconds(self, laps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From a pass's laps, for each task: a thread's mean time at work, and its time waiting.

        A step's waiting is put down to its last task.
        """
        busy, firsts = laps["busy"].mean(axis=1), self.firsts
        lengths, waiting = np.diff(self.bounds(laps)), np.zeros(len(busy))
        waiting[[*firsts[1:] - 1, -1]] = lengths - np.add.reduceat(busy, firsts)
        return busy / libc.ticks_per_second(), waiting / libc.ticks_per_second()
