"""The integer dot product at the heart of the quantised formats.

A lane holds four bytes. Over one block of 32 values,

    total = dot_begin(bits, input_sums, start)
    total = dot_add(bits, total, weights, inputs)  # eight times
    result = dot_end(bits, total, start)

gives each lane `start` plus the exact sum of (weight - 2**(bits - 1)) * input, where weights are
unsigned `bits`-bit numbers, inputs are signed bytes in -127..127, and `input_sums` holds, as two
16-bit halves, the sums of the first and the last 16 inputs. What `total` holds on the way is the
target's business, and so is the end at which it adds `start`.
"""

from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba.core import types

from simdrt.codegen.operations import arm, x86
from simdrt.codegen.operations.arithmetic import require
from simdrt.codegen.operations.portable import PortableDot
from simdrt.codegen.operations.tiles import (
    INT8,
    INTS,
    Lowering,
    compile_target,
    lane_by_lane,
    lanewise,
    literal,
    operation,
)


def _for_target(bits: int) -> PortableDot:
    if not (target := compile_target()).byte_dot:
        return PortableDot(bits)
    return (arm if target.byte_dot == "sdot" else x86).byte_dot_for(target, bits)


def _stage(name: str) -> Any:
    def definition(bits: types.Type, *operands: types.Type) -> Lowering:
        dot = _for_target(literal(bits))
        out, emit = lane_by_lane(getattr(dot, name), operands)
        return out, lambda builder, _bits, *values: emit(builder, *values)

    return operation(definition)


dot_begin, dot_add, dot_end = map(_stage, ("begin", "add", "end"))


@lanewise()
def dot_any_bytes(builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
    """out[i] = total[i] + the four products of unsigned weights and signed inputs in lane i"""
    require(INTS, total)
    return _for_target(7).add_any(builder, total, weights, inputs)


@operation
def look_up_bytes(table: types.Type, indices: types.Type) -> Lowering:
    """Each byte of `indices`, from 0 to 15, becomes that entry of a tuple of 16 bytes."""

    def emit(builder: IRBuilder, entries: Value, tile: Value) -> Value:
        values = [builder.trunc(builder.extract_value(entries, i), INT8) for i in range(16)]
        look_up = _for_target(8).look_up
        return lane_by_lane(lambda _, x: look_up(builder, values, x), [indices])[1](builder, tile)

    return indices, emit
