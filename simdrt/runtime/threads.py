"""How many threads to use, and why."""

from dataclasses import dataclass

from simdrt.runtime import system

MAX_THREADS = 256

# Handing a step to another core costs about as long as reading this many bytes of weights, so a
# thread that would get less of an average step slows it down.
MIN_STEP_BYTES_PER_THREAD = 48 * 1024


@dataclass(frozen=True)
class ThreadChoice:
    count: int
    reason: str


def machine_threads() -> ThreadChoice:
    """One thread a core: a second one shares the same vector units and memory bandwidth."""
    limits = [
        ThreadChoice(system.physical_cores(), "one for each physical core"),
        ThreadChoice(system.allowed_cpus(), "the CPUs that this process may run on"),
        ThreadChoice(system.cpu_quota() or MAX_THREADS, "the container's CPU quota"),
    ]
    return min(limits, key=lambda limit: limit.count)


def choose_threads(requested: int | None, step_bytes: int) -> ThreadChoice:
    """For a model whose average step reads `step_bytes` of weights."""
    if requested is not None:
        return ThreadChoice(requested, "as requested")
    useful = ThreadChoice(
        max(1, step_bytes // MIN_STEP_BYTES_PER_THREAD), "the model is too small to gain from more"
    )
    if useful.count == 1:
        return useful
    return min(machine_threads(), useful, key=lambda limit: limit.count)
