"""NVFP4: each 16 weights are an 8-bit float times 4-bit floats. GGML has 64 in a block.

    | 4 scales, a byte each | two words of 4-bit floats for each scale |

A scale's eight bytes hold its first 8 columns in their low halves, and the next 8 in the high.
As in MXFP4, the level is twice the float.

Most matrices also have a float32 for all their scales. A block of `nvfp4-256-times` starts with
that, and has 256 columns. In `nvfp4-256-over` it divides them, as in compressed-tensors.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.formats.fp8 import FLOAT8
from simdrt.formats.mxfp4 import MAGNITUDES
from simdrt.simd import BYTE, F32, I32, WIDTH, Pointer, Struct, Tile, array, inline

LEVELS = tuple(64 + sign * size for sign in (1, -1) for size in MAGNITUDES)


class Block(Struct):
    scales = array(BYTE, 4 * WIDTH)
    words = array(I32, 8 * WIDTH)


@inline
def word(block: Pointer, part: int, k: int) -> Tile:
    both = simd.load(block.words, (part * 4 + k // 4 * 2 + k % 2) * WIDTH)
    return simd.look_up_bytes(LEVELS, both >> (k // 2 % 2 * 4) & 0x0F0F0F0F)


@inline
def scale_of(block: Pointer, sixteen: int) -> Tile:
    return simd.from_float8(simd.load(block.scales, sixteen * WIDTH), 0.5)


def tidy_scales(blocks: np.ndarray) -> None:
    """GGML reads no sign, and takes the positive NaN for 0."""
    scales = blocks["scales"]
    scales[scales == 0x7F] = 0
    scales &= 0x7F


NVFP4 = Format(
    name="nvfp4",
    ggml_type=40,
    block=Block,
    rearrange=tidy_scales,
    columns=64,
    bits=7,
    word=word,
    scale=scale_of,
    in_halves=True,
    is_narrow=True,
)

VARIANTS = {
    f"nvfp4-{columns}-{verb}": (columns, verb == "over")
    for columns in (256, 128, 64)
    for verb in ("times", "over")
}


@inline
def with_factor(block: Pointer, sixteen: int, *, divides: bool) -> Tile:
    scale, factor = scale_of(block, sixteen), simd.load(block.factors, 0)
    return scale / factor if divides else scale * factor


def dequantize(blocks: np.ndarray, divides: bool) -> np.ndarray:
    scales, factors = FLOAT8[blocks["scales"]] / 2, blocks["factors"]
    both = np.ascontiguousarray(blocks["words"]).view(np.uint8).reshape(len(blocks), -1, 8)
    levels = np.array(LEVELS, np.float32)[np.concatenate([both & 0x0F, both >> 4], axis=-1)] - 64
    scales = scales / factors if divides else scales * factors
    return (scales[..., np.newaxis] * levels).reshape(len(blocks), -1)


def is_finite(blocks: np.ndarray, divides: bool) -> bool:
    with np.errstate(all="ignore"):
        largest = (1 / blocks["factors"] if divides else blocks["factors"]) * (448 * 6)
    return bool(np.isfinite([largest, blocks["factors"]]).all() and blocks["scales"].max() < 0x7F)


def variant(name: str, columns: int, divides: bool) -> Format:
    class Scaled(Struct):
        factors = array(F32, WIDTH)
        scales = array(BYTE, columns // 16 * WIDTH)
        words = array(I32, columns // 8 * WIDTH)

    return replace(
        NVFP4,
        name=name,
        ggml_type=None,
        block=Scaled,
        rearrange=None,
        columns=columns,
        scale=with_factor[divides],
        dequantize=partial(dequantize, divides=divides),
        is_finite=partial(is_finite, divides=divides),
    )
