"""Loads and stores. The element type says how values are widened and narrowed.

Through a pointer, nothing is checked. In an array, nothing goes past its ends: one comparison tells
a vector that is wholly inside. All else is on a path that LLVM moves out of the loop, and it drops
the comparison too where the loop's range proves it.
"""

import os
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils, types

from simdrt.codegen import half_floats
from simdrt.codegen.pointers import (
    ADDRESS,
    ElementName,
    Pointers,
    data_of,
    element_of,
    numbers_of,
    require_contiguous,
)
from simdrt.codegen.structs import BF16, BYTE, F16, F32, I8, I32, WIDTH, Element
from simdrt.codegen.tiles import (
    INT8,
    INT16,
    INT32,
    INT64,
    INTS,
    SIMD,
    Emitter,
    Lowering,
    Mistake,
    convert,
    intrinsic,
    lane_by_lane,
    literal,
    operation,
    require_numbers,
    splat_of,
)


def _unchanged(builder: IRBuilder, vector: Value) -> Value:
    return vector


def _low_bytes(builder: IRBuilder, vector: Value) -> Value:
    return builder.trunc(vector, ir.VectorType(INT8, WIDTH))


# element -> its type in registers, how it is widened, how it is narrowed
CONVERSIONS: dict[Element, tuple[types.Type, Emitter, Emitter]] = {
    F32: (types.float32, _unchanged, _unchanged),
    F16: (types.float32, *half_floats.CONVERSIONS[F16]),
    BF16: (types.float32, *half_floats.CONVERSIONS[BF16]),
    I32: (types.int32, _unchanged, _unchanged),
    I8: (types.int32, lambda builder, vector: builder.sext(vector, INTS), _low_bytes),
    BYTE: (types.int32, lambda builder, vector: builder.zext(vector, INTS), _low_bytes),
}
MASK, NO_FILL = SIMD(types.boolean), INT64(0)
LANE_IDS = ir.VectorType(INT64, WIDTH)(list(range(WIDTH)))
MAX_STACK_BYTES = 256 * 1024  # half of the smallest stack that a thread gets, on macOS

# Code with checks sets this as it runs, so that the lab can tell whose times they spoil.
CHECKS_RAN = np.zeros(1, np.int8)


class OutsideArray(IndexError):
    def __str__(self) -> str:
        return "simd.{} starts outside its array: at index {}, of {} elements".format(*self.args)


def has_checks() -> bool:
    """Asked as each function compiles."""
    return os.environ.get("SIMDRT_SIMD_CHECKS", "") not in ("", "0")


