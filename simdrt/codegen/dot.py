"""The integer dot product at the heart of the quantised formats.

A lane holds four bytes. Over one block of 32 values,

    total = dot_begin(bits, input_sums, start)
    total = dot_add(bits, total, weights, inputs)  # eight times
    result = dot_end(bits, total, start)

gives each lane `start` plus the exact sum of (weight - 2**(bits - 1)) * input, where weights are
unsigned `bits`-bit numbers, inputs are signed bytes in -127..127, and `input_sums` holds, as two
16-bit halves, the sums of the first and the last 16 inputs. What `total` holds on the way is the
target's business, and so is the end at which it adds `start`.

With `NARROW` for `bits`, weights have seven bits and an offset of 8. The caller must know that what
each half of a lane sums, with that half of `input_sums`, fits 16 bits in the end.

`PortableDot` is plain LLVM IR, and x86 and Arm override parts of it.
"""

from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types

from simdrt.codegen.arithmetic import require
from simdrt.codegen.structs import WIDTH
from simdrt.codegen.targets import NARROW
from simdrt.codegen.tiles import (
    INT8,
    INT16,
    INT32,
    INTS,
    SIMD,
    Emitter,
    Lowering,
    Mistake,
    compile_target,
    intrinsic,
    lane_by_lane,
    lanewise,
    literal,
    operation,
    shuffle,
)

BYTES = ir.VectorType(INT8, 4 * WIDTH)
SHORTS = ir.VectorType(INT16, 2 * WIDTH)  # a vector's bits, as twice as many 16-bit lanes
HALVES = ir.VectorType(INT16, WIDTH)
TOP_BITS = -0x7F7F7F80  # 0x80 in every byte


def constant(value: int) -> Value:
    return INTS([value] * WIDTH)


def repeated(builder: IRBuilder, values: list[Value]) -> Value:
    """A vector of bytes that repeats `values`."""
    vector = BYTES(None)
    for index, value in enumerate(values):
        vector = builder.insert_element(vector, value, INT32(index))
    return shuffle(builder, vector, vector, [i % len(values) for i in range(BYTES.count)])


def signed(builder: IRBuilder, weights: Value) -> Value:
    """Each byte less 128."""
    return builder.xor(weights, constant(TOP_BITS))


def low_and_top_bits(builder: IRBuilder, weights: Value) -> list[Value]:
    """For instructions that would overflow. Where LLVM knows the top bits are 0, they are free."""
    return [builder.and_(weights, constant(mask)) for mask in (~TOP_BITS, TOP_BITS)]


