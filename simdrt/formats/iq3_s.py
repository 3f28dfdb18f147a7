"""GGML's IQ3_S: as IQ3_XXS, with 512 rows in its code book and all eight signs.

    | 16 scale units | 64 indices' low bytes | 2 words of ninth bits | 8 of signs | 1 of scales |

    weight = scale unit * (2 * scale + 1) * (an odd number from -15 to 15)

Those numbers are evenly spaced, so they multiply as four bits above a minimum, like Q4_K's.
"""

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.formats.iq2_xxs import CodeBook, moved, odd_scale, spread_signs
from simdrt.formats.iq3_xxs import with_signs
from simdrt.simd import BYTE, F16, I32, WIDTH, Struct, Tile, array, inline

BOOK = CodeBook("IQ3_S")
LEVELS = (*range(8, 16), *range(7, -1, -1))


class Block(Struct):
    scale_units = array(F16, WIDTH)
    indices = array(BYTE, 64 * WIDTH)
    tops = array(I32, 2 * WIDTH)
    signs = array(I32, 8 * WIDTH)
    scales = array(I32, WIDTH)


@inline
def word(block: Block, part: int, k: int) -> Tile:
    both = simd.look_up(BOOK.folded, block.indices + (8 * part + k) * WIDTH, 0, 8)
    tops = simd.load(block.tops, (part >> 2) * WIDTH) >> ((part & 3) * 8)
    entry = both >> (moved(tops, k, 2) & 4)  # what is left in the high halves is ignored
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
    has_code_book=True,
    scale=scale_of,
    minimum=minimum_of,
    is_coarse=True,
)
