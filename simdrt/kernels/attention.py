"""Grouped-query attention over the paged cache.

Its arithmetic is a tile of t queries that share a KV head, against one page. Each page is reduced
on its own to a `Partial`, and a query's partials are merged in order. So its result has the same
bits whichever queries share its tile, whichever thread reads each page, and however the prompt was
cut up.

There are two ways to share that among threads. Many rows have queries enough for every thread. One
row has only a few KV heads, so its work is cut up by page as well, and so is that of a few rows on
a large team.
"""

import numpy as np

from simdrt import simd
from simdrt.codegen.jit import Function
from simdrt.formats.format import round_up
from simdrt.kernels import tiling
from simdrt.kernels.buffers import Activations, Launch, Span, row_of
from simdrt.kernels.prepare import THREAD_GAP
from simdrt.kernels.rope import (
    HeadArgs,
    cached_head,
    pages_of,
    positions_seen,
    prefetch_head,
    rotate_query,
    store_key_and_value,
)
from simdrt.kernels.rows import MAX_HEAD_DIM, PAGE, CacheFormat, Heads, Page, Row
from simdrt.runtime.plan import Task, tallies
from simdrt.runtime.protocol import WORDS_PER_LINE, completes, share
from simdrt.simd import BYTE, F32, I64, WIDTH, Pointer, Struct, array, inline, pointer, scalar

PAGE_VECTORS = PAGE // WIDTH
PARTIAL_HEADER = 64  # bytes, so that `mixed` starts a cache line


class Query(Struct):
    q = array(F32, MAX_HEAD_DIM)
    weights = array(F32, PAGE)  # a page's scores, then e ** (score - peak)
    row = scalar(I64)
    head = scalar(I64)
    start = scalar(I64)  # of the positions that it attends to
    stop = scalar(I64)
    padding = array(BYTE, 32)  # to a whole cache line


class Partial(Struct):
    """One query's attention over some positions. Only `partial_bytes` of it are stored."""

    peak = scalar(F32)  # the largest score, to which the weights are relative
    total = scalar(F32)  # of the weights
    padding = array(BYTE, PARTIAL_HEADER - 8)
    mixed = array(F32, MAX_HEAD_DIM)  # the sum of the values times their weights


@inline
def partial_bytes(head_stride: int) -> int:
    return PARTIAL_HEADER + 4 * head_stride


@inline
def nth(partials: Partial, index: int, heads: HeadArgs) -> Partial:
    moved = simd.cast(partials, BYTE) + index * partial_bytes(heads.head_stride)
    return simd.cast(moved, Partial)


@inline
def begin(query: Query, heads: HeadArgs, row: int, head: int, *, cache: CacheFormat) -> None:
    rotate_query(heads, row, head, query.q)
    cache.encode_query(query.q, heads.head_stride)
    query.row, query.head = row, head
    query.start, query.stop = positions_seen(heads, row)


@inline
def add_distance_bias(query: Query, page_start: int, heads: HeadArgs) -> None:
    first = (2 * query.head + 1) * heads.reach + page_start - (heads.rows + query.row).position
    place = simd.along_n(query.weights, PAGE_VECTORS)
    bias = simd.load(simd.along_n(heads.distance_bias, PAGE_VECTORS), first)
    simd.store(place, 0, simd.load(place, 0) + bias)


@inline
def find_peak(query: Query, page_start: int, out: Partial) -> None:
    """Of the scores at positions that the query can see. The others become -inf."""
    place = simd.along_n(query.weights, PAGE_VECTORS)
    scores = simd.load(place, 0)
    if query.start > page_start or query.stop < page_start + PAGE:
        positions = simd.lane_ids(PAGE_VECTORS) + page_start
        scores = simd.select(positions < query.stop, scores, -np.inf)
        scores = simd.select(positions >= query.start, scores, -np.inf)
        simd.store(place, 0, scores)
    out.peak = simd.reduce_max(scores)


@inline
def exponentiate(query: Query, out: Partial) -> None:
    place = simd.along_n(query.weights, PAGE_VECTORS)
    simd.store(place, 0, simd.exp(simd.load(place, 0) - out.peak))


