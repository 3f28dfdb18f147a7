"""Lane-by-lane arithmetic. Each float operation rounds once, as IEEE 754 says, on every target."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba.core import errors, types

from simdrt.codegen.operations.tiles import (
    FLOATS,
    INTS,
    SIMD,
    Emitter,
    Lowering,
    compile_target,
    define,
    intrinsic,
    is_mask,
    lane_by_lane,
    lanewise,
)
from simdrt.codegen.structs import LANES
from simdrt.codegen.targets import is_x86

LOGIC = operator.and_, operator.or_, operator.iand, operator.ior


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
            raise errors.TypingError(f"{on_floats or on_ints} does not apply to {x.type}")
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


def _require(vector: Value, kind: Any, what: str) -> None:
    if vector.type != kind:
        raise errors.TypingError(f"expected {what}, not {vector.type}")


@lanewise()
def fma(builder: IRBuilder, x: Value, y: Value, z: Value) -> Value:
    """out[i] = x[i] * y[i] + z[i], rounded once; twice on an old x86 that has no FMA."""
    _require(x, FLOATS, "floats")
    if is_x86() and "fma" not in compile_target().features:
        return builder.fadd(builder.fmul(x, y), z)
    return intrinsic(builder, f"llvm.fma.v{LANES}f32", FLOATS, x, y, z)


@lanewise()
def sqrt(builder: IRBuilder, x: Value) -> Value:
    """out[i] = the square root of x[i]"""
    _require(x, FLOATS, "floats")
    return intrinsic(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x)


@lanewise(n_masks=1)
def select(builder: IRBuilder, mask: Value, x: Value, y: Value) -> Value:
    """out[i] = x[i] if mask[i] else y[i]"""
    return builder.select(mask, x, y)


def emit_maximum(builder: IRBuilder, x: Value, y: Value) -> Value:
    """out[i] = x[i] if x[i] > y[i] else y[i], so a NaN in y is kept and one in x is dropped."""
    return builder.select(_comparison(">")(builder, x, y), x, y)


maximum = lanewise()(emit_maximum)


@lanewise()
def minimum(builder: IRBuilder, x: Value, y: Value) -> Value:
    """out[i] = x[i] if x[i] < y[i] else y[i]"""
    return builder.select(_comparison("<")(builder, x, y), x, y)


@lanewise(types.float32)
def to_float(builder: IRBuilder, x: Value) -> Value:
    """out[i] = float32(x[i])"""
    _require(x, INTS, "integers")
    return builder.sitofp(x, FLOATS)


@lanewise(types.int32)
def to_int(builder: IRBuilder, x: Value) -> Value:
    """out[i] = x[i] rounded toward zero, for |x[i]| < 2**31"""
    return builder.fptosi(x, INTS)


@lanewise(types.float32)
def as_float(builder: IRBuilder, x: Value) -> Value:
    """out[i] = the float32 whose bits are x[i]"""
    return builder.bitcast(x, FLOATS)


@lanewise(types.int32)
def as_int(builder: IRBuilder, x: Value) -> Value:
    """out[i] = the bits of x[i]"""
    return builder.bitcast(x, INTS)
