"""The fusion figures: kernels at 288 and 4096, and random models of llama2.c's three shapes."""

import argparse
import time
from pathlib import Path

from common import STORIES_SHAPES, print_header, print_row, stories_shape

from simdrt import lab
from simdrt.lab.comparison import median_ratio
from simdrt.lab.lessons.ladder import rungs
from simdrt.lab.plots import save_plot
from simdrt.lab.tables import figure


def shown(above: list[float], below: list[float]) -> str:
    """The median ratio, and half of its 95% confidence interval."""
    ratio, low, high = median_ratio(above, below)
    return f"{ratio:.2f} ± {(high - low) / 2:.2f}"


def kernels(plot) -> None:
    start, ladder = time.perf_counter(), lab.fusion(progress=False)
    print(ladder, f"\n\nThat took {time.perf_counter() - start:.0f} s.\n")
    if plot:
        save_plot(ladder.plot(), plot)
    rows = {
        (r.layer, r.n_rows, r.n_matrices, r.variant): r for r in ladder.rows if r.format == "f32"
    }
    on_prange = rungs.SEPARATE, rungs.ONE_LAUNCH, rungs.EMPTY_LAUNCH
    on_team = rungs.TEAM_SEPARATE, rungs.TEAM_FUSED, rungs.EMPTY_STEP
    print_header("Side", "Launcher", "Launch, µs", "N = 2", "Predicted", "N = 3", "Predicted")
    for layer, side in dict.fromkeys(key[:2] for key in rows if key[1] in (288, 4096)):
        for name, variants in (layer, on_prange), ("team", on_team):
            cells = []
            for n in 2, 3:
                separate, fused, empty = (rows[layer, side, n, variant] for variant in variants)
                predicted = 1 + (n - 1) * empty.median_us / fused.median_us
                cells += shown(separate.samples_us, fused.samples_us), f"{predicted:.2f}"
            print_row(side, name, figure(empty.median_us), *cells)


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
    kernels(parser.parse_args().plot)
    models()
