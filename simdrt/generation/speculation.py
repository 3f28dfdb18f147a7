"""Decides how many draft tokens a pass checks: as many as give the most tokens a second."""

from collections.abc import Sequence

from simdrt.generation.generation import Generation
from simdrt.kernels.launch import FEW_ROWS

# Before it is measured, each further row is taken to cost this share of the first. That is about
# the least that it can, so every size gets tried when it might pay.
PRIOR_ROW_COST = 0.12

# Measured costs sink slowly, so a size that was once unlucky gets another try.
FORGETTING_PASSES, FORGETTING_RATE = 32, 0.02

PLAIN_PASS_PERIOD = 64  # one pass in this many has no drafts, to keep the scale of costs true

LEARNING_RATE = 0.3
MAX_SURPRISE = 2  # a pass that took longer than expected by more than this was interrupted
MIN_CHANCE = 0.1  # a draft token that is less likely would not pay even for the cheapest row
MIN_GAIN = 1.03  # chances and costs are both estimates

# Drafting takes about 5 µs of Python a token, which a faster model would not win back.
MIN_PASS_SECONDS = 200e-6


class Speculator:
    """What one model's passes cost on this machine, and so which drafts are worth checking."""

    def __init__(self) -> None:
        self._one_row_seconds = 0.0
        # Costs are relative to one row's, so that they stay true when the machine's speed drifts.
        self._measured: dict[int, float] = {}
        self._cost, self._n_passes = _every_cost(self._measured), 0

    def learn(self, n_sequences: int, n_rows: int, seconds: float) -> None:
        """From a pass that read no prompt. One with no drafts sets the scale for the others."""
        measured, cost = self._measured, self._cost[n_rows]
        self._one_row_seconds = self._one_row_seconds or seconds / cost
        surprise = min(seconds / (self._one_row_seconds * cost), MAX_SURPRISE)
        if n_rows == n_sequences:
            was_cold = surprise < 1 / MAX_SURPRISE  # as the very first pass is
            self._one_row_seconds *= surprise ** (1 if was_cold else LEARNING_RATE)
        else:
            weight = LEARNING_RATE if n_rows in measured else 1
            measured[n_rows] = max(1, cost * surprise**weight)
        self._n_passes += 1
        if forgets := self._n_passes % FORGETTING_PASSES == 0:
            for n in measured:
                measured[n] -= FORGETTING_RATE * (measured[n] - 1)
        if forgets or n_rows > n_sequences:
            self._cost = _every_cost(measured)

    def is_worth_drafting(self, generation: Generation) -> bool:
        """Whether its first draft token could pay for a row. This also updates its drafter."""
        drafter = generation.drafter
        if not drafter or self._one_row_seconds < MIN_PASS_SECONDS:
            return False
        if self._n_passes % PLAIN_PASS_PERIOD == 1:
            return False
        return drafter.follow(generation.tokens, self._one_row_seconds) >= MIN_CHANCE

    def allot(self, generations: Sequence[Generation], n_forced: int = 0) -> list[int]:
        """The number of draft tokens for each. The likeliest of them all get the rows.

        Rows for forced tokens take up room, and must be paid for with drafts or without.
        """
        room = max(0, FEW_ROWS - len(generations) - n_forced)
        counts, n_rows, offers = [0] * len(generations), len(generations), []
        for index, generation in enumerate(generations):
            if room and self.is_worth_drafting(generation) and (drafter := generation.drafter):
                chances = drafter.chances(min(generation.n_left - 1, room))
                offers += [(p, drafter.cost, index) for p in chances if p >= MIN_CHANCE]
        offers.sort(reverse=True)
        n_tokens, drafting = float(n_rows), 0.0
        best_rate, n_taken = MIN_GAIN * n_tokens / self._cost[n_rows], 0
        for count, (chance, draft_cost, _) in enumerate(offers[:room], 1):
            n_tokens += chance
            drafting += draft_cost
            if (rate := n_tokens / (self._cost[n_rows + count] + drafting)) > best_rate:
                best_rate, n_taken = rate, count
        for *_, index in offers[:n_taken]:
            counts[index] += 1
        return counts


def _every_cost(measured: dict[int, float]) -> dict[int, float]:
    """Sizes that have not run are taken to cost as much a row as the last smaller one that has."""
    row_costs = {n: (cost - 1) / (n - 1) for n, cost in measured.items()} or {1: PRIOR_ROW_COST}
    costs, row_cost = {}, row_costs[min(row_costs)]
    for n in range(1, FEW_ROWS + 1):
        row_cost = row_costs.get(n, row_cost)
        costs[n] = 1 + row_cost * (n - 1)
    for n in range(FEW_ROWS - 1, 1, -1):  # fewer rows never cost more
        costs[n] = min(costs[n], costs[n + 1])
    return costs
