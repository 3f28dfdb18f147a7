"""simdrt beside your own build of llama.cpp, on the same GGUF files and two threads."""

import argparse
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from common import alternate, print_header, print_row

import simdrt
from simdrt.cli.text_files import read_text
from simdrt.generation.loading import load_model
from simdrt.lab.quantization.quality import perplexity

PROMPT = "Once upon a time"


def compare_perplexity(programs: Path, text: str, files: list[Path]) -> None:
    print_header("File", "simdrt", "llama.cpp", "Difference", "simdrt writes")
    for path in files:
        command = [programs / "llama-perplexity", "-m", path, "-f", text, "-t", "2", "-c", "512"]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT)
        theirs = float(re.findall(rb"Final estimate: PPL = ([\d.]+)", output)[0])
        model = load_model(path, threads=2, progress=False)
        ours = perplexity(model, read_text(text), progress=False).perplexity
        sample = simdrt.Model(model).generate(PROMPT, temperature=0, max_tokens=10).text
        print_row(
            path.stem, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}", repr(sample)
        )


def first_token(command: list[object]) -> dict[str, float]:
    """Both programs echo the prompt first, so this waits for one byte more."""
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        run.stdout.read(len(PROMPT) + 1)
        seconds = time.perf_counter() - start
        run.stdout.read()
    if run.returncode:
        sys.exit(f"failed: {command}")
    return {"seconds": seconds}


def compare_start(programs: Path, files: list[Path]) -> None:
    print_header("File", "simdrt, s", "llama.cpp, s", "Ratio")
    for path in files:
        commands = [
            [
                sys.executable,
                "-m",
                "simdrt",
                "generate",
                path,
                "-i",
                PROMPT,
                "--max-tokens",
                2,
                "-t",
                0,
            ],
            [programs / "llama-simple", "-m", path, "-n", 2, PROMPT],
        ]
        first_token(commands[0])  # fills the kernel cache
        medians = alternate({side: partial(first_token, c) for side, c in enumerate(commands)}, 11)
        ours, theirs = (figures["seconds"] for figures in medians.values())
        print_row(path.stem, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with llama.cpp's programs")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--text", help="compare perplexity on it; without, the time to a first token"
    )
    args = parser.parse_args()
    if args.text:
        compare_perplexity(args.programs, args.text, args.files)
    else:
        compare_start(args.programs, args.files)


if __name__ == "__main__":
    main()
