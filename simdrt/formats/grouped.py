"""Integers in groups, as GPTQ, AWQ and compressed-tensors have them.

    | 16 scales | perhaps 16 zeros, a byte each | words of levels |

    weight = scale * (level - zero)

`int4-128-f16-zeros` has levels of four bits, 128 columns in a block, and float16 scales. Without
`-zeros`, the zero is 2**(bits - 1). Byte j of word w holds the level in column 4w + j, or with four
bits those in columns 8w + j and 8w + 4 + j, lowest first.
"""

import itertools
from functools import partial
from typing import Any

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.simd import BF16, BYTE, F16, F32, I32, WIDTH, Pointer, Struct, Tile, array, inline

VARIANTS = {
    f"int{bits}-{columns}-{scale.name}{'-zeros' * has_zeros}": (bits, columns, scale, has_zeros)
    for bits, columns, scale, has_zeros in itertools.product(
        (4, 8), (128, 64, 32), (F16, BF16, F32), (False, True)
    )
}


@inline
def word(block: Pointer, part: int, k: int, *, bits: int) -> Tile:
    if bits == 8:
        return simd.load(block.words, (8 * part + k) * WIDTH)
    return simd.load(block.words, (4 * part + k // 2) * WIDTH) >> (k % 2 * 4) & 0x0F0F0F0F


@inline
def minimum_of(block: Pointer, part: int) -> Tile:
    return simd.load(block.scales, 0) * simd.to_float(-simd.load(block.zeros, 0))


@inline
def column(block: Pointer, index: int) -> Tile:
    """Bytes leave no room for a minimum, so with zeros they multiply as floats."""
    level = simd.load(block.words, (index >> 2) * WIDTH) >> ((index & 3) * 8) & 0xFF
    return simd.to_float(level - simd.load(block.zeros, 0)) * simd.load(block.scales, 0)


def scales_of(blocks: np.ndarray) -> np.ndarray:
    if (scales := blocks["scales"]).dtype == BF16.dtype:
        return (scales.astype(np.uint32) << 16).view(np.float32)
    return scales.astype(np.float32)


def dequantize(blocks: np.ndarray, bits: int) -> np.ndarray:
    levels = np.ascontiguousarray(blocks["words"]).view(np.uint8).reshape(len(blocks), -1, 4)
    if bits == 4:
        levels = np.concatenate([levels & 0x0F, levels >> 4], axis=-1)
    zeros = blocks["zeros"] if "zeros" in (blocks.dtype.names or ()) else 2 ** (bits - 1)
    return scales_of(blocks) * (levels.reshape(len(blocks), -1).astype(np.float32) - zeros)


def is_finite(blocks: np.ndarray) -> bool:
    return bool(np.isfinite(scales_of(blocks)).all())


def variant(name: str, bits: int, columns: int, scale: Any, has_zeros: bool) -> Format:
    class Block(Struct):
        scales = array(scale, WIDTH)
        if has_zeros:
            zeros = array(BYTE, WIDTH)
        words = array(I32, columns * bits // 32 * WIDTH)

    readers: dict[str, Any] = {"word": word[bits], "bits": bits, "is_coarse": bits == 4}
    if has_zeros:
        readers = readers | {"minimum": minimum_of} if bits == 4 else {"column": column}
    return Format(
        name=name,
        block=Block,
        columns=columns,
        dequantize=partial(dequantize, bits=bits),
        is_finite=is_finite,
        **readers,
    )
