"""What kernels do with one part of a block, in any format."""

from typing import Any

from simdrt import simd
from simdrt.codegen.targets import NARROW
from simdrt.formats.inputs import (
    COARSE_PEAK,
    N_PAIRS,
    ByteInput,
    CoarseInput,
    FloatInput,
    NarrowInput,
    RowScale,
)
from simdrt.simd import WIDTH, Pointer, Tile, inline


@inline
def accumulate(sums: Tile, block: Pointer, part: int, x: Any, *, format: Any) -> Tile:
    """Adds n x 1 blocks times 1 x t blocks of the input to an n x t tile of sums."""
    if format.column:
        return add_floats[format](sums, block, part, x)
    if format.is_by_row:  # until `scale_rows`, the sums hold integers
        return simd.as_float(dot[format](simd.as_int(sums), block, part, x))
    if format.is_narrow:
        return add_narrow[format](sums, block, part, x)
    if format.in_halves:
        return add_halves[format](sums, block, part, x)
    if format.is_coarse:
        return add_coarse[format](sums, block, part, x)
    return add_levels[format](sums, block, part, x)


@inline
def add_floats(sums: Tile, block: Pointer, part: int, x: FloatInput, *, format: Any) -> Tile:
    for i in range(format.input.columns):
        weights = format.column(block, part * format.input.columns + i)
        sums = simd.fma(weights, x.values[i], sums)
    return sums


@inline
def dot(total: Tile, block: Pointer, part: int, x: Pointer, *, format: Any) -> Tile:
    bits = format.dot_bits
    for k in range(4):  # words k and k + 4 often come from one load
        total = simd.dot_add(bits, total, format.word(block, part, k), x.quads[k])
        total = simd.dot_add(bits, total, format.word(block, part, k + 4), x.quads[k + 4])
    return total


@inline
def scale_rows(sums: Tile, block: Pointer, x: RowScale, *, format: Any) -> Tile:
    offset = simd.dot_begin(format.bits, simd.splat(1), 0)  # for each unit of the inputs' sum
    total = simd.as_int(sums) + offset * x.total
    return simd.to_float(total) * (format.scale(block, 0) * x.scale)


@inline
def add_levels(sums: Tile, block: Pointer, part: int, x: ByteInput, *, format: Any) -> Tile:
    # The inputs' sums take the levels' offset out, and levels above a minimum have none.
    input_sums = simd.splat(x.sums & (0 if format.minimum else -1), sums)
    total = dot[format](simd.dot_begin(format.bits, input_sums, 0), block, part, x)
    products = simd.to_float(simd.dot_end(format.bits, total, 0))
    sums = simd.fma(products, format.scale(block, part) * x.scale, sums)
    return simd.fma(format.minimum(block, part), x.total, sums) if format.minimum else sums


@inline
def add_coarse(sums: Tile, block: Pointer, part: int, x: CoarseInput, *, format: Any) -> Tile:
    # `start` has the offset in it. It is read at each end, so that no register holds it.
    total = dot[format](simd.dot_begin(format.bits, 0, simd.splat(x.start, sums)), block, part, x)
    return add_scaled[format](sums, simd.dot_end(format.bits, total, x.start), block, part, x)


@inline
def add_scaled(
    sums: Tile, total: Tile, block: Pointer, part: int, x: CoarseInput, *, format: Any
) -> Tile:
    scale = format.scale(block, part)
    sums = simd.fma(simd.as_float(total) - x.base, scale, sums)
    if not format.minimum:
        return sums
    return simd.fma(simd.fma(scale, 8.0, format.minimum(block, part)), x.total, sums)


@inline
def pair_up(block: Pointer) -> Tile:
    """Readies an expanded part for `add_pairs`, and gives the weights' own products."""
    products = simd.splat(0, block)
    for k in range(N_PAIRS):
        v = simd.load(block.words, k * WIDTH) + COARSE_PEAK * 0x01010101
        w = simd.add_bytes(simd.load(block.words, (k + 4) * WIDTH), ~0x07070707)  # less 8
        simd.store(block.words, k * WIDTH, v)
        simd.store(block.words, (k + 4) * WIDTH, w)
        products = simd.byte_dot(v, w, products)
    return products


