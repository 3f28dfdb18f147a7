"""Lane-by-lane arithmetic. Each float operation rounds once, as IEEE 754 says, on every target."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba.core import types

from simdrt.codegen.half_floats import widen_f8
from simdrt.codegen.structs import WIDTH, Tile
from simdrt.codegen.targets import is_x86
from simdrt.codegen.tiles import (
    FLOATS,
    INTS,
    SIMD,
    Emitter,
    Lowering,
    Mistake,
    compile_target,
    composite,
    define,
    intrinsic,
    is_mask,
    lane_by_lane,
    lanewise,
)

LOGIC = operator.and_, operator.or_, operator.xor, operator.iand, operator.ior, operator.ixor
ON_FLOATS_ONLY = "this takes floats, not integers: convert them with simd.to_float"
ON_INTEGERS_ONLY = "this takes integers, not floats: convert them with simd.round_to_int"


def _define_operator(function: Any, emit: Emitter, result: types.Type | None = None) -> None:
    def definition(x: types.Type, y: types.Type) -> Lowering:
        if is_mask(x) and function in LOGIC:
            return lane_by_lane(emit, (x, y), types.boolean, n_masks=2)
        return lane_by_lane(emit, (x, y), result)

    for operands in (SIMD, SIMD), (SIMD, types.Number), (types.Number, SIMD):
        define(function, definition, *operands)


def _instruction(on_floats: str | None, on_ints: str | None) -> Emitter:
    def emit(builder: IRBuilder, x: Value, y: Value) -> Value:
        name = on_floats if x.type == FLOATS else on_ints
        if name is None:
            raise Mistake(ON_FLOATS_ONLY if on_floats else ON_INTEGERS_ONLY)
        return getattr(builder, name)(x, y)

    return emit


def _comparison(symbol: str) -> Callable[[IRBuilder, Value, Value], Value]:
    def emit(builder: IRBuilder, x: Value, y: Value) -> Value:
        is_float = x.type.element == FLOATS.element
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if is_float else builder.icmp_signed
        return compare(symbol, x, y)

    return emit


for _name, _on_floats, _on_ints in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", None),
    ("and", None, "and_"),
    ("or", None, "or_"),
    ("xor", None, "xor"),
    ("lshift", None, "shl"),
    ("rshift", None, "ashr"),
]:
    for _method in f"__{_name}__", f"__i{_name}__":
        _define_operator(getattr(operator, _method), _instruction(_on_floats, _on_ints))

for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "ge": ">=",
    "gt": ">",
}.items():
    _define_operator(getattr(operator, _name), _comparison(_symbol), types.boolean)


def _negate(builder: IRBuilder, x: Value) -> Value:
    return builder.fneg(x) if x.type == FLOATS else builder.sub(INTS(None), x)


define(operator.neg, lambda x: lane_by_lane(_negate, [x]), SIMD)


def _absolute(builder: IRBuilder, x: Value) -> Value:
    if x.type == FLOATS:
        return intrinsic(builder, f"llvm.fabs.v{WIDTH}f32", FLOATS, x)
    return emit_maximum(builder, x, _negate(builder, x))


define(abs, lambda x: lane_by_lane(_absolute, [x]), SIMD)


def require(kind: Any, vector: Value) -> None:
    if vector.type != kind:
        raise Mistake(ON_FLOATS_ONLY if kind == FLOATS else ON_INTEGERS_ONLY)


@lanewise()
def fma(builder: IRBuilder, x: Value, y: Value, z: Value) -> Value:
    """out[i] = x[i] * y[i] + z[i], rounded once; twice on an old x86 that has no FMA."""
    require(FLOATS, x)
    if is_x86() and "fma" not in compile_target().features:
        return builder.fadd(builder.fmul(x, y), z)
    return intrinsic(builder, f"llvm.fma.v{WIDTH}f32", FLOATS, x, y, z)


@lanewise()
def sqrt(builder: IRBuilder, x: Value) -> Value:
    """out[i] = the square root of x[i]"""
    require(FLOATS, x)
    return intrinsic(builder, f"llvm.sqrt.v{WIDTH}f32", FLOATS, x)


@lanewise(n_masks=1)
def select(builder: IRBuilder, mask: Value, x: Value, y: Value) -> Value:
    """out[i] = x[i] if mask[i] else y[i]"""
    return builder.select(mask, x, y)


def emit_maximum(builder: IRBuilder, x: Value, y: Value) -> Value:
    return builder.select(_comparison(">")(builder, x, y), x, y)


@lanewise()
def maximum(builder: IRBuilder, x: Value, y: Value) -> Value:
    """out[i] = x[i] if x[i] > y[i] else y[i], so a NaN in y is kept and one in x is dropped."""
    return emit_maximum(builder, x, y)


@lanewise()
def minimum(builder: IRBuilder, x: Value, y: Value) -> Value:
    """out[i] = x[i] if x[i] < y[i] else y[i]"""
    return builder.select(_comparison("<")(builder, x, y), x, y)


@lanewise(types.float32)
def to_float(builder: IRBuilder, x: Value) -> Value:
    """out[i] = float32(x[i])"""
    require(INTS, x)
    return builder.sitofp(x, FLOATS)


@lanewise(types.int32)
def to_int(builder: IRBuilder, x: Value) -> Value:
    """out[i] = x[i] rounded toward zero, for |x[i]| < 2**31"""
    require(FLOATS, x)
    return builder.fptosi(x, INTS)


@lanewise(types.int32)
def round_to_int(builder: IRBuilder, x: Value) -> Value:
    """out[i] = the int32 nearest to x[i], ties to even. It stops at int32's ends; NaN is the low"""
    require(FLOATS, x)
    least, most = (FLOATS([end] * WIDTH) for end in (-(2.0**31), 2.0**31 - 128))
    whole = intrinsic(builder, f"llvm.rint.v{WIDTH}f32", FLOATS, x)
    whole = emit_maximum(builder, whole, least)
    return builder.fptosi(builder.select(_comparison("<")(builder, whole, most), whole, most), INTS)


@lanewise(types.float32)
def as_float(builder: IRBuilder, x: Value) -> Value:
    """out[i] = the float32 whose bits are x[i]"""
    return builder.bitcast(x, FLOATS)


@lanewise(types.int32)
def as_int(builder: IRBuilder, x: Value) -> Value:
    """out[i] = the bits of x[i]"""
    return builder.bitcast(x, INTS)


@lanewise(types.float32)
def _float8_over_256(builder: IRBuilder, x: Value) -> Value:
    require(INTS, x)
    return widen_f8(builder, x)


@composite
def from_float8(x: Tile, scale: Tile) -> Tile:
    """out[i] = scale[i] times the E4M3 float in x[i]'s low byte. Its two NaNs count as ±480."""
    return _float8_over_256(x) * (scale * 256.0)


# `exp` is built from the operations above, so that no maths library decides its bits.
ROUNDER = 1.5 * 2**23  # a float32 this large has no bits for a fraction, so adding it rounds
LOG2_E = 1.4426950408889634
LN2_HIGH, LN2_LOW = 0.693359375, -2.12194440e-4  # ln 2 in two parts; k * LN2_HIGH is exact
EXP_MIN, EXP_MAX = -87.0, 88.0  # e**x is a normal float32 between these


@composite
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
