"""Times the kernel experiment, in a process of its own: Numba keeps one threading layer.

Every way to multiply N matrices by one vector runs the model's own kernel, but for BLAS's.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from simdrt import codegen, ops
from simdrt.codegen.targets import choose_target
from simdrt.errors import SimdrtError
from simdrt.kernels.buffers import Activations, Launch, Span, Tuning
from simdrt.kernels.projection import Product, projection_steps
from simdrt.lab import ladder_report as rungs
from simdrt.lab.probes import noop_task, read_task
from simdrt.lab.timing import OtherWork, Timer, call_timer, short_turn, steps_timer, take_turns
from simdrt.runtime import linker
from simdrt.runtime.plan import Plan, Step, kernels_of
from simdrt.runtime.protocol import StepEntry, run_chunk, set_up, share
from simdrt.runtime.team import Team

MAX_MATRICES = 4
ROUNDS_PER_RETRY = 5  # a passing process should not spoil a long sweep
TOLERANCE = 0.01  # times the root of the width; rounding the input to bytes costs about 0.002


@numba.njit
def _run_share(steps: int, index: int, thread: int, n_threads: int) -> None:
    step = codegen.at(steps, StepEntry) + index
    start, stop = share(step.n_chunks, thread, n_threads)
    if start < stop:
        set_up(step, thread)
    for chunk in range(start, stop):
        run_chunk(step, chunk, thread)


@numba.njit(parallel=True)
def _launch_each(steps: int, n_steps: int, n_threads: int) -> None:
    for index in range(n_steps):
        for thread in numba.prange(n_threads):
            _run_share(steps, index, numba.int64(thread), n_threads)


def run_on_prange(plan: Plan) -> None:
    """As most Numba code would: one `prange` launch a step."""
    _launch_each(plan.address, len(plan.steps), numba.config.NUMBA_NUM_THREADS)


def _step(launch: Launch, x: Activations, products: Sequence[Product], n_sums: int) -> Step:
    tuned, span = Tuning(streams=n_sums, prefetch_bytes=0), Span(start=0, stop=1)
    (step,) = projection_steps(replace(launch, tuned=tuned), "", x, None, products, span)
    # Even a tiny matrix is shared by all the threads, or a rung would change their number too.
    tasks = [task._replace(n_chunks=max(task.n_chunks, launch.n_threads)) for task in step.tasks]
    return step._replace(tasks=tasks)


def steps_of_each(
    launch: Launch, x: Activations, products: Sequence[Product]
) -> dict[str, list[Step]]:
    # A tiny matrix has fewer sums sooner than leave a thread without a panel.
    n_own_sums = max(1, min(len(products), len(products[0].matrix.panels) // launch.n_threads))
    separate = [_step(launch, x, [product], n_sums=1) for product in products]
    tasks = [task for step in separate for task in step.tasks]
    together = Step("", tasks, setup=[task for step in separate for task in step.setup])
    return {
        rungs.SEPARATE: separate,
        rungs.ONE_LAUNCH: [together],
        rungs.TEAM: [together],
        rungs.PREPARED_ONCE: [Step("", tasks, setup=separate[0].setup)],  # they share its buffer
        rungs.ACCUMULATORS: [_step(launch, x, products, n_sums=len(products))],
        rungs.TEAM_SEPARATE: [_step(launch, x, [product], n_own_sums) for product in products],
        rungs.TEAM_FUSED: [_step(launch, x, products, len(products))],
    }


def probes(launch: Launch, x: Activations, products: Sequence[Product]) -> dict[str, list[Step]]:
    """What gains are predicted from. Some are for one thread, so that they have no launch."""
    n_threads, sums = launch.n_threads, np.zeros(launch.n_threads, np.int32)
    words = [product.matrix.panels.reshape(-1).view(np.int32) for product in products]
    one_sum, n_sums = (
        _step(replace(launch, n_threads=1), x, products[:1], n) for n in (1, len(products))
    )
    steps = {
        rungs.READ: Step("", [read_task(each, 4, 0, sums) for each in words]),
        rungs.EMPTY_LAUNCH: Step("", [noop_task(n_threads, waits=False)]),
        rungs.EMPTY_STEP: Step("", [noop_task(n_threads, waits=True)]),
        rungs.WITH_ONE_SUM: one_sum,
        rungs.WITH_N_SUMS: n_sums,
        rungs.PREPARING: one_sum._replace(tasks=[noop_task(1, waits=False)]),
    }
    return {name: [step] for name, step in steps.items()}


class Worker:
    def __init__(self, n_threads: int, n_rounds: int) -> None:
        self._target, self._n_threads, self._n_rounds = choose_target(), n_threads, n_rounds
        self._team, self._alone = Team(n_threads, self._target), Team(1, self._target)
        self.is_busy = False  # during the last case

    def timings(self, format: str, n_rows: int, n_columns: int) -> Iterator[dict[str, Any]]:
        rng, others = np.random.default_rng(0), OtherWork()
        stacked = rng.random((MAX_MATRICES, n_rows, n_columns), np.float32) - np.float32(0.5)
        x = rng.standard_normal(n_columns, np.float32)
        packed = [ops.pack(matrix, format) for matrix in stacked]
        expected = np.array([matrix.unpack() @ x for matrix in packed])
        tolerance = TOLERANCE * n_columns**0.5
        padded_x = Activations(1, packed[0].matrix.n_columns)
        padded_x.array[:, :n_columns] = x
        for n in range(1, MAX_MATRICES + 1):
            products = [Product(matrix.matrix, Activations(1, n_rows)) for matrix in packed[:n]]
            n_bytes = sum(matrix.nbytes for matrix in packed[:n])
            launch = Launch(self._target, self._n_threads, 1, n_bytes)
            timers = self._timers(steps_of_each(launch, padded_x, products))
            _check(timers, [product.out.array[0] for product in products], expected[:n], tolerance)
            if format == "f32":
                outs = np.empty((n, n_rows), np.float32)
                blas = _blas_timers(stacked[:n], padded_x.array[0, :n_columns], outs)
                _check(blas, list(outs), expected[:n], tolerance, same_bits=False)
                timers |= blas
            timers |= self._timers(probes(launch, padded_x, products))
            turns = {name: short_turn(timer) for name, timer in timers.items()}
            with others.watch(self._n_threads):
                times = take_turns(turns, self._n_rounds * (3 if n == rungs.N_EXPLAINED else 1))
            case = {"format": format, "n_rows": n_rows, "n_columns": n_columns, "n_matrices": n}
            for variant, samples in times.items():
                yield case | {
                    "layer": numba.threading_layer(),
                    "n_threads": self._n_threads,
                    "n_bytes": stacked[:n].nbytes if variant in rungs.BLAS else n_bytes,
                    "variant": variant,
                    "samples_us": samples,
                }
        self.is_busy = others.is_busy

    def _timers(self, variants: dict[str, list[Step]]) -> dict[str, Timer]:
        runs = dict.fromkeys([*rungs.ON_PRANGE, rungs.EMPTY_LAUNCH], run_on_prange)
        runs |= dict.fromkeys(rungs.ON_ONE_THREAD, self._alone.run)
        steps = (step for each in variants.values() for step in each)
        linker.load_kernels(kernels_of(steps), self._target)  # which compiles them side by side
        return {
            name: steps_timer(runs.get(name, self._team.run), each, self._target)
            for name, each in variants.items()
        }


def _blas_timers(matrices: np.ndarray, x: np.ndarray, outs: np.ndarray) -> dict[str, Timer]:
    def timer(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Timer:
        return call_timer(lambda: [np.dot(matrix, x, out) for matrix, out in pairs])

    return {
        rungs.BLAS_SEPARATE: timer(list(zip(matrices, outs, strict=True))),
        rungs.BLAS_STACKED: timer([(matrices.reshape(-1, len(x)), outs.reshape(-1))]),
    }


def _check(
    timers: dict[str, Timer],
    outs: list[np.ndarray],
    expected: np.ndarray,
    tolerance: float,
    same_bits: bool = True,
) -> None:
    """Every variant must give the right answer, and all of simdrt's the same bits."""
    first = None
    for name, timer in timers.items():
        for out in outs:
            out[:] = np.nan
        timer(1)
        actual = np.array(outs)
        first = actual if first is None else first
        is_near = np.abs(actual - expected).mean() <= tolerance
        if not is_near or (same_bits and not np.array_equal(actual, first)):
            raise SimdrtError(f"the variant {name!r} gave a wrong result, which is a bug in simdrt")


def main() -> None:
    n_threads, n_rounds, cases = json.loads(sys.argv[1])
    worker, n_retries = Worker(n_threads, n_rounds), n_rounds // ROUNDS_PER_RETRY
    with threadpool_limits(n_threads, "blas"):
        for case in cases:
            timings = list(worker.timings(*case))
            while worker.is_busy and n_retries:
                timings, n_retries = list(worker.timings(*case)), n_retries - 1
            print(json.dumps([timings, worker.is_busy]), flush=True)


if __name__ == "__main__":
    main()
