"""The experiment's timings, as tables that give a reason for each gain, and as a plot."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from simdrt.formats import FORMATS
from simdrt.lab.comparison import NO_DIFFERENCE, measurable_ratio, median_ratio
from simdrt.lab.lessons.ladder import rungs
from simdrt.lab.plots import COLOURS, new_figure
from simdrt.lab.tables import Report, Table, byte_size, figure

N_EXPLAINED = 3  # matrices, as Q, K and V are
LAYER_NAMES = {"omp": "OpenMP", "tbb": "TBB", "workqueue": "workqueue"}
EMPTY = rungs.EMPTY_LAUNCH, rungs.EMPTY_STEP

# A variant, and the one that its gain is measured from.
BASELINES = dict(zip(rungs.RUNGS[1:], rungs.RUNGS, strict=False)) | {
    rungs.TEAM_FUSED: rungs.TEAM_SEPARATE,
    rungs.BLAS_STACKED: rungs.BLAS_SEPARATE,
}


@dataclass(frozen=True, kw_only=True)
class Timing:
    layer: str  # Numba's threading layer
    format: str
    n_rows: int
    n_columns: int
    n_matrices: int
    n_bytes: int  # of all the matrices
    variant: str
    median_us: float
    samples_us: list[float]  # the nth samples of one case's variants were taken together


Case = dict[str, dict[int, Timing]]  # by variant, then by the number of matrices


@dataclass(frozen=True, kw_only=True, repr=False)
class Ladder(Report):
    cpu: str
    target: str
    n_threads: int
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
            f"Caches: {caches or 'unknown'}. Every variant below gave the right result.",
            "Times are medians in µs, ± half the range of the middle half of the samples.",
            "Each of the first five rows changes one thing, and its gain is over the row above.",
            'The "N sums" rows show fusion alone: one matrix can fill N accumulators too.',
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
        rows = [["", *counts, f"at N = {N_EXPLAINED}"]]
        for variant, timings in case.items():
            times = [_with_spread(timing) for timing in timings.values()]
            rows.append([variant, *times, self._explain(variant, case)])
        title = (
            f"{one.format}, {one.n_rows} x {one.n_columns}, prange on "
            f"{LAYER_NAMES[one.layer]}: {N_EXPLAINED} matrices take "
            f"{byte_size(one.n_bytes)}{self._home(one.n_bytes)}"
        )
        return Table(title, rows, left=(0, len(counts) + 1))

    def _home(self, n_bytes: int) -> str:
        for name, size in self.cache_bytes.items():
            if n_bytes <= size * (1 if name == "L3" else self.n_threads):
                return f", and fit in {name}"
        return ", and stream from memory" if self.cache_bytes else ""

    def _explain(self, variant: str, case: Case) -> str:
        after = case[variant][N_EXPLAINED]
        if variant not in BASELINES:
            return "" if variant in EMPTY else f"{figure(_gbps(after))} GB/s"
        before = case[BASELINES[variant]][N_EXPLAINED]
        ratio = measurable_ratio(before.samples_us, after.samples_us)
        verdict = (
            NO_DIFFERENCE if ratio is None else f"{ratio:.2f}x{'' if ratio > 1 else ', a loss'}"
        )
        prange, team = (case[name][N_EXPLAINED].median_us for name in EMPTY)
        n_saved = N_EXPLAINED - 1

        def predicted(saving: float) -> str:
            return f"{max(after.median_us + saving, 0) / after.median_us:.2f}x"

        reasons = {
            rungs.ONE_LAUNCH: f"{n_saved} launches fewer predict {predicted(n_saved * prange)}",
            rungs.TEAM: f"the cheaper launch predicts {predicted(prange - team)}",
            rungs.PREPARED_ONCE: f"it rounds {after.n_columns} inputs once, not {N_EXPLAINED} times"
            if FORMATS[after.format].is_quantized
            else "floats need no preparing",
            rungs.ACCUMULATORS: f"{_gbps(before):.0f} GB/s from one sum, {_gbps(after):.0f} from "
            f"{N_EXPLAINED} side by side",
            rungs.TEAM_FUSED: f"{n_saved} steps fewer predict {predicted(n_saved * team)}; "
            f"{_gbps(after) / _gbps(case[rungs.READ][N_EXPLAINED]):.0%} of a plain read",
            rungs.BLAS_STACKED: f"{n_saved} calls fewer",
        }
        return f"{verdict}; {reasons[variant]}"

    def plot(self) -> Any:
        layer = self.rows[0].layer
        formats = list(dict.fromkeys(row.format for row in self.rows))
        plot = new_figure(width=11, height=0.9 + 3.4 * len(formats))
        for (speeds, gains), format in zip(
            plot.subplots(len(formats), 2, squeeze=False), formats, strict=True
        ):
            cases = [case for key, case in self._cases().items() if key[:2] == (layer, format)]
            sizes = [case[rungs.READ][N_EXPLAINED].n_bytes for case in cases]
            for variant in (name for name in cases[0] if name not in EMPTY):
                timings = [case[variant][N_EXPLAINED] for case in cases]
                rates = [
                    np.percentile(np.divide(t.n_bytes / 1e3, t.samples_us), [50, 25, 75])
                    for t in timings
                ]
                _curve(speeds, sizes, rates, variant)
                if variant in BASELINES:
                    before = [case[BASELINES[variant]][N_EXPLAINED] for case in cases]
                    ratios = [
                        median_ratio(a.samples_us, b.samples_us)
                        for a, b in zip(before, timings, strict=True)
                    ]
                    _curve(gains, sizes, ratios, variant)
            speeds.set(
                title=f"{format}: speed, with quartiles", ylabel="weights read, GB/s", yscale="log"
            )
            gains.set(
                title=f"{format}: gain of each change, with 95% intervals",
                ylabel="speed after / before",
            )
            speeds.yaxis.set_major_formatter("{x:g}")
            speeds.yaxis.set_minor_formatter("")
            gains.axhline(1, color="grey", linewidth=0.8)
            for axes in speeds, gains:
                self._mark_caches(axes)
        plot.legend(*plot.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        plot.suptitle(
            f"{N_EXPLAINED} matrices times one vector on {self.cpu}, threads: {self.n_threads}"
        )
        return plot

    def _mark_caches(self, axes: Any) -> None:
        axes.set(xscale="log", xlabel="size of the matrices")
        axes.xaxis.set_major_formatter(
            lambda size, _: byte_size(size).replace(".00", "").replace(".0 ", " ")
        )
        axes.xaxis.set_minor_formatter("")
        for name, size in self.cache_bytes.items():
            axes.axvline(size, color="grey", linewidth=0.8, linestyle=":")
            axes.text(
                size, 0.98, f" {name}", transform=axes.get_xaxis_transform(), va="top", color="grey"
            )


def _gbps(timing: Timing) -> float:
    return timing.n_bytes / timing.median_us / 1e3


def _with_spread(timing: Timing) -> str:
    low, high = np.percentile(timing.samples_us, [25, 75])
    return f"{figure(timing.median_us)} ±{(high - low) / 2 / timing.median_us:>3.0%}"


def _curve(axes: Any, sizes: list[int], points: list[Any], variant: str) -> None:
    """Each point is a middle, a low end and a high end."""
    middle, low, high = np.transpose(points)
    order = *rungs.RUNGS, rungs.TEAM_FUSED, rungs.BLAS_STACKED, rungs.READ
    partner = {before: after for after, before in BASELINES.items() if before not in order}
    colour = (
        "black" if variant == rungs.READ else COLOURS[order.index(partner.get(variant, variant))]
    )
    style = "--" if variant in partner else "-"
    errors = [middle - low, high - middle]
    axes.errorbar(sizes, middle, errors, fmt=f".{style}", color=colour, capsize=2, label=variant)
