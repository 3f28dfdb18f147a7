"""GGML's Q8_0: 32 weights are a float16 scale times signed bytes.

    | 16 scales | word 0 of rows 0..15 | word 1 of rows 0..15 | ... | word 7 of rows 0..15 |

Byte j of word k is the weight in column 4k + j, plus 128.
"""

from simdrt.formats.format import LARGEST_F16, Format
from simdrt.formats.inputs import BYTES, ByteInput
from simdrt.vector import simd
from simdrt.vector.jit import inline
from simdrt.vector.structs import F16, I32, LANES, Pointer, Struct, Tile, array

BITS, OFFSET = 8, 128
ALMOST_HALF = 0.49999997  # adding this and truncating rounds ties away from zero, as GGML does


class Block(Struct):
    scales = array(F16, LANES)
    words = array(I32, 8 * LANES)


@inline
def pack(block: Block, columns: Pointer) -> None:
    peak = simd.zeros(1, 1)
    for column in range(32):
        peak = simd.maximum(peak, simd.absolute(simd.load(columns + column * LANES)))
    scale = peak / 127.0
    inverse = simd.select(scale > 1e-37, 1.0 / scale, 0.0)
    simd.store(block.scales, scale)
    for k in range(8):
        word = simd.to_int(simd.zeros(1, 1))
        for j in range(4):
            scaled = simd.load(columns + (4 * k + j) * LANES) * inverse
            level = simd.to_int(scaled + simd.select(scaled < 0.0, -ALMOST_HALF, ALMOST_HALF))
            word |= (level + OFFSET) << 8 * j
        simd.store(block.words + k * LANES, word)


@inline
def unpack(block: Block, columns: Pointer) -> None:
    scale = simd.load(block.scales)
    for k in range(8):
        word = simd.load(block.words + k * LANES)
        for j in range(4):
            level = (word >> 8 * j & 0xFF) - OFFSET
            simd.store(columns + (4 * k + j) * LANES, simd.to_float(level) * scale)


@inline
def accumulate(sums: Tile, weights: Block, x: ByteInput) -> Tile:
    total = simd.dot_begin(BITS, simd.broadcast(x.sums, sums))
    for k in range(8):
        total = simd.dot_add(BITS, total, simd.load(weights.words + k * LANES), x.quads[k])
    products = simd.to_float(simd.dot_end(BITS, total))
    return simd.fma(products, simd.load(weights.scales) * x.scale, sums)


Q8_0 = Format("q8_0", Block, BYTES, pack, unpack, accumulate, largest=127 * LARGEST_F16)
