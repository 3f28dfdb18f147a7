"""The tables of simdrt over the faster of llama.cpp and ik_llama.cpp, and their plots.

FILES is a folder of GGUF files from llama.cpp's tools, named as in TABLES, with Q4_0 made by
`llama-quantize --pure`. Each row is one `simdrt bench` on two threads. Results are kept in a JSON
Lines file, and a row that is already there is not run again.
"""

import argparse
import dataclasses
import json
from pathlib import Path

from common import print_header, print_row, stories_shape

from simdrt import lab
from simdrt.lab.benchmark_report import PHASES, Bench, Speed
from simdrt.lab.race import Runner
from simdrt.lab.reports import figure, save_plot, without_empty_columns
from simdrt.lab.timing import FEWEST_FOR_95, gain_of
from simdrt.lab.workloads import Phase

PLAIN = {"generate_tokens": 0, "repeats": FEWEST_FOR_95}
SHORT = PLAIN | {"max_tokens": 32, "prompt_tokens": 256}
REAL = {"max_tokens": 32, "prompt_tokens": 32, "generate_tokens": 64, "repeats": FEWEST_FOR_95}
TABLES = {
    "plain": {
        "SmolLM2-135M, Q4_0": ("SmolLM2-135M-Q4_0.gguf", PLAIN),
        "SmolLM2-360M, Q4_0": ("SmolLM2-360M-Q4_0.gguf", PLAIN),
        "SmolLM2-1.7B, Q4_0": ("SmolLM2-1.7B-Q4_0.gguf", SHORT),
        "SmolLM2-1.7B, Q4_K_M": ("SmolLM2-1.7B-Q4_K_M.gguf", SHORT),
        "SmolLM2-1.7B, Q8_0": ("SmolLM2-1.7B-Q8_0.gguf", SHORT),
        "Granite 4.0 350M, Q4_0": ("granite-4.0-350m-Q4_0.gguf", SHORT),
    },
    "generate": {
        "SmolLM2-135M, BF16": ("SmolLM2-135M-BF16.gguf", REAL),
        "SmolLM2-360M, BF16": ("SmolLM2-360M-BF16.gguf", REAL),
    },
    "extremes": {
        "stories15M shape, f32": (None, PLAIN),
        "stories15M shape, Q4_0": (None, PLAIN | {"quantize": "q4_0", "pure": True}),
        "SmolLM2-360M, Q4_0, after 7,680": (
            "SmolLM2-360M-Q4_0.gguf",
            {"depth": 7680, "repeats": 3},
        ),
    },
    "formats": {  # an IQ type needs `--imatrix`, and no `--pure`; TQ2_0 needs ternary weights
        f"SmolLM2-1.7B, {kind}": (f"SmolLM2-1.7B-{kind}.gguf", SHORT)
        for kind in ("IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S", "TQ2_0", "NVFP4")
    },
    "families": {  # shapes.py makes the last three models
        "Granite 3.1 1B MoE": ("granite-3.1-1b-a400m-instruct-Q4_0.gguf", SHORT),
        "Gemma 3 1B shape": ("Gemma-3-1B-shape-Q4_0.gguf", SHORT),
        "Qwen3.5-0.8B shape": ("Qwen3.5-0.8B-shape-Q4_0.gguf", SHORT),
        "Granite 4.0 H 1B shape": ("Granite-4.0-H-1B-shape-Q4_0.gguf", SHORT),
    },
}
LLAMA_CPPS = "llama.cpp", "ik_llama.cpp"
TURN_SECONDS = 0.5  # rounds tell more than long turns do


def cells_of(phase: Phase, ours: Speed, peers: list[Speed]) -> list[str]:
    """Our rate, each peer's, and ours over the faster one's."""
    timed = {row.engine: row for row in peers if row.engine in LLAMA_CPPS and row.rate(phase)}
    rates = [row and row.rate(phase) for row in (ours, *map(timed.get, LLAMA_CPPS))]
    faster = max(timed.values(), key=lambda row: row.rate(phase), default=None)
    ratio = faster and gain_of(ours.samples(phase), faster.samples(phase))
    return [*(figure(rate) if rate else "" for rate in rates), str(ratio or "")]


def print_table(groups: dict[str, list[Speed]]) -> None:
    titles = [each for phase in PHASES for each in (phase.capitalize(), *LLAMA_CPPS, "Ratio")]
    lines = [["Work", *titles, "Decode, of a plain read"]]
    for title, (ours, *peers) in groups.items():
        cells = [cell for phase in PHASES for cell in cells_of(phase, ours, peers)]
        share = ours.share_of_read()
        read = (
            f"{share.ratio:.0%} ({share.low:.0%} to {share.high:.0%}) of {ours.read_gbps:.0f} GB/s"
        )
        is_doubtful = ours.is_busy or any(row.handicaps for row in peers)
        lines.append([title + " (BUSY, OR A SLOW BUILD)" * is_doubtful, *cells, read])
    header, *rows = without_empty_columns(lines)
    print_header(*header)
    for row in rows:
        print_row(*row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, metavar="FILES")
    parser.add_argument("results", type=Path)
    parser.add_argument("--vs", nargs="+", required=True, metavar="PEER=PATH")
    parser.add_argument("--table", choices=TABLES, default="plain")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose titles have it")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    table = {title: row for title, row in TABLES[args.table].items() if args.only in title}
    if not table:
        parser.error(f"no row's title has {args.only!r}")
    Runner.turn_seconds = TURN_SECONDS

    args.results.touch()
    results = dict(map(json.loads, args.results.read_text().splitlines()))
    for title, (name, options) in table.items():
        if title not in results:
            is_stories = not name and "quantize" not in options  # which every peer can run
            peers = [peer for peer in args.vs if is_stories or peer.partition("=")[0] in LLAMA_CPPS]
            model = args.files / name if name else stories_shape()
            rows = lab.bench(model, vs=peers, threads=2, **options).rows
            results[title] = [dataclasses.asdict(row) for row in rows]
            with args.results.open("a") as file:
                print(json.dumps([title, results[title]]), file=file)

    groups = {title: [Speed(**row) for row in results[title]] for title in table}
    print_table(groups)
    if args.plot:
        save_plot(Bench([row for rows in groups.values() for row in rows]).plot(), args.plot)


if __name__ == "__main__":
    main()
