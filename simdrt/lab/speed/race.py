"""Times several runners fairly on a noisy machine: in turns, and each at its best settings."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from simdrt.lab.timing import turn_order
from simdrt.lab.work import DECODE, PREFILL, Phase, Work

# One turn's rate can be this far out. A setting leaves the race when even its best turn is further
# behind its runner's leader than this, divided by the number of rounds so far.
NOISE = 0.25
N_FINALISTS = 2  # each round also halves the number of a runner's settings, down to this

MAX_RUNS = 200


class Runner(ABC):
    name: str
    version = ""
    phases: Sequence[Phase] = PREFILL, DECODE
    settings: Sequence[str] = ("",)
    target: str | None = None  # the instructions that it runs, where that is known
    is_serial = False  # it ignores the thread count
    handicaps: Sequence[str] = ()  # what its build lacks, such as "no avx2"
    turn_seconds = 1.5  # short work is repeated for about this long, and its median is the turn's

    @abstractmethod
    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        """Tokens/s in each run of each phase of the work."""


class EncoderRunner(Runner):
    """A run is all the texts, from tokenising to pooling. Padding does not count as tokens."""

    phases = (PREFILL,)
    weights: tuple[str, float] | None = None  # their format and bits, if they are not simdrt's

    @abstractmethod
    def seconds(self, setting: str, n_runs: int) -> list[float]: ...

    @abstractmethod
    def results(self, setting: str) -> np.ndarray:
        """A vector or a score for each text, in their order."""

    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        times = self.seconds(setting, n_runs[PREFILL])
        return {PREFILL: [work.n_tokens[PREFILL] / seconds for seconds in times]}


@dataclass(eq=False)
class Entry:
    """One runner at one setting in one phase."""

    runner: Runner
    setting: str
    phase: Phase
    rates: list[float] = field(default_factory=list)  # one a turn

    @property
    def median(self) -> float:
        return statistics.median(self.rates)


def race(
    runners: Sequence[Runner], work: Work, n_rounds: int, advance: Callable[[int], object]
) -> list[Entry]:
    """Each runner's best entry in each phase."""
    entries = [
        Entry(runner, setting, phase)
        for runner in runners
        for setting in runner.settings
        for phase in work.n_tokens
        if phase in runner.phases
    ]
    for index in range(n_rounds):
        turns = dict.fromkeys((entry.runner, entry.setting) for entry in entries)
        for turn in turn_order(turns, index):
            mine = [entry for entry in entries if (entry.runner, entry.setting) == turn]
            _take_turn(mine, work)
            if index == 0 and (short := [entry for entry in mine if _n_runs(entry, work) > 1]):
                _take_turn(short, work)
                for entry in short:
                    del entry.rates[0]  # that was its warm-up
        entries = [entry for entry in entries if _stays(entry, _ranking(entry, entries), index + 1)]
        advance(1)
    return [entry for entry in entries if entry is _ranking(entry, entries)[0]]


def _n_runs(entry: Entry, work: Work) -> int:
    seconds = work.n_tokens[entry.phase] / entry.rates[-1] if entry.rates else math.inf
    return min(max(round(entry.runner.turn_seconds / seconds), 1), MAX_RUNS)


def _take_turn(entries: list[Entry], work: Work) -> None:
    n_runs = {entry.phase: _n_runs(entry, work) for entry in entries}
    work = replace(work, n_tokens={phase: work.n_tokens[phase] for phase in n_runs})
    rates = entries[0].runner.run(entries[0].setting, work, n_runs)
    for entry in entries:
        entry.rates.append(statistics.median_high(rates[entry.phase]))  # of two, the warm one


def _ranking(entry: Entry, entries: list[Entry]) -> list[Entry]:
    """The settings of the entry's runner in its phase, best first."""
    rivals = (e for e in entries if e.runner is entry.runner and e.phase == entry.phase)
    return sorted(rivals, key=lambda rival: -rival.median)


def _stays(entry: Entry, ranking: list[Entry], n_rounds: int) -> bool:
    is_close = max(entry.rates) >= (1 - NOISE / n_rounds) * ranking[0].median
    return is_close and entry in ranking[: max(N_FINALISTS, math.ceil(len(ranking) / 2))]
