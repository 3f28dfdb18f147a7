"""SIMD vectors for your own `@numba.njit` functions.

A vector has WIDTH lanes of float32 or int32, whatever the CPU's registers hold. Operators work lane
by lane, and a number beside a vector fills every lane:

    + - *  on either    /  on floats    & | << >>  on integers
    < <= == != >= >  give masks, which & and | combine and `select` takes
"""

from simdrt.codegen.structs import LANES as WIDTH
from simdrt.simd import boxing  # noqa: F401 (importing it teaches Numba)
from simdrt.simd.arrays import load, store
from simdrt.simd.loops import unroll, vectorize
from simdrt.simd.parallel import parallelize
from simdrt.simd.vectors import (
    exp,
    fma,
    maximum,
    minimum,
    reduce_add,
    reduce_max,
    select,
    splat,
    sqrt,
    to_float,
)

__all__ = [
    "WIDTH",
    "exp",
    "fma",
    "load",
    "maximum",
    "minimum",
    "parallelize",
    "reduce_add",
    "reduce_max",
    "select",
    "splat",
    "sqrt",
    "store",
    "to_float",
    "unroll",
    "vectorize",
]
