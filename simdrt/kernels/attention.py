"""Grouped-query attention over the paged cache: two ways to share its work among threads.

Many rows have queries enough for every thread. One row has only a few KV heads, so its work is
cut up by page as well. `attention_page` is the arithmetic of both.
"""

from collections.abc import Callable

from simdrt.codegen import simd
from simdrt.codegen.jit import inline, native
from simdrt.codegen.structs import BYTE, I64, Struct, pointer, scalar
from simdrt.formats.format import round_up
from simdrt.kernels import tuning
from simdrt.kernels.attention_page import (
    Partial,
    Query,
    begin,
    clear,
    end,
    merge,
    nth,
    page_reducer,
    partial_bytes,
)
from simdrt.kernels.batch import CACHE_ELEMENTS, PAGE, Heads, Row
from simdrt.kernels.buffers import Activations, Span, row_of
from simdrt.kernels.launch import Launch
from simdrt.kernels.prepare import THREAD_GAP
from simdrt.kernels.rope import HeadArgs, pages_of, store_key_and_value
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Task, tallies
from simdrt.runtime.protocol import share
from simdrt.runtime.shared_state import WORDS_PER_LINE


class AttentionArgs(Struct):
    heads = pointer(HeadArgs)
    out = pointer(Activations)
    span = pointer(Span)
    scratch = pointer(BYTE)  # for each thread: `n_places` queries, then twice as many partials
    thread_stride = scalar(I64)
    n_places = scalar(I64)
    rows_per_job = scalar(I64)
    partials = pointer(BYTE)  # for one row: [KV head][page][place]
    n_reduced = pointer(I64)  # for one row: each KV head's finished pages, a cache line apart


@inline
def scratch_of(args: AttentionArgs, thread: int) -> tuple[Query, Partial]:
    queries = simd.cast(args.scratch + thread * args.thread_stride, Query)
    return queries, simd.cast(queries + args.n_places, Partial)


@inline
def deliver(args: AttentionArgs, query: Query, whole: Partial) -> None:
    head_dim = args.heads.head_dim
    end(whole, row_of(args.out, query.row) + query.head * head_dim, head_dim)


@inline
def same_sequence(a: Row, b: Row) -> bool:
    return simd.address(a.pages) == simd.address(b.pages)


