"""GGML's TQ2_0: 256 weights are a float16 scale times -1, 0 or 1, for models trained that way.

| 16 scales | 16 words of two-bit levels, as in Q2_K |
"""

from simdrt import simd
from simdrt.formats import Format
from simdrt.formats.q2_k import word
from simdrt.simd import F16, I32, WIDTH, Struct, Tile, array, inline


class Block(Struct):
    scales = array(F16, WIDTH)
    words = array(I32, 16 * WIDTH)


@inline
def minimum_of(block: Block, part: int) -> Tile:
    return -simd.load(block.scales, 0)


TQ2_0 = Format(
    name="tq2_0",
    ggml_type=35,
    block=Block,
    file_order=("words", "scales"),
    columns=256,
    bits=4,  # of which it uses two: four have the quickest sums
    word=word,
    minimum=minimum_of,
    is_coarse=True,
)
