"""Puts input rows in the form that a format multiplies, with a norm on the way if asked."""

from typing import NamedTuple

import numpy as np

from simdrt import simd
from simdrt.formats.format import GROUP, round_up
from simdrt.formats.inputs import FLOATS, InputForm
from simdrt.kernels.buffers import MAX_TILE_ROWS, Activations, Launch, Span, row_of, rows_of_chunk
from simdrt.runtime.plan import Task
from simdrt.simd import BYTE, F32, I64, Pointer, Struct, Tile, inline, pointer, scalar

CACHE_LINE = 64
THREAD_GAP = 4096  # a core's prefetcher runs to the end of a page, taking lines from other cores


class Norm(NamedTuple):
    gain: np.ndarray  # from `padded_vector`
    epsilon: float
    bias: np.ndarray | None = None  # makes it a LayerNorm, which also takes the mean out
    out: Activations | None = None  # where others need its result too, as floats


class Prepared(Struct):
    """Input rows as blocks of some form. Strides are in bytes."""

    blocks = pointer(BYTE)
    row_stride = scalar(I64)
    thread_stride = scalar(I64)  # 0 where all threads share one copy


class PrepareArgs(Struct):
    x = pointer(Activations)
    out = pointer(Prepared)
    gain = pointer(F32)  # null for no norm
    bias = pointer(F32)  # a LayerNorm's
    epsilon = scalar(F32)
    normed = pointer(Activations)  # or null: a LayerNorm's result also goes there
    scales = pointer(F32)  # for each column, last of all
    span = pointer(Span)


@inline
def prepared_row(x: Prepared, row: int, thread: int) -> Pointer:
    return x.blocks + (row * x.row_stride + thread * x.thread_stride)


@inline
def inverse_root_mean(squares: Tile, count: int, epsilon: np.float32) -> np.float32:
    mean = simd.reduce_add(squares) / np.float32(count)
    # An overflow must not pass for a row of zeros: mean - mean is 0, or NaN if mean is infinite.
    return np.float32(1) / simd.sqrt(mean + epsilon)[0] + (mean - mean)


@inline
def inverse_rms(x: Pointer, width: int, epsilon: np.float32) -> np.float32:
    squares = simd.zeros(2, 1)
    for start in range(0, width, GROUP):
        values = simd.load(simd.along_n(x, 2), start)
        squares = simd.fma(values, values, squares)
    return inverse_root_mean(squares, width, epsilon)


@inline
def mean_and_inverse_deviation(
    x: Pointer, width: int, epsilon: np.float32
) -> tuple[np.float32, np.float32]:
    total, squares = simd.zeros(2, 1), simd.zeros(2, 1)
    for start in range(0, width, GROUP):
        total += simd.load(simd.along_n(x, 2), start)
    mean = simd.reduce_add(total) / np.float32(width)
    for start in range(0, width, GROUP):
        values = simd.load(simd.along_n(x, 2), start) - mean
        values = simd.select(simd.lane_ids(2) < width - start, values, 0.0)
        squares = simd.fma(values, values, squares)
    return mean, inverse_root_mean(squares, width, epsilon)


@simd.kernel
def prepare(
    args: PrepareArgs,
    chunk: int,
    n_chunks: int,
    thread: int,
    *,
    form: InputForm,
    is_layer_norm: bool,
    has_scales: bool,
) -> None:
    width, gain = args.x.width, args.gain
    written = FLOATS if form.convert else form
    has_norm = simd.address(gain) != 0
    for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
        x, out = row_of(args.x, row), simd.cast(prepared_row(args.out, row, thread), written.block)
        mean, scale = np.float32(0), np.float32(1)
        if is_layer_norm:
            mean, scale = mean_and_inverse_deviation(x, width, args.epsilon)
        elif has_norm:
            scale = inverse_rms(x, width, args.epsilon)
        for start in range(0, width, GROUP):
            values = simd.load(simd.along_n(x, 2), start)
            if has_norm:
                gains = simd.load(simd.along_n(gain, 2), start)
                values = (values - mean) * scale * gains
            if is_layer_norm:
                values += simd.load(simd.along_n(args.bias, 2), start)
                if simd.address(args.normed) != 0:
                    simd.store(simd.along_n(row_of(args.normed, row), 2), start, values)
            if has_scales:
                values *= simd.load(simd.along_n(args.scales, 2), start)
            form.write(out, values)
            out += GROUP // written.columns
        if form.convert:
            form.convert(simd.cast(prepared_row(args.out, row, thread), F32), width)


def in_place(x: Activations) -> Prepared:
    """Rows of floats are already the form that float formats multiply."""
    return Prepared(blocks=x.referents["values"], row_stride=x.stride * 4)


def prepared_buffer(
    launch: Launch, form: InputForm, width: int, n_rows: int, purpose: str = "rows"
) -> Prepared:
    """A matvec has a copy for each thread: preparing it again is cheaper than one more step."""
    n_bytes = (FLOATS if form.convert else form).row_bytes(round_up(width, GROUP))
    purpose = f"{purpose} as {form.name}"
    row_stride = round_up(n_bytes, CACHE_LINE) + CACHE_LINE
    if launch.is_matvec:
        thread_stride = round_up(n_rows * row_stride, THREAD_GAP)
        blocks = launch.scratch(purpose, launch.n_threads * thread_stride)
        return Prepared(blocks=blocks, row_stride=row_stride, thread_stride=thread_stride)
    blocks = launch.scratch(purpose, (n_rows + MAX_TILE_ROWS) * row_stride)
    return Prepared(blocks=blocks, row_stride=row_stride)


def prepare_task(
    launch: Launch,
    x: Activations,
    norm: Norm | None,
    form: InputForm,
    out: Prepared,
    span: Span,
    scales: np.ndarray | None = None,
) -> Task:
    args = PrepareArgs(x=x, out=out, span=span, scales=scales)
    if norm:
        args.gain, args.epsilon, args.bias = norm.gain, norm.epsilon, norm.bias
        args.normed = norm.out
    is_layer_norm = norm is not None and norm.bias is not None
    return Task(prepare[form, is_layer_norm, scales is not None], args, launch.row_chunks)


def norm_task(launch: Launch, x: Activations, norm: Norm, out: Activations, span: Span) -> Task:
    """A norm on its own."""
    return prepare_task(launch, x, norm, FLOATS, in_place(out), span)