class _Access:
    """The vectors at `source[index]`, where the source is an array or a tile of pointers."""

    def __init__(self, name: str, source: Any, index: types.Type) -> None:
        self._name, self._source, self._index = name, source, index
        if not isinstance(source, Pointers):
            if not isinstance(source, types.Array) or source.ndim != 1:
                raise Mistake(f"{name} takes a 1-D array, such as a row `w[row]`, not {source}")
            require_contiguous(name, source)
        if not isinstance(index, types.Integer):
            raise Mistake(f"{name} takes one integer as its index, not {index}")
        self.p = source if isinstance(source, Pointers) else Pointers(element_of(source))
        self._stored = ir.VectorType(numbers_of(self.p)[1], WIDTH)

    def typed(self) -> SIMD:
        if self.p.element not in CONVERSIONS:
            raise Mistake(f"there is no {self._name} of a vector through {self.p}")
        dtype, self._widen, self._narrow = CONVERSIONS[self.p.element]
        return SIMD(dtype, self.p.n, self.p.t)

    def pointers(self, builder: IRBuilder, source: Value, index: Value) -> Value:
        if not isinstance(self._source, Pointers):
            first = data_of(builder, self._source, source)[0]
            source = self.p.build(builder, lambda n, t: first)
        return self.p.moved(builder, source, self.p.size_of(builder, index, self._index))

    def read(self, builder: IRBuilder, pointers: Value, mask: Value | None) -> Value:
        def vector(n: int, t: int) -> Value:
            place = self.p.typed(builder, pointers, self._stored, n, t)
            if mask is None:
                return builder.load(place, align=1)
            args = place, INT32(1), mask, self._stored(None)
            return intrinsic(builder, self._masked("load"), self._stored, *args)

        return self.typed().build(builder, lambda n, t: self._widen(builder, vector(n, t)))

    def write(self, builder: IRBuilder, pointers: Value, mask: Value | None, tile: Value) -> None:
        for at in (x := self.typed()).positions():
            vector = self._narrow(builder, x.cell(builder, tile, *at))
            place = self.p.typed(builder, pointers, self._stored, *at)
            if mask is None:
                builder.store(vector, place, align=1)
            else:
                args = vector, place, INT32(1), mask
                intrinsic(builder, self._masked("store"), ir.VoidType(), *args)

    def _masked(self, access: str) -> str:
        return f"llvm.masked.{access}.v{WIDTH}{self._stored.element.intrinsic_name}.p0"

    def emit(self, builder: Any, source: Value, index: Value, access: Emitter) -> None:
        """Has `access(pointers, mask)` emit the code for whole vectors, and for an array's edge."""
        if isinstance(self._source, Pointers):
            return access(self.pointers(builder, source, index), None)
        index, self._index = convert(builder, index, self._index, types.int64), types.int64
        length = builder.extract_value(data_of(builder, self._source, source)[1].shape, 0)
        if has_checks():
            _note_checks(builder)
        n_starts = intrinsic(builder, "llvm.usub.sat.i64", INT64, length, INT64(WIDTH - 1))
        is_whole = builder.icmp_unsigned("<", index, n_starts)  # a negative index is a huge one
        with builder.if_else(is_whole, likely=True) as (whole, partly):
            with whole:
                access(self.pointers(builder, source, index), None)
            with partly:
                if has_checks():
                    self._check_start(builder, index, length)
                # Empty assembly, or LLVM would prepare for this path in every turn of the loop.
                index = builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [index], False)
                index.attributes.add("readnone")
                indices = builder.add(splat_of(builder, index), LANE_IDS)
                mask = builder.icmp_unsigned("<", indices, splat_of(builder, length))
                access(self.pointers(builder, source, index), mask)

    def emit_first(self, builder: Any, pointers: Value, count: Value, access: Emitter) -> None:
        """Likewise for the first `count` lanes. A masked access is slow on AMD's AVX2."""
        count = convert(builder, count, self._index, types.int32)
        is_whole = builder.icmp_signed(">=", count, INT32(WIDTH))
        with builder.if_else(is_whole, likely=True) as (whole, partly):
            with whole:
                access(pointers, None)
            with partly:
                lanes = INTS(list(range(WIDTH)))
                access(pointers, builder.icmp_signed("<", lanes, splat_of(builder, count)))

    def _check_start(self, builder: Any, index: Value, length: Value) -> None:
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, length)):
            builder.context.call_conv.return_dynamic_user_exc(
                builder, OutsideArray, (self._name, index, length), [types.int64] * 2
            )


def _note_checks(builder: Any) -> None:
    """This also keeps the code out of every cache, since it has a process's own address."""
    flag = builder.context.add_dynamic_addr(builder, CHECKS_RAN.ctypes.data, "simdrt")
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(flag))):
        builder.store(INT8(1), flag)


def _loading(access: _Access, emit_access: Emitter, fill: types.Type) -> Lowering:
    out = access.typed()
    _, filled = lane_by_lane(lambda builder, *x: builder.select(*x), [MASK, out, fill], None, 1)

    def emit(builder: IRBuilder, source: Value, number: Value, filler: Value = NO_FILL) -> Value:
        slot = cgutils.alloca_once(builder, out.llvm_type)

        def read(pointers: Value, mask: Value | None) -> None:
            tile = access.read(builder, pointers, mask)
            if mask is not None:
                tile = filled(builder, MASK.build(builder, lambda n, t: mask), tile, filler)
            builder.store(tile, slot)

        emit_access(builder, source, number, read)
        return builder.load(slot)

    return out, emit


def _storing(access: _Access, emit_access: Emitter, x: types.Type) -> Lowering:
    require_numbers(x)
    if x != access.typed():
        raise Mistake(f"cannot store {x} through {access.p}: convert it first, or match its shape")
    return types.void, lambda builder, source, number, tile: emit_access(
        builder, source, number, lambda pointers, mask: access.write(builder, pointers, mask, tile)
    )


@operation
def load(array: Any, index: Any, fill: Any = 0) -> Lowering:
    """out[i] = array[index + i], or `fill` outside the array: no index wraps.

    Half floats and bytes widen. A tile of pointers gives a tile of vectors.
    """
    access = _Access("load", array, index)
    return _loading(access, access.emit, fill)


@operation
def store(array: Any, index: Any, x: Any) -> Lowering:
    """array[index + i] = x[i], where that is inside the array.

    Half floats round to nearest even, and a byte takes an integer's low bits.
    """
    access = _Access("store", array, index)
    if isinstance(array, types.Array) and not array.mutable:
        raise Mistake("cannot store into a read-only array, such as a global one")
    return _storing(access, access.emit, x)


