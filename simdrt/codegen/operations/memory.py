"""Loads and stores. The pointer's element type says how values are widened and narrowed."""

from collections.abc import Sequence

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, errors, types

from simdrt.codegen.operations import half_floats
from simdrt.codegen.operations.pointers import ADDRESS, NUMBERS, ElementName, Pointers
from simdrt.codegen.operations.tiles import (
    INT8,
    INT32,
    INTS,
    SIMD,
    Emitter,
    Lowering,
    convert,
    intrinsic,
    literal,
    operation,
    require_numbers,
    splat,
)
from simdrt.codegen.structs import BF16, BYTE, F16, F32, I32, LANES, Element


def _unchanged(builder: IRBuilder, vector: Value) -> Value:
    return vector


# element -> its type in registers, how it is widened, how it is narrowed
CONVERSIONS: dict[Element, tuple[types.Type, Emitter, Emitter]] = {
    F32: (types.float32, _unchanged, _unchanged),
    F16: (types.float32, half_floats.widen_f16, half_floats.narrow_f16),
    BF16: (types.float32, half_floats.widen_bf16, half_floats.narrow_bf16),
    I32: (types.int32, _unchanged, _unchanged),
    BYTE: (
        types.int32,
        lambda builder, vector: builder.zext(vector, INTS),
        lambda builder, vector: builder.trunc(vector, ir.VectorType(INT8, LANES)),
    ),
}


def _stored_vector(p: Pointers) -> ir.VectorType:
    return ir.VectorType(NUMBERS[p.element][1], LANES)  # type: ignore[index]


@operation
def load(p: Pointers) -> Lowering:
    """out[i] = p[i], for each pointer of the tile. No alignment is needed."""
    dtype, widen, _ = CONVERSIONS[p.element]
    out, stored = SIMD(dtype, p.n, p.t), _stored_vector(p)
    return out, lambda builder, tile: out.build(
        builder,
        lambda n, t: widen(builder, builder.load(p.typed(builder, tile, stored, n, t), align=1)),
    )


def _narrowing(p: Pointers, x: SIMD) -> Emitter:
    require_numbers(x)
    dtype, _, narrow = CONVERSIONS[p.element]
    if (x.dtype, x.n, x.t) != (dtype, p.n, p.t):
        raise errors.TypingError(f"cannot store {x} through {p}")
    return narrow


@operation
def store(p: Pointers, x: SIMD) -> Lowering:
    """p[i] = x[i], for each cell. Floats round to nearest even; integers keep their low bits."""
    narrow = _narrowing(p, x)

    def emit(builder: IRBuilder, pointers: Value, tile: Value) -> None:
        for at in x.positions():
            vector = narrow(builder, x.cell(builder, tile, *at))
            builder.store(vector, p.typed(builder, pointers, vector.type, *at), align=1)

    return types.void, emit


def _whole_or_masked(
    builder: IRBuilder,
    bounds: Sequence[Value],
    kinds: Sequence[types.Type],
    whole: Emitter,
    masked: Emitter,
) -> None:
    """For the lanes of range(*bounds). A masked access is many times slower on AMD's AVX2."""
    numbers = [convert(builder, *each, types.int32) for each in zip(bounds, kinds, strict=True)]
    (start, stop), lanes = [INT32(0), *numbers][-2:], INTS(list(range(LANES)))
    is_whole = builder.and_(
        builder.icmp_signed("<=", start, INT32(0)), builder.icmp_signed(">=", stop, INT32(LANES))
    )
    with builder.if_else(is_whole, likely=True) as (yes, no):
        with yes:
            whole()
        with no:
            from_start = builder.icmp_signed(">=", lanes, splat(builder, start))
            masked(builder.and_(from_start, builder.icmp_signed("<", lanes, splat(builder, stop))))


def _masked_name(access: str, vector: ir.VectorType) -> str:
    return f"llvm.masked.{access}.v{LANES}{vector.element.intrinsic_name}.p0"


@operation
def load_some(p: Pointers, *bound_types: types.Type) -> Lowering:
    """out[i] = p[i] for i in range(*bounds), and else 0, of one vector. No other is read."""
    dtype, widen, _ = CONVERSIONS[p.element]
    out, stored = SIMD(dtype), _stored_vector(p)

    def emit(builder: IRBuilder, pointers: Value, *bounds: Value) -> Value:
        source, slot = p.typed(builder, pointers, stored), cgutils.alloca_once(builder, stored)
        name = _masked_name("load", stored)
        _whole_or_masked(
            builder,
            bounds,
            bound_types,
            lambda: builder.store(builder.load(source, align=1), slot),
            lambda mask: builder.store(
                intrinsic(builder, name, stored, source, INT32(1), mask, stored(None)), slot
            ),
        )
        return out.build(builder, lambda n, t: widen(builder, builder.load(slot)))

    return out, emit


@operation
def store_some(p: Pointers, x: SIMD, *bound_types: types.Type) -> Lowering:
    """p[i] = x[i] for i in range(*bounds), of one vector. No other is written."""
    narrow = _narrowing(p, x)
    if x.n * x.t > 1:
        raise errors.TypingError(f"cannot store part of {x}")

    def emit(builder: IRBuilder, pointers: Value, tile: Value, *bounds: Value) -> None:
        vector = narrow(builder, x.cell(builder, tile))
        to, name = p.typed(builder, pointers, vector.type), _masked_name("store", vector.type)
        _whole_or_masked(
            builder,
            bounds,
            bound_types,
            lambda: builder.store(vector, to, align=1),
            lambda mask: intrinsic(builder, name, ir.VoidType(), vector, to, INT32(1), mask),
        )

    return types.void, emit


@operation
def prefetch(p: Pointers) -> Lowering:
    """Asks for the cache line at each pointer. Any address is safe."""
    for_reading, into_every_level, as_data = INT32(0), INT32(3), INT32(1)

    def emit(builder: IRBuilder, pointers: Value) -> None:
        for at in p.positions():
            line = p.cell(builder, pointers, *at)
            hints = for_reading, into_every_level, as_data
            intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), line, *hints)

    return types.void, emit


@operation
def touch(p: Pointers) -> Lowering:
    """Reads a byte at each pointer, and the compiler moves no later load before that."""

    def emit(builder: IRBuilder, pointers: Value) -> None:
        for at in p.positions():
            builder.load_atomic(p.cell(builder, pointers, *at), "acquire", 1, typ=INT8)

    return types.void, emit


@operation
def stack(element: ElementName, count: types.Type) -> Lowering:
    """Room for `count` elements, valid until the calling function returns."""
    out = Pointers(element.element)
    room = ir.ArrayType(INT8, literal(count) * element.element.dtype.itemsize)

    def emit(builder: IRBuilder, *_: Value) -> Value:
        with builder.goto_entry_block():
            slot = builder.alloca(room)
        slot.align = 64
        return out.build(builder, lambda n, t: builder.bitcast(slot, ADDRESS))

    return out, emit
