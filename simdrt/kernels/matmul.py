"""The one kernel behind every matrix product: n panels of weights times t input rows.

With t = 1 it is the fused matvec. The n panels may come from different matrices, and each input
value is loaded once for all of them. With t > 1 it is the register-blocked matmul, and each
weight is loaded and unpacked once for t inputs. `projection` decides which panels meet in a tile.
"""

from collections.abc import Callable

from simdrt.formats import FORMATS
from simdrt.kernels.buffers import Activations, Span, row_of
from simdrt.kernels.epilogues import finish
from simdrt.kernels.prepare import CACHE_LINE, Prepared, prepared_row
from simdrt.runtime.protocol import share
from simdrt.vector import simd
from simdrt.vector.jit import inline, native
from simdrt.vector.structs import BYTE, F32, I32, I64, LANES, Pointer, Struct, Tile, pointer, scalar

NOWHERE = -1  # the sink of a panel that only fills up a tile


class Sink(Struct):
    """Where one matrix's results go."""

    out = pointer(Activations)
    bias = pointer(F32)  # or null
    epilogue = scalar(I64)


class Panel(Struct):
    weights = pointer(BYTE)
    sink = scalar(I32)
    first_output = scalar(I32)


class MatmulArgs(Struct):
    panels = pointer(Panel)  # in the order of work, n to a tile
    n_bundles = scalar(I64)  # a chunk is made of whole bundles
    bundle_size = scalar(I64)  # in panels
    n_blocks = scalar(I64)  # in a panel
    sinks = pointer(Sink)
    x = pointer(Prepared)
    span = pointer(Span)
    rows_per_pass = scalar(I64)  # input rows that stay in cache while the weights stream by


@inline
def deliver(sinks: Sink, panel: Panel, sums: Pointer, first_row: int, n_rows: int) -> None:
    """Adds the bias to a panel's sums, one vector an input row, and applies the epilogue."""
    sink, column = sinks + panel.sink, panel.first_output
    for t in range(n_rows):
        value = simd.load(sums + t * LANES)
        if simd.address(sink.bias) != 0:
            value += simd.load(sink.bias + column)
        finish(sink.epilogue, row_of(sink.out, first_row + t) + column, value)


def matmul(format_name: str, n: int, t: int, prefetch_bytes: int) -> Callable[..., None]:
    format = FORMATS[format_name]
    Block, Input, accumulate = format.block, format.input.block, format.accumulate
    n_parts, part_bytes = format.n_parts, Block.dtype.itemsize // format.n_parts
    prefetched = part_bytes if prefetch_bytes else 0
    tile_size = n * t * LANES

    @inline
    def multiply(weights: Pointer, inputs: Pointer, n_blocks: int) -> Tile:
        sums = simd.zeros(n, t)
        for block in range(n_blocks):
            for part in range(n_parts):
                ahead = simd.cast(weights + block, BYTE) + (part * part_bytes + prefetch_bytes)
                for line in range(0, prefetched, CACHE_LINE):
                    simd.prefetch(ahead + line)
                sums = accumulate(sums, weights + block, part, inputs + (block * n_parts + part))
        return sums

    @native
    def kernel(args: MatmulArgs, chunk: int, n_chunks: int, thread: int) -> None:
        start, stop = share(args.n_bundles, chunk, n_chunks)
        sums = simd.stack(F32, tile_size)
        for first_row in range(args.span.start, args.span.stop, args.rows_per_pass):
            last_row = min(first_row + args.rows_per_pass, args.span.stop)
            for index in range(start * args.bundle_size, stop * args.bundle_size, n):
                panels = args.panels + index
                weights = simd.cast(simd.along_n(panels, n, 1).weights, Block)
                for row in range(first_row, last_row, t):
                    inputs = simd.along_t(prepared_row(args.x, row, thread), t, args.x.row_stride)
                    tile = multiply(weights, simd.cast(inputs, Input), args.n_blocks)
                    simd.store(simd.along_t(simd.along_n(sums, n, t * LANES), t, LANES), tile)
                    for i in range(n):
                        if (panels + i).sink != NOWHERE:
                            n_rows = min(t, last_row - row)
                            deliver(args.sinks, panels + i, sums + i * t * LANES, row, n_rows)

    return kernel
