"""Decode and prefill through the public API, beside the prototype that simdrt grew from.

Each side runs in a process of its own, and reports the median of five runs of 128 tokens decoded
and 512 read, by the wall clock. Without the prototype, only simdrt is timed.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from common import SHARED, SMOLLM2, alternate, print_header, print_row, stories15m_shape

import simdrt
from simdrt.loaders.downloads import hub_model
from simdrt.vector.targets import host_targets

N_DECODED, N_READ, N_RUNS = 128, 512, 5
PROTOTYPE_TARGETS = "avx512vnni", "avx512", "avx2"


def rate(job: Callable[[], object], n_tokens: int) -> float:
    seconds = []
    for _ in range(N_RUNS):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return n_tokens / statistics.median(seconds)


def time_simdrt(path: str, format: str, threads: str) -> None:
    """Prints its figures as the prototype does."""
    model = simdrt.load(path, quantize=format, pure=True, threads=int(threads), progress=False)
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=N_READ).tolist()
    decode = partial(model.generate, [1], max_tokens=N_DECODED, temperature=0, ignore_eos=True)
    prefill = partial(model.generate, prompt, max_tokens=1, temperature=0)
    print(f"tg128={rate(decode, N_DECODED)} pp512={rate(prefill, N_READ)}")


def run_side(command: list[object], target: str) -> dict[str, float]:
    environment = os.environ | {"TARGET": target, "SIMDRT_TARGET": target}
    output = subprocess.check_output([sys.executable, "-B", *map(str, command)], env=environment)
    decode, prefill = re.findall(rb"(?:tg128|pp512)=([\d.]+)", output)
    return {"decode": float(decode), "prefill": float(prefill)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prototype", type=Path, default=SHARED / "prototype" / "run.py")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return time_simdrt(*args.side)

    smollm2 = hub_model(SMOLLM2.format(size="135M"), progress=True)
    cases = [
        ("stories15M shape", stories15m_shape(), "15M", "f32"),
        ("stories15M shape", stories15m_shape(), "15M", "q4_0"),
        ("SmolLM2-135M", smollm2, smollm2, "q4_0"),
    ]
    targets = [target.name for target in host_targets()]
    print_header("Model", "Target", "Decode", "Prototype", "Ratio", "Prefill", "Prototype", "Ratio")
    for target in dict.fromkeys([targets[0], *({"avx2"} & set(targets))]):
        for name, path, prototype_model, format in cases:
            commands = {"simdrt": [__file__, "--side", path, format, args.threads]}
            if args.prototype.exists() and target in PROTOTYPE_TARGETS:
                prototype_format = format.removesuffix("_0")
                commands["prototype"] = [
                    args.prototype,
                    prototype_model,
                    prototype_format,
                    args.threads,
                ]
            sides = {side: partial(run_side, command, target) for side, command in commands.items()}
            medians, cells = alternate(sides, args.rounds), []
            for work, ours in medians["simdrt"].items():
                theirs = medians.get("prototype", {}).get(work)
                cells += [
                    f"{ours:,.0f}",
                    *([f"{theirs:,.0f}", f"{ours / theirs:.2f}"] if theirs else "--"),
                ]
            print_row(f"{name}, {format}", target, *cells)


if __name__ == "__main__":
    main()