@operation
def load_some(p: Pointers, count: types.Integer) -> Lowering:
    """out[i] = p[i] for i below `count`, and else 0. No other is read."""
    access = _Access("load_some", p, count)
    return _loading(access, access.emit_first, types.int64)


@operation
def store_some(p: Pointers, count: types.Integer, x: Any) -> Lowering:
    """p[i] = x[i] for i below `count`. No other is written."""
    access = _Access("store_some", p, count)
    return _storing(access, access.emit_first, x)


@operation
def look_up(table: Any, p: Pointers, first_bit: types.Integer, n_bits: Any) -> Lowering:
    """out[i] = table[p[i] >> first_bit & 2**n_bits - 1], from an array of 2**n_bits int32s.

    An index of up to 8 bits lies within a byte, and a longer one within half a word. They are read
    from memory: taking them out of a vector would be slower than the look-ups. A load for each lane
    is then quicker than most CPUs' gather.
    """
    is_table = isinstance(table, types.Array) and (table.ndim, table.dtype) == (1, types.int32)
    if not is_table or p.element not in (BYTE, I32):
        raise Mistake(f"look_up takes an array of int32, and bytes or words, not {table} and {p}")
    require_contiguous("look_up", table)
    out, size = SIMD(types.int32, p.n, p.t), p.element.dtype.itemsize
    if not 0 < (width := literal(n_bits)) <= min(8 * size, 16):
        raise Mistake(f"an index in {p} cannot have {width} bits")
    # Loads are the limit, so four bytes share one: on Zen 3, that is 6% faster than two.
    unit = INT32 if size == 1 else INT8 if width <= 8 else INT16

    def emit(builder: Any, entries: Value, pointers: Value, first: Value, _: Value) -> Value:
        data = data_of(builder, table, entries)[1].data
        first = convert(builder, first, first_bit, types.int32)
        skipped, shift = (each(first, INT32(unit.width)) for each in (builder.udiv, builder.urem))

        def vector(n: int, t: int) -> Value:
            found = INTS(None)
            start = builder.gep(p.typed(builder, pointers, unit, n, t), [skipped])
            for lane in range(WIDTH):
                place, bit = divmod(8 * size * lane, unit.width)
                place = builder.gep(start, [INT32(place)])
                # Atomic, or LLVM would take them out of any vector that has the same words.
                bits = builder.load_atomic(place, "unordered", unit.width // 8)
                bits = builder.lshr(builder.zext(bits, INT32), builder.add(shift, INT32(bit)))
                index = builder.zext(builder.and_(bits, INT32(2**width - 1)), INT64)
                entry = builder.load(builder.gep(data, [index]))
                found = builder.insert_element(found, entry, INT32(lane))
            return found

        return out.build(builder, vector)

    return out, emit


def _at_each(access: _Access, emit_one: Emitter) -> Lowering:
    def emit(builder: IRBuilder, source: Value, index: Value) -> None:
        pointers = access.pointers(builder, source, index)
        for at in access.p.positions():
            emit_one(builder, access.p.cell(builder, pointers, *at))

    return types.void, emit


@operation
def prefetch(array: Any, index: Any) -> Lowering:
    """Starts to bring array[index] into the cache, and does not wait. Any index is safe."""
    hints = INT32(0), INT32(3), INT32(1)  # for reading, into every level, as data
    return _at_each(
        _Access("prefetch", array, index),
        lambda builder, line: intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), line, *hints),
    )


@operation
def touch(p: Pointers, index: Any) -> Lowering:
    """Reads a byte at p[index], and the compiler moves no later load before that."""
    return _at_each(
        _Access("touch", p, index),
        lambda builder, line: builder.load_atomic(line, "acquire", 1, typ=INT8),
    )


@operation
def stack(element: ElementName, count: types.Type) -> Lowering:
    """Room for `count` elements, valid until the calling function returns."""
    out = Pointers(element.element)
    room = ir.ArrayType(INT8, literal(count) * element.element.dtype.itemsize)
    if not 0 <= room.count <= MAX_STACK_BYTES:
        raise Mistake(f"the stack has room for {MAX_STACK_BYTES:,} bytes, not {room.count:,}")

    def emit(builder: IRBuilder, *_: Value) -> Value:
        with builder.goto_entry_block():
            slot = builder.alloca(room)
        slot.align = 64
        return out.build(builder, lambda n, t: builder.bitcast(slot, ADDRESS))

    return out, emit
