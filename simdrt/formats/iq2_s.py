"""GGML's IQ2_S: as IQ2_XS, with 1,024 rows in its code book and all eight signs.

    | 16 scale units | 8 first words | 8 second words | 8 bytes | 8 bytes of scales |

For each part, GGML has four indices' low bytes in the first word, the signs in the second, and the
indices' top two bits in the byte. We put two whole indices at the ends of each word, and
the spread signs in what is left: twelve bits of each word, and the byte.
"""

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.formats.iq2_xs import scale_of
from simdrt.formats.iq2_xxs import CodeBook, levels_of, spread_signs
from simdrt.simd import BYTE, F16, I32, WIDTH, Struct, Tile, array, inline

BOOK = CodeBook("IQ2_S")


class Block(Struct):
    scale_units = array(F16, WIDTH)
    words = array(I32, 16 * WIDTH)
    rests = array(BYTE, 8 * WIDTH)
    scales = array(BYTE, 8 * WIDTH)


@inline
def word(block: Block, part: int, k: int) -> Tile:
    words = block.words + part * WIDTH
    entry = simd.look_up(BOOK.entries, words + k // 4 * 8 * WIDTH, k // 2 % 2 * 22, 10)
    signs = simd.load(words, 0) >> 2 & 0xFFF00 | simd.load(words, 8 * WIDTH) >> 10 << 20
    return levels_of(entry, signs | simd.load(block.rests, part * WIDTH), k)


def rearrange(blocks: np.ndarray) -> None:
    places = np.split(blocks["words"], 2, axis=-1)
    first, second = map(np.ascontiguousarray, places)
    signs, tops = spread_signs(second), blocks["rests"].astype(np.int32)
    a, b, c, d = (first >> 8 * g & 0xFF | tops << 8 - 2 * g & 0x300 for g in range(4))
    places[0][:] = a | signs << 2 & 0x3FFC00 | b << 22
    places[1][:] = c | signs >> 10 & 0x3FFC00 | d << 22
    blocks["rests"] = signs.astype(np.uint8)


IQ2_S = Format(
    name="iq2_s",
    ggml_type=22,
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
