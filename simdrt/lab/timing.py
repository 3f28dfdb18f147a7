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


def seconds_of(job: Callable[[], object]) -> float:
    start = perf_counter()
    job()
    return perf_counter() - start


def short_turn(repeater: Repeater) -> Callable[[], float]:
    """Gives the microseconds that the work takes once, from about a millisecond of it."""
    once = repeater(1)
    seconds = min(seconds_of(once), seconds_of(once))
    count = min(max(1, round(TURN_SECONDS / seconds)), MAX_REPEATS)
    job = repeater(count)

    def turn() -> float:
        sleep(SETTLE_SECONDS)
        job()  # wakes threads and fills caches
        return seconds_of(job) / count * 1e6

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