def by_register(builder: IRBuilder, register_bits: int, emit: Emitter, *operands: Value) -> Value:
    """Halves vectors of integers until they fit a register, and runs `emit` on each piece."""
    n_lanes = operands[0].type.count
    if n_lanes * 32 == register_bits:
        return emit(*operands)
    low, high = (
        by_register(builder, register_bits, emit, *(shuffle(builder, x, x, half) for x in operands))
        for half in (range(n_lanes // 2), range(n_lanes // 2, n_lanes))
    )
    return shuffle(builder, low, high, range(n_lanes))


def _add_halves(builder: IRBuilder, x: Value) -> Value:
    """The sum of each lane's two signed 16-bit halves."""
    low = builder.ashr(builder.shl(x, constant(16)), constant(16))
    return builder.add(low, builder.ashr(x, constant(16)))


class PortableDot:
    """Multiplies the weights as they are stored, and takes their offset out at the start."""

    def __init__(self, bits: int) -> None:
        self.offset = 2 ** (bits - 1)

    def begin(self, builder: IRBuilder, input_sums: Value, start: Value) -> Value:
        return builder.add(start, self.offsets(builder, input_sums))

    def offsets(self, builder: IRBuilder, input_sums: Value) -> Value:
        return builder.mul(_add_halves(builder, input_sums), constant(-self.offset))

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        # A product fits in 16 bits, where every CPU has a fast multiply: even bytes, then odd.
        eight = SHORTS([8] * SHORTS.count)
        weights, inputs = builder.bitcast(weights, SHORTS), builder.bitcast(inputs, SHORTS)
        for w, x in (builder.shl(weights, eight), builder.shl(inputs, eight)), (weights, inputs):
            products = builder.mul(builder.lshr(w, eight), builder.ashr(x, eight))
            total = builder.add(total, _add_halves(builder, builder.bitcast(products, INTS)))
        return total

    def add_any(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        """As `add`, for bytes of any value and with no offset."""
        return self.add(builder, total, weights, inputs)

    def add_shorts(self, builder: IRBuilder, total: Value, x: Value, y: Value) -> Value:
        # Written as widening multiplies, which NEON has.
        for shift in 0, 16:
            halves = (builder.trunc(builder.lshr(v, constant(shift)), HALVES) for v in (x, y))
            total = builder.add(total, builder.mul(*(builder.sext(v, INTS) for v in halves)))
        return total

    def end(self, builder: IRBuilder, total: Value, start: Value) -> Value:
        return total

    def look_up(self, builder: IRBuilder, table: list[Value], indices: Value) -> Value:
        """Each bit of an index halves the entries that are left."""
        indices, entries = builder.bitcast(indices, BYTES), [repeated(builder, [v]) for v in table]
        for bit in 1, 2, 4, 8:
            is_clear = builder.icmp_unsigned(
                "==", builder.and_(indices, BYTES([bit] * BYTES.count)), BYTES(None)
            )
            entries = [
                builder.select(is_clear, *entries[i : i + 2]) for i in range(0, len(entries), 2)
            ]
        return builder.bitcast(entries[0], INTS)


# instruction -> LLVM's names for 256 and 512 bits, the operands' elements, the result's element
INSTRUCTIONS = {
    "vpdpbusd": ("avx512.vpdpbusd.256", "avx512.vpdpbusd.512", (INT32, INT32, INT32), INT32),
    "vpdpwssd": ("avx512.vpdpwssd.256", "avx512.vpdpwssd.512", (INT32, INT32, INT32), INT32),
    "vpmaddubsw": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512", (INT8, INT8), INT16),
    "vpmaddwd": ("avx2.pmadd.wd", "avx512.pmaddw.d.512", (INT16, INT16), INT32),
    "vpshufb": ("avx2.pshuf.b", "avx512.pshuf.b.512", (INT8, INT8), INT8),
    "vpsignb": ("avx2.psign.b", None, (INT8, INT8), INT8),
}


class X86Dot(PortableDot):
    """For up to 7 bits: two products fit in 16, and are widened at once."""

    keeps_loads = False  # from one `add` to the next, in registers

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
            call = builder.asm(signature, "", "=v,0", [register], side_effect=True)
            if self.keeps_loads:
                call.attributes.add("readnone")
            return call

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

    def add_shorts(self, builder: IRBuilder, total: Value, x: Value, y: Value) -> Value:
        return self.in_order(builder, builder.add(total, self.run(builder, "vpmaddwd", x, y)))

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

    def add_shorts(self, builder: IRBuilder, total: Value, x: Value, y: Value) -> Value:
        return self.run(builder, "vpdpwssd", total, x, y)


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


class NarrowDot(NibbleDot):
    """What a code book's words share takes longer to work out again than to keep."""

    keeps_loads = True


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


NEON_BITS = 128
NEON_BYTES, NEON_INTS = ir.VectorType(INT8, 16), ir.VectorType(INT32, 4)


class NeonDot(PortableDot):
    """`sdot` multiplies signed bytes, as weights of up to 7 bits already are."""

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        def emit(sums: Value, *factors: Value) -> Value:
            args = (builder.bitcast(factor, NEON_BYTES) for factor in factors)
            return intrinsic(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *args)

        return by_register(builder, NEON_BITS, emit, total, weights, inputs)

    def add_any(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        low, top = low_and_top_bits(builder, weights)  # a signed top bit counts -128, not 128
        from_top = self.add(builder, constant(0), top, inputs)
        return builder.sub(self.add(builder, total, low, inputs), from_top)

    def look_up(self, builder: IRBuilder, table: list[Value], indices: Value) -> Value:
        def emit(*registers: Value) -> Value:
            args = (builder.bitcast(register, NEON_BYTES) for register in registers)
            found = intrinsic(builder, "llvm.aarch64.neon.tbl1.v16i8", NEON_BYTES, *args)
            return builder.bitcast(found, NEON_INTS)

        entries = builder.bitcast(repeated(builder, table), INTS)
        indices = builder.and_(indices, constant(0x0F0F0F0F))  # free where the caller has done it
        return by_register(builder, NEON_BITS, emit, entries, indices)


class SignedNeonDot(NeonDot):
    """Weights of 8 bits lose their offset before they are multiplied."""

    def offsets(self, builder: IRBuilder, input_sums: Value) -> Value:
        return constant(0)

    def add(self, builder: IRBuilder, total: Value, weights: Value, inputs: Value) -> Value:
        return super().add(builder, total, signed(builder, weights), inputs)


def _for_target(bits: int) -> PortableDot:
    if bits == NARROW:
        is_in_shorts = (target := compile_target()).byte_dot == "vpmaddubsw"
        return NarrowDot(4, target.register_bits) if is_in_shorts else _for_target(4)
    if not 1 <= bits <= 8:
        raise Mistake(f"a weight has 1 to 8 bits, not {bits}")
    match (target := compile_target()).byte_dot:
        case "vpdpbusd":
            return VnniDot(bits, target.register_bits)
        case "vpmaddubsw":
            kind = NibbleDot if bits <= 4 else SignedDot if bits == 8 else X86Dot
            return kind(bits, target.register_bits)
        case "sdot":
            return SignedNeonDot(bits) if bits == 8 else NeonDot(bits)
    return PortableDot(bits)


def _stage(name: str, bits: types.Type, *operands: types.Type) -> Lowering:
    out, emit = lane_by_lane(getattr(_for_target(literal(bits)), name), operands)
    if out.dtype != types.int32:
        raise Mistake(f"dot_{name} takes integers of four bytes each, not floats")
    return out, lambda builder, _bits, *values: emit(builder, *values)


@operation
def dot_begin(bits: Any, input_sums: Any, start: Any) -> Lowering:
    """Opens the sum over a block of 32 weights of so many bits."""
    return _stage("begin", bits, input_sums, start)


@operation
def dot_add(bits: Any, total: Any, weights: Any, inputs: Any) -> Lowering:
    """Adds four products in each lane, up to eight times a block."""
    return _stage("add", bits, total, weights, inputs)


@operation
def dot_end(bits: Any, total: Any, start: Any) -> Lowering:
    """out[i] = start[i] + the sum of (weight - 2**(bits - 1)) * input"""
    return _stage("end", bits, total, start)


@lanewise()
def byte_dot(builder: IRBuilder, x: Value, y: Value, z: Value) -> Value:
    """out[i] = z[i] + the four products of x[i]'s bytes, unsigned, and y[i]'s bytes, signed"""
    require(INTS, z)
    return _for_target(7).add_any(builder, z, x, y)


@lanewise()
def short_dot(builder: IRBuilder, x: Value, y: Value, z: Value) -> Value:
    """out[i] = z[i] + the two products of x[i]'s and y[i]'s signed 16-bit halves"""
    require(INTS, z)
    return _for_target(7).add_shorts(builder, z, x, y)


@lanewise()
def add_bytes(builder: IRBuilder, x: Value, y: Value) -> Value:
    """Each of a lane's four bytes is added on its own, and wraps."""
    require(INTS, x)
    return builder.bitcast(builder.add(builder.bitcast(x, BYTES), builder.bitcast(y, BYTES)), INTS)


@operation
def look_up_bytes(table: types.Type, indices: SIMD) -> Lowering:
    """Each byte of `indices`, below 128, becomes the entry that its low half picks of 16 bytes."""
    is_table = isinstance(table, types.BaseTuple) and len(table) == 16
    if not (is_table and all(isinstance(entry, types.Integer) for entry in table)):
        raise Mistake(f"look_up_bytes takes a tuple of 16 integers first, not {table}")

    def emit(builder: IRBuilder, entries: Value, tile: Value) -> Value:
        values = [builder.trunc(builder.extract_value(entries, i), INT8) for i in range(16)]

        def look_up(_: IRBuilder, x: Value) -> Value:
            require(INTS, x)
            return _for_target(8).look_up(builder, values, x)

        return lane_by_lane(look_up, [indices])[1](builder, tile)

    return indices, emit
