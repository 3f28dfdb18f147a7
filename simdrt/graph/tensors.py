"""What a loader hands over: named tensors that are read a few rows at a time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats import FORMATS
from simdrt.kernels.format_check import dequantized
from simdrt.registry import blaming
from simdrt.simd import BF16

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tensor:
    """A matrix is (outputs, inputs). A stack of them is read as one, and a vector's row is one
    number."""

    name: str  # as the user's file calls it, for messages
    shape: Shape
    format: str  # what it is stored as
    dtype: np.dtype  # of `read`: float32, float16, bfloat16's bits, or GGML's blocks as bytes
    read: Callable[[int, int], np.ndarray]  # the rows from start to stop
    is_read_whole: bool = False  # for any rows, so they are best asked for at once
    change: "LowRank | None" = None  # an adapter's, which `read` leaves out
    order: np.ndarray | None = None  # of the columns in its blocks, where that is another

    @classmethod
    def computed(
        cls, name: str, shape: Shape, compute: Callable[[], np.ndarray], format: str = "f32"
    ) -> "Tensor":
        """A small one, which is made whole when it is first read."""
        values = functools.cache(lambda: compute().astype(np.float32))
        return cls(name, shape, format, np.dtype(np.float32), lambda a, b: values()[a:b])

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape[:-1] or self.shape)

    @property
    def is_in_blocks(self) -> bool:
        return self.dtype == np.uint8

    def read_floats(self, start: int, stop: int) -> np.ndarray:
        rows = self.read(start, stop)
        if not self.is_in_blocks:
            return rows
        with blaming(f"the format {self.format}"):  # a damaged scale is reported as rows are packed
            values = dequantized(FORMATS[self.format], rows)
        return values if self.order is None else values[:, np.argsort(self.order)]

    def as_float32(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        values = self.read_floats(start, stop or self.n_rows)
        if values.dtype == BF16.dtype:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)

    def take(self, rows: np.ndarray) -> "Tensor":
        """Those rows, in that order."""

        def read(start: int, stop: int) -> np.ndarray:
            first, last = int(rows[start:stop].min()), int(rows[start:stop].max())
            return self.read(first, last + 1)[rows[start:stop] - first]

        shape, change = (len(rows), *self.shape[1:][-1:]), self.change and self.change.take(rows)
        return replace(self, shape=shape, read=read, change=change)

    def take_columns(self, order: np.ndarray) -> "Tensor":
        """All of them, in that order."""
        change = self.change and self.change._replace(a=self.change.a.take_columns(order))
        if self.is_in_blocks:
            places = np.argsort(order)[slice(None) if self.order is None else self.order]
            return replace(self, order=places, change=change)
        return replace(self.mapped(lambda rows: rows[:, order]), change=change)

    def as_one_matrix(self) -> "Tensor":
        """A stack's matrices end to end, which can still be read straight from the file."""
        return replace(self, shape=(self.n_rows, self.shape[-1]))

    def transposed(self) -> "Tensor":
        if self.is_in_blocks:
            raise SimdrtError(f"{self.name} is stored transposed, so it must be in floats")

        def read(start: int, stop: int) -> np.ndarray:
            return self.read(0, self.n_rows)[:, start:stop].T

        return replace(self, shape=self.shape[::-1], read=read, is_read_whole=True)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Tensor":
        """With a function applied to its rows, as float32."""

        def read(start: int, stop: int) -> np.ndarray:
            with np.errstate(all="ignore"):  # what is not finite is reported as it is loaded
                return function(self.as_float32(start, stop))

        format = "f32" if self.is_in_blocks else self.format
        return replace(self, format=format, dtype=np.dtype(np.float32), read=read, order=None)


class LowRank(NamedTuple):
    """With this change, a matrix W acts as gains * (W + scale * b @ a).

    It stays apart from W, since rounding their sum to W's format would take most of it away.
    """

    a: Tensor  # (rank, inputs); for a stack, each matrix's in turn
    b: Tensor  # (outputs, rank)
    scale: float = 1.0
    gains: Tensor | None = None  # DoRA's, one an output
    is_lookup: bool = False  # W is an embedding, whose outputs are its columns

    def take(self, rows: np.ndarray) -> "LowRank":
        return self._replace(b=self.b.take(rows), gains=self.gains and self.gains.take(rows))


class Role(Enum):
    """How a weight is kept."""

    MATRIX = auto()
    VOCABULARY = auto()  # an embedding or a classifier: no other matrix loses as much in four bits
    EXACT = auto()  # a small matrix that is never quantised, such as a router
    FACTOR = auto()  # of an adapter's change
    VECTOR = auto()  # float32, not packed


class Weight(NamedTuple):
    """What an operation uses: all of a stored tensor, or some of its rows."""

    tensor: Tensor
    role: Role
    stored_name: str  # in GGUF
    stored: Tensor
    rows: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Weight":
        rows = rows if self.rows is None else self.rows[rows]
        return self._replace(tensor=self.stored.take(rows), rows=rows)


class Tensors(Protocol):
    """A model's tensors, by name. It notes which were asked for."""

    def has(self, name: str) -> bool: ...

    def get(self, name: str, shape: Shape) -> Tensor:
        """One that is missing, or has another shape, is an error."""

    def skip(self, stem: str) -> None:
        """Whatever is named `stem.*` is known, and not needed."""


def side_by_side(n_rows: int, head_dim: int, n_turned: int) -> np.ndarray:
    """The order of a Q's or a K's rows that makes neighbours of the pairs that RoPE turns.

    Most models pair a head's row i with its row i + n_turned / 2.
    """
    head = np.concatenate([np.arange(n_turned).reshape(2, -1).T.ravel(), np.r_[n_turned:head_dim]])
    return np.add.outer(np.arange(0, n_rows, head_dim), head).ravel()
