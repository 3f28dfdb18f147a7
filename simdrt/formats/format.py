"""What a format provides.

A matrix is packed in panels of 16 rows, so that a vector lane is an output row: sums need no
horizontal step, scales load as a vector, and a panel is one sequential stream of blocks.

A block is 16 of GGML's blocks, interleaved: it has GGML's fields, and each number or 4-byte word
of a field has become a vector of that word from the 16 rows. The fields lie in the order of use.

Formats differ only in where they keep their bits, so a format says how to read them, and
`arithmetic` does the rest. A quantised one reads a *part* of 32 columns at a time, where

    weight = scale * (level - 2**(bits - 1))     or, if it has a minimum,
    weight = scale * level + minimum
"""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from simdrt import simd
from simdrt.codegen.fingerprint import is_built_in
from simdrt.codegen.jit import Function
from simdrt.codegen.targets import NARROW
from simdrt.formats.inputs import BYTES, COARSE_BYTES, FLOATS, NARROW_BYTES, ROW_BYTES, InputForm
from simdrt.formats.rotation import ROTATED
from simdrt.simd import F32, I32, WIDTH, Pointer, Struct, Tile, array, inline

GROUP = 32  # inputs are padded with zeros to a multiple of this many columns
LARGEST_F16 = 65504.0
FUNCTIONS = "word", "column", "scale", "minimum", "pack"
MAX_ROW = 2**17  # so many products of bytes fit one int32
MAX_COLUMNS = 1024  # in a block, which is packed on the stack


@inline
def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@inline
def own_scale(block: Pointer, part: int) -> Tile:
    return simd.load(block.scales, 0)


def floats_are_finite(blocks: np.ndarray) -> bool:
    fields = (blocks[name] for name in blocks.dtype.names or ())
    return all(np.isfinite(field).all() for field in fields if field.dtype.kind == "f")


