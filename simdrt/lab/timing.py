"""How the lab times anything: sides take turns, and a gain is a ratio of turns taken together.

A noisy machine's moods then fall on every side alike.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import psutil

from simdrt.codegen.targets import Target
from simdrt.runtime.plan import Plan, Step

Side = TypeVar("Side", bound=Hashable)
Sample = TypeVar("Sample")
Timer = Callable[[int], float]  # the seconds that its work takes, when done so many times

TURN_SECONDS, MAX_REPEATS = 1e-3, 200
SETTLE_SECONDS = 1e-3  # the last turn's threads go to sleep within this
WARM_UP_SECONDS = 5e-4  # and this turn's wake up, which a virtual machine takes 0.1 ms over

MIN_ROUNDS = 9  # unless a caller asks otherwise
FEWEST_FOR_95 = 6  # rounds; even the whole range of fewer ratios is no 95% interval
SMALLEST_DIFFERENCE = 0.01  # where the same code lies in memory moves its speed by this much
NO_DIFFERENCE, NO_VERDICT = "no measurable difference", "no verdict"
PAIRED = (
    "A gain is the median ratio of turns taken in pairs, ± half its 95% interval. "
    "So it need not be the ratio of two medians."
)

# Others may use this much of a core, as an idle desktop does, and half of the cores that the work
# leaves free. More would share a core or a cache with it.
MAX_OTHER_CORES, SHARE_OF_FREE_CORES = 0.25, 0.5
MIN_WATCH_SECONDS = 0.25  # the system counts in ticks of 10 ms
WORKING = "user", "nice", "system", "irq", "softirq", "steal"  # the last is a hypervisor's


def rounds(
    sides: Iterable[Side], n_rounds: int | None = None, seconds: float = 0
) -> Iterator[list[Side]]:
    """The order of the sides in each round, for at least so many rounds and seconds.

    A turn sways the next, so a round is shuffled, and the one after it goes the other way.
    """
    order, rng, n_done = list(sides), np.random.default_rng(0), 0
    deadline = time.perf_counter() + seconds
    while n_done < (n_rounds or MIN_ROUNDS) or time.perf_counter() < deadline:
        order = order[::-1] if n_done % 2 else [order[i] for i in rng.permutation(len(order))]
        yield order
        n_done += 1


def take_turns(
    sides: Mapping[Side, Callable[[], Sample]],
    n_rounds: int | None = None,
    seconds: float = 0,
    after_round: Callable[[], object] = lambda: None,
) -> dict[Side, list[Sample]]:
    """Each side's samples, one for each of the `rounds`."""
    samples: dict[Side, list[Sample]] = {side: [] for side in sides}
    for order in rounds(sides, n_rounds, seconds):
        for side in order:
            samples[side].append(sides[side]())
        after_round()
    return samples


def seconds_of(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def call_timer(call: Callable[[], object]) -> Timer:
    def timer(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return time.perf_counter() - start

    return timer


def steps_timer(run: Callable[[Plan], object], steps: list[Step], target: Target) -> Timer:
    """The repeats are one plan, so Python is not in their time."""
    job = functools.cache(lambda count: functools.partial(run, Plan(steps * count, target)))
    return lambda count: seconds_of(job(count))


def short_turn(timer: Timer) -> Callable[[], float]:
    """Gives the microseconds that the work takes once, from about a millisecond of it."""
    count = 1

    def turn() -> float:
        nonlocal count
        time.sleep(SETTLE_SECONDS)
        deadline = time.perf_counter() + WARM_UP_SECONDS
        timer(count)
        while time.perf_counter() < deadline:
            timer(count)
        seconds = max(timer(count) / count, 1e-9)  # a coarse clock may not have ticked
        # Asked at every turn: one stall would leave it so short that Python's own time shows.
        if (wanted := min(round(TURN_SECONDS / seconds), MAX_REPEATS)) >= 2 * count:
            count = wanted
        return seconds * 1e6

    turn()
    return turn


class Gain(NamedTuple):
    ratio: float  # the median, over the rounds
    low: float  # the ends of its 95% interval
    high: float
    is_clear: bool  # whether noise cannot explain it

    def __str__(self) -> str:
        digits = 3 if abs(self.ratio - 1) < 0.1 else 2
        return f"{self.ratio:.{digits}f}x ±{(self.high - self.low) / 2:.{digits}f}"

    def verdict(self, is_busy: bool) -> str:
        if is_busy or not self.is_clear:
            return NO_VERDICT if is_busy else NO_DIFFERENCE
        return f"{self}, {'a gain' if self.ratio > 1 else 'a loss'}"


def gain_of(above: Sequence[float], below: Sequence[float], sigmas: float = 2) -> Gain:
    """Of samples taken in pairs. To be clear, it must stand `sigmas` away from 1."""
    ratios = np.sort(np.divide(above, below))

    def interval(sigmas: float) -> tuple[float, float]:
        # A ratio is above the true median on the toss of a coin, and n tosses vary by sqrt(n) / 2.
        n_left_out = max(0, int((len(ratios) - sigmas * len(ratios) ** 0.5) / 2))
        return float(ratios[n_left_out]), float(ratios[-1 - n_left_out])

    ratio, (low, high) = float(np.median(ratios)), interval(sigmas)
    is_contradicted = (ratio > 1) != (np.median(above) > np.median(below))
    is_small = abs(ratio - 1) < max(SMALLEST_DIFFERENCE, (high - low) / 2)
    return Gain(ratio, *interval(2), not (low <= 1 <= high or is_small or is_contradicted))


def _seconds_of_work() -> tuple[float, int]:
    """By other processes so far, on the CPUs that this one may use; and how many those are."""
    times, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    ours = [times[cpu] for cpu in allowed if cpu < len(times)] or times
    seconds = sum(getattr(cpu, state, 0) for cpu in ours for state in WORKING)
    return seconds - time.process_time(), len(ours)


class OtherWork:
    """Notices other programs on the cores. Beside them, a timing is of the system's scheduler.

    It adds up over all that it watches, which must run in this process.
    """

    def __init__(self) -> None:
        self._allowed, self._seconds = 0.0, 0.0

    @contextlib.contextmanager
    def watch(self, n_threads: int) -> Iterator[None]:
        start, (before, n_cpus) = time.perf_counter(), _seconds_of_work()
        yield
        time.sleep(max(0, start + MIN_WATCH_SECONDS - time.perf_counter()))
        n_cores = MAX_OTHER_CORES + SHARE_OF_FREE_CORES * max(0, n_cpus - n_threads)
        self._seconds += _seconds_of_work()[0] - before
        self._allowed += n_cores * (time.perf_counter() - start)

    @property
    def is_busy(self) -> bool:
        return self._seconds > self._allowed
