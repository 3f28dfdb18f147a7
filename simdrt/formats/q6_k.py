"""GGML's Q6_K: 256 weights, with levels from -32 to 31 and a signed byte of scale for each 16.

    | 32 words of low four bits | 16 words of top two bits | 4 words of scales | 16 scale units |

Each half of the block has four parts. Its 16 words of low bits hold parts 0 and 1 in their bytes'
low halves, and parts 2 and 3 in the high. Its 8 words of top bits hold all four, two bits each.
"""

from simdrt.codegen import simd
from simdrt.codegen.jit import inline
from simdrt.codegen.structs import F16, I32, LANES, Struct, Tile, array
from simdrt.formats.format import Format
from simdrt.formats.levels import LOW_NIBBLES, arithmetic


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
def early_scale(block: Block, part: int) -> Tile:
    return scale_of(block, 2 * part)


@inline
def late_scale(block: Block, part: int) -> Tile:
    return scale_of(block, 2 * part + 1)


Q6_K = Format(
    name="q6_k",
    ggml_type=14,
    block=Block,
    n_parts=8,
    **arithmetic(6, word, early_scale, late_scale=late_scale),
)
