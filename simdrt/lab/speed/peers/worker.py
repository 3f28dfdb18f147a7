"""Serves a peer that is a Python library: its version, then an answer for each line of JSON.

This is a script for the user's Python, which need not have simdrt. Its arguments are the model,
and a timer: a file that defines `VERSION`, and `rates` for a decoder or `encoder` for an encoder.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

WARM_UP_TEXTS = 32


def rates(timer: Any, model: Path, *arguments: object) -> list[float]:
    return timer.rates(model, *arguments)


def seconds(timer: Any, model: Path, setting: str, job_file: str, n_runs: int) -> list[float]:
    encode, texts = _encoder(timer, model, setting, job_file)
    encode(texts[:WARM_UP_TEXTS])
    times = []
    for _ in range(n_runs):
        start = time.perf_counter()
        encode(texts)
        times.append(time.perf_counter() - start)
    return times


def save_results(timer: Any, model: Path, setting: str, job_file: str, out: str) -> None:
    encode, texts = _encoder(timer, model, setting, job_file)
    encode(texts).astype("float32").tofile(out)


def _encoder(timer: Any, model: Path, setting: str, job_file: str) -> tuple[Any, list[str]]:
    job = json.loads(Path(job_file).read_text())
    return timer.encoder(model, job, **dict(p.split("=") for p in setting.split())), job["texts"]


TASKS: dict[str, Callable[..., object]] = {f.__name__: f for f in (rates, seconds, save_results)}


def main(model: Path, timer_file: Path) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print, even from C++, is no answer
    spec = spec_from_file_location(timer_file.stem, timer_file)
    assert spec and spec.loader
    spec.loader.exec_module(timer := module_from_spec(spec))
    print(json.dumps(timer.VERSION), file=answers, flush=True)
    for task, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(TASKS[task](timer, model, *arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
