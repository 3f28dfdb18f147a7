"""Steps that call a user's function on each row. Threads share the rows of a pass that has many;
in a pass of one, the function may use them itself, through `parallelize`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simdrt import simd
from simdrt.kernels.buffers import Launch, Span, rows_of_chunk
from simdrt.kernels.rope import HeadArgs, cached_head, pages_of, positions_seen, rotate_query
from simdrt.kernels.rows import MAX_HEAD_DIM, PAGE, CacheFormat, Heads
from simdrt.runtime.parallel import CHUNKS_PER_THREAD
from simdrt.runtime.plan import Failure, Step
from simdrt.runtime.user_code import dispatcher_for, user_step
from simdrt.simd import F32, Pointer, inline

Rows = tuple[np.ndarray, int]  # a buffer with its padding, and its value's width


def operation_step(
    launch: Launch,
    name: str,
    function: Any,
    inputs: Sequence[Rows],
    weights: Sequence[Any],
    outputs: Sequence[Rows],
    span: Span,
    failure: Failure,
) -> Step:
    job = span, tuple(inputs), tuple(weights), tuple(outputs)
    return _step(launch, name, _on_rows(dispatcher_for(function)), job, span, failure)


def attention_step(
    launch: Launch,
    name: str,
    function: Any,
    heads: Heads,
    args: HeadArgs,
    out: Rows,
    failure: Failure,
) -> Step:
    run_chunk = _on_queries(dispatcher_for(function), heads.cache)
    return _step(launch, name, run_chunk, (args, out), args.referents["span"], failure)


def _step(launch: Launch, name: str, run: Any, job: Any, span: Span, failure: Failure) -> Step:
    n_chunks = min(launch.max_rows, CHUNKS_PER_THREAD * launch.n_threads)
    step = user_step(name, run, job, n_chunks, failure)
    step.tasks[0].args.referents.update(job=job, span=span)  # Numba holds only structs' addresses
    return step


@inline
def row_in(index: int, buffers: tuple[Rows, ...], row: int) -> np.ndarray:
    rows, width = buffers[index]
    return rows[row][:width]


@functools.cache
def _on_rows(function: Any) -> Callable[..., None]:
    def run_chunk(job: Any, chunk: int, n_chunks: int) -> None:
        span, inputs, weights, outputs = job
        for row in range(*rows_of_chunk(span, chunk, n_chunks)):
            before = simd.unroll(row_in, inputs, inputs, row)
            function(*(before + weights + simd.unroll(row_in, outputs, outputs, row)))

    return run_chunk


@inline
def copy_head(head: Pointer, out: np.ndarray) -> None:
    for i in simd.vectorize(len(out)):
        simd.store(out, i, simd.load(head, i))


@simd.kernel
def attention_inputs(
    heads: HeadArgs, start: int, stop: int, *, cache: CacheFormat
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of one sequence's rows: their queries, and all the keys and values that they see."""
    first, n_heads = positions_seen(heads, start)[0], heads.n_kv_heads
    n_positions = positions_seen(heads, stop - 1)[1] - first
    queries = np.empty((stop - start, n_heads * heads.group, heads.head_dim), np.float32)
    keys = np.empty((n_positions, n_heads, heads.head_dim), np.float32)
    values = np.empty_like(keys)
    key, value = simd.stack(F32, MAX_HEAD_DIM), simd.stack(F32, MAX_HEAD_DIM)
    for row in range(start, stop):
        for head in range(n_heads * heads.group):
            rotate_query(heads, row, head, key)
            copy_head(key, queries[row - start, head])
    for index in range(n_positions):
        page, slot = divmod(first + index, PAGE)
        for head in range(n_heads):
            stored = cached_head(heads, pages_of(heads, start) + page, head)
            cache.load(stored, slot, key, value, heads.head_stride)
            copy_head(key, keys[index, head])
            copy_head(value, values[index, head])
    return queries, keys, values


@functools.cache
def _on_queries(function: Any, cache: CacheFormat) -> Callable[..., None]:
    inputs_of = attention_inputs[cache].dispatcher

    def run_chunk(job: Any, chunk: int, n_chunks: int) -> None:
        """A sequence's keys and values are copied once for all its rows."""
        heads, (out, width) = job
        start, end = rows_of_chunk(heads.span, chunk, n_chunks)
        while start < end:
            stop, pages = start + 1, simd.address((heads.rows + start).pages)
            while stop < end and simd.address((heads.rows + stop).pages) == pages:
                stop += 1
            queries, keys, values = inputs_of(heads, start, stop)
            copied_from = positions_seen(heads, start)[0]
            for row in range(start, stop):
                (first, last), q = positions_seen(heads, row), queries[row - start]
                seen = slice(first - copied_from, last - copied_from)
                function(q, keys[seen], values[seen], out[row][:width].reshape(q.shape))
            start = stop

    return run_chunk
