"""Times several sides fairly: in turns, so that a noisy machine's moods fall on them all."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from time import perf_counter, sleep
from typing import TypeVar

import numpy as np

Side = TypeVar("Side", bound=Hashable)
Sample = TypeVar("Sample")
Repeater = Callable[
    [int], Callable[[], object]
]  # from a count, a job that does the work that often

TURN_SECONDS, MAX_REPEATS = 1e-3, 200
SETTLE_SECONDS = 1e-3  # the last turn's threads go to sleep within this
WARM_UP_SECONDS = 5e-4  # and this turn's wake up, which a virtual machine takes 0.1 ms over


def seconds_of(job: Callable[[], object]) -> float:
    start = perf_counter()
    job()
    return perf_counter() - start


def short_turn(repeater: Repeater) -> Callable[[], float]:
    """Gives the microseconds that the work takes once, from about a millisecond of it."""
    count, job = 1, repeater(1)

    def turn() -> float:
        nonlocal count, job
        sleep(SETTLE_SECONDS)
        deadline = perf_counter() + WARM_UP_SECONDS
        job()
        while perf_counter() < deadline:
            job()
        seconds = seconds_of(job) / count
        # Asked at every turn: one stall would leave it so short that Python's own time shows.
        if (wanted := min(round(TURN_SECONDS / seconds), MAX_REPEATS)) >= 2 * count:
            count, job = wanted, repeater(wanted)
        return seconds * 1e6

    turn()
    return turn


def turn_order(
    sides: Iterable[Side], n_rounds_done: int, rng: np.random.Generator | None = None
) -> list[Side]:
    """A turn sways the next, so rounds go back and forth, or are shuffled by `rng`."""
    order = list(sides)
    if rng:
        return [order[index] for index in rng.permutation(len(order))]
    return order[::-1] if n_rounds_done % 2 else order


def take_turns(
    sides: Mapping[Side, Callable[[], Sample]],
    min_rounds: int,
    min_seconds: float = 0,
    rng: np.random.Generator | None = None,
) -> dict[Side, list[Sample]]:
    """Each side's samples, one a round."""
    samples: dict[Side, list[Sample]] = {side: [] for side in sides}
    n_rounds, deadline = 0, perf_counter() + min_seconds
    while n_rounds < min_rounds or perf_counter() < deadline:
        for side in turn_order(sides, n_rounds, rng):
            samples[side].append(sides[side]())
        n_rounds += 1
    return samples
