"""Grouped-query attention over the paged cache, for a tile of t queries that share a KV head.

Each page is reduced on its own, to its largest score, its sum of weights and its weighted
values, and the pages are merged in order. So a query's result has the same bits whichever
queries share its tile, and however the prompt was cut up.
"""

from collections.abc import Callable

import numpy as np

from simdrt.formats.format import round_up
from simdrt.kernels import tuning
from simdrt.kernels.batch import CACHE_ELEMENTS, PAGE, Heads, Page, Row
from simdrt.kernels.buffers import Activations, Launch, Span, row_of
from simdrt.kernels.prepare import THREAD_GAP
from simdrt.kernels.rope import HeadArgs, cached_head, rotate_and_store
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Task
from simdrt.runtime.protocol import share
from simdrt.vector import simd
from simdrt.vector.jit import inline, native
from simdrt.vector.structs import (
    BYTE,
    F32,
    I64,
    LANES,
    Pointer,
    Struct,
    Tile,
    array,
    pointer,
    scalar,
)

MAX_HEAD_DIM = 512
PAGE_VECTORS = PAGE // LANES


class Query(Struct):
    """The state of one query of a tile."""

    q = array(F32, MAX_HEAD_DIM)
    mixed = array(F32, MAX_HEAD_DIM)  # the values of the pages so far, times their weights
    page_mixed = array(F32, MAX_HEAD_DIM)
    weights = array(F32, PAGE)  # the page's scores, then e ** (score - page_peak)
    peak = scalar(F32)  # the largest score so far, to which `mixed` and `total` are relative
    total = scalar(F32)  # the sum of the weights so far
    page_peak = scalar(F32)
    page_total = scalar(F32)
    start = scalar(I64)  # of the positions that it attends to
    stop = scalar(I64)
    out = pointer(F32)
    padding = array(BYTE, 24)  # to a whole cache line


class AttentionArgs(Struct):
    heads = pointer(HeadArgs)
    out = pointer(Activations)
    span = pointer(Span)
    scale = scalar(F32)
    scratch = pointer(BYTE)
    thread_stride = scalar(I64)


@inline
def weighted_sum(sums: Tile, vectors: Pointer, stride: int, weights: Pointer, count: int) -> Tile:
    """The sum over i of vectors[i * stride] * weights[i]: both of attention's products."""
    for i in range(count):
        sums = simd.fma(simd.load(vectors + i * stride), weights[i], sums)
    return sums


@inline
def same_sequence(a: Row, b: Row) -> bool:
    return simd.address(a.pages) == simd.address(b.pages)


@inline
def begin(query: Query, args: AttentionArgs, row: int, head: int) -> None:
    heads, start = args.heads, head * args.heads.head_dim
    for i in range(0, heads.head_dim, LANES):
        simd.store(query.q + i, simd.load(row_of(heads.q, row) + (start + i)) * args.scale)
        simd.store(query.mixed + i, simd.zeros(1, 1))
    query.peak, query.total = -np.inf, 0.0
    query.stop = (heads.rows + row).position + 1
    query.start = max(0, query.stop - heads.window)
    query.out = row_of(args.out, row) + start


@inline
def softmax_page(query: Query, page_start: int) -> None:
    """Turns the page's scores into weights, which are 0 at positions that the query cannot see."""
    weights = simd.along_n(query.weights, PAGE_VECTORS, LANES)
    positions = simd.lane_ids(PAGE_VECTORS) + page_start
    scores = simd.select(positions < query.stop, simd.load(weights), -np.inf)
    scores = simd.select(positions >= query.start, scores, -np.inf)
    peak = simd.reduce_max(scores)
    exponentials = simd.exp(scores - peak)
    simd.store(weights, exponentials)
    query.page_peak = simd.first_lane(peak)
    query.page_total = simd.first_lane(simd.reduce_add(exponentials))


@inline
def end(query: Query, head_dim: int) -> None:
    for i in range(0, head_dim, LANES):
        simd.store_first(query.out + i, simd.load(query.mixed + i) / query.total, head_dim - i)


@inline
def merge_page(query: Query, head_dim: int) -> None:
    """Scales the side with the smaller peak down to the other's, and adds them."""
    gap = query.page_peak - query.peak
    shrink = simd.first_lane(simd.exp(simd.zeros(1, 1) - abs(gap)))
    old, new = (shrink, np.float32(1)) if gap > 0 else (np.float32(1), shrink)
    for i in range(0, head_dim, LANES):
        mixed = simd.fma(simd.load(query.page_mixed + i), new, simd.load(query.mixed + i) * old)
        simd.store(query.mixed + i, mixed)
    query.total = query.page_total * new + query.total * old
    query.peak = query.page_peak if gap > 0 else query.peak


