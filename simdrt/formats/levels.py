"""The arithmetic that quantised formats share. They differ only in where they keep their bits.

    weight = scale * (level - offset) + minimum

A format gives `word(block, part, k)`: the unsigned levels of columns 4k to 4k + 3 of a part, a
byte each. It has either an offset of half its range, or a minimum, never both.
"""

from collections.abc import Callable
from typing import Any

from simdrt.formats.inputs import BYTES, ByteInput
from simdrt.vector import simd
from simdrt.vector.jit import inline
from simdrt.vector.structs import LANES, Pointer, Tile

Reader = Callable[..., Tile]

LOW_NIBBLES = 0x0F0F0F0F


@inline
def own_scale(block: Pointer, part: int) -> Tile:
    return simd.load(block.scales)


@inline
def own_minimum(block: Pointer, part: int) -> Tile:
    return simd.load(block.minimums)


@inline
def nibbles(block: Pointer, part: int, k: int) -> Tile:
    """Four words hold columns 0 to 15 in their bytes' low halves, and 16 to 31 in the high."""
    return simd.load(block.words + k % 4 * LANES) >> (k // 4 * 4) & LOW_NIBBLES


@inline
def store_weights(
    columns: Pointer, k: int, word: Tile, offset: int, scale: Tile, minimum: Tile
) -> None:
    for j in range(4):
        level = (word >> (8 * j) & 0xFF) - offset
        simd.store(columns + (4 * k + j) * LANES, simd.to_float(level) * scale + minimum)


def arithmetic(
    bits: int, word: Reader, scale: Reader = own_scale, minimum: Reader | None = None
) -> dict[str, Any]:
    """The `input`, `accumulate` and `unpack` of a format whose parts have one scale each."""
    has_minimum, minimum_of = minimum is not None, minimum or scale
    offset = 0 if has_minimum else 2 ** (bits - 1)

    @inline
    def accumulate(sums: Tile, block: Pointer, part: int, x: ByteInput) -> Tile:
        total = simd.dot_begin(bits, simd.broadcast(x.sums & (0 if has_minimum else -1), sums))
        for k in range(4):  # words k and k + 4 often come from one load
            total = simd.dot_add(bits, total, word(block, part, k), x.quads[k])
            total = simd.dot_add(bits, total, word(block, part, k + 4), x.quads[k + 4])
        products = simd.to_float(simd.dot_end(bits, total))
        sums = simd.fma(products, scale(block, part) * x.scale, sums)
        return simd.fma(minimum_of(block, part), x.total, sums) if has_minimum else sums

    @inline
    def unpack(block: Pointer, part: int, columns: Pointer) -> None:
        floor = minimum_of(block, part) if has_minimum else simd.zeros(1, 1)
        for k in range(8):
            store_weights(columns, k, word(block, part, k), offset, scale(block, part), floor)

    return {"input": BYTES, "accumulate": accumulate, "unpack": unpack}
