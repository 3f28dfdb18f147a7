"""The integer dot product at the heart of the quantised formats.

A lane holds four bytes. Over one block of 32 values,

    total = dot_begin(bits, input_sums)
    total = dot_add(bits, total, weights, inputs)  # eight times
    result = dot_end(bits, total)

gives each lane the exact sum of (weight - 2**(bits - 1)) * input, where weights are unsigned
`bits`-bit numbers, inputs are signed bytes in -127..127, and `input_sums` holds, as two
16-bit halves, the sums of the first and the last 16 inputs. What `total` holds on the way is the
target's business.
"""

from typing import Any

from numba.core import types

from simdrt.vector.operations import x86
from simdrt.vector.operations.portable import PortableDot
from simdrt.vector.operations.tiles import (
    Lowering,
    compile_target,
    lane_by_lane,
    literal,
    operation,
)


def _stage(name: str) -> Any:
    def definition(bits: types.Type, *operands: types.Type) -> Lowering:
        dot = x86.byte_dot_for(compile_target(), literal(bits)) or PortableDot(literal(bits))
        out, emit = lane_by_lane(getattr(dot, name), operands)
        return out, lambda builder, _bits, *values: emit(builder, *values)

    return operation(definition)


dot_begin, dot_add, dot_end = map(_stage, ("begin", "add", "end"))