def attention(
    element_name: str, t: int, n_keys: int, n_values: int, with_rope: bool
) -> Callable[..., None]:
    element = CACHE_ELEMENTS[element_name]

    @inline
    def attend(heads: HeadArgs, pages: Page, kv_head: int, queries: Query, n_queries: int) -> None:
        """The tile's places past `n_queries` compute on leftovers, which nobody reads."""
        tile, head_dim, stride = simd.along_t(queries, t, 1), heads.head_dim, heads.head_stride
        first, last = queries.start, queries.stop
        for j in range(1, n_queries):
            first, last = min(first, (queries + j).start), max(last, (queries + j).stop)
        for start in range(first - first % PAGE, last, PAGE):
            cache = simd.cast((pages + start // PAGE).cache, element)
            keys, values = cached_head(heads, cache, kv_head)
            n_used = min(last - start, PAGE)
            for i in range(0, n_used, n_keys * LANES):
                vectors = simd.along_n(keys + i, n_keys, LANES)
                scores = weighted_sum(simd.zeros(n_keys, t), vectors, PAGE, tile.q, head_dim)
                simd.store(simd.along_n(tile.weights + i, n_keys, LANES), scores)
            for j in range(n_queries):
                softmax_page(queries + j, start)
            for i in range(0, head_dim, n_values * LANES):
                vectors = simd.along_n(values + i, n_values, LANES)
                mixed = weighted_sum(simd.zeros(n_values, t), vectors, stride, tile.weights, n_used)
                simd.store(simd.along_n(tile.page_mixed + i, n_values, LANES), mixed)
            for j in range(n_queries):
                if start < (queries + j).stop and start + PAGE > (queries + j).start:
                    merge_page(queries + j, head_dim)
        for j in range(n_queries):
            end(queries + j, head_dim)

    @inline
    def attend_rows(
        args: AttentionArgs, kv_head: int, start: int, stop: int, queries: Query
    ) -> None:
        """Deals the rows' queries into tiles. A tile's queries all belong to one sequence."""
        heads, n_queries = args.heads, 0
        for row in range(start, stop):
            pages = (heads.rows + row).pages
            is_last_row = row + 1 == stop or not same_sequence(
                heads.rows + row, heads.rows + row + 1
            )
            for member in range(heads.group):
                begin(queries + n_queries, args, row, kv_head * heads.group + member)
                n_queries += 1
                if n_queries == t or (is_last_row and member + 1 == heads.group):
                    attend(heads, pages, kv_head, queries, n_queries)
                    n_queries = 0

    @native
    def kernel(args: AttentionArgs, chunk: int, n_chunks: int, thread: int) -> None:
        """A job is one KV head for a run of up to t rows."""
        span, queries = args.span, simd.cast(args.scratch + thread * args.thread_stride, Query)
        n_runs = (span.stop - span.start + t - 1) // t
        for job in range(*share(args.heads.n_kv_heads * n_runs, chunk, n_chunks)):
            kv_head, row = job // n_runs, span.start + job % n_runs * t
            if with_rope:
                rotate_and_store(args.heads, element, row, kv_head)
            attend_rows(args, kv_head, row, min(row + t, span.stop), queries)

    return kernel


def attention_task(
    launch: Launch, heads: Heads, args: HeadArgs, out: Activations, span: Span, with_rope: bool
) -> Task:
    """`with_rope` is for one row only: later rows need the keys of earlier ones to be stored."""
    assert launch.is_matvec or not with_rope
    tile = tuning.attention_tile(launch, heads)
    thread_stride = round_up(tile.t * Query.dtype.itemsize, THREAD_GAP)
    attention_args = AttentionArgs(
        heads=args,
        out=out,
        span=span,
        scale=heads.head_dim**-0.5,
        scratch=launch.scratch("attention", launch.n_threads * thread_stride),
        thread_stride=thread_stride,
    )
    n_jobs = heads.n_kv_heads * -(-launch.max_rows // tile.t)
    n_chunks = min(n_jobs, launch.n_threads * tuning.MAX_CHUNKS_PER_THREAD)
    return Task(Kernel(attention, (heads.element.name, *tile, with_rope)), attention_args, n_chunks)
