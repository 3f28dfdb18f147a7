"""Notices when other programs take a team's cores, and says how many threads are still worth it.

A thread that loses its core in the middle of a chunk holds up its step for a whole time slice. So
on a busy machine, fewer threads are faster.
"""

import math
from collections.abc import Iterable

from simdrt.system import cpus

POLL_SECONDS = 0.03  # several time slices

# Threads that are waiting for a core, on average. One that shares a core with a busy process waits
# half the time; on an idle machine it is nearly 0.
MAX_WAITING = 0.3

# The whole team tries again after this long, which doubles for as long as the contention lasts.
FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 0.1, 3.2


class ContentionMonitor:
    def __init__(self, n_threads: int) -> None:
        self._most = self._size = n_threads
        self._waited: dict[int, float] = {}
        self._last_poll = self.next_poll = self._next_try = 0.0
        self._backoff, self._was_contended = FIRST_BACKOFF_SECONDS, False

    def poll(self, thread_ids: Iterable[int], now: float) -> int:
        """The size that the team should have, given the threads that it has had."""
        waited = {thread: cpus.seconds_without_a_core(thread) for thread in thread_ids}
        is_measured = waited.keys() == self._waited.keys()
        lately = sum(waited.values()) - sum(self._waited.values())
        n_waiting = lately / (now - self._last_poll) if is_measured else 0
        self._waited, self._last_poll, self.next_poll = waited, now, now + POLL_SECONDS
        # A first sign may be a passing process, or two threads that the system will soon part.
        is_suspected = self._was_contended or self._backoff > FIRST_BACKOFF_SECONDS
        self._was_contended = n_waiting > MAX_WAITING
        if self._was_contended and is_suspected and self._size > 1:
            self._size = max(1, self._size - math.ceil(n_waiting - MAX_WAITING))
            self._next_try = now + self._backoff
            self._backoff = min(2 * self._backoff, LONGEST_BACKOFF_SECONDS)
        elif self._size < self._most and now > self._next_try:
            self._size = self._most
        elif is_measured and self._size == self._most and not self._was_contended:
            self._backoff = FIRST_BACKOFF_SECONDS
        return self._size
