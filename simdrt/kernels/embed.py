"""Looks tokens up in a packed matrix, so that a tied classifier needs no second copy."""

import numpy as np

from simdrt import simd
from simdrt.codegen.structs import address_of
from simdrt.codegen.targets import Target
from simdrt.formats.arithmetic import unpack
from simdrt.formats.format import Format
from simdrt.formats.matrix import Matrix
from simdrt.formats.rotation import ROTATED, rotate
from simdrt.kernels.buffers import Activations, Launch, Span, row_of, rows_of_chunk
from simdrt.kernels.rows import Row
from simdrt.runtime import linker
from simdrt.runtime.plan import Task
from simdrt.simd import BYTE, F32, I64, WIDTH, Struct, pointer, scalar


class EmbedArgs(Struct):
    table = pointer(BYTE)
    n_blocks = scalar(I64)
    rows = pointer(Row)
    key = scalar(I64)  # which of a row's words says where to look
    n_given = scalar(I64)  # of the floats of a row's own embedding; -1 if this table ignores that
    out = pointer(Activations)
    span = pointer(Span)


@simd.kernel
def embed(args: EmbedArgs, chunk: int, n_chunks: int, thread: int, *, format: Format) -> None:
    n_parts, part_columns = format.n_parts, format.input.columns
    columns = simd.stack(F32, part_columns * WIDTH)
    for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
        index, out = simd.cast(args.rows + row, I64)[args.key], row_of(args.out, row)
        given = (args.rows + row).embedding
        if simd.address(given) != 0 and args.n_given >= 0:
            for column in range(args.out.width):
                out[column] = given[column] if column < args.n_given else np.float32(0)
            continue
        panel = simd.cast(args.table, format.block) + index // WIDTH * args.n_blocks
        for part in range(args.n_blocks * n_parts):
            unpack[format](panel + part // n_parts, part % n_parts, columns)
            for column in range(part_columns):
                out[part * part_columns + column] = columns[column * WIDTH + index % WIDTH]
        if format.is_by_row:
            for start in range(0, args.n_blocks * format.columns, ROTATED):
                rotate[True](out + start, out + start)


def embed_task(
    launch: Launch,
    table: Matrix,
    rows: np.ndarray,
    out: Activations,
    span: Span,
    by: str = "token",
    n_given: int = -1,
) -> Task:
    args = EmbedArgs(table=table.panels, n_blocks=table.n_blocks, rows=rows, out=out, span=span)
    args.key, args.n_given = (Row.dtype.names or ()).index(by), n_given
    return Task(embed[table.format], args, launch.row_chunks)


def unpack_rows(matrix: Matrix, start: int, stop: int, target: Target) -> np.ndarray:
    """As float32, on the calling thread."""
    rows, out = np.zeros(stop - start, Row.dtype), Activations(stop - start, matrix.n_columns)
    rows["token"] = np.arange(start, stop)
    task = embed_task(Launch(target, 1, 1), matrix, rows, out, Span(stop=len(rows)))
    linker.entry_point(task.kernel, target, 3)(address_of(task.args), 0, 1, 0)
    return out.array
