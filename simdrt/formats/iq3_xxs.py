"""GGML's IQ3_XXS: each 4 weights are one of 256 rows of a code book, with signs.

| 16 scale units | 64 indices, a byte each | 8 words of signs, as IQ2_XXS has them |

weight = scale unit * (2 * scale + 1) / 2 * magnitude * sign
"""

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.formats.iq2_xxs import CodeBook, chain_signs, moved, odd_scale, signed_levels, unchained
from simdrt.simd import BYTE, F16, I32, WIDTH, Struct, Tile, array, inline

BOOK, LEVELS = CodeBook("IQ3_XXS"), signed_levels(2, 6, 10, 14, 18, 22, 26, 31)


class Block(Struct):
    scale_units = array(F16, WIDTH)
    indices = array(BYTE, 64 * WIDTH)
    signs = array(I32, 8 * WIDTH)


@inline
def with_signs(entry: Tile, signs: Tile, k: int) -> Tile:
    return entry | (moved(signs, k % 2 * 4 + k // 2, 3) & 0x08080808)


@inline
def word(block: Block, part: int, k: int) -> Tile:
    entry = simd.look_up(BOOK.entries, block.indices + (8 * part + k) * WIDTH, 0, 8)
    signs = unchained(simd.load(block.signs, part * WIDTH))
    return simd.look_up_bytes(LEVELS, with_signs(entry, signs, k))


@inline
def scale_of(block: Block, sixteen: int) -> Tile:
    return odd_scale(block, simd.load(block.signs, (sixteen >> 1) * WIDTH) >> 28, 1 / 2)


def rearrange(blocks: np.ndarray) -> None:
    blocks["signs"] = chain_signs(blocks["signs"])


IQ3_XXS = Format(
    name="iq3_xxs",
    ggml_type=18,
    block=Block,
    rearrange=rearrange,
    columns=256,
    bits=7,
    word=word,
    has_code_book=True,
    scale=scale_of,
    in_halves=True,
    is_narrow=True,
)
