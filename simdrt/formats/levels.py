"""The arithmetic that quantised formats share. They differ only in where they keep their bits.

    weight = scale * (level - offset) + minimum

A format gives `word(block, part, k)`: the unsigned levels of columns 4k to 4k + 3 of a part, a
byte each. It has either an offset of half its range, or a minimum, never both. One with no
minimum for the whole part may have a *late scale*, for the last 16 columns of a part, and with it
a minimum for each 16: `half_minimum(block, part, half)`.
"""

from collections.abc import Callable
from typing import Any

from simdrt.codegen import simd
from simdrt.codegen.jit import inline
from simdrt.codegen.structs import F32, I32, LANES, Pointer, Struct, Tile, array
from simdrt.formats.format import Expansion
from simdrt.formats.inputs import BYTES, ByteInput

Reader = Callable[..., Tile]

LOW_NIBBLES = 0x0F0F0F0F


@inline
def own_scale(block: Pointer, part: int) -> Tile:
    return simd.load(block.scales)


@inline
def own_minimum(block: Pointer, part: int) -> Tile:
    return simd.load(block.minimums)


@inline
def nibbles(block: Pointer, part: int, k: int) -> Tile:
    """Four words hold columns 0 to 15 in their bytes' low halves, and 16 to 31 in the high."""
    return simd.load(block.words + k % 4 * LANES) >> (k // 4 * 4) & LOW_NIBBLES


class Expanded(Struct):
    """A part with its bits taken apart, as a prompt's many rows would each have to."""

    words = array(I32, 8 * LANES)
    scales = array(F32, LANES)
    extras = array(F32, LANES)  # the minimums, or the late scales


class ExpandedHalves(Struct):
    """The same, for a format with a minimum for each half."""

    words = array(I32, 8 * LANES)
    scales = array(F32, LANES)
    extras = array(F32, 3 * LANES)  # the late scales, then each half's minimums


@inline
def expanded_word(block: Expanded, part: int, k: int) -> Tile:
    return simd.load(block.words + k * LANES)


@inline
def expanded_extra(block: Expanded, part: int) -> Tile:
    return simd.load(block.extras)


@inline
def expanded_half_minimum(block: ExpandedHalves, part: int, half: int) -> Tile:
    return simd.load(block.extras + (1 + half) * LANES)


@inline
def no_minimum(block: Pointer, part: int, half: int) -> Tile:
    return simd.zeros(1, 1)


def arithmetic(
    bits: int,
    word: Reader,
    scale: Reader = own_scale,
    minimum: Reader | None = None,
    late_scale: Reader | None = None,
    half_minimum: Reader = no_minimum,
) -> dict[str, Any]:
    """A format's `input`, `accumulate`, `unpack` and `expansion`."""
    has_minimum, has_late_scale = minimum is not None, late_scale is not None
    has_half_minimum = half_minimum is not no_minimum
    offset = 0 if has_minimum or has_half_minimum else 2 ** (bits - 1)
    extra = minimum or late_scale or scale  # with neither, it is compiled but never run

    def accumulator(word: Reader, scale: Reader, extra: Reader, half_minimum: Reader) -> Reader:
        @inline
        def whole(sums: Tile, block: Pointer, part: int, x: ByteInput) -> Tile:
            total = simd.dot_begin(bits, simd.broadcast(x.sums & (0 if has_minimum else -1), sums))
            for k in range(4):  # words k and k + 4 often come from one load
                total = simd.dot_add(bits, total, word(block, part, k), x.quads[k])
                total = simd.dot_add(bits, total, word(block, part, k + 4), x.quads[k + 4])
            products = simd.to_float(simd.dot_end(bits, total))
            sums = simd.fma(products, scale(block, part) * x.scale, sums)
            return simd.fma(extra(block, part), x.total, sums) if has_minimum else sums

        @inline
        def by_halves(sums: Tile, block: Pointer, part: int, x: ByteInput) -> Tile:
            for half in range(2):
                mask = 0 if has_half_minimum else 0xFFFF << 16 * half
                total = simd.dot_begin(bits, simd.broadcast(x.sums & mask, sums))
                for k in range(4 * half, 4 * half + 4):
                    total = simd.dot_add(bits, total, word(block, part, k), x.quads[k])
                factor = extra(block, part) if half else scale(block, part)
                sums = simd.fma(simd.to_float(simd.dot_end(bits, total)), factor * x.scale, sums)
                if has_half_minimum:
                    at_the_top = simd.broadcast(x.sums, sums) << (16 - 16 * half)
                    half_total = simd.to_float(at_the_top >> 16) * x.scale
                    sums = simd.fma(half_minimum(block, part, half), half_total, sums)
            return sums

        return by_halves if has_late_scale else whole

    @inline
    def expand(block: Pointer, part: int, out: Expanded) -> None:
        for k in range(8):
            simd.store(out.words + k * LANES, word(block, part, k))
        simd.store(out.scales, scale(block, part))
        if has_minimum or has_late_scale:
            simd.store(out.extras, extra(block, part))
        if has_half_minimum:
            for half in range(2):
                simd.store(out.extras + (1 + half) * LANES, half_minimum(block, part, half))

    @inline
    def unpack(block: Pointer, part: int, columns: Pointer) -> None:
        floor = extra(block, part) if has_minimum else simd.zeros(1, 1)
        for column in range(32):
            if has_half_minimum:
                floor = half_minimum(block, part, column // 16)
            level = (word(block, part, column // 4) >> (column % 4 * 8) & 0xFF) - offset
            factor = extra(block, part) if has_late_scale and column >= 16 else scale(block, part)
            simd.store(columns + column * LANES, simd.to_float(level) * factor + floor)

    return {
        "input": BYTES,
        "accumulate": accumulator(word, scale, extra, half_minimum),
        "unpack": unpack,
        "expansion": Expansion(
            ExpandedHalves if has_half_minimum else Expanded,
            expand,
            accumulator(expanded_word, own_scale, expanded_extra, expanded_half_minimum),
        ),
    }
