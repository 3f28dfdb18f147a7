"""ONNX's ScatterND."""

import math

import numpy as np
from numpy.typing import ArrayLike

from simdrt.codegen.targets import choose_target
from simdrt.kernels.scatter import scatter_task
from simdrt.ops.common import float32_array, team_of, threads_for
from simdrt.runtime.plan import Plan, Step
from simdrt.runtime.threads import checked_threads

MODES = "update", "add"


def scatter_nd(
    data: ArrayLike,
    indices: ArrayLike,
    updates: ArrayLike,
    *,
    mode: str = "update",
    threads: int | None = None,
) -> np.ndarray:
    """A copy of `data` in which, for each i in order, `data[*indices[i]]` is set to `updates[i]`.

    The last axis of `indices` runs over the first axes of `data`; negative ones count from the end.
    mode: "update" keeps the last of repeated indices, and "add" adds them all.
    """
    data, updates = float32_array("data", data), float32_array("updates", updates)
    indices, threads = np.asarray(indices), checked_threads(threads)
    if mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(MODES)}")
    offsets = _offsets(data.shape, indices)
    if updates.shape != (shape := indices.shape[:-1] + data.shape[indices.shape[-1] :]):
        raise ValueError(f"updates must have shape {shape}, not {updates.shape}")
    if not updates.size:
        return data.copy()

    out, target = np.empty(data.shape, np.float32), choose_target()
    n_threads = threads_for(max(data.nbytes, updates.nbytes), threads)
    # The copy is one update as large as the output.
    copy = scatter_task(out, np.zeros(1, np.int64), np.ascontiguousarray(data), False, n_threads)
    update = scatter_task(out, offsets, np.ascontiguousarray(updates), mode == "add", n_threads)
    plan = Plan([Step("copy", [copy]), Step(mode, [update])], target)
    team = team_of(n_threads, target)
    with team.lock:
        team.run(plan)
    return out


def _offsets(shape: tuple[int, ...], indices: np.ndarray) -> np.ndarray:
    """Where each indexed slice starts, in elements."""
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if indices.ndim == 0 or indices.shape[-1] > len(shape):
        raise ValueError(
            f"indices of shape {indices.shape} must end in an axis of at most {len(shape)}"
        )
    offsets = np.zeros(math.prod(indices.shape[:-1]), np.int64)
    for axis, size in enumerate(shape[: indices.shape[-1] if offsets.size else 0]):
        column = indices[..., axis].ravel()
        for index in int(column.min()), int(column.max()):
            if not -size <= index < size:
                raise ValueError(f"index {index} is outside axis {axis}, which has size {size}")
        column = column.astype(np.int64)
        offsets += np.where(column < 0, column + size, column) * math.prod(shape[axis + 1 :])
    return offsets
