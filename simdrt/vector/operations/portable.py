"""The byte dot product in plain LLVM IR, for any CPU. Targets override parts of it."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from simdrt.vector.operations.tiles import INTS
from simdrt.vector.structs import LANES


def constant(value: int) -> Value:
    return INTS([value] * LANES)


class PortableDot:
    """Multiplies the weights as they are stored, and takes their offset out at the start."""

    def __init__(self, bits: int) -> None:
        self.bits = bits

    def offset(self, builder: IRBuilder, input_sum: Value) -> Value:
        return builder.neg(builder.shl(input_sum, constant(self.bits - 1)))

    def begin(self, builder: IRBuilder, input_sum: Value) -> Value:
        return self.offset(builder, input_sum)

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        # A product fits in 16 bits, where every CPU has a fast multiply: even bytes, then odd.
        shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
        eight = shorts([8] * shorts.count)
        weights, inputs = builder.bitcast(weights, shorts), builder.bitcast(inputs, shorts)
        for w, x in (builder.shl(weights, eight), builder.shl(inputs, eight)), (weights, inputs):
            products = builder.mul(builder.lshr(w, eight), builder.ashr(x, eight))
            high = builder.bitcast(products, INTS)
            for half in builder.shl(high, constant(16)), high:
                total = builder.add(total, builder.ashr(half, constant(16)))
        return total

    def end(self, builder: IRBuilder, total: Value, input_sum: Value) -> Value:
        return total
