"""What a format provides.

A matrix is packed in panels of 16 rows, so that a vector lane is an output row: sums need no
horizontal step, scales load as a vector, and a panel is one sequential stream of blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass

from simdrt.formats.inputs import InputForm
from simdrt.vector.structs import LANES, Struct, Tile

GROUP = 32  # matrices and inputs are padded with zeros to a multiple of this many columns
LARGEST_F16 = 65504.0


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    block: type[Struct]  # 16 rows of `input.columns` columns
    input: InputForm  # the form that an input takes to be multiplied
    # pack(block, columns) and unpack(block, columns), where columns[16 * column + row] is a float
    pack: Callable[..., None]
    unpack: Callable[..., None]
    # accumulate(sums, n x 1 blocks, 1 x t input blocks) -> the n x t tile of new sums
    accumulate: Callable[..., Tile]
    largest: float  # magnitude that it can hold

    @property
    def is_quantized(self) -> bool:
        return self.input.is_quantized

    def n_blocks(self, n_columns: int) -> int:
        return round_up(n_columns, GROUP) // self.input.columns

    def panel_bytes(self, n_columns: int) -> int:
        return self.n_blocks(n_columns) * self.block.dtype.itemsize

    def matrix_bytes(self, n_rows: int, n_columns: int) -> int:
        return round_up(n_rows, LANES) // LANES * self.panel_bytes(n_columns)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
