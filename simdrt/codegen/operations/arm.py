"""Arm's override of the byte dot product, for Apple silicon, Graviton 2 and their like."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from simdrt.codegen.operations.portable import (
    PortableDot,
    by_register,
    constant,
    low_and_top_bits,
    repeated,
    signed,
)
from simdrt.codegen.operations.tiles import INT8, INT32, INTS, intrinsic
from simdrt.codegen.targets import Target

REGISTER_BITS = 128
REGISTER_BYTES, REGISTER_INTS = ir.VectorType(INT8, 16), ir.VectorType(INT32, 4)


class NeonDot(PortableDot):
    """`sdot` multiplies signed bytes, as weights of up to 7 bits already are."""

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        def emit(sums: Value, *factors: Value) -> Value:
            args = (builder.bitcast(factor, REGISTER_BYTES) for factor in factors)
            return intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *args)

        return by_register(builder, REGISTER_BITS, emit, total, weights, inputs)

    def add_any(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        low, top = low_and_top_bits(builder, weights)  # a signed top bit counts -128, not 128
        from_top = self.add(builder, constant(0), top, inputs)
        return builder.sub(self.add(builder, total, low, inputs), from_top)

    def look_up(self, builder: IRBuilder, table: list[Value], indices: Value) -> Value:
        def emit(*registers: Value) -> Value:
            args = (builder.bitcast(register, REGISTER_BYTES) for register in registers)
            found = intrinsic(builder, "llvm.aarch64.neon.tbl1.v16i8", REGISTER_BYTES, *args)
            return builder.bitcast(found, REGISTER_INTS)

        entries = builder.bitcast(repeated(builder, table), INTS)
        return by_register(builder, REGISTER_BITS, emit, entries, indices)


class SignedNeonDot(NeonDot):
    """Weights of 8 bits lose their offset before they are multiplied."""

    def offsets(self, builder: IRBuilder, input_sums: Value) -> Value:
        return constant(0)

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        return super().add(builder, total, signed(builder, weights), inputs)


def byte_dot_for(target: Target, bits: int) -> PortableDot:
    return SignedNeonDot(bits) if bits == 8 else NeonDot(bits)
