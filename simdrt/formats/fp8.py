"""FP8: weights are a float32 scale times E4M3 floats. `fp8-128` has 128 columns in a block.

    | 16 scales | column 0 of rows 0..15 | column 1 of rows 0..15 | ... |

They are not evenly spaced, so they multiply as floats. A scale that a whole row, a tile or the
matrix shares is repeated in each block.
"""

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.simd import BYTE, F32, WIDTH, Pointer, Struct, Tile, array, inline

VARIANTS = {f"fp8-{columns}": (columns,) for columns in (128, 64, 32)}

NAN = 0x7F  # with either sign
_EXPONENTS, _MANTISSAS = np.divmod(np.arange(NAN), 8)
_SIZES = np.append(np.ldexp(_MANTISSAS + 8.0 * (_EXPONENTS > 0), _EXPONENTS.clip(1) - 10), np.nan)
FLOAT8 = np.concatenate([_SIZES, -_SIZES]).astype(np.float32)  # what each byte stands for


@inline
def column(block: Pointer, index: int) -> Tile:
    return simd.from_float8(simd.load(block.values, index * WIDTH), simd.load(block.scales, 0))


def dequantize(blocks: np.ndarray) -> np.ndarray:
    return blocks["scales"] * FLOAT8[blocks["values"]]


def is_finite(blocks: np.ndarray) -> bool:
    is_in_range = (abs(blocks["scales"]) < np.finfo(np.float32).max / 448).all()  # the largest
    return bool(is_in_range and (blocks["values"] & NAN).max() < NAN)


def variant(name: str, columns: int) -> Format:
    class Block(Struct):
        scales = array(F32, WIDTH)
        values = array(BYTE, columns * WIDTH)

    return Format(
        name=name,
        block=Block,
        columns=columns,
        column=column,
        dequantize=dequantize,
        is_finite=is_finite,
    )
