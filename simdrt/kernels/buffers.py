"""What kernels are given: the setting in which a plan's tasks are made, and rows of floats."""

from dataclasses import dataclass, field

import numpy as np

from simdrt.codegen.targets import Target
from simdrt.formats.format import GROUP, round_up
from simdrt.runtime.protocol import share
from simdrt.simd import F32, I64, WIDTH, Pointer, Struct, inline, pointer, scalar
from simdrt.system.memory import allocate

# Up to this many rows, reading the weights still takes a good part of a pass's time.
FEW_ROWS = 16

# A prompt is read this many rows at a time: enough to hide reading the weights from memory, few
# enough for the activations to stay in cache, and a multiple of every tile's height.
PASS_ROWS = 264

# A picture's tokens that see each other must share a pass, and there may be 280.
MAX_ROWS = 288


def max_rows_for(n_rows: int) -> int:
    """Of the plan that takes so many: one row, a few, or a prompt's."""
    return 1 if n_rows == 1 else FEW_ROWS if n_rows <= FEW_ROWS else MAX_ROWS


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Choices that change speed and nothing else. None leaves one to the rules in `tiling`."""

    decode_threads: int = 1
    prefill_threads: int = 1
    streams: int | None = None  # panels that a matvec reads side by side
    prefetch_bytes: int | None = None  # how far ahead of each
    tile: tuple[int, int] | None = None  # a prompt's: panels by input rows


@dataclass(frozen=True)
class Launch:
    """What the tasks of one plan have in common."""

    target: Target
    n_threads: int
    max_rows: int
    weight_bytes: int = 0  # that one run of the plan reads
    tuned: Tuning = field(default_factory=Tuning)
    _scratch: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)

    @property
    def is_matvec(self) -> bool:
        return self.max_rows == 1

    @property
    def is_prompt(self) -> bool:
        return self.max_rows > FEW_ROWS

    @property
    def row_chunks(self) -> int:
        """Chunks for light work that is cut up by row."""
        return min(self.max_rows, self.n_threads)

    def scratch(self, purpose: str, n_bytes: int) -> np.ndarray:
        """Memory that the steps of the plan use in turn."""
        if (purpose, n_bytes) not in self._scratch:
            self._scratch[purpose, n_bytes] = allocate(n_bytes)
        return self._scratch[purpose, n_bytes]


MAX_TILE_ROWS = 16  # a tile may read past the last input row, so this many more are allocated


class Span(Struct):
    """The input rows to work on. It is read as a step runs, so one plan serves any count."""

    start = scalar(I64)
    stop = scalar(I64)
    expert = scalar(I64)  # where a matrix is the first of a stack: the one that these rows take


@inline
def rows_of_chunk(span: Span, chunk: int, n_chunks: int) -> tuple[int, int]:
    start, stop = share(span.stop - span.start, chunk, n_chunks)
    return span.start + start, span.start + stop


class Activations(Struct):
    """Rows of float32, each followed by zeros up to a whole group and one vector more."""

    values = pointer(F32)
    stride = scalar(I64)
    width = scalar(I64)

    def __init__(self, n_rows: int, width: int) -> None:
        # The extra vector also keeps rows of a power of two from sharing cache sets.
        stride = round_up(width, GROUP) + WIDTH
        memory = allocate((n_rows + MAX_TILE_ROWS) * stride * 4).view(np.float32)
        super().__init__(values=memory, stride=stride, width=width)
        self.array = memory.reshape(-1, stride)[:n_rows, :width]


@inline
def row_of(x: Activations, row: int) -> Pointer:
    return x.values + row * x.stride


def padded_vector(values: np.ndarray) -> np.ndarray:
    """A gain or a bias, or several numbers for each channel, as kernels read them."""
    out = np.zeros((round_up(len(values), GROUP), *values.shape[1:]), np.float32)
    out[: len(values)] = values
    return out
