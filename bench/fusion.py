"""The fusion figures: kernels beside their predictions, and models of llama2.c's shapes."""

import argparse
import time
from pathlib import Path

from common import STORIES_SHAPES, print_header, print_row, stories_shape

from simdrt import lab
from simdrt.lab.comparison import median_ratio
from simdrt.lab.lessons.ladder import rungs
from simdrt.lab.lessons.ladder.prediction import PREDICTED, measured_gain, predicted_gain
from simdrt.lab.plots import save_plot
from simdrt.lab.tables import figure


def shown(above: list[float], below: list[float]) -> str:
    """The median ratio, and half of its 95% confidence interval."""
    ratio, low, high = median_ratio(above, below)
    return f"{ratio:.2f} ± {(high - low) / 2:.2f}"


def kernels(plot) -> None:
    start, ladder = time.perf_counter(), lab.fusion(progress=False)
    print(
        f"That took {time.perf_counter() - start:.0f} s. The machine was busy: {ladder.is_busy}\n"
    )
    if plot:
        save_plot(ladder.plot(), plot)
    print_header("Format", "Side", "prange on", "Gain", "Predicted", "Team's gain", "Predicted")
    misses = []
    for (layer, format, side, _), case in ladder._cases().items():
        cells = []
        for variant in PREDICTED:
            (gain, low, high), predicted = (
                measured_gain(case, variant),
                predicted_gain(case, variant),
            )
            cells += f"{gain:.2f} ± {(high - low) / 2:.2f}", f"{predicted:.2f}"
            misses.append(abs(predicted / gain - 1))
        launch = figure(case[rungs.EMPTY_LAUNCH][rungs.N_EXPLAINED].median_us)
        print_row(format, side, f"{layer}, {launch} µs", *cells)
    print("\nThe largest misses:", *(f"{miss:.0%}" for miss in sorted(misses)[:-4:-1]), "\n")


def models() -> None:
    print_header("Shape", "Format", "qkv and gate_up", "All six", "All six, prefill")
    for name, format in [*((name, "f32") for name in STORIES_SHAPES), ("15M", "q4_0")]:
        result = lab.fusion(stories_shape(name), quantize=format, pure=True, progress=False)
        fused, *_, pair, unfused = result.rows
        decode = [shown(fused.decode_samples, row.decode_samples) for row in (pair, unfused)]
        print_row(name, format, *decode, shown(fused.prefill_samples, unfused.prefill_samples))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="of the kernel experiment")
    parser.add_argument("--no-models", action="store_true")
    args = parser.parse_args()
    kernels(args.plot)
    if not args.no_models:
        models()
