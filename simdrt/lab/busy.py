"""Notices other programs on the cores. Beside them, a timing is of the system's scheduler."""

import contextlib
import time
from collections.abc import Iterator

import psutil

# Others may use this much of a core, as an idle desktop does, and half of the cores that the work
# leaves free. More would share a core or a cache with it.
MAX_OTHER_CORES, SHARE_OF_FREE_CORES = 0.25, 0.5

MIN_SECONDS = 0.25  # the system counts in ticks of 10 ms
WORKING = "user", "nice", "system", "irq", "softirq", "steal"  # the last is a hypervisor's


def _seconds_of_work() -> tuple[float, int]:
    """By other processes so far, on the CPUs that this one may use; and how many those are."""
    times, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    ours = [times[cpu] for cpu in allowed if cpu < len(times)] or times
    seconds = sum(getattr(cpu, state, 0) for cpu in ours for state in WORKING)
    return seconds - time.process_time(), len(ours)


class OtherWork:
    """Adds up over all that it watches, which must run in this process."""

    def __init__(self, n_threads: int) -> None:
        self._n_threads, self._allowed, self._seconds = n_threads, 0.0, 0.0

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        start, (before, n_cpus) = time.perf_counter(), _seconds_of_work()
        yield
        time.sleep(max(0, start + MIN_SECONDS - time.perf_counter()))
        n_cores = MAX_OTHER_CORES + SHARE_OF_FREE_CORES * max(0, n_cpus - self._n_threads)
        self._seconds += _seconds_of_work()[0] - before
        self._allowed += n_cores * (time.perf_counter() - start)

    @property
    def is_busy(self) -> bool:
        return self._seconds > self._allowed
