"""Typed pointers, which come in tiles as vectors do.

`p + i` and `p.field` apply to every pointer of a tile. Reading a number (`p[i]`, `p.field`)
through a single pointer gives that number; through a tile it gives a SIMD tile of that shape,
each number filling its vector.
"""

import operator
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from simdrt.codegen.operations.tiles import (
    INT8,
    INT32,
    INT64,
    SIMD,
    Lowering,
    Mistake,
    Tiled,
    TiledModel,
    convert,
    define,
    literal,
    operation,
    splat,
)
from simdrt.codegen.structs import BF16, BYTE, F16, F32, I8, I32, I64, Element, Scalar, StructClass

ADDRESS = INT8.as_pointer()

# Half floats are moved one at a time as raw bits; only `load` and `store` convert them.
NUMBERS = {
    F32: (types.float32, ir.FloatType()),
    F16: (types.uint16, ir.IntType(16)),
    BF16: (types.uint16, ir.IntType(16)),
    BYTE: (types.uint8, INT8),
    I8: (types.int8, INT8),
    I32: (types.int32, INT32),
    I64: (types.int64, INT64),
}


def _name(element: Element) -> str:
    return element.name if isinstance(element, Scalar) else f"{element.__name__}@{id(element)}"


class Pointers(Tiled):
    def __init__(self, element: Element, n: int = 1, t: int = 1) -> None:
        self.element = element
        super().__init__(f"Pointers[{_name(element)}]", ADDRESS, n, t)

    def to(self, element: Element) -> "Pointers":
        return Pointers(element, self.n, self.t)

    def typed(
        self, builder: IRBuilder, tile: Value, pointee: ir.Type, n: int = 0, t: int = 0
    ) -> Value:
        return builder.bitcast(self.cell(builder, tile, n, t), pointee.as_pointer())

    def moved(self, builder: IRBuilder, tile: Value, n_bytes: Value) -> Value:
        return self.build(
            builder, lambda n, t: builder.gep(self.cell(builder, tile, n, t), [n_bytes])
        )

    def size_of(self, builder: IRBuilder, count: Value, count_type: types.Type) -> Value:
        count = convert(builder, count, count_type, types.int64)
        return builder.mul(count, INT64(self.element.dtype.itemsize))


class ElementName(types.Dummy):
    """The type of `F32` or of a struct class where a kernel names one."""

    def __init__(self, element: Element) -> None:
        self.element = element
        super().__init__(f"Element[{_name(element)}]")


register_model(Pointers)(TiledModel)
register_model(ElementName)(models.OpaqueModel)
for _kind in Scalar, StructClass:
    typeof_impl.register(_kind)(lambda element, _: ElementName(element))


def _add(p: Pointers, count: types.Type) -> Lowering:
    return p, lambda builder, tile, i: p.moved(builder, tile, p.size_of(builder, i, count))


def _read(p: Pointers) -> Lowering:
    dtype, stored = NUMBERS[p.element]  # type: ignore[index]
    if p.n == p.t == 1:
        return dtype, lambda builder, tile: builder.load(p.typed(builder, tile, stored))
    out = SIMD(dtype, p.n, p.t)
    return out, lambda builder, tile: out.build(
        builder, lambda n, t: splat(builder, builder.load(p.typed(builder, tile, stored, n, t)))
    )


def _get_item(p: Pointers, index: types.Type) -> Lowering:
    (_, add), (out, read) = _add(p, index), _read(p)
    return out, lambda builder, tile, i: read(builder, add(builder, tile, i))


def _set_item(p: Pointers, index: types.Type, number: types.Type) -> Lowering:
    (_, add), (dtype, stored) = _add(p, index), NUMBERS[p.element]  # type: ignore[index]
    if p.n * p.t > 1:
        raise Mistake("write a number through one pointer, or a tile with store()")
    return types.void, lambda builder, tile, i, value: builder.store(
        convert(builder, value, number, dtype), p.typed(builder, add(builder, tile, i), stored)
    )


define(operator.add, _add, Pointers, types.Integer)
define(operator.iadd, _add, Pointers, types.Integer)
define(operator.getitem, _get_item, Pointers, types.Integer)
define(operator.setitem, _set_item, Pointers, types.Integer, types.Number)


def _get_field(p: Pointers, name: str) -> Lowering:
    """A number or a pointer is loaded; an array gives a pointer to its first element."""
    struct: Any = p.element
    field, offset = struct.fields[name], INT64(struct.dtype.fields[name][1])
    members = p.to(field.element)
    if field.count is not None:
        return members, lambda builder, tile: p.moved(builder, tile, offset)
    if not field.is_pointer:
        out, read = _read(members)
        return out, lambda builder, tile: read(builder, p.moved(builder, tile, offset))

    def load_pointers(builder: IRBuilder, tile: Value) -> Value:
        slots = p.moved(builder, tile, offset)
        return members.build(
            builder, lambda n, t: builder.load(p.typed(builder, slots, ADDRESS, n, t))
        )

    return members, load_pointers


@infer_getattr
class _Fields(AttributeTemplate):
    key = Pointers

    def generic_resolve(self, p: Pointers, name: str) -> types.Type | None:
        return _get_field(p, name)[0] if name in getattr(p.element, "fields", ()) else None


@lower_getattr_generic(Pointers)
def _lower_field(context: Any, builder: IRBuilder, p: Pointers, tile: Value, name: str) -> Value:
    return _get_field(p, name)[1](builder, tile)


@lower_setattr_generic(Pointers)
def _set_field(context: Any, builder: IRBuilder, signature: Any, args: Any, name: str) -> None:
    (p, given), (tile, value) = signature.args, args
    if p.n * p.t > 1 or p.element.fields[name].count is not None:
        raise Mistake(f"cannot set {name} through {p}")
    value = convert(builder, value, given, _get_field(p, name)[0])
    slot = p.moved(builder, tile, INT64(p.element.dtype.fields[name][1]))
    builder.store(value, p.typed(builder, slot, value.type), align=1)


def _spread(p: Pointers, out: Pointers, stride: types.Type, axis: int) -> Lowering:
    def emit(builder: IRBuilder, tile: Value, _count: Value, step: Value) -> Value:
        step = p.size_of(builder, step, stride)
        return out.build(
            builder,
            lambda *nt: builder.gep(
                p.cell(builder, tile, *nt), [builder.mul(step, INT64(nt[axis]))]
            ),
        )

    return out, emit


@operation
def along_n(p: Pointers, n: types.Type, stride: types.Type) -> Lowering:
    """The pointers p, p + stride, ... on a tile's first axis, which is for weights."""
    return _spread(p, Pointers(p.element, literal(n), p.t), stride, axis=0)


@operation
def along_t(p: Pointers, t: types.Type, stride: types.Type) -> Lowering:
    """The pointers p, p + stride, ... on a tile's second axis, which is for inputs."""
    return _spread(p, Pointers(p.element, p.n, literal(t)), stride, axis=1)


@operation
def cast(p: Pointers, element: ElementName) -> Lowering:
    """The same addresses, as pointers to `element`."""
    return p.to(element.element), lambda builder, tile, _: tile


@operation
def address(p: Pointers) -> Lowering:
    """A pointer as an integer, 0 for one that points nowhere."""
    return types.int64, lambda builder, tile: builder.ptrtoint(p.cell(builder, tile), INT64)


@operation
def at(address: types.Type, element: ElementName) -> Lowering:
    """An integer as a pointer to `element`."""
    out = Pointers(element.element)
    return out, lambda builder, value, _: out.build(
        builder, lambda n, t: builder.inttoptr(value, ADDRESS)
    )
