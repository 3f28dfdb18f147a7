"""`simdrt batch` on N lines and on ten times as many: alone, and on two local Dask workers.

Linux only; needs the `cluster` extra. Usage: python bench/batch.py [N]
"""

import filecmp
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import distributed
from common import SHARED, print_header, print_row

STORIES = SHARED / "data" / "llama2c" / "stories260K.bin"
STORIES = STORIES if STORIES.exists() else "stories260K"
N_LINES, N_TOKENS = 2000, 32


def run(folder: Path, n_lines: int, *flags: str) -> tuple[float, int, Path]:
    """A job's seconds from start to exit, its peak resident bytes, and its output."""
    requests, output = folder / "in.jsonl", folder / f"out-{n_lines}-{len(flags)}.jsonl"
    with requests.open("w") as file:
        for n in range(n_lines):
            print(json.dumps({"id": n, "prompt": f"Once upon a time, {n} cats"}), file=file)
    command = [sys.executable, "-m", "simdrt", "batch", STORIES, requests, output, *flags]
    command += ["-s", "1", "--max-tokens", str(N_TOKENS), "--ignore-eos"]
    log, start, peak = folder / "log", time.perf_counter(), 0
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        while process.poll() is None:
            peak = max(peak, peak_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit(log.read_text())
    return time.perf_counter() - start, peak, output


def peak_bytes(pid: int) -> int:
    """Not `ru_maxrss`, which for a child starts at the size of this process."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def report(where: str, n_lines: int, seconds: float, peak: int, *rest: str) -> None:
    rate = n_lines * N_TOKENS / seconds
    print_row(where, f"{n_lines:,}", f"{seconds:.1f}", f"{rate:,.0f}", f"{peak / 1e6:.0f}", *rest)


def main(folder: Path, n_lines: int) -> None:
    run(folder, 1)  # compiles
    print_header(
        "Where", "Lines", "Seconds", "Tokens/s", "Peak RSS, MB", "A worker's, MB", "Same bytes"
    )
    outputs = {}
    for size in n_lines, 10 * n_lines:
        seconds, peak, outputs[size] = run(folder, size)
        report("alone", size, seconds, peak, "", "")
    for size, expected in outputs.items():
        cluster = distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
        with cluster, distributed.Client(cluster) as client:
            seconds, peak, output = run(folder, size, "--cluster", cluster.scheduler_address)
            worker_peak = max(map(peak_bytes, client.run(os.getpid).values()))
        is_same = "yes" if filecmp.cmp(output, expected, shallow=False) else "no"
        report("2 workers", size, seconds, peak, f"{worker_peak / 1e6:.0f}", is_same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else N_LINES)
