"""What only a vision tower does: it lays a group of rows side by side, and clamps values."""

import numpy as np

from simdrt import simd
from simdrt.kernels.buffers import Activations, Launch, Span, row_of, rows_of_chunk
from simdrt.runtime.plan import Task
from simdrt.simd import F32, I64, WIDTH, Struct, pointer, scalar


class PatchArgs(Struct):
    x = pointer(Activations)
    out = pointer(Activations)
    span = pointer(Span)  # of `out`
    group = scalar(I64)  # the rows of x in each of its rows
    low = scalar(F32)
    high = scalar(F32)


@simd.kernel
def join_and_clamp(args: PatchArgs, chunk: int, n_chunks: int, thread: int) -> None:
    width = args.x.width
    for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
        for member in range(args.group):
            x, out = (
                row_of(args.x, row * args.group + member),
                row_of(args.out, row) + member * width,
            )
            for i in range(0, width, WIDTH):
                values = simd.load(x, i)
                values = simd.select(values < args.low, args.low, values)  # which keeps a NaN
                values = simd.select(values > args.high, args.high, values)
                simd.store_some(out + i, width - i, values)


def patch_task(
    launch: Launch,
    x: Activations,
    out: Activations,
    span: Span,
    limits: tuple[float, float] = (-np.inf, np.inf),
) -> Task:
    args = PatchArgs(x=x, out=out, span=span, group=out.width // x.width)
    args.low, args.high = limits
    return Task(join_and_clamp, args, launch.row_chunks)
