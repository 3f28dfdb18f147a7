"""Peak memory of `simdrt generate` over its weights and KV cache, and what an idle model costs.

Linux only. Each run reads a prompt of about 500 tokens and writes 64, with a warm kernel cache.
"""

import json
import os
import subprocess
import sys
import threading
import time

import psutil
from common import SMOLLM2, print_header, print_row

import simdrt

CASES = [("135M", "bf16"), ("135M", "q4_0"), ("360M", "q4_0"), ("1.7B", "q4_0")]
PROMPT = "The quick brown fox jumps over the lazy dog. " * 50


def run(*args: object) -> tuple[dict, int]:
    """A command's JSON, and its peak resident bytes."""
    command = [sys.executable, "-m", "simdrt", *map(str, args), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        report = json.loads(process.stdout.read())
        return report, os.wait4(process.pid, 0)[2].ru_maxrss * 1024


def megabytes(n_bytes: int) -> str:
    return f"{n_bytes / 1e6:,.0f}"


def peaks() -> None:
    print_header("Model", "Weights, MB", "KV cache, MB", "Peak RSS, MB", "The rest, MB")
    for size, format in CASES:
        model = SMOLLM2.format(size=size), "-q", format
        run("generate", *model, "--max-tokens", 1)  # downloads and compiles
        done, peak = run("generate", *model, "-i", PROMPT, "--max-tokens", 64, "--ignore-eos")
        facts, _ = run("info", *model, "-c", len(done["prompt_ids"] + done["token_ids"]))
        parts = facts["weight_bytes"], facts["kv_cache_bytes"]
        print_row(f"SmolLM2-{size}, {format}", *map(megabytes, (*parts, peak, peak - sum(parts))))


def idle_and_dropped() -> None:
    def describe(state: str) -> None:
        time.sleep(0.5)
        start = time.process_time()
        time.sleep(2)
        cpu = f"{(time.process_time() - start) * 1000:.1f}"
        print_row(
            state, megabytes(psutil.Process().memory_info().rss), threading.active_count(), cpu
        )

    print_header("SmolLM2-360M, q4_0", "RSS, MB", "Python threads", "CPU in 2 s, ms")
    for _ in range(2):
        model = simdrt.load(SMOLLM2.format(size="360M"), quantize="q4_0", threads=2, progress=False)
        model.generate(PROMPT, max_tokens=8)
        describe("idle")
        del model
        describe("dropped")


if __name__ == "__main__":
    peaks()
    print()
    idle_and_dropped()