@inline
def add_pairs(sums: Tile, block: Pointer, own: Tile, x: CoarseInput, *, format: Any) -> Tile:
    """As `add_coarse`, to the bit, for a core that adds in pipes which its multipliers leave idle.

    Winograd's identity trades a multiplication for two additions:

        v a + w b = (v + b) (w + a) - v w - a b

    The weights' `own` products serve every row, and the input's are in its `start`.
    """
    total = x.start - own
    for k in range(4):
        v, w = format.word(block, 0, k), format.word(block, 0, k + 4)
        a, b = x.quads[k], x.quads[k + 4]
        if k < N_PAIRS:
            total = simd.byte_dot(simd.add_bytes(v, b), simd.add_bytes(w, a), total)
        else:
            total = simd.byte_dot(w, b, simd.byte_dot(v, a, total))
    return add_scaled[format](sums, total, block, 0, x)


@inline
def add_halves(sums: Tile, block: Pointer, part: int, x: ByteInput, *, format: Any) -> Tile:
    both = simd.splat(0.0, sums)  # which the input's scale then multiplies once
    for half in range(2):
        sixteen, mask = 2 * part + half, 0 if format.minimum else 0xFFFF << 16 * half
        total = simd.dot_begin(format.bits, simd.splat(x.sums & mask, sums), 0)
        for k in range(4 * half, 4 * half + 4):
            total = simd.dot_add(format.bits, total, format.word(block, part, k), x.quads[k])
        products = simd.to_float(simd.dot_end(format.bits, total, 0))
        both = simd.fma(products, format.scale(block, sixteen), both)
        if format.minimum:
            at_the_top = simd.splat(x.sums, sums) << (16 - 16 * half)
            both = simd.fma(format.minimum(block, sixteen), simd.to_float(at_the_top >> 16), both)
    return simd.fma(both, x.scale, sums)


@inline
def add_narrow(sums: Tile, block: Pointer, part: int, x: NarrowInput, *, format: Any) -> Tile:
    """As `add_halves`. The input's sums are eightfold, which makes the offset 64."""
    both = simd.splat(0.0, sums)
    for half in range(2):
        total = simd.dot_begin(NARROW, simd.splat(x.sums[half], sums), 0)
        for k in range(4 * half, 4 * half + 4):
            total = simd.dot_add(NARROW, total, format.word(block, part, k), x.quads[k])
        products = simd.to_float(simd.dot_end(NARROW, total, 0))
        both = simd.fma(products, format.scale(block, 2 * part + half), both)
    return simd.fma(both, x.scale, sums)


@inline
def unpack(block: Pointer, part: int, columns: Pointer, *, format: Any) -> None:
    """Into floats[column][16]."""
    for i in range(format.input.columns):
        column = part * format.input.columns + i
        if format.column:
            weights = format.column(block, column)
        else:
            index = column * format.n_scales // 32
            level = format.word(block, part, i // 4) >> (i % 4 * 8) & 0xFF
            offset = 0 if format.minimum else 2 ** (format.bits - 1)
            minimum = format.minimum(block, index) if format.minimum else 0.0
            weights = simd.to_float(level - offset) * format.scale(block, index) + minimum
        simd.store(columns, i * WIDTH, simd.splat(weights, columns))


@inline
def expand(block: Pointer, part: int, out: Pointer, *, format: Any) -> None:
    """Into a block of `format.expanded`, which is quicker to multiply and gives the same bits."""
    if format.column:
        unpack[format](block, part, out.values)
        return
    for k in range(8):
        simd.store(out.words, k * WIDTH, format.word(block, part, k))
    for i in range(format.n_scales):
        index = part * format.n_scales + i
        simd.store(out.scales, i * WIDTH, format.scale(block, index))
        if format.minimum:
            simd.store(out.scales, (format.n_scales + i) * WIDTH, format.minimum(block, index))
