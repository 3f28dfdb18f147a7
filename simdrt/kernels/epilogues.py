"""Elementwise work on a new value: as it leaves a matmul's tile, or in a step of its own.

The commonest epilogues are in a switch that every matmul has. Any other, ours or a user's, is a
small kernel of its own that a matmul calls by its address. So kernels do not multiply.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from simdrt import codegen, simd
from simdrt.codegen.jit import Function
from simdrt.codegen.structs import address_of
from simdrt.kernels.buffers import MAX_TILE_ROWS, Activations, Launch, Span, row_of, rows_of_chunk
from simdrt.runtime.plan import Callee, Task
from simdrt.simd import F32, I64, WIDTH, Pointer, Struct, Tile, inline, pointer, scalar

# GELU's usual tanh form is x * sigmoid(a * x + b * x**3).
GELU_A = 1.5957691216057308  # 2 * sqrt(2 / pi)
GELU_B = 0.044715 * GELU_A

# The normal distribution's tail past x is 1 / polynomial(x) ** 16 (Abramowitz and Stegun, 7.1.28).
# That keeps the exact GELU within 7e-7, in half the time of an exponential. Highest power first.
TAIL = 5.6213e-6, 5.105521e-5, 3.9686136e-5, 0.0034227392, 0.022076998, 0.052075163, 1.0442737


@dataclass(frozen=True, eq=False)
class Epilogue:
    """function: `function(new, other, constant)`, a `@simd.inline` of two vectors and a number.
    definition: the same in plain NumPy. A user's function is checked against it.
    tolerance: of that check, as a share of a result's size, and near zero as a difference.
    """

    function: Function
    definition: Callable[..., Any]
    tolerance: float = 1e-4

    STORE: ClassVar["Epilogue"]
    RESIDUAL: ClassVar["Epilogue"]
    SWIGLU: ClassVar["Epilogue"]
    EXACT_GELU: ClassVar["Epilogue"]
    GEGLU: ClassVar["Epilogue"]
    EXACT_GEGLU: ClassVar["Epilogue"]
    GLU: ClassVar["Epilogue"]
    MULTIPLY: ClassVar["Epilogue"]
    SCALE: ClassVar["Epilogue"]
    RELU: ClassVar["Epilogue"]
    SILU: ClassVar["Epilogue"]
    GELU: ClassVar["Epilogue"]
    SOFTCAP: ClassVar["Epilogue"]

    def __post_init__(self) -> None:
        if not isinstance(self.function, Function):
            raise TypeError(f"an Epilogue takes a @simd.inline function, not {self.function!r:.60}")

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def is_built_in(self) -> bool:
        return getattr(Epilogue, self.name.upper(), None) is self

    def __reduce__(self) -> tuple[Any, ...]:
        """Ours are known by their identity, in another process too."""
        if self.is_built_in:
            return getattr, (Epilogue, self.name.upper())
        return Epilogue, (self.function, self.definition, self.tolerance)


@inline
def sigmoid_times(factor: Tile | float, x: Tile) -> Tile:
    return factor / (1.0 + simd.exp(0.0 - x))


@inline
def store(new: Tile, other: Tile, constant: float) -> Tile:
    return new


@inline
def residual(new: Tile, other: Tile, constant: float) -> Tile:
    return simd.fma(new, constant, other)


@inline
def swiglu(new: Tile, other: Tile, constant: float) -> Tile:
    return sigmoid_times(other, other) * new


@inline
def exact_gelu(new: Tile, other: Tile, constant: float) -> Tile:
    size, (a, b, c, d, e, f, g) = abs(new), TAIL
    power = simd.fma(simd.fma(simd.fma(size, a, b), size, c), size, d)
    power = simd.fma(simd.fma(simd.fma(power, size, e), size, f), size, g)
    for _ in range(4):
        power = power * power
    return simd.maximum(0.0, new) - size / power


@inline
def gelu(new: Tile, other: Tile, constant: float) -> Tile:
    return sigmoid_times(new, new * simd.fma(new * new, GELU_B, GELU_A))


@inline
def geglu(new: Tile, other: Tile, constant: float) -> Tile:
    return gelu(other, other, constant) * new


@inline
def exact_geglu(new: Tile, other: Tile, constant: float) -> Tile:
    return exact_gelu(other, other, constant) * new


@inline
def glu(new: Tile, other: Tile, constant: float) -> Tile:
    return sigmoid_times(new, other)


@inline
def multiply(new: Tile, other: Tile, constant: float) -> Tile:
    return other * new


@inline
def scale(new: Tile, other: Tile, constant: float) -> Tile:
    return new * constant


@inline
def relu(new: Tile, other: Tile, constant: float) -> Tile:
    return simd.maximum(0.0, new)


@inline
def silu(new: Tile, other: Tile, constant: float) -> Tile:
    return sigmoid_times(new, new)


@inline
def softcap(new: Tile, other: Tile, constant: float) -> Tile:
    return (sigmoid_times(2.0, (new + new) / constant) - 1.0) * constant


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * _sigmoid(x * (GELU_A + GELU_B * x * x))


def _exact_gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.vectorize(math.erf, [x.dtype])(x / 2**0.5)) / 2


Epilogue.STORE = Epilogue(store, lambda new, other, c: new)
Epilogue.RESIDUAL = Epilogue(residual, lambda new, other, c: other + (new if c == 1 else new * c))
Epilogue.SWIGLU = Epilogue(swiglu, lambda new, other, c: other * _sigmoid(other) * new)
Epilogue.EXACT_GELU = Epilogue(exact_gelu, lambda new, other, c: _exact_gelu(new))
Epilogue.GELU = Epilogue(gelu, lambda new, other, c: _gelu(new))
Epilogue.GEGLU = Epilogue(geglu, lambda new, other, c: _gelu(other) * new)
Epilogue.EXACT_GEGLU = Epilogue(exact_geglu, lambda new, other, c: _exact_gelu(other) * new)
Epilogue.GLU = Epilogue(glu, lambda new, other, c: _sigmoid(other) * new)
Epilogue.MULTIPLY = Epilogue(multiply, lambda new, other, c: other * new)
Epilogue.SCALE = Epilogue(scale, lambda new, other, c: new * c)
Epilogue.RELU = Epilogue(relu, lambda new, other, c: np.maximum(new, 0))
Epilogue.SILU = Epilogue(silu, lambda new, other, c: new * _sigmoid(new))
Epilogue.SOFTCAP = Epilogue(softcap, lambda new, other, c: np.tanh(new / c) * c)

STORE, RESIDUAL, SWIGLU, EXACT_GELU, ANOTHER = range(5)
SWITCH = {
    Epilogue.STORE: STORE,
    Epilogue.RESIDUAL: RESIDUAL,
    Epilogue.SWIGLU: SWIGLU,
    Epilogue.EXACT_GELU: EXACT_GELU,
}


class Sink(Struct):
    """Where new values go, and what happens to them on the way."""

    out = pointer(Activations)
    other = pointer(Activations)  # may be `out` itself
    bias = pointer(F32)  # or null
    bias_stride = scalar(I64)  # 0, unless each row has its own
    case = scalar(I64)  # of the switch
    kernel = scalar(I64)  # for ANOTHER, the address of its `epilogue`
    constant = scalar(F32)


Bias = np.ndarray | Activations | None  # from `padded_vector`, or with a row for each row


class Outlet(NamedTuple):
    """A `Sink` in Python's terms: out = epilogue(new + bias, other, constant)"""

    out: Activations
    bias: Bias = None
    epilogue: Epilogue = Epilogue.STORE
    other: Activations | None = None  # `out` by default
    constant: float = 1.0


