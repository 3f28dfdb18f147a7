"""GGML's IQ2_XXS: each 8 weights are one of 256 rows of a code book, with signs.

    | 16 scale units | for each of 8 parts: a word of four indices, and a word of signs |

    weight = scale unit * (2 * scale + 1) / 8 * (8, 25 or 43) * sign

A word of signs has seven for each 8 weights, whose eighth makes an even number negative, and the
part's scale in its top four bits. `chain_signs` moves them to where shifts can reach them.
"""

import functools
from dataclasses import dataclass

import numpy as np

from simdrt import simd
from simdrt.formats import Format
from simdrt.simd import F16, I32, WIDTH, Pointer, Struct, Tile, array, inline


@dataclass(frozen=True)
class CodeBook:
    name: str  # of its type in the `gguf` package

    @functools.cached_property
    def entries(self) -> np.ndarray:
        """A word for each row. Only a kernel that compiles asks, so a warm start imports nothing.

        Column 4h + j is in half h of byte j, as the rank of its magnitude.
        """
        from gguf import quants

        kind = getattr(quants, self.name)
        kind.init_grid()
        ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
        column = np.arange(ranks.shape[1])
        return (ranks << column % 4 * 8 + column // 4 * 4).sum(1).astype(np.int32)

    @functools.cached_property
    def folded(self) -> np.ndarray:
        """512 rows of four columns, so that a byte finds two: the later is in the high halves."""
        return self.entries[:256] | self.entries[256:] << 4


def signed_levels(*magnitudes: int) -> tuple[int, ...]:
    """For each rank, and again with the sign's bit above it."""
    levels = [64 + sign * size for sign in (1, -1) for size in magnitudes]
    return (*levels, *[64] * (16 - len(levels)))


BOOK, LEVELS = CodeBook("IQ2_XXS"), signed_levels(8, 25, 43, 0)


class Block(Struct):
    scale_units = array(F16, WIDTH)
    words = array(I32, 16 * WIDTH)


def spread_signs(words: np.ndarray, n_signs: int = 8) -> np.ndarray:
    """From `n_signs` bits for each 8 columns, to column 8g + 4h + j's in bit 8j + 4h + g."""
    halves = _spread_halves(n_signs)
    low, high = words & (4**n_signs - 1), words >> 2 * n_signs & (4**n_signs - 1)
    return halves.take(low) | halves.take(high) << 2


@functools.cache
def _spread_halves(n_signs: int) -> np.ndarray:
    bits, out = np.arange(4**n_signs, dtype=np.int32), np.zeros(4**n_signs, np.int32)
    for g, i in np.ndindex(2, n_signs):
        out |= (bits >> n_signs * g + i & 1) << i % 4 * 8 + i // 4 * 4 + g
    return out


def chain_signs(words: np.ndarray) -> np.ndarray:
    """Each of the low seven nibbles becomes the XOR of the spread signs up to there.

    Neighbours then give back all eight nibbles, the last of which GGML leaves out.
    """
    signs = spread_signs(words, 7)
    for shift in 4, 8, 16:
        signs ^= signs << shift
    return signs & 0x0FFFFFFF | words & ~0x0FFFFFFF


@inline
def unchained(signs: Tile) -> Tile:
    return (signs & 0x0FFFFFFF) ^ (signs << 4)


@inline
def moved(bits: Tile, start: int, end: int) -> Tile:
    return bits >> (start - end) if start > end else bits << (end - start)


@inline
def levels_of(entry: Tile, signs: Tile, k: int) -> Tile:
    """Word k of a part, from the entry that it shares with its neighbour."""
    both = entry | (moved(signs, k // 2, 2) & 0x44444444)
    return simd.look_up_bytes(LEVELS, both >> (k % 2 * 4))  # no half has its top bit, so no mask


@inline
def odd_scale(block: Pointer, bits: Tile, unit: float) -> Tile:
    return simd.load(block.scale_units, 0) * simd.fma(simd.to_float(bits & 0x0F), 2 * unit, unit)


@inline
def word(block: Block, part: int, k: int) -> Tile:
    words = block.words + 2 * part * WIDTH
    entry = simd.look_up(BOOK.entries, words, k // 2 * 8, 8)
    return levels_of(entry, unchained(simd.load(words, WIDTH)), k)


@inline
def scale_of(block: Block, sixteen: int) -> Tile:
    return odd_scale(block, simd.load(block.words, (sixteen | 1) * WIDTH) >> 28, 1 / 8)


def rearrange(blocks: np.ndarray) -> None:
    signs = blocks["words"].reshape(*blocks.shape, -1, 2, WIDTH)[..., 1, :]
    signs[:] = chain_signs(signs.copy())


IQ2_XXS = Format(
    name="iq2_xxs",
    ggml_type=16,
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
