"""What the operations share: their threads, and the check of an array."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from simdrt.codegen.targets import Target
from simdrt.runtime.team import Team
from simdrt.runtime.threads import MIN_STEP_BYTES_PER_THREAD, machine_threads

MAX_TEAMS = 8  # that are kept while no plan uses them


def float32_array(name: str, value: ArrayLike) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype != np.float32:
        raise TypeError(f"{name} must be float32, not {array.dtype}; use .astype(np.float32)")
    return array


def threads_for(n_bytes: int, requested: int | None) -> int:
    """As many as the work pays for, unless the caller says."""
    return requested or max(1, min(n_bytes // MIN_STEP_BYTES_PER_THREAD, _n_cores()))


@functools.cache
def _n_cores() -> int:
    return machine_threads().count


@functools.lru_cache(MAX_TEAMS)
def team_of(n_threads: int, target: Target) -> Team:
    return Team(n_threads, target)