def attention_by_rows(element_name: str, t: int, n_keys: int, n_values: int) -> Callable[..., None]:
    reduce_page = page_reducer(element_name, t, n_keys, n_values)

    @inline
    def attend(args: AttentionArgs, kv_head: int, n_queries: int, thread: int) -> None:
        """Takes a tile of one sequence's queries through all their pages."""
        heads, (queries, so_far) = args.heads, scratch_of(args, thread)
        latest, pages = nth(so_far, t, heads), pages_of(heads, queries.row)
        start, stop = queries.start, queries.stop
        for j in range(n_queries):
            start, stop = min(start, (queries + j).start), max(stop, (queries + j).stop)
            clear(nth(so_far, j, heads), heads.head_dim)
        for page in range(start // PAGE, (stop - 1) // PAGE + 1):
            reduce_page(heads, kv_head, pages, page, stop, queries, n_queries, latest)
            for j in range(n_queries):
                if (queries + j).start // PAGE <= page <= ((queries + j).stop - 1) // PAGE:
                    merge(nth(so_far, j, heads), nth(latest, j, heads), heads.head_dim)
        for j in range(n_queries):
            deliver(args, queries + j, nth(so_far, j, heads))

    @inline
    def attend_rows(args: AttentionArgs, kv_head: int, start: int, stop: int, thread: int) -> None:
        """Deals the rows' queries into tiles."""
        heads, queries, n_queries = args.heads, scratch_of(args, thread)[0], 0
        for row in range(start, stop):
            is_last_row = row + 1 == stop or not same_sequence(
                heads.rows + row, heads.rows + row + 1
            )
            for member in range(heads.group):
                begin(queries + n_queries, heads, row, kv_head * heads.group + member)
                n_queries += 1
                if n_queries == t or (is_last_row and member + 1 == heads.group):
                    attend(args, kv_head, n_queries, thread)
                    n_queries = 0

    @native
    def kernel(args: AttentionArgs, chunk: int, n_chunks: int, thread: int) -> None:
        """A job is one KV head for a run of rows."""
        span, size = args.span, args.rows_per_job
        n_runs = (span.stop - span.start + size - 1) // size
        for job in range(*share(args.heads.n_kv_heads * n_runs, chunk, n_chunks)):
            row = span.start + job % n_runs * size
            attend_rows(args, job // n_runs, row, min(row + size, span.stop), thread)

    return kernel


@inline
def completes(n_reduced: int, n_pages: int, args: AttentionArgs, kv_head: int) -> bool:
    """Counts pages of a KV head as reduced, and says whether they were its last."""
    if n_reduced == n_pages:
        return True
    tally = args.n_reduced + kv_head * WORDS_PER_LINE
    if simd.atomic_add(tally, n_reduced) + n_reduced < n_pages:
        return False
    tally[0] = 0
    return True


def attention_by_pages(
    element_name: str, t: int, n_keys: int, n_values: int, with_rope: bool
) -> Callable[..., None]:
    reduce_page = page_reducer(element_name, t, n_keys, n_values)
    element = CACHE_ELEMENTS[element_name]

    @inline
    def attend(
        args: AttentionArgs, kv_head: int, first: int, last: int, n_pages: int, thread: int
    ) -> None:
        """Reduces some of a KV head's pages. Whoever finishes the last of them merges them all."""
        heads, (queries, so_far) = args.heads, scratch_of(args, thread)
        partials = nth(simd.cast(args.partials, Partial), kv_head * n_pages * args.n_places, heads)
        if with_rope and last == n_pages:
            store_key_and_value(heads, element, 0, kv_head)
        for j in range(heads.group):
            begin(queries + j, heads, 0, kv_head * heads.group + j)
        pages = pages_of(heads, 0)
        for index in range(first, last):
            page, stop = queries.start // PAGE + index, queries.stop
            for j in range(0, heads.group, t):
                count = min(t, heads.group - j)
                out = nth(partials, index * args.n_places + j, heads)
                reduce_page(heads, kv_head, pages, page, stop, queries + j, count, out)
        if completes(last - first, n_pages, args, kv_head):
            for j in range(heads.group):
                clear(so_far, heads.head_dim)
                for index in range(n_pages):
                    merge(so_far, nth(partials, index * args.n_places + j, heads), heads.head_dim)
                deliver(args, queries + j, so_far)

    @native
    def kernel(args: AttentionArgs, chunk: int, n_chunks: int, thread: int) -> None:
        """A job is one page of one KV head."""
        position = args.heads.rows.position
        n_pages = position // PAGE + 1 - max(0, position + 1 - args.heads.window) // PAGE
        job, stop = share(args.heads.n_kv_heads * n_pages, chunk, n_chunks)
        while job < stop:
            first = job % n_pages
            last = min(n_pages, first + stop - job)
            attend(args, job // n_pages, first, last, n_pages, thread)
            job += last - first

    return kernel


def attention_task(
    launch: Launch, heads: Heads, args: HeadArgs, out: Activations, span: Span, with_rope: bool
) -> Task:
    """`with_rope` is for one row only: later rows need the keys of earlier ones to be stored."""
    assert launch.is_matvec or not with_rope
    tile = tuning.attention_tile(launch, heads)
    n_places = round_up(heads.group, tile.t) if launch.is_matvec else tile.t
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
    if launch.is_matvec:
        n_jobs = heads.n_kv_heads * heads.max_pages
        task_args.partials = launch.scratch("partials", n_jobs * partials_bytes)
        task_args.n_reduced = tallies(heads.n_kv_heads * WORDS_PER_LINE)
        kernel = Kernel(attention_by_pages, (heads.element.name, *tile, with_rope))
    else:
        # A draft token shares no tile: if its values are infinite, even a weight of 0 spreads them.
        task_args.rows_per_job = rows_per_job = tile.t if launch.is_prompt else 1
        n_jobs = heads.n_kv_heads * -(-launch.max_rows // rows_per_job)
        kernel = Kernel(attention_by_rows, (heads.element.name, *tile))
    return Task(kernel, task_args, min(n_jobs, tuning.attention_chunks(launch)))
