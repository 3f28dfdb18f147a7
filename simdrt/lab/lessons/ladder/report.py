"""The experiment's timings, as tables that give a reason for each gain."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from simdrt.formats import FORMATS
from simdrt.lab.comparison import PAIRED, verdict
from simdrt.lab.lessons.ladder import plot, rungs
from simdrt.lab.lessons.ladder.prediction import Case, Timing, predicted_gain
from simdrt.lab.lessons.ladder.rungs import BASELINES, LAYER_NAMES, N_EXPLAINED
from simdrt.lab.tables import Table, TimedReport, byte_size, figure

EMPTY = rungs.EMPTY_LAUNCH, rungs.EMPTY_STEP


@dataclass(frozen=True, kw_only=True, repr=False)
class Ladder(TimedReport):
    cpu: str
    target: str
    n_threads: int
    n_cores: int  # that those ran on
    cache_bytes: dict[str, int]  # that one core sees
    rows: list[Timing]

    def _tables(self) -> list[Table]:
        costs: dict[str, list[float]] = defaultdict(list)
        for row in self.rows:
            if row.variant in EMPTY:
                on = "the team" if row.variant == rungs.EMPTY_STEP else LAYER_NAMES[row.layer]
                costs[on] += row.samples_us
        caches = ", ".join(f"{name} {byte_size(size)}" for name, size in self.cache_bytes.items())
        notes = [
            f"One core's caches: {caches or 'unknown'}. Every variant below gave the right result.",
            "Times are medians in µs, ± half the range of the middle half of the samples.",
            "Each of the first five rows changes one thing, and its gain is over the row above.",
            'The "N sums" rows show fusion alone: one matrix can fill N accumulators too.',
            PAIRED,
            "A prediction is (W + N x L) / (W + L), where L is an empty launch. W is the bytes",
            "over the bandwidth: a plain read's or, if lower, one thread's times the threads.",
        ]
        title = (
            f"N matrices times one vector, on {self.cpu}, {self.target}, threads: {self.n_threads}"
        )
        medians = [[name, figure(statistics.median(us))] for name, us in costs.items()]
        first = Table(title, [["an empty launch on", "µs"], *medians], notes)
        return [first, *map(self._table, self._cases().values())]

    def _cases(self) -> dict[tuple[str, str, int, int], Case]:
        cases: dict[tuple[str, str, int, int], Case] = {}
        for row in self.rows:
            case = cases.setdefault((row.layer, row.format, row.n_rows, row.n_columns), {})
            case.setdefault(row.variant, {})[row.n_matrices] = row
        return cases

    def _table(self, case: Case) -> Table:
        one = case[rungs.SEPARATE][N_EXPLAINED]
        counts = [f"N = {n}" for n in case[rungs.SEPARATE]]
        rows = [["", *counts, f"paired gain at N = {N_EXPLAINED}"]]
        for variant, timings in case.items():
            times = [_with_spread(timing) for timing in timings.values()]
            rows.append([variant, *times, self._explain(variant, case)])
        title = (
            f"{one.format}, {one.n_rows} x {one.n_columns}, prange on "
            f"{LAYER_NAMES[one.layer]}: {N_EXPLAINED} matrices take "
            f"{byte_size(one.n_bytes)}{self._home(one.n_bytes)}"
        )
        return Table(title, rows, left=(0, len(counts) + 1))

    def _capacities(self) -> dict[str, int]:
        """The threads share out the matrices, so each core's own caches add up."""
        counts = {name: 1 if name == "L3" else self.n_cores for name in self.cache_bytes}
        return {
            f"{n} cores' " * (n > 1) + name: n * self.cache_bytes[name]
            for name, n in counts.items()
        }

    def _home(self, n_bytes: int) -> str:
        for name, size in self._capacities().items():
            if n_bytes <= size:
                return f", and fit in {name} ({byte_size(size)})"
        return ", and stream from memory" if self.cache_bytes else ""

    def _explain(self, variant: str, case: Case) -> str:
        after = case[variant][N_EXPLAINED]
        if variant not in BASELINES:
            return "" if variant in rungs.PROBES else f"{figure(after.gbps)} GB/s"
        before, n_saved = case[BASELINES[variant]][N_EXPLAINED], N_EXPLAINED - 1
        words = verdict(before.samples_us, after.samples_us, self.is_busy)
        if self.is_busy:
            return words
        prange, team = (case[name][N_EXPLAINED].median_us for name in EMPTY)
        reasons = {
            rungs.ONE_LAUNCH: f"{n_saved} launches fewer predict "
            f"{predicted_gain(case, rungs.ONE_LAUNCH):.2f}x",
            rungs.TEAM: f"a launch takes {figure(team)} µs, not {figure(prange)}",
            rungs.PREPARED_ONCE: f"it rounds {after.n_columns} inputs once, not {N_EXPLAINED} times"
            if FORMATS[after.format].is_quantized
            else "floats need no preparing",
            rungs.ACCUMULATORS: f"{before.gbps:.0f} GB/s from one sum, {after.gbps:.0f} from "
            f"{N_EXPLAINED} side by side",
            rungs.TEAM_FUSED: f"{n_saved} steps fewer predict "
            f"{predicted_gain(case, rungs.TEAM_FUSED):.2f}x; "
            f"{after.gbps / case[rungs.READ][N_EXPLAINED].gbps:.0%} of a plain read",
            rungs.BLAS_STACKED: f"{n_saved} calls fewer",
        }
        return f"{words}; {reasons[variant]}"

    def plot(self) -> Any:
        by_format = defaultdict(list)
        for (layer, format, *_), case in self._cases().items():
            if layer == self.rows[0].layer:
                by_format[format].append(case)
        title = f"{N_EXPLAINED} matrices times one vector on {self.cpu}, threads: {self.n_threads}"
        return plot.draw(by_format, self._capacities(), self._title(title), self.is_busy)


def _with_spread(timing: Timing) -> str:
    low, high = np.percentile(timing.samples_us, [25, 75])
    return f"{figure(timing.median_us)} ±{(high - low) / 2 / timing.median_us:>3.0%}"
