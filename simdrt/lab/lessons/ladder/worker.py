"""Does the timing, as the main module of a process of its own: Numba keeps one threading layer."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from simdrt import ops
from simdrt.codegen.targets import choose_target
from simdrt.errors import SimdrtError
from simdrt.kernels.buffers import Activations
from simdrt.kernels.launch import Launch
from simdrt.kernels.projection import Product
from simdrt.lab.bandwidth import read_task
from simdrt.lab.busy import OtherWork
from simdrt.lab.lessons.ladder import rungs
from simdrt.lab.lessons.ladder.noop import noop_task
from simdrt.lab.lessons.ladder.on_prange import run_on_prange
from simdrt.lab.timing import Repeater, short_turn, take_turns
from simdrt.runtime import linker
from simdrt.runtime.plan import Plan, Step, kernels_of
from simdrt.runtime.team import Team

MAX_MATRICES = 4
ROUNDS_PER_RETRY = 5  # a passing process should not spoil a long sweep
TOLERANCE = 0.01  # times the root of the width; rounding the input to bytes costs about 0.002


class Bench:
    def __init__(self, n_threads: int, n_rounds: int) -> None:
        self._target, self._n_threads, self._n_rounds = choose_target(), n_threads, n_rounds
        self._team, self._rng = Team(n_threads, self._target), np.random.default_rng(0)
        self._alone = Team(1, self._target)
        self.is_busy = False  # during the last case

    def _empty_runners(self) -> dict[str, Repeater]:
        """Of a step that gives each thread a chunk with nothing in it."""
        return {
            name: self._runner([Step("", [noop_task(self._n_threads, not on_prange)])], on_prange)
            for name, on_prange in ((rungs.EMPTY_LAUNCH, True), (rungs.EMPTY_STEP, False))
        }

    def timings(self, format: str, n_rows: int, n_columns: int) -> Iterator[dict[str, Any]]:
        stacked = self._rng.random((MAX_MATRICES, n_rows, n_columns), np.float32) - np.float32(0.5)
        x = Activations(1, n_columns)
        x.array[:] = self._rng.standard_normal(n_columns)
        packed = [ops.pack(matrix, format) for matrix in stacked]
        expected = np.array([matrix.unpack() @ x.array[0] for matrix in packed])
        tolerance = TOLERANCE * n_columns**0.5
        padded_x = Activations(1, packed[0]._matrix.n_columns)
        padded_x.array[:, :n_columns] = x.array
        others = OtherWork(self._n_threads)
        for n in range(1, MAX_MATRICES + 1):
            products = [Product(matrix._matrix, Activations(1, n_rows)) for matrix in packed[:n]]
            n_bytes = sum(matrix.nbytes for matrix in packed[:n])
            launch = Launch(self._target, self._n_threads, 1, n_bytes)
            steps = rungs.steps_of_each(launch, padded_x, products)
            linker.load_kernels(
                kernels_of(s for each in steps.values() for s in each), self._target
            )
            runners = {
                name: self._runner(each, name in rungs.ON_PRANGE) for name, each in steps.items()
            }
            _check(runners, [product.out.array[0] for product in products], expected[:n], tolerance)
            if format == "f32":
                outs = np.empty((n, n_rows), np.float32)
                blas = _blas_runners(stacked[:n], x.array[0], outs)
                _check(blas, list(outs), expected[:n], tolerance, same_bits=False)
                runners |= blas
            sums = np.zeros(self._n_threads, np.int32)
            reads = [
                read_task(p.matrix.panels.reshape(-1).view(np.int32), 4, 0, sums) for p in products
            ]
            runners[rungs.READ] = self._runner([Step("", reads)], on_prange=False)
            runners |= self._empty_runners()
            for name, each in rungs.probes(launch, padded_x, products).items():
                runners[name] = self._repeater(self._alone.run, each)
            case = {"format": format, "n_rows": n_rows, "n_columns": n_columns, "n_matrices": n}
            with others.watch():
                times = self._time(runners, self._n_rounds * (3 if n == rungs.N_EXPLAINED else 1))
            for variant, samples in times.items():
                size = stacked[:n].nbytes if variant in rungs.BLAS else n_bytes
                yield case | {
                    "layer": numba.threading_layer(),
                    "n_threads": self._n_threads,
                    "n_bytes": size,
                    "variant": variant,
                    "samples_us": samples,
                }
        self.is_busy = others.is_busy

    def _runner(self, steps: list[Step], on_prange: bool) -> Repeater:
        return self._repeater(run_on_prange if on_prange else self._team.run, steps)

    def _repeater(self, run: Callable[[Plan], None], steps: list[Step]) -> Repeater:
        return lambda count: partial(run, Plan(steps * count, self._target))

    def _time(self, runners: dict[str, Repeater], n_rounds: int) -> dict[str, list[float]]:
        turns = {name: short_turn(runner) for name, runner in runners.items()}
        return take_turns(turns, n_rounds, rng=self._rng)


def _blas_runners(matrices: np.ndarray, x: np.ndarray, outs: np.ndarray) -> dict[str, Repeater]:
    def runner(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Repeater:
        return lambda count: lambda: [np.dot(matrix, x, out) for matrix, out in pairs * count]

    return {
        rungs.BLAS_SEPARATE: runner(list(zip(matrices, outs, strict=True))),
        rungs.BLAS_STACKED: runner([(matrices.reshape(-1, len(x)), outs.reshape(-1))]),
    }


def _check(
    runners: dict[str, Repeater],
    outs: list[np.ndarray],
    expected: np.ndarray,
    tolerance: float,
    same_bits: bool = True,
) -> None:
    """Every variant must give the right answer, and all of simdrt's the same bits."""
    first = None
    for name, runner in runners.items():
        for out in outs:
            out[:] = np.nan
        runner(1)()
        actual = np.array(outs)
        first = actual if first is None else first
        is_near = np.abs(actual - expected).mean() <= tolerance
        if not is_near or (same_bits and not np.array_equal(actual, first)):
            raise SimdrtError(f"the variant {name!r} gave a wrong result, which is a bug in simdrt")


def main() -> None:
    n_threads, n_rounds, cases = json.loads(sys.argv[1])
    bench, n_retries = Bench(n_threads, n_rounds), n_rounds // ROUNDS_PER_RETRY
    with threadpool_limits(n_threads, "blas"):
        for case in cases:
            timings = list(bench.timings(*case))
            while bench.is_busy and n_retries:
                timings, n_retries = list(bench.timings(*case)), n_retries - 1
            print(json.dumps([timings, bench.is_busy]), flush=True)


if __name__ == "__main__":
    main()
