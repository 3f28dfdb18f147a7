"""Arithmetic on a matrix together with its adapter's change, for before a pass is run."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from simdrt import ops
from simdrt.graph.tensors import LowRank, Tensor
from simdrt.graph.weights import SLAB_BYTES, checked_vector


def merged(tensor: Tensor) -> Tensor:
    """The two as one matrix, in float32."""
    if not (change := tensor.change):
        return tensor

    product = _product(change)

    def read(start: int, stop: int) -> np.ndarray:
        rows = tensor.as_float32(start, stop) + product(start, stop)
        if not change.gains:
            return rows
        gains = change.gains.as_float32()
        return rows * (gains if change.is_lookup else gains[start:stop, np.newaxis])

    return replace(tensor, dtype=np.dtype(np.float32), read=read, change=None, order=None)


def _product(change: LowRank) -> Callable[[int, int], np.ndarray]:
    """Reads rows of scale * b @ a. Our own matmul, unlike BLAS, has the same bits everywhere."""
    rank, height = change.b.shape[1], change.b.n_rows
    n_matrices = change.a.n_rows // rank  # in a stack

    @functools.cache
    def packed() -> list[ops.Packed]:
        a = checked_vector(change.a).reshape(n_matrices, rank, -1)
        return [ops.pack(each.T, threads=1) for each in a]

    def read(start: int, stop: int) -> np.ndarray:
        b = change.b.as_float32(start, stop) * np.float32(change.scale)
        owners = np.arange(start, stop) * n_matrices // height
        parts = (ops.linear(b[owners == n], packed()[n], threads=1) for n in np.unique(owners))
        return np.concatenate([*parts])

    return read


def dora_gains(tensor: Tensor, magnitudes: Tensor, axis: int) -> Tensor:
    """What gives each output's weights their magnitude, as a length along `axis`."""

    @np.errstate(all="ignore")  # what is not finite is reported as it is loaded
    def compute() -> np.ndarray:
        whole, n_rows = merged(tensor), tensor.n_rows
        step = n_rows if tensor.is_read_whole else SLAB_BYTES // tensor.shape[1] + 1
        slabs = (whole.read(start, min(start + step, n_rows)) for start in range(0, n_rows, step))
        squares = [np.square(slab, dtype=float).sum(axis) for slab in slabs]
        return magnitudes.as_float32() / np.sqrt(np.concatenate(squares) if axis else sum(squares))

    return Tensor.computed(magnitudes.name, magnitudes.shape, compute)
