"""Products of arrays and packed matrices. Each is the model's projection step, planned once."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from simdrt.codegen.targets import choose_target
from simdrt.kernels.buffers import Activations, Span, padded_vector
from simdrt.kernels.launch import Launch, max_rows_for
from simdrt.kernels.projection import Product, projection_steps
from simdrt.ops.common import float32_array, team_of, threads_for
from simdrt.ops.packed import Packed
from simdrt.runtime.plan import Plan
from simdrt.runtime.threads import PREFILL_WORK_FACTOR, checked_threads

T = TypeVar("T")

_projections: dict[tuple[Any, ...], "_Projection"] = {}
_buffers: "weakref.WeakValueDictionary[Hashable, Any]" = weakref.WeakValueDictionary()


class _Projection:
    """A plan and its buffers. Plans of one team take turns, so they share those of one shape."""

    def __init__(
        self, matrices: Sequence[Packed], max_rows: int, has_bias: bool, threads: int | None
    ) -> None:
        shapes = [packed.shape for packed in matrices]
        if len({n_columns for _, n_columns in shapes}) > 1:
            raise ValueError(f"the matrices must have the same number of columns, not {shapes}")
        n_bytes, target = sum(packed.nbytes for packed in matrices), choose_target()
        n_threads = threads_for(n_bytes * min(max_rows, PREFILL_WORK_FACTOR), threads)
        self.team, self.span = team_of(n_threads, target), Span(start=0, stop=1)

        def shared(role: object, make: Callable[..., T], *args: Hashable) -> T:
            return _buffers.setdefault((self.team, role, args), make(*args))

        # An input's padding must stay zero, so its role has the number of real columns.
        width, n_columns = max(packed._matrix.n_columns for packed in matrices), shapes[0][1]
        x = shared(("x", n_columns), Activations, max_rows, width)
        outs = [shared(i, Activations, max_rows, n_rows) for i, (n_rows, _) in enumerate(shapes)]
        self.bias = padded_vector(np.zeros(shapes[0][0]))
        products = [
            Product(packed._matrix, out, self.bias if has_bias else None)
            for packed, out in zip(matrices, outs, strict=True)
        ]
        self._launch = shared("scratch", Launch, target, n_threads, max_rows, n_bytes)
        self.plan = Plan(projection_steps(self._launch, "", x, None, products, self.span), target)
        self.x, self.outs = x.array[:, :n_columns], [out.array for out in outs]
        self.first_x, self.first_outs = self.x[0], [out[0] for out in self.outs]
        self.owners: list[weakref.ref[Packed]] = []


def _projection(
    matrices: Sequence[Packed], max_rows: int, has_bias: bool, threads: int | None
) -> _Projection:
    """Kept until one of the matrices goes, which also frees its id for another."""
    key = *map(id, matrices), max_rows, has_bias, threads
    if projection := _projections.get(key):
        return projection
    for matrix in matrices:
        if not isinstance(matrix, Packed):
            raise TypeError(f"expected a matrix from ops.pack, not {type(matrix).__name__}")
    projection = _projections[key] = _Projection(matrices, max_rows, has_bias, threads)
    forget = partial(_projections.pop, key)  # it is given the dead reference, as a default
    projection.owners = [weakref.ref(matrix, forget) for matrix in matrices]
    return projection


def fused_matvec(
    x: ArrayLike, /, *matrices: Packed, threads: int | None = None
) -> tuple[np.ndarray, ...]:
    """`(W @ x for W in matrices)` as one step, which prepares x once. The formats may differ."""
    if not matrices:
        raise TypeError("expected at least one matrix")
    projection, x = _projection(matrices, 1, False, checked_threads(threads)), float32_array("x", x)
    if x.shape != projection.first_x.shape:
        raise ValueError(f"x must have shape {projection.first_x.shape}, not {x.shape}")
    with projection.team.lock:
        projection.first_x[:] = x
        projection.team.run(projection.plan)
        return tuple(map(np.ndarray.copy, projection.first_outs))


def linear(
    x: ArrayLike, weights: Packed, *, bias: ArrayLike | None = None, threads: int | None = None
) -> np.ndarray:
    """`x @ W.T + bias`, for x shaped (..., columns). A row has the same bits in any batch."""
    x, threads = float32_array("x", x), checked_threads(threads)
    max_rows = max_rows_for(math.prod(x.shape[:-1]))
    projection = _projection([weights], max_rows, bias is not None, threads)
    n_outputs, n_columns = weights.shape
    if x.shape[-1:] != (n_columns,):
        raise ValueError(f"x must have shape (..., {n_columns}), not {x.shape}")
    bias = None if bias is None else float32_array("bias", bias)
    if bias is not None and bias.shape != (n_outputs,):
        raise ValueError(f"bias must have shape ({n_outputs},), not {bias.shape}")
    rows = x.reshape(-1, n_columns)
    out = np.empty((len(rows), n_outputs), np.float32)
    for start in range(0, len(rows), max_rows):
        batch = rows[start : start + max_rows]
        with projection.team.lock:
            projection.x[: len(batch)], projection.span.stop = batch, len(batch)
            if bias is not None:
                projection.bias[:n_outputs] = bias
            projection.team.run(projection.plan)
            out[start : start + max_rows] = projection.outs[0][: len(batch)]
    return out.reshape(*x.shape[:-1], n_outputs)
