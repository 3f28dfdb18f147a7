"""The experiment's picture: speeds on the left, and gains beside their predictions on the right."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simdrt.lab.lessons.ladder import rungs
from simdrt.lab.lessons.ladder.prediction import PREDICTED, Case, measured_gain, predicted_gain
from simdrt.lab.lessons.ladder.rungs import N_EXPLAINED
from simdrt.lab.plots import COLOURS, new_figure
from simdrt.lab.tables import byte_size, figure

WORTHWHILE = 1.1  # the crossover is where a gain falls below this
KEY_LENGTH = 5  # in a legend; at the usual 2, the marker hides whether a line is dashed
LAUNCHERS = dict(zip(PREDICTED, (COLOURS[0], COLOURS[5]), strict=True))


def draw(
    by_format: Mapping[str, Sequence[Case]], caches: Mapping[str, int], title: str, is_busy: bool
) -> Any:
    plot = new_figure(width=12, height=0.6 + 4 * len(by_format))
    rows = plot.subplots(len(by_format), 2, squeeze=False)
    for (speeds, gains), (format, cases) in zip(rows, by_format.items(), strict=True):
        sizes = [case[rungs.READ][N_EXPLAINED].n_bytes for case in cases]
        speeds.set_title(f"{format}: speed, with quartiles")
        gains.set_title(f"{format}: gain of fusion, with 95% intervals")
        if len(cases) == 1:
            _bars(speeds, gains, cases[0], is_busy)
            continue
        _speed_curves(speeds, sizes, cases)
        _gain_curves(gains, sizes, cases, is_busy)
        for axes in speeds, gains:
            _mark_sizes(axes, caches)
    plot.suptitle(title)
    return plot


def _variants(case: Case) -> list[str]:
    return [name for name in case if name not in rungs.PROBES]


def _speed(case: Case, variant: str) -> Any:
    timing = case[variant][N_EXPLAINED]
    return np.percentile(np.divide(timing.n_bytes / 1e3, timing.samples_us), [50, 25, 75])


def _with_errors(points: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Each point is a middle, a low end and a high end."""
    middle, low, high = np.transpose(points)
    return middle, [middle - low, high - middle]


def _launcher(case: Case, variant: str) -> str:
    layer = rungs.LAYER_NAMES[case[variant][N_EXPLAINED].layer]
    return layer if variant in rungs.ON_PRANGE else "the team"


def _colour(variant: str) -> str:
    order = [*rungs.RUNGS, rungs.TEAM_FUSED, rungs.BLAS_STACKED]
    partner = {rungs.TEAM_SEPARATE: rungs.TEAM_FUSED, rungs.BLAS_SEPARATE: rungs.BLAS_STACKED}
    return "black" if variant == rungs.READ else COLOURS[order.index(partner.get(variant, variant))]


def _bars(speeds: Any, gains: Any, case: Case, is_busy: bool) -> None:
    names, one = _variants(case), case[rungs.READ][N_EXPLAINED]
    rates, errors = _with_errors([_speed(case, name) for name in names])
    bars = speeds.barh(names, rates, xerr=errors, color=list(map(_colour, names)), ecolor="grey")
    speeds.bar_label(bars, list(map(figure, rates)), padding=4)
    speeds.set_xlabel(f"GB/s of weights, {one.n_rows} x {one.n_columns}")
    for variant in PREDICTED:
        points = {"measured": measured_gain(case, variant)}
        if not is_busy:
            points["predicted"] = (predicted := predicted_gain(case, variant)), predicted, predicted
        names = [f"{_launcher(case, variant)}, {kind}" for kind in points]
        ratios, errors = _with_errors([*points.values()])
        bars = gains.barh(names, ratios, xerr=errors, color=LAUNCHERS[variant], ecolor="grey")
        for bar in bars[1:]:
            bar.set_alpha(0.4)
        gains.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=4)
    gains.axvline(1, color="grey", linewidth=0.8)
    gains.set_xlabel("speed fused / separate")
    for axes in speeds, gains:
        axes.set_xmargin(0.15)
        axes.invert_yaxis()


def _speed_curves(axes: Any, sizes: list[int], cases: Sequence[Case]) -> None:
    for name in _variants(cases[0]):
        style = "x--" if name in (rungs.TEAM_SEPARATE, rungs.BLAS_SEPARATE) else ".-"
        rates, errors = _with_errors([_speed(case, name) for case in cases])
        axes.errorbar(sizes, rates, errors, fmt=style, color=_colour(name), capsize=2, label=name)
    axes.set(ylabel="GB/s of weights", ylim=(0, None))
    axes.legend(fontsize=7, handlelength=KEY_LENGTH, loc="upper left", bbox_to_anchor=(1, 1))


def crossover(sizes: Sequence[int], gains: Sequence[float]) -> float | None:
    """Where the curve, as it is drawn, first falls below WORTHWHILE."""
    for i in range(len(sizes) - 1):
        if gains[i] >= WORTHWHILE > gains[i + 1]:
            share = (gains[i] - WORTHWHILE) / (gains[i] - gains[i + 1])
            return float(sizes[i] * (sizes[i + 1] / sizes[i]) ** share)
    return None


def _gain_curves(axes: Any, sizes: list[int], cases: Sequence[Case], is_busy: bool) -> None:
    for variant in PREDICTED:
        measured, errors = _with_errors([measured_gain(case, variant) for case in cases])
        predicted, colour = [predicted_gain(case, variant) for case in cases], LAUNCHERS[variant]
        curves = [("measured", measured, errors, "o-"), ("predicted", predicted, None, "x--")]
        for kind, gains, bars, style in curves[: 1 if is_busy else 2]:
            label = f"{_launcher(cases[0], variant)}, {kind}"
            if not is_busy and (size := crossover(sizes, gains)):
                label += f": crossover at {byte_size(size)}"
                axes.plot([size, size], [0, WORTHWHILE], style[1:], color=colour, linewidth=1)
            axes.errorbar(sizes, gains, bars, fmt=style, color=colour, capsize=2, label=label)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.axhline(WORTHWHILE, color="grey", linewidth=0.8, linestyle=":", label="a gain of 10%")
    axes.set(ylabel="speed fused / separate", ylim=(0.5, N_EXPLAINED + 1))
    axes.legend(fontsize=8, handlelength=KEY_LENGTH, loc="upper right")


def _mark_sizes(axes: Any, caches: Mapping[str, int]) -> None:
    axes.set(xscale="log", xlabel="size of the matrices")
    low, high = axes.get_xlim()
    label = lambda size, _: byte_size(size).replace(".00", "").replace(".0 ", " ")  # noqa: E731
    axes.xaxis.set_major_formatter(label)
    if high < 30 * low:  # a short axis may hold no power of ten
        axes.locator_params(axis="x", subs=(1, 2, 3, 5, 7))
    axes.xaxis.set_minor_formatter("")
    for name, size in caches.items():
        if low < size < high:
            axes.axvline(size, color="grey", linewidth=0.8, linestyle=":")
            style = {"color": "grey", "fontsize": 8, "transform": axes.get_xaxis_transform()}
            axes.text(size, 0.02, f" {name}", **style)
