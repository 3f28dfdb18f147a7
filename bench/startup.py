"""Time from starting `simdrt generate` to its first token, beside importing its two libraries."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from common import SHARED, alternate, print_header, print_row

import simdrt
from simdrt.runtime.cache import cache_folder

BASELINE = "import numpy, llvmlite.binding"
PROMPT = "Once upon a time"


def first_token(command: list[object], cache: str) -> dict[str, float]:
    """Seconds until a byte follows the echoed prompt or, if none does, until the process ends."""
    start, output = time.perf_counter(), b""
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"SIMDRT_CACHE_DIR": cache},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        while not output.partition(PROMPT.encode())[2] and (byte := process.stdout.read(1)):
            output += byte
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return {"seconds": seconds}


def with_nothing_cached(command: list[object]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        return first_token(command, cache)


def generate(model: object, *flags: str) -> list[object]:
    options = "-i", PROMPT, "-t", 0, "--max-tokens", 2, *flags
    return [sys.executable, "-m", "simdrt", "generate", model, *options]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=[SHARED / "data/llama2c/stories260K.bin"])
    add("--quantize", metavar="MODEL", help="also time this one's later runs with -q q4_0")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="also time its llama-simple on each GGUF")
    add("--runs", type=int, default=15)
    add("--cold-runs", type=int, default=3, help="of the first model, with no kernels cached")
    args = parser.parse_args()

    commands = {BASELINE: [sys.executable, "-c", BASELINE]}
    for model in map(str, args.models):
        name = Path(model).name
        commands[name] = generate(model)
        if args.llama_cpp and name.endswith(".gguf"):
            program = args.llama_cpp / "llama-simple"
            commands[f"{name}, llama.cpp"] = [program, "-m", model, "-n", 2, PROMPT]
    if args.quantize:
        commands[f"{Path(args.quantize).name} -q q4_0"] = generate(args.quantize, "-q", "q4_0")

    compileall.compile_dir(simdrt.__path__[0], quiet=1)  # as pip does, and did for the libraries
    sides = {
        name: partial(first_token, each, str(cache_folder())) for name, each in commands.items()
    }
    for fill_the_caches in sides.values():
        fill_the_caches()
    medians = alternate(sides, args.runs)
    if args.cold_runs:
        cold = partial(with_nothing_cached, generate(args.models[0]))
        name = f"{Path(args.models[0]).name}, no kernels cached"
        medians |= alternate({name: cold}, args.cold_runs)
    print_header("Run", "Seconds", "Ratio")
    for name, figures in medians.items():
        seconds = figures["seconds"]
        print_row(name, f"{seconds:.3f}", f"{seconds / medians[BASELINE]['seconds']:.2f}")


if __name__ == "__main__":
    main()
