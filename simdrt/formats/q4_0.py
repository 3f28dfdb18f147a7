"""GGML's Q4_0: 32 weights are a float16 scale times levels from -8 to 7.

    | 16 scales | word 0 of rows 0..15 | word 1 of rows 0..15 | word 2 ... | word 3 ... |

Byte j of word k holds two levels, each plus 8: column 4k + j in its low four bits, and
column 16 + 4k + j in its high four.
"""

from simdrt.formats.format import LARGEST_F16, Format
from simdrt.formats.inputs import BYTES, ByteInput
from simdrt.vector import simd
from simdrt.vector.jit import inline
from simdrt.vector.structs import F16, I32, LANES, Pointer, Struct, Tile, array

BITS, OFFSET = 4, 8
LOW_NIBBLES = 0x0F0F0F0F


class Block(Struct):
    scales = array(F16, LANES)
    words = array(I32, 4 * LANES)


@inline
def column_of(k: int, nibble: int) -> int:
    return 4 * k + nibble // 2 + nibble % 2 * 16


@inline
def pack(block: Block, columns: Pointer) -> None:
    """The weight of largest magnitude becomes level -8, whatever its sign."""
    extreme = simd.zeros(1, 1)
    for column in range(32):
        values = simd.load(columns + column * LANES)
        extreme = simd.select(simd.absolute(values) > simd.absolute(extreme), values, extreme)
    scale = extreme / -OFFSET
    inverse = simd.select(simd.absolute(scale) > 1e-37, 1.0 / scale, 0.0)
    simd.store(block.scales, scale)
    for k in range(4):
        word = simd.to_int(simd.zeros(1, 1))
        for nibble in range(8):
            scaled = simd.load(columns + column_of(k, nibble) * LANES) * inverse
            word |= simd.minimum(simd.to_int(scaled + (OFFSET + 0.5)), 15) << 4 * nibble
        simd.store(block.words + k * LANES, word)


@inline
def unpack(block: Block, columns: Pointer) -> None:
    scale = simd.load(block.scales)
    for k in range(4):
        word = simd.load(block.words + k * LANES)
        for nibble in range(8):
            level = (word >> 4 * nibble & 0xF) - OFFSET
            simd.store(columns + column_of(k, nibble) * LANES, simd.to_float(level) * scale)


@inline
def accumulate(sums: Tile, weights: Block, x: ByteInput) -> Tile:
    total = simd.dot_begin(BITS, simd.broadcast(x.sums, sums))
    for k in range(4):
        words = simd.load(weights.words + k * LANES)
        total = simd.dot_add(BITS, total, words & LOW_NIBBLES, x.quads[k])
        total = simd.dot_add(BITS, total, words >> 4 & LOW_NIBBLES, x.quads[4 + k])
    products = simd.to_float(simd.dot_end(BITS, total))
    return simd.fma(products, simd.load(weights.scales) * x.scale, sums)


Q4_0 = Format("q4_0", Block, BYTES, pack, unpack, accumulate, largest=8 * LARGEST_F16)
