"""Functions built from the basic operations, so that no maths library decides their bits."""

from simdrt.codegen.jit import inline
from simdrt.codegen.operations.arithmetic import as_float, as_int, fma, maximum, minimum, select
from simdrt.codegen.structs import Tile

# A float32 this large has no bits left for a fraction, so adding it rounds to an integer.
ROUNDER = 1.5 * 2**23
ROUNDER_BITS = 0x4B400000

LOG2_E = 1.4426950408889634
LN2_HIGH, LN2_LOW = 0.693359375, -2.12194440e-4  # ln 2 in two parts; k * LN2_HIGH is exact
EXP_MIN, EXP_MAX = -87.0, 88.0  # e**x is a normal float32 between these


@inline
def absolute(x: Tile) -> Tile:
    """out[i] = |x[i]|"""
    return as_float(as_int(x) & 0x7FFFFFFF)


@inline
def round(x: Tile) -> Tile:
    """out[i] = the whole number nearest to x[i], ties to even, for |x[i]| < 2**22"""
    return (x + ROUNDER) - ROUNDER


@inline
def round_to_int(x: Tile) -> Tile:
    """As `round`, giving integers."""
    return as_int(x + ROUNDER) - ROUNDER_BITS


@inline
def exp(x: Tile) -> Tile:
    """out[i] = e**x[i] within 2 ulp; 0 below -87, e**88 above 88, and NaN for NaN."""
    # e**x = 2**k * e**r, where k is the integer nearest to x / ln 2, and so |r| <= ln 2 / 2.
    x = minimum(EXP_MAX, x)
    shifted = fma(x, LOG2_E, ROUNDER)
    k = shifted - ROUNDER
    r = fma(k, -LN2_LOW, fma(k, -LN2_HIGH, x))
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 1 / 2), r, 1.0), r, 1.0)
    two_to_the_k = as_float((as_int(shifted) + 127) << 23)
    return select(x < EXP_MIN, 0.0, series * two_to_the_k)


@inline
def softplus(x: Tile) -> Tile:
    """out[i] = log(1 + e**x[i])"""
    # It is max(x, 0) + log(1 + y), with y = e**-|x|; and that logarithm is 2 atanh(y / (2 + y)).
    y = exp(0.0 - absolute(x))
    s = y / (2.0 + y)  # at most 1/3, so atanh's series is soon done
    square = s * s
    series = fma(fma(fma(square, 1 / 15, 1 / 13), square, 1 / 11), square, 1 / 9)
    series = fma(fma(fma(fma(series, square, 1 / 7), square, 1 / 5), square, 1 / 3), square, 1.0)
    return fma(s + s, series, maximum(0.0, x))