@inline
def reduce_page(
    heads: HeadArgs,
    kv_head: int,
    pages: Page,
    page: int,
    stop: int,
    queries: Query,
    n_queries: int,
    out: Partial,
    *,
    cache: CacheFormat,
    t: int,
    n_keys: int,
    n_values: int,
) -> None:
    """Writes t partials, over the page's positions before `stop`.

    The tile's places past `n_queries` compute on leftovers, which nobody reads.
    """
    tile, stride = simd.along_t(queries, t, 1), heads.head_stride
    head, n_used = cached_head(heads, pages + page, kv_head), min(stop - page * PAGE, PAGE)
    cache.score[n_keys, t](head, heads.head_dim, n_used, tile.q, tile.weights)
    for j in range(n_queries if simd.address(heads.distance_bias) != 0 else 0):
        add_distance_bias(queries + j, page * PAGE, heads)
    # A loop for each stage lets the processor overlap the queries' long chains.
    for j in range(n_queries):
        find_peak(queries + j, page * PAGE, nth(out, j, heads))
    for j in range(n_queries):
        exponentiate(queries + j, nth(out, j, heads))
    for j in range(n_queries):
        nth(out, j, heads).total = cache.encode_weights((queries + j).weights, head, stride)
    # Pages lie anywhere in memory, so the hardware cannot guess the next one.
    soon = cached_head(heads, pages + min(page + 1, (stop - 1) // PAGE), kv_head)
    mixed = simd.along_t(out.mixed, t, partial_bytes(stride) // 4)
    cache.mix[n_values, t](head, stride, n_used, tile.weights, mixed, soon)


@inline
def clear(partial: Partial, heads: HeadArgs, head: int) -> None:
    """A sink is a score that every query of its head has, for a value of zeros."""
    partial.peak, partial.total = -np.inf, 0.0
    if simd.address(heads.sinks) != 0:
        partial.peak, partial.total = heads.sinks[head], 1.0
    for i in range(0, heads.head_dim, WIDTH):
        simd.store(partial.mixed, i, simd.splat(0.0))


@inline
def merge(so_far: Partial, page: Partial, head_dim: int) -> None:
    """Scales the side with the smaller peak down to the other's, and adds them."""
    gap = page.peak - so_far.peak
    shrink = simd.exp(simd.splat(0.0) - abs(gap))[0]
    old, new = (shrink, np.float32(1)) if gap > 0 else (np.float32(1), shrink)
    for i in range(0, head_dim, WIDTH):
        mixed = simd.fma(simd.load(page.mixed, i), new, simd.load(so_far.mixed, i) * old)
        simd.store(so_far.mixed, i, mixed)
    so_far.total = page.total * new + so_far.total * old
    so_far.peak = page.peak if gap > 0 else so_far.peak


@inline
def end(whole: Partial, out: Pointer, head_dim: int) -> None:
    for i in range(0, head_dim, WIDTH):
        simd.store_some(out + i, head_dim - i, simd.load(whole.mixed, i) / whole.total)


class AttentionArgs(Struct):
    heads = pointer(HeadArgs)
    out = pointer(Activations)
    span = pointer(Span)
    scratch = pointer(BYTE)  # for each thread: `n_places` queries, then twice as many partials
    thread_stride = scalar(I64)
    n_places = scalar(I64)
    rows_per_job = scalar(I64)
    partials = pointer(BYTE)  # by page: [row][KV head][page][place]
    n_reduced = pointer(I64)  # each KV head's finished pages; null where a later step merges them


@inline
def scratch_of(args: AttentionArgs, thread: int) -> tuple[Query, Partial]:
    queries = simd.cast(args.scratch + thread * args.thread_stride, Query)
    return queries, simd.cast(queries + args.n_places, Partial)


@inline
def deliver(args: AttentionArgs, row: int, head: int, whole: Partial) -> None:
    head_dim = args.heads.head_dim
    end(whole, row_of(args.out, row) + head * head_dim, head_dim)


@inline
def same_sequence(a: Row, b: Row) -> bool:
    return simd.address(a.pages) == simd.address(b.pages)


@inline
def attend_tile(
    args: AttentionArgs, kv_head: int, n_queries: int, thread: int, *, reduce: Function, t: int
) -> None:
    """Takes a tile of one sequence's queries through all their pages."""
    heads, (queries, so_far) = args.heads, scratch_of(args, thread)
    latest, pages = nth(so_far, t, heads), pages_of(heads, queries.row)
    start, stop = queries.start, queries.stop
    for j in range(n_queries):
        start, stop = min(start, (queries + j).start), max(stop, (queries + j).stop)
        clear(nth(so_far, j, heads), heads, (queries + j).head)
    for page in range(start // PAGE, (stop - 1) // PAGE + 1):
        reduce(heads, kv_head, pages, page, stop, queries, n_queries, latest)
        for j in range(n_queries):
            if (queries + j).start // PAGE <= page <= ((queries + j).stop - 1) // PAGE:
                merge(nth(so_far, j, heads), nth(latest, j, heads), heads.head_dim)
    for j in range(n_queries):
        deliver(args, (queries + j).row, (queries + j).head, nth(so_far, j, heads))


@inline
def attend_rows(
    args: AttentionArgs,
    kv_head: int,
    start: int,
    stop: int,
    thread: int,
    *,
    cache: CacheFormat,
    reduce: Function,
    t: int,
) -> None:
    """Deals the rows' queries into tiles."""
    heads, queries, n_queries = args.heads, scratch_of(args, thread)[0], 0
    for row in range(start, stop):
        is_last_row = row + 1 == stop or not same_sequence(heads.rows + row, heads.rows + row + 1)
        for member in range(heads.group):
            head = kv_head * heads.group + member
            prefetch_head(heads, heads.q, row + t, head)
            begin[cache](queries + n_queries, heads, row, head)
            n_queries += 1
            if n_queries == t or (is_last_row and member + 1 == heads.group):
                attend_tile[reduce, t](args, kv_head, n_queries, thread)
                n_queries = 0


@simd.kernel
def attention_by_rows(
    args: AttentionArgs,
    chunk: int,
    n_chunks: int,
    thread: int,
    *,
    cache: CacheFormat,
    t: int,
    n_keys: int,
    n_values: int,
) -> None:
    """A job is one KV head for a run of rows."""
    attend = attend_rows[cache, reduce_page[cache, t, n_keys, n_values], t]
    span, size = args.span, args.rows_per_job
    n_runs = (span.stop - span.start + size - 1) // size
    for job in range(*share(args.heads.n_kv_heads * n_runs, chunk, n_chunks)):
        row = span.start + job % n_runs * size
        attend(args, job // n_runs, row, min(row + size, span.stop), thread)


@inline
def n_pages_seen(heads: HeadArgs, row: int) -> int:
    position, n_ahead = (heads.rows + row).position, min((heads.rows + row).n_ahead, 0)
    return (position + n_ahead) // PAGE + 1 - max(0, position + 1 - heads.window) // PAGE


@inline
def jobs_before(args: AttentionArgs, row: int) -> int:
    """A job is one page of one KV head of one row."""
    n_pages = 0
    for earlier in range(args.span.start, row):
        n_pages += n_pages_seen(args.heads, earlier)
    return n_pages * args.heads.n_kv_heads


@inline
def partials_of(args: AttentionArgs, job: int) -> Partial:
    return nth(simd.cast(args.partials, Partial), job * args.n_places, args.heads)


@inline
def merge_pages(args: AttentionArgs, row: int, head: int, thread: int) -> None:
    heads, so_far = args.heads, scratch_of(args, thread)[1]
    n_pages = n_pages_seen(heads, row)
    first_job = jobs_before(args, row) + head // heads.group * n_pages
    clear(so_far, heads, head)
    for job in range(first_job, first_job + n_pages):
        merge(so_far, nth(partials_of(args, job), head % heads.group, heads), heads.head_dim)
    deliver(args, row, head, so_far)


@inline
def attend_pages(
    args: AttentionArgs,
    row: int,
    kv_head: int,
    job: int,
    first: int,
    last: int,
    thread: int,
    *,
    cache: CacheFormat,
    reduce: Function,
    t: int,
    with_rope: bool,
) -> None:
    """Reduces some of a KV head's pages. Whoever finishes the last of them may merge them."""
    heads, queries = args.heads, scratch_of(args, thread)[0]
    pages, n_pages = pages_of(heads, row), n_pages_seen(heads, row)
    if with_rope and last == n_pages:
        store_key_and_value[cache](heads, row, kv_head)
    for j in range(heads.group):
        begin[cache](queries + j, heads, row, kv_head * heads.group + j)
    for index in range(first, last):
        page, stop = queries.start // PAGE + index, queries.stop
        for j in range(0, heads.group, t):
            count, out = min(t, heads.group - j), nth(partials_of(args, job + index), j, heads)
            reduce(heads, kv_head, pages, page, stop, queries + j, count, out)
    tally = args.n_reduced + kv_head * WORDS_PER_LINE
    if simd.address(args.n_reduced) != 0 and completes(tally, last - first, n_pages):
        for j in range(heads.group):
            merge_pages(args, row, kv_head * heads.group + j, thread)


@simd.kernel
def attention_by_pages(
    args: AttentionArgs,
    chunk: int,
    n_chunks: int,
    thread: int,
    *,
    cache: CacheFormat,
    t: int,
    n_keys: int,
    n_values: int,
    with_rope: bool,
) -> None:
    attend = attend_pages[cache, reduce_page[cache, t, n_keys, n_values], t, with_rope]
    job = np.int64(0)  # a literal would compile `attend` twice
    start, stop = share(jobs_before(args, args.span.stop), chunk, n_chunks)
    for row in range(args.span.start, args.span.stop):
        n_pages = n_pages_seen(args.heads, row)
        for kv_head in range(args.heads.n_kv_heads):
            first, last = max(start - job, 0), min(stop - job, n_pages)
            if first < last:
                attend(args, row, kv_head, job, first, last, thread)
            job += n_pages


@simd.kernel
def merge_by_heads(args: AttentionArgs, chunk: int, n_chunks: int, thread: int) -> None:
    span, n_heads = args.span, args.heads.n_kv_heads * args.heads.group
    for job in range(*share((span.stop - span.start) * n_heads, chunk, n_chunks)):
        merge_pages(args, span.start + job // n_heads, job % n_heads, thread)


def attention_tasks(
    launch: Launch, heads: Heads, args: HeadArgs, out: Activations, span: Span, with_rope: bool
) -> list[Task]:
    """One task, or on a large team a second for the next step, which merges the pages.

    `with_rope` is for one row only: later rows need the keys of earlier ones to be stored.
    """
    assert launch.is_matvec or not with_rope
    merges_later = not launch.is_prompt and tiling.outnumbers_heads(launch, heads)
    is_by_pages = launch.is_matvec or merges_later
    tile = tiling.attention_tile(launch, heads)
    n_places = round_up(heads.group, tile.t) if is_by_pages else tile.t
    partials_bytes = n_places * partial_bytes(heads.head_stride)
    thread_stride = round_up(n_places * Query.dtype.itemsize + 2 * partials_bytes, THREAD_GAP)
    task_args = AttentionArgs(
        heads=args,
        out=out,
        span=span,
        scratch=launch.scratch("attention", launch.n_threads * thread_stride),
        thread_stride=thread_stride,
        n_places=n_places,
    )
    if is_by_pages:
        n_jobs = launch.max_rows * heads.n_kv_heads * heads.max_pages
        task_args.partials = launch.scratch("partials", n_jobs * partials_bytes)
        if not merges_later:
            task_args.n_reduced = tallies(heads.n_kv_heads * WORDS_PER_LINE)
        kernel = attention_by_pages[heads.cache, *tile, with_rope]
    else:
        # A draft token shares no tile: if its values are infinite, even a weight of 0 spreads them.
        task_args.rows_per_job = rows_per_job = tile.t if launch.is_prompt else 1
        n_jobs = heads.n_kv_heads * -(-launch.max_rows // rows_per_job)
        kernel = attention_by_rows[heads.cache, *tile]
    tasks = [Task(kernel, task_args, min(n_jobs, tiling.attention_chunks(launch)))]
    if merges_later:
        n_chunks = min(launch.max_rows * heads.n_heads, launch.n_threads)
        tasks.append(Task(merge_by_heads, task_args, n_chunks))
    return tasks
