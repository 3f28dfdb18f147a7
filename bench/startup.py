"""Time from starting `simdrt generate` to its first token, beside importing its two libraries."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from common import SHARED, alternate, print_header, print_row

import simdrt

BASELINE = ["-c", "import numpy, llvmlite.binding"]
N_WARM, N_COLD = 31, 3


def first_output(args: list[str], cache: str) -> dict[str, float]:
    """Seconds until the first byte on stdout or, if there is none, until the process ends."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *args],
        env=os.environ | {"SIMDRT_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"failed: python {' '.join(args)}")
    return {"seconds": seconds}


def cold_start(args: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        return first_output(args, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SHARED / "data/llama2c/stories260K.bin")
    generate = ["-m", "simdrt", "generate", str(parser.parse_args().model), "-t", "0", "-n", "8"]
    compileall.compile_dir(simdrt.__path__[0], quiet=1)  # as pip does, and did for the libraries
    with tempfile.TemporaryDirectory() as cache:
        first_output(generate, cache)
        commands = {"import numpy, llvmlite.binding": BASELINE, "warm start": generate}
        sides = {name: partial(first_output, args, cache) for name, args in commands.items()}
        medians = alternate(sides, N_WARM)
    medians |= alternate({"cold start": partial(cold_start, generate)}, N_COLD)
    print_header("Run", "Seconds", "Ratio")
    baseline = next(iter(medians.values()))["seconds"]
    for name, figures in medians.items():
        print_row(name, f"{figures['seconds']:.3f}", f"{figures['seconds'] / baseline:.2f}")


if __name__ == "__main__":
    main()
