"""How many threads to use, and why."""

from dataclasses import dataclass

from simdrt.checks import integer
from simdrt.system import cpus

MAX_THREADS = 256

# Handing a step to another core costs about as long as reading this many bytes of weights, so a
# thread that would get less of an average step slows it down. stories260K, with 50 KB a step,
# gains 13% from a second thread.
MIN_STEP_BYTES_PER_THREAD = 24 * 1024

# A prompt's step uses each weight for many rows. Even a short one has this much more work.
PREFILL_WORK_FACTOR = 8


@dataclass(frozen=True)
class ThreadChoice:
    count: int
    reason: str


def checked_threads(threads: int | None) -> int | None:
    return None if threads is None else integer("threads", threads, 1, MAX_THREADS)


def usable_cpus() -> int:
    return min(cpus.cores().n_logical, cpus.cpu_quota() or MAX_THREADS)


def machine_threads() -> ThreadChoice:
    """One thread for each core that makes a team faster.

    A core's second thread shares its vector units and its path to memory. An efficiency core takes
    fewer chunks, but every step would wait for a very slow one's last.
    """
    cores = cpus.cores()
    limits = [
        ThreadChoice(cores.n_physical, "one for each physical core that this process may use"),
        ThreadChoice(cores.n_useful, "one for each physical core but the slowest kind"),
        ThreadChoice(cpus.cpu_quota() or MAX_THREADS, "the container's CPU quota"),
    ]
    return min(limits, key=lambda limit: limit.count)


def choose_threads(step_bytes: int) -> tuple[ThreadChoice, ThreadChoice]:
    """For decoding and for prefill, where an average step reads `step_bytes` of weights."""
    machine = machine_threads()

    def paid_for(work: int) -> ThreadChoice:
        count = max(1, work // MIN_STEP_BYTES_PER_THREAD)
        too_small = ThreadChoice(count, "the model is too small to gain from more")
        return machine if machine.count <= count else too_small

    return paid_for(step_bytes), paid_for(step_bytes * PREFILL_WORK_FACTOR)
