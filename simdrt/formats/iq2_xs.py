"""GGML's IQ2_XS: as IQ2_XXS, with 512 rows in its code book and a scale for each 16 weights.

    | 16 scale units | 16 words of indices and signs, two a part | 8 bytes of scales |

GGML has 16 bits for each 8 weights: nine of an index, under seven signs. We put a word's two
indices at its ends, and between them half of the part's signs, chained as in IQ2_XXS.
"""

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.formats.iq2_xxs import CodeBook, chain_signs, levels_of, odd_scale, unchained
from simdrt.simd import BYTE, F16, I32, WIDTH, Pointer, Struct, Tile, array, inline

BOOK = CodeBook("IQ2_XS")


class Block(Struct):
    scale_units = array(F16, WIDTH)
    words = array(I32, 16 * WIDTH)
    scales = array(BYTE, 8 * WIDTH)


@inline
def word(block: Block, part: int, k: int) -> Tile:
    words = block.words + 2 * part * WIDTH
    entry = simd.look_up(BOOK.entries, words + k // 4 * WIDTH, k // 2 % 2 * 23, 9)
    signs = simd.load(words, 0) >> 9 & 0x3FFF | simd.load(words, WIDTH) << 5 & 0x0FFFC000
    return levels_of(entry, unchained(signs), k)


@inline
def scale_of(block: Pointer, sixteen: int) -> Tile:
    scales = simd.load(block.scales, (sixteen >> 1) * WIDTH)
    return odd_scale(block, scales >> ((sixteen & 1) * 4), 1 / 8)


def rearrange(blocks: np.ndarray) -> None:
    words = blocks["words"].reshape(*blocks.shape, -1, 2, WIDTH)
    first, second = words[..., 0, :].copy(), words[..., 1, :].copy()
    low, high = (two >> 9 & 0x7F | two >> 18 & 0x3F80 for two in (first, second))
    signs = chain_signs(low | high << 14)
    words[..., 0, :] = first & 0x1FF | (signs & 0x3FFF) << 9 | first >> 16 << 23
    words[..., 1, :] = second & 0x1FF | signs >> 14 << 9 | second >> 16 << 23


IQ2_XS = Format(
    name="iq2_xs",
    ggml_type=17,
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
