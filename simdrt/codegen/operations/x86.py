"""x86's overrides of the byte dot product."""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from simdrt.codegen.operations.portable import (
    BYTES,
    SHORTS,
    PortableDot,
    by_register,
    constant,
    low_and_top_bits,
    repeated,
    signed,
)
from simdrt.codegen.operations.tiles import INT8, INT16, INT32, INTS, intrinsic
from simdrt.codegen.targets import Target

# instruction -> LLVM's names for 256 and 512 bits, the operands' elements, the result's element
INSTRUCTIONS = {
    "vpdpbusd": ("avx512.vpdpbusd.256", "avx512.vpdpbusd.512", (INT32, INT32, INT32), INT32),
    "vpmaddubsw": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512", (INT8, INT8), INT16),
    "vpmaddwd": ("avx2.pmadd.wd", "avx512.pmaddw.d.512", (INT16, INT16), INT32),
    "vpshufb": ("avx2.pshuf.b", "avx512.pshuf.b.512", (INT8, INT8), INT8),
    "vpsignb": ("avx2.psign.b", None, (INT8, INT8), INT8),
}


class X86Dot(PortableDot):
    """For up to 7 bits: two products fit in 16, and are widened at once."""

    def __init__(self, bits: int, register_bits: int) -> None:
        super().__init__(bits)
        self.register_bits = register_bits

    def run(self, builder: IRBuilder, instruction: str, *operands: Value) -> Value:
        name_256, name_512, elements, result = INSTRUCTIONS[instruction]
        name = f"llvm.x86.{name_512 if self.register_bits == 512 else name_256}"

        def filled_with(element: ir.IntType) -> ir.VectorType:
            return ir.VectorType(element, self.register_bits // element.width)

        def emit(*registers: Value) -> Value:
            args = map(builder.bitcast, registers, map(filled_with, elements))
            return builder.bitcast(
                intrinsic(builder, name, filled_with(result), *args), filled_with(INT32)
            )

        return by_register(builder, self.register_bits, emit, *operands)

    def in_order(self, builder: IRBuilder, total: Value) -> Value:
        """An empty piece of assembly that LLVM cannot see through or move.

        It would otherwise regroup a chain of integer additions into a tree, and run out of
        registers to hold the branches.
        """

        def emit(register: Value) -> Value:
            signature = ir.FunctionType(register.type, [register.type])
            return builder.asm(signature, "", "=v,0", [register], side_effect=True)

        return by_register(builder, self.register_bits, emit, total)

    def widen(self, builder: IRBuilder, pairs: Value) -> Value:
        """Adds each lane's two 16-bit halves."""
        return self.run(builder, "vpmaddwd", pairs, constant(0x00010001))

    def offsets(self, builder: IRBuilder, input_sums: Value) -> Value:
        minus_offset = builder.bitcast(SHORTS([-self.offset] * SHORTS.count), INTS)
        return self.run(builder, "vpmaddwd", input_sums, minus_offset)

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        pairs = self.run(builder, "vpmaddubsw", weights, inputs)
        return self.in_order(builder, builder.add(total, self.widen(builder, pairs)))

    def add_any(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        for part in low_and_top_bits(builder, weights):
            pairs = self.run(builder, "vpmaddubsw", part, inputs)
            total = builder.add(total, self.widen(builder, pairs))
        return self.in_order(builder, total)

    def look_up(self, builder: IRBuilder, table: list[Value], indices: Value) -> Value:
        return self.run(
            builder, "vpshufb", builder.bitcast(repeated(builder, table), INTS), indices
        )


class VnniDot(X86Dot):
    """VNNI has the whole of `add` as one instruction."""

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        return self.run(builder, "vpdpbusd", total, weights, inputs)

    def add_any(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        # Or LLVM sinks every product below the last load's bounds test, and the loads spill.
        return self.in_order(builder, self.add(builder, total, weights, inputs))


class NibbleDot(X86Dot):
    """For up to 4 bits: sums in 16-bit halves, and widens once a block.

    A half takes 16 products and the offset of 16 inputs, 8 of which are among its own. So it
    stays within 8 * 127 * (15 + 8 + 8) = 31,496, and has room for no larger weight.
    """

    def begin(self, builder: IRBuilder, input_sums: Value, start: Value) -> Value:
        minus_offset = SHORTS([-self.offset] * SHORTS.count)
        return builder.bitcast(builder.mul(builder.bitcast(input_sums, SHORTS), minus_offset), INTS)

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        pairs = self.run(builder, "vpmaddubsw", weights, inputs)
        halves = builder.add(builder.bitcast(total, SHORTS), builder.bitcast(pairs, SHORTS))
        return self.in_order(builder, builder.bitcast(halves, INTS))

    def end(self, builder: IRBuilder, total: Value, start: Value) -> Value:
        return builder.add(self.widen(builder, total), start)


class SignedDot(X86Dot):
    """Two products of 255 * 127 would saturate, so the weight's sign moves onto the input."""

    def offsets(self, builder: IRBuilder, input_sums: Value) -> Value:
        return constant(0)

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        weights = signed(builder, weights)
        sizes = self.with_sign_of(builder, weights, weights)
        return super().add(builder, total, sizes, self.with_sign_of(builder, inputs, weights))

    def with_sign_of(self, builder: IRBuilder, x: Value, signs: Value) -> Value:
        if self.register_bits == 256:
            return self.run(builder, "vpsignb", x, signs)
        x, signs = builder.bitcast(x, BYTES), builder.bitcast(signs, BYTES)
        is_negative = builder.icmp_signed("<", signs, BYTES(None))
        return builder.bitcast(builder.select(is_negative, builder.sub(BYTES(None), x), x), INTS)


def byte_dot_for(target: Target, bits: int) -> PortableDot:
    if target.byte_dot == "vpdpbusd":
        return VnniDot(bits, target.register_bits)
    kind = NibbleDot if bits <= 4 else SignedDot if bits == 8 else X86Dot
    return kind(bits, target.register_bits)