@dataclass(frozen=True, eq=False, kw_only=True)
class Format:
    """Its readers are `@simd.inline` functions from a tile of blocks to a tile of vectors."""

    name: str
    block: type[Struct]
    columns: int = GROUP  # in a block

    # Either word(block, part, k): the levels of a part's columns 4k to 4k + 3, a byte each,
    word: Function | None = None
    bits: int = 0  # in a level
    scale: Function = own_scale  # scale(block, part)
    minimum: Function | None = None  # minimum(block, part)
    in_halves: bool = False  # those two are for each 16 columns, and are given that index instead
    is_coarse: bool = False  # four bits with one scale may take `CoarseInput`
    is_narrow: bool = False  # seven bits in halves, all within 43 of 64, may take `NarrowInput`
    has_code_book: bool = False  # so that reading its words takes longer than fetching them
    is_by_row: bool = False  # a row's blocks have one scale, and its columns are rotated
    # or column(block, index): the weights themselves, which then multiply float inputs.
    column: Function | None = None

    # pack(block, columns, importance) fills a block from floats[column][16], and each column's
    # importance; if `is_by_row`, from the rows' largest magnitudes in its place.
    # Without it, the format only comes from files.
    pack: Function | None = None
    largest: float = LARGEST_F16  # magnitude that `pack` takes
    fallback: str = "f16"  # for a matrix whose rows are not whole blocks

    # Its plain definition, which a plug-in is checked against: from records that each hold one
    # row's share of a block, to floats shaped (records, columns). The default is GGML's.
    dequantize: Callable[[np.ndarray], np.ndarray] | None = None

    ggml_type: int | None = None
    file_order: tuple[str, ...] = ()  # of the block's fields, where GGML's is another
    # Changes interleaved blocks in place, where GGML's bits do not suit the kernel.
    rearrange: Callable[[np.ndarray], None] | None = None
    # Whether interleaved blocks give only finite weights. If not, their file is damaged.
    is_finite: Callable[[np.ndarray], bool] = floats_are_finite

    def __post_init__(self) -> None:
        if fault := self._fault():
            raise ValueError(f"the format {self.name}: {fault}")
        for name in FUNCTIONS:
            if (function := getattr(self, name)) and not is_built_in(function.function):
                from simdrt.runtime.compiler import pickled

                # Its kernels compile at different times, and a notebook may change in between.
                object.__setattr__(self, name, pickle.loads(pickled(function)))

    def _fault(self) -> str | None:
        fields = getattr(self.block, "fields", {}).values()
        if not fields or any(each.is_pointer or (each.count or 1) % WIDTH for each in fields):
            return f"its block must be a simd.Struct of arrays, each a multiple of {WIDTH} long"
        for name in FUNCTIONS:
            if not isinstance(getattr(self, name), Function | None):
                return f"`{name}` must be a @simd.inline function"
        if bool(self.word) == bool(self.column):
            return "it needs either `word` and `bits`, or `column`"
        if self.word and self.bits not in range(1, 9):
            return f"a level has 1 to 8 bits, not {self.bits}"
        if self.word and self.minimum and self.bits == 8:
            return "beside a minimum, a level has up to 7 bits"
        if self.is_coarse and (self.bits != 4 or self.in_halves):
            return "`is_coarse` is for four bits with one scale a part"
        if self.is_narrow and (self.bits != 7 or self.minimum or not self.in_halves):
            return "`is_narrow` is for seven bits `in_halves`, with no minimum"
        if self.is_by_row and (self.bits < 5 or self.minimum or self.in_halves):
            return "`is_by_row` is for 5 to 8 bits with one scale, and no minimum"
        if self.is_by_row and self.columns % ROTATED and self.block is not Expanded:
            return f"with `is_by_row`, `columns` must be a multiple of {ROTATED}"
        narrow = () if self.word else (4, 8, 16)
        if self.columns not in (*narrow, *range(GROUP, MAX_COLUMNS + 1, GROUP)):
            return f"`columns` must be a multiple of {GROUP}, up to {MAX_COLUMNS}"
        return None

    @property
    def is_quantized(self) -> bool:
        return self.word is not None

    @functools.cached_property
    def input(self) -> InputForm:
        if self.is_by_row:
            return ROW_BYTES
        if self.is_narrow:
            return NARROW_BYTES
        return COARSE_BYTES if self.is_coarse else BYTES if self.is_quantized else FLOATS

    @property
    def n_parts(self) -> int:
        """In a block. Each is as wide as one block of the input."""
        return self.columns // self.input.columns

    @property
    def n_scales(self) -> int:
        """In a part."""
        return 2 if self.in_halves else 1

    @functools.cached_property
    def padded_columns(self) -> int:
        """A matrix is packed so many at a time, and padded with zeros to a multiple of them."""
        return max(WIDTH, self.columns)

    @functools.cached_property
    def bits_per_weight(self) -> float:
        return 8 * self.block.dtype.itemsize / (WIDTH * self.columns)

    @property
    def dot_bits(self) -> int:
        return NARROW if self.is_coarse and self.has_code_book else self.bits

    @property
    def is_small(self) -> bool:
        """Whether it rounds so much that the columns' importance, and a finer classifier, pay."""
        return self.pack is not None and self.bits_per_weight < 8

    @functools.cached_property
    def expanded(self) -> "Format":
        """One part with its bits taken apart, as each of a prompt's many rows would have to."""
        if self.column:
            return Format(name=self.name, block=Floats, columns=FLOATS.columns, column=own_column)
        return replace(
            self,
            block=ExpandedHalves if self.in_halves and self.minimum else Expanded,
            columns=GROUP,
            has_code_book=False,
            word=own_word,
            scale=expanded_scale[0],
            minimum=self.minimum and expanded_scale[self.n_scales],
        )

    def n_blocks(self, n_columns: int) -> int:
        return round_up(n_columns, self.padded_columns) // self.columns

    def panel_bytes(self, n_columns: int) -> int:
        return self.n_blocks(n_columns) * self.block.dtype.itemsize

    def matrix_bytes(self, n_rows: int, n_columns: int) -> int:
        return round_up(n_rows, WIDTH) // WIDTH * self.panel_bytes(n_columns)

    def fits(self, n_columns: int) -> bool:
        """Whether it can hold rows this wide, with no padding."""
        if self.is_by_row and n_columns > MAX_ROW:
            return False
        return self.columns <= WIDTH or n_columns % self.columns == 0

    def row_bytes(self, n_columns: int) -> int:
        """In a file."""
        return n_columns * self.block.dtype.itemsize // (WIDTH * self.columns)


class Floats(Struct):
    values = array(F32, FLOATS.columns * WIDTH)


class Expanded(Struct):
    words = array(I32, 8 * WIDTH)
    scales = array(F32, 2 * WIDTH)  # one or two, and then any minimum


class ExpandedHalves(Struct):
    words = array(I32, 8 * WIDTH)
    scales = array(F32, 4 * WIDTH)  # two of each


@inline
def own_column(block: Floats, index: int) -> Tile:
    return simd.load(block.values, index * WIDTH)


@inline
def own_word(block: Expanded, part: int, k: int) -> Tile:
    return simd.load(block.words, k * WIDTH)


@inline
def expanded_scale(block: Expanded, index: int, *, first: int) -> Tile:
    return simd.load(block.scales, (first + index) * WIDTH)