def sinks_for(outlets: Sequence[Outlet]) -> tuple[np.ndarray, list[Callee]]:
    """A table, which keeps nothing alive, and the kernels whose addresses it has yet to get."""
    table, callees = np.zeros(len(outlets), Sink.dtype), []
    for index, (out, bias, kind, other, constant) in enumerate(outlets):
        stride = 0
        if isinstance(bias, Activations):
            bias, stride = bias.referents["values"], int(bias.stride)
        places = address_of(out), address_of(other or out), 0 if bias is None else address_of(bias)
        table[index] = *places, stride, SWITCH.get(kind, ANOTHER), 0, constant
        if kind not in SWITCH:
            callees.append(Callee(epilogue[kind.function], table["kernel"][index : index + 1]))
    return table, callees


@inline
def expect(sink: Sink, row: int, n_rows: int, column: int) -> None:
    """Asks for the lines that `finish` will need. They lie a row apart, which hardware misses."""
    out, stride = row_of(sink.out, row) + column, sink.out.stride
    for t in range(n_rows):
        simd.prefetch(out, t * stride)


@inline
def finish(sink: Sink, row: int, n_rows: int, column: int, vectors: Pointer) -> None:
    """Takes a new vector for each row."""
    case, place = sink.case, (sink, row, n_rows, column, vectors)
    if case == STORE:
        finish_with[store](*place)
    elif case == RESIDUAL:
        finish_with[residual](*place)
    elif case == SWIGLU:
        finish_with[swiglu](*place)
    elif case == EXACT_GELU:
        finish_with[exact_gelu](*place)
    else:  # given a copy: an address that leaves the matmul would keep its sums out of registers
        copy = simd.stack(F32, MAX_TILE_ROWS * WIDTH)
        for t in range(n_rows):
            simd.store(copy, t * WIDTH, simd.load(vectors, t * WIDTH))
        codegen.call(sink.kernel, (simd.address(sink), row, n_rows, column, simd.address(copy)))


