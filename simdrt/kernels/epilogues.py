"""How a new value meets the one already in its place: in a matmul, or in a step of its own."""

from collections.abc import Callable
from enum import IntEnum

from simdrt.codegen import simd
from simdrt.codegen.jit import inline, native
from simdrt.codegen.structs import I64, LANES, Pointer, Struct, Tile, pointer, scalar
from simdrt.kernels.buffers import Activations, Span, row_of, rows_of_chunk
from simdrt.kernels.launch import Launch
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Task


class Epilogue(IntEnum):
    STORE = 0  # out = new
    RESIDUAL = 1  # out = out + new
    SWIGLU = 2  # out = silu(out) * new, where out held the gate


@inline
def finish(epilogue: int, out: Pointer, new: Tile) -> None:
    if epilogue == Epilogue.RESIDUAL:
        new = simd.load(out) + new
    elif epilogue == Epilogue.SWIGLU:
        gate = simd.load(out)
        new = gate / (1.0 + simd.exp(0.0 - gate)) * new
    simd.store(out, new)


class CombineArgs(Struct):
    new = pointer(Activations)
    out = pointer(Activations)
    epilogue = scalar(I64)
    span = pointer(Span)


def combine() -> Callable[..., None]:
    @native
    def kernel(args: CombineArgs, chunk: int, n_chunks: int, thread: int) -> None:
        for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
            new, out = row_of(args.new, row), row_of(args.out, row)
            for start in range(0, args.out.width, LANES):
                finish(args.epilogue, out + start, simd.load(new + start))

    return kernel


def combine_task(
    launch: Launch, epilogue: Epilogue, new: Activations, out: Activations, span: Span
) -> Task:
    args = CombineArgs(new=new, out=out, epilogue=epilogue, span=span)
    return Task(Kernel(combine), args, launch.row_chunks)
