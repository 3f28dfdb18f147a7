"""SIMD vectors for your own `@numba.njit` functions.

A vector has WIDTH lanes of float32 or int32, whatever the CPU's registers hold. Operators work lane
by lane, and a number beside a vector fills every lane:

    + - * abs  on either    /  on floats    & | ^ << >>  on integers    x[i]  is one lane
    < <= == != >= >  give masks, which & | ^ combine and `select` takes
"""

from simdrt.codegen.structs import LANES as WIDTH
from simdrt.simd import boxing, mistakes  # noqa: F401 (importing them teaches Numba)
from simdrt.simd.arrays import load, prefetch, store
from simdrt.simd.loops import unroll, vectorize
from simdrt.simd.parallel import parallelize
from simdrt.simd.vectors import (
    byte_dot,
    exp,
    fma,
    lane_ids,
    maximum,
    minimum,
    reduce_add,
    reduce_max,
    round_to_int,
    select,
    splat,
    sqrt,
    to_float,
)

__all__ = [
    "WIDTH",
    "byte_dot",
    "exp",
    "fma",
    "lane_ids",
    "load",
    "maximum",
    "minimum",
    "parallelize",
    "prefetch",
    "reduce_add",
    "reduce_max",
    "round_to_int",
    "select",
    "splat",
    "sqrt",
    "store",
    "to_float",
    "unroll",
    "vectorize",
]
