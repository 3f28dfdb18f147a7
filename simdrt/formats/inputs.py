"""The forms of a matrix's input. One is prepared once for every matrix that shares it."""

from dataclasses import dataclass

import numpy as np

from simdrt import simd
from simdrt.codegen.jit import Function
from simdrt.formats.rotation import ROTATED, rotate_row
from simdrt.simd import BYTE, F32, I32, Pointer, Struct, Tile, array, inline, scalar

FLOAT_COLUMNS = 4  # a few cache lines of weights, so that prefetches are spread evenly
TINY = np.float32(1e-30)  # keeps an all-zero block from dividing by zero
ONE, MANTISSA = 0x3F800000, 0x007FFFFF  # as a float32's bits
# A float32 this large has no bits for a fraction, so adding it rounds to a whole number.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000

COARSE_PEAK = 120  # leaves room in a byte for a four-bit level: see `arithmetic.add_pairs`
NARROW_PEAK, NARROW_LEVEL = 95, 43  # eight products of these fit 16 bits
N_PAIRS = 3  # of a block's four pairs of words; with all of them, the additions would be the limit


@dataclass(frozen=True, eq=False)
class InputForm:
    name: str
    block: type[Struct]
    columns: int  # values in a block
    write: Function  # write(blocks, 2 x 1 tile) stores 32 values
    is_quantized: bool
    # For a form that must see the whole row: `write` stores floats, which this converts in place.
    convert: Function | None = None

    def row_bytes(self, width: int) -> int:
        return -(-width // self.columns) * self.block.dtype.itemsize


class FloatInput(Struct):
    values = array(F32, FLOAT_COLUMNS)


class ByteInput(Struct):
    """32 values, each `scale` times a signed byte."""

    quads = array(I32, 8)  # the bytes, four to a word as the dot product takes them
    scale = scalar(F32)
    sums = scalar(I32)  # two int16s, of 16 bytes each, for formats to take their offset out
    total = scalar(F32)  # of the values, for formats that add a minimum


class CoarseInput(Struct):
    """32 values, each a power of two times a signed byte. That saves a multiply in every sum.

    The last place of `base` is worth that power. So a sum of integers that starts from its bits,
    read as a float, is `base` plus the sum, already scaled. The bytes lose half a bit on average,
    which only weights of four bits can afford.
    """

    quads = array(I32, 8)
    base = scalar(F32)  # 1.5 * 2**23 times the power, so that sums of either sign fit its mantissa
    start = scalar(I32)  # the bits of `base`, less the bytes' sum times a four-bit level's offset
    total = scalar(F32)  # as `ByteInput` has it


class NarrowInput(Struct):
    """32 values, each `scale` times a byte so small that AVX2 sums 16 columns in 16 bits.

    That saves three in eight of the multiplications, and loses about as much as `CoarseInput`.
    The levels' offset must go before a sum is widened, and each half of a lane needs its own.
    """

    quads = array(I32, 8)
    scale = scalar(F32)
    # For each 16 bytes, two int16s: 8 times the sum of each quad's first two, and of its last two.
    sums = array(I32, 2)


class RowInput(Struct):
    """32 signed bytes of a rotated row. One `RowScale` follows the last such block."""

    quads = array(I32, 8)


class RowScale(Struct):
    scale = scalar(F32)
    total = scalar(I32)  # of the bytes


@inline
def to_level(x: Tile) -> Tile:
    """As `simd.round_to_int`, and quicker, for |x| < 2**22."""
    return simd.as_int(x + ROUNDER) - ROUNDER_BITS


@inline
def write_floats(out: FloatInput, x: Tile) -> None:
    simd.store(simd.along_n(out.values, 2), 0, x)


@inline
def peak_of(x: Tile) -> np.float32:
    """Compared as integers, a NaN is the largest magnitude, so it reaches the scale."""
    return simd.as_float(simd.reduce_max(simd.as_int(abs(x))))[0]


@inline
def write_bytes(out: ByteInput, x: Tile) -> None:
    peak = peak_of(x)
    values = to_level(x * (np.float32(127) / max(peak, TINY)))
    simd.store(simd.along_n(simd.cast(out.quads, BYTE), 2), 0, values)
    out.scale = peak / np.float32(127)
    both = simd.reduce_add(simd.part(values, 0) + (simd.part(values, 1) << 16))
    first = np.int16(both)
    last = (both - first) >> 16
    out.sums = (last << 16) | (first & 0xFFFF)
    out.total = out.scale * np.float32(first + last)


@inline
def write_coarse_bytes(out: CoarseInput, x: Tile, *, is_paired: bool) -> None:
    peak = simd.splat(peak_of(x))
    least = simd.as_int(simd.maximum(peak, TINY) * (1 / COARSE_PEAK))
    exponent = (least + MANTISSA) & ~MANTISSA  # rounds up to a power of two
    values = to_level(x * simd.as_float(2 * ONE - exponent))
    simd.store(simd.along_n(simd.cast(out.quads, BYTE), 2), 0, values)
    scale, total = simd.as_float(exponent) + (peak - peak), simd.reduce_add(values)  # NaN stays
    base, excess = scale * ROUNDER, total << 3
    if is_paired:
        a, b = simd.part(values, 0), simd.part(values, 1)
        excess = simd.reduce_add(
            simd.select(simd.lane_ids() < 4 * N_PAIRS, a * (b + 128), a + b << 3)
        )
    out.base, out.start = base[0], simd.as_int(base)[0] - excess
    out.total = scale[0] * np.float32(total)


@inline
def write_narrow_bytes(out: NarrowInput, x: Tile) -> None:
    peak = peak_of(x)
    values = to_level(x * (np.float32(NARROW_PEAK) / max(peak, TINY)))
    simd.store(simd.along_n(simd.cast(out.quads, BYTE), 2), 0, values)
    out.scale = peak / np.float32(NARROW_PEAK)
    placed = values << 3 + (simd.lane_ids() & 2) * 8
    for half in range(2):
        both = simd.reduce_add(simd.part(placed, half))
        out.sums[half] = both + ((both & 0x8000) << 1)  # what a negative first sum borrowed


@inline
def convert_row(row: Pointer, width: int) -> None:
    peak, total = rotate_row(row, width, row, ROTATED), simd.splat(0, simd.zeros(4, 1))
    factor, out = np.float32(127) / max(peak, TINY), simd.cast(row, BYTE)
    for start in range(0, width, ROTATED):
        values = to_level(simd.load(simd.along_n(row, 4), start) * factor)
        simd.store(simd.along_n(out, 4), start, values)
        total += values
    end = simd.cast(out + width, RowScale)
    end.scale, end.total = peak / np.float32(127), simd.reduce_add(total)


FLOATS = InputForm("floats", FloatInput, FLOAT_COLUMNS, write_floats, is_quantized=False)
BYTES = InputForm("bytes", ByteInput, 32, write_bytes, is_quantized=True)
COARSE_BYTES = InputForm(
    "coarse bytes", CoarseInput, 32, write_coarse_bytes[False], is_quantized=True
)
PAIRED_BYTES = InputForm(
    "paired bytes", CoarseInput, 32, write_coarse_bytes[True], is_quantized=True
)
NARROW_BYTES = InputForm("narrow bytes", NarrowInput, 32, write_narrow_bytes, is_quantized=True)
ROW_BYTES = InputForm(
    "row bytes", RowInput, 32, write_floats, is_quantized=True, convert=convert_row
)