@simd.kernel
def epilogue(
    sink: Sink, row: int, n_rows: int, column: int, vectors: int, *, function: Function
) -> None:
    finish_with[function](sink, row, n_rows, column, codegen.at(vectors, F32))
    # A buffer's padding must stay zero. The switch's epilogues give 0 for zeros anyway.
    n_inside = sink.out.width - column
    if n_inside < WIDTH:
        for out in range(row, row + n_rows):
            values = simd.load(row_of(sink.out, out), column)
            simd.store(
                row_of(sink.out, out), column, simd.select(simd.lane_ids() < n_inside, values, 0.0)
            )


@inline
def finish_with(
    sink: Sink, row: int, n_rows: int, column: int, vectors: Pointer, *, function: Function
) -> None:
    """The sink is read first, since LLVM fears that stores change it."""
    constant, bias, bias_stride = sink.constant, sink.bias, sink.bias_stride
    out, out_stride = row_of(sink.out, row) + column, sink.out.stride
    others, other_stride = row_of(sink.other, row) + column, sink.other.stride
    for t in range(n_rows):
        new = simd.load(vectors, t * WIDTH)
        if simd.address(bias) != 0:
            new += simd.load(bias, (row + t) * bias_stride + column)
        simd.store(
            out, t * out_stride, function(new, simd.load(others, t * other_stride), constant)
        )


class CombineArgs(Struct):
    new = pointer(Activations)
    sink = pointer(Sink)
    span = pointer(Span)


@simd.kernel
def combine(args: CombineArgs, chunk: int, n_chunks: int, thread: int) -> None:
    for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
        for column in range(0, args.new.width, WIDTH):
            finish(args.sink, row, 1, column, row_of(args.new, row) + column)


def combine_task(launch: Launch, new: Activations, outlet: Outlet, span: Span) -> Task:
    sinks, callees = sinks_for([outlet])
    args = CombineArgs(new=new, sink=sinks, span=span)
    args.referents["outlet"] = outlet
    return Task(combine, args, launch.row_chunks, callees)


def scale_columns_task(
    launch: Launch, new: Activations, factors: np.ndarray, out: Activations, span: Span
) -> Task:
    every_row = Activations(1, int(new.width))
    every_row.values, every_row.stride = factors, 0
    return combine_task(launch, new, Outlet(out, None, Epilogue.MULTIPLY, every_row), span)
