"""Speed on more cores than this machine has, simulated from the files of `replay_record.py`.

It first checks the replay against the real runs of one and two threads in the same rounds.
"""

import argparse
import pickle
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from common import print_row
from replay_team import Machine, replay

from simdrt.kernels.buffers import PASS_ROWS
from simdrt.lab.workloads import DECODE


def read_rounds(paths: list[Path]) -> dict[tuple[str, str], list[dict]]:
    """By model and phase."""
    rounds = defaultdict(list)
    for path in paths:
        with path.open("rb") as file:
            while file.peek():
                found = pickle.load(file)
                rounds[found["model"], found["phase"]].append(found)
    return rounds


def chip(text: str) -> list[float]:
    """Each core's speed, from a text such as "16" or "2+10x0.5". The caller has the first."""
    kinds = [kind.partition("x") for kind in text.split("+")]
    return [float(speed or 1) for count, _, speed in kinds for _ in range(int(count))]


def seconds(found: dict, machine: Machine, speeds: list[float]) -> float:
    """Of a round's median pass."""
    passes = found["passes"][len(speeds)]
    return median(sum(length for _, length in replay(each, machine, speeds)) for each in passes)


def print_table(*columns: str) -> None:
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_check(rounds: dict) -> None:
    print_table("Model", "Work", "Rounds", "Threads", "Real, ms", "Replay over real", "Range")
    for (model, phase), each in rounds.items():
        for n in each[0]["real"]:
            ratios = [seconds(r, r["machine"], [1] * n) / r["real"][n] for r in each]
            real, spread = median(r["real"][n] for r in each), (min(ratios), max(ratios))
            cells = (
                f"{real * 1e3:,.1f}",
                f"{median(ratios):.2f}",
                "{:.2f} to {:.2f}".format(*spread),
            )
            print_row(model, phase, len(each), n, *cells)


def print_predictions(rounds: dict, machine: Machine, chips: list[str]) -> None:
    print_table("Model", "Work", "Cores", "Simulated tok/s", "Over one core", "Of the cap")
    for (model, phase), each in rounds.items():
        alone = [seconds(r, machine, [1]) for r in each]
        n_bytes = sum(c.memory_bytes for step in each[0]["passes"][1][0] for c in step.chunks)
        for text in chips:
            times = [seconds(r, machine, chip(text)) for r in each]
            gain = median(one / many for one, many in zip(alone, times, strict=True))
            rate = (1 if phase == DECODE else PASS_ROWS) / median(times)
            of_cap = n_bytes / median(times) / machine.bandwidth
            print_row(model, phase, text, f"{rate:,.0f}", f"{gain:.1f}", f"{of_cap:.0%}")


def print_steps(rounds: dict, machine: Machine, speeds: list[float]) -> None:
    """A step can be no shorter than its work over all the cores, or than its reading."""
    print_table("Model", "Work", "Step", "Simulated µs", "Work", "Reading")
    for (model, phase), each in rounds.items():
        passes, tables = [steps for r in each for steps in r["passes"][len(speeds)]], []
        for steps in passes:
            lengths, work, reading = Counter(), Counter(), Counter()
            for name, length in replay(steps, machine, speeds):
                lengths[name] += length
            for name, chunks, *_ in steps:
                work[name] += sum(chunk.seconds for chunk in chunks) / sum(speeds)
                reading[name] += sum(chunk.memory_bytes for chunk in chunks) / machine.bandwidth
            tables.append((lengths, work, reading))
        for name in lengths:
            medians = (median(t[name] for t in column) for column in zip(*tables, strict=True))
            print_row(model, phase, name, *(f"{value * 1e6:,.0f}" for value in medians))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="+")
    parser.add_argument("--cap", type=float, default=80, help="memory's GB/s (default: 80)")
    parser.add_argument("--cores", nargs="+", default=["16"], help="such as 16, or 2+10x0.5")
    parser.add_argument("--distance", type=float, default=1, help="scales transfers between cores")
    parser.add_argument("--steps", action="store_true", help="also list each step's time")
    args = parser.parse_args()

    rounds = read_rounds(args.recordings)
    everything = [found for each in rounds.values() for found in each]
    columns = zip(*(found["machine"] for found in everything), strict=True)
    here = Machine(*map(median, columns))
    machine = here._replace(
        bandwidth=args.cap * 1e9,
        line_seconds=here.line_seconds * args.distance,
        byte_seconds=here.byte_seconds * args.distance,
    )
    print(f"CPU: {everything[0]['cpu']}, reading {here.bandwidth / 1e9:.0f} GB/s on two cores")
    print(
        f"Simulated: {args.cap:g} GB/s; a line between cores in {machine.line_seconds * 1e9:.0f}"
        f" ns, and many at {1e-9 / machine.byte_seconds:.1f} GB/s; waking a thread takes"
        f" {machine.waking_seconds * 1e6:.0f} µs, and it runs after"
        f" {machine.woken_seconds * 1e6:.0f}"
    )
    print_check(rounds)
    print_predictions(rounds, machine, args.cores)
    if args.steps:
        print_steps(rounds, machine, chip(args.cores[0]))


if __name__ == "__main__":
    main()
