"""Records what `replay.py` replays: a model's chunks, real runs beside them, and the machine.

It needs two idle cores, and a model with no experts. It adds its rounds to the file.
"""

import argparse
import copy
import pickle
import statistics
from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np
from replay_costs import Recorder
from replay_machine import measure_machine

from simdrt import load
from simdrt.generation.options import Options
from simdrt.kernels.buffers import PASS_ROWS
from simdrt.lab.probes import read_rate
from simdrt.lab.workloads import DECODE, PREFILL, random_tokens
from simdrt.system.cpus import cpu_name

REAL_THREADS = 1, 2
DEPTH = 64  # the mean position of `simdrt bench`'s decoded tokens
N_DECODED = 5
ROUNDS = {DECODE: 15, PREFILL: 5}


def with_threads(model, n_threads: int, is_recorded: bool):
    model, engine = copy.copy(model), model.engine
    tuning = replace(engine.tuning, decode_threads=n_threads, prefill_threads=n_threads)
    model.engine = engine = engine.retuned(tuning)
    if is_recorded:
        engine.team = engine.rows_team = Recorder(n_threads, engine.target)
    return model


def pieces(model, cache, phase):
    """The generation loop's passes that are timed: a whole one of a prompt, or later tokens."""
    n_kept, n_read, n_written = (0, PASS_ROWS, 1) if phase == PREFILL else (DEPTH, 1, 1 + N_DECODED)
    options = Options(max_tokens=n_written, temperature=0, ignore_eos=True, speculate="off")
    prompt = random_tokens(n_kept + n_read, model.config.vocab_size)
    cache.truncate(n_kept)
    loop = model.pieces(model.generation(prompt, options), cache)
    if phase == DECODE:
        next(loop)
    return islice(loop, N_DECODED if phase == DECODE else 1)  # the closing piece has no pass


def real_seconds(model, cache, phase) -> float:
    loop = pieces(model, cache, phase)
    return statistics.median(np.diff([perf_counter(), *(perf_counter() for _ in loop)]))


def recorded_passes(model, cache, phase) -> list:
    loop, recorder, runs = pieces(model, cache, phase), model.engine.team, []
    recorder.runs, recorder.last_stop = [], perf_counter()
    for _ in loop:
        runs.append(recorder.runs)
        recorder.runs = []
    return [recorder.steps(each, len(cache.tokens)) for each in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--cores", type=int, nargs="+", default=[16])
    for phase, n_rounds in ROUNDS.items():
        parser.add_argument(f"--{phase}-rounds", type=int, default=n_rounds)
    args = parser.parse_args()

    model = load(args.model, threads=2, progress=False)
    engine = model.engine
    read_gbps = read_rate(engine.team, engine.target, engine.weights.memory, progress=False)
    sides = {("real", n): with_threads(model, n, False) for n in REAL_THREADS}
    sides |= {("passes", n): with_threads(model, n, True) for n in (*REAL_THREADS, *args.cores)}
    cache = engine.new_cache()
    engine.feed(cache, random_tokens(PASS_ROWS, model.config.vocab_size))
    for phase in DECODE, PREFILL:
        for n_done in range(getattr(args, f"{phase}_rounds")):
            found = {"model": args.model.stem, "cpu": cpu_name(), "phase": phase}
            found |= {
                "machine": measure_machine(engine.target, 1e9 * read_gbps()),
                "real": {},
                "passes": {},
            }
            for kind, n in [*sides][:: -1 if n_done % 2 else 1]:
                measure = real_seconds if kind == "real" else recorded_passes
                found[kind][n] = measure(sides[kind, n], cache, phase)
            with args.recording.open("ab") as file:
                pickle.dump(found, file)


if __name__ == "__main__":
    main()
