"""GGML's IQ3_S: as IQ3_XXS, with 512 rows in its code book and all eight signs.

    | 16 scale units | 64 indices' low bytes | 8 of ninth bits | 8 words of signs | 1 of scales |

    weight = scale unit * (2 * scale + 1) * (an odd number from -15 to 15)

Those numbers are evenly spaced, so they multiply as four bits above a minimum, like Q4_K's.
"""

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.formats.iq2_xxs import CodeBook, odd_scale, spread_signs
from simdrt.formats.iq3_xxs import with_signs
from simdrt.simd import BYTE, F16, I32, WIDTH, Struct, Tile, array, inline

BOOK = CodeBook("IQ3_S")
LEVELS = tuple(level for rank in range(8) for level in (8 + rank, 7 - rank))


class Block(Struct):
    scale_units = array(F16, WIDTH)
    indices = array(BYTE, 64 * WIDTH)
    tops = array(BYTE, 8 * WIDTH)
    signs = array(I32, 8 * WIDTH)
    scales = array(I32, WIDTH)


@inline
def word(block: Block, part: int, k: int) -> Tile:
    both = simd.look_up(BOOK.folded, block.indices + (8 * part + k) * WIDTH, 0, 8)
    entry = both >> (simd.load(block.tops, part * WIDTH) << 2 >> k & 4) & 0x0F0F0F0F
    return simd.look_up_bytes(LEVELS, with_signs(entry, simd.load(block.signs, part * WIDTH), k))


@inline
def scale_of(block: Block, part: int) -> Tile:
    return odd_scale(block, simd.load(block.scales, 0) >> (part * 4), 2.0)


@inline
def minimum_of(block: Block, part: int) -> Tile:
    return scale_of(block, part) * -7.5


def rearrange(blocks: np.ndarray) -> None:
    blocks["signs"] = spread_signs(blocks["signs"])


IQ3_S = Format(
    name="iq3_s",
    ggml_type=21,
    block=Block,
    rearrange=rearrange,
    columns=256,
    bits=4,
    word=word,
    scale=scale_of,
    minimum=minimum_of,
    is_coarse=True,
)
