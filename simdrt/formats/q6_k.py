"""GGML's Q6_K: 256 weights, with levels from -32 to 31 and a signed byte of scale for each 16.

    | 32 words of low four bits | 16 words of top two bits | 4 words of scales | 16 scale units |

Each half of the block has four parts. Its 16 words of low bits hold parts 0 and 1 in their bytes'
low halves, and parts 2 and 3 in the high. Its 8 words of top bits hold all four, two bits each.
"""

from simdrt.formats.format import Format
from simdrt.formats.inputs import BYTES, ByteInput
from simdrt.formats.levels import LOW_NIBBLES, store_weights
from simdrt.vector import simd
from simdrt.vector.jit import inline
from simdrt.vector.structs import F16, I32, LANES, Pointer, Struct, Tile, array

BITS, OFFSET = 6, 32


class Block(Struct):
    low_bits = array(I32, 32 * LANES)
    top_bits = array(I32, 16 * LANES)
    scales = array(I32, 4 * LANES)
    scale_units = array(F16, LANES)


@inline
def word(block: Block, part: int, k: int) -> Tile:
    half, quarter = part // 4, part % 4
    low = simd.load(block.low_bits + (half * 16 + quarter % 2 * 8 + k) * LANES) >> (
        quarter // 2 * 4
    )
    top = simd.load(block.top_bits + (half * 8 + k) * LANES) >> (quarter * 2)
    return (low & LOW_NIBBLES) | ((top & 0x03030303) << 4)


@inline
def scale_of(block: Block, sixteen: int) -> Tile:
    at_the_top = simd.load(block.scales + sixteen // 4 * LANES) << (24 - sixteen % 4 * 8)
    return simd.load(block.scale_units) * simd.to_float(at_the_top >> 24)


@inline
def accumulate(sums: Tile, block: Block, part: int, x: ByteInput) -> Tile:
    for half in range(2):
        total = simd.dot_begin(BITS, simd.broadcast(x.sums & (0xFFFF << (16 * half)), sums))
        for k in range(4 * half, 4 * half + 4):
            total = simd.dot_add(BITS, total, word(block, part, k), x.quads[k])
        products = simd.to_float(simd.dot_end(BITS, total))
        sums = simd.fma(products, scale_of(block, 2 * part + half) * x.scale, sums)
    return sums


@inline
def unpack(block: Block, part: int, columns: Pointer) -> None:
    for k in range(8):
        scale = scale_of(block, 2 * part + k // 4)
        store_weights(columns, k, word(block, part, k), OFFSET, scale, simd.zeros(1, 1))


Q6_K = Format(
    name="q6_k",
    ggml_type=14,
    block=Block,
    n_parts=8,
    input=BYTES,
    accumulate=accumulate,
    unpack=unpack,
)
