"""RoPE and the cache write: a key is rotated as it is stored, and a query as it is used."""

from typing import NamedTuple

import numpy as np

from simdrt import simd
from simdrt.kernels.buffers import Activations, Launch, Span, row_of
from simdrt.kernels.prepare import CACHE_LINE, inverse_root_mean
from simdrt.kernels.rows import MAX_HEAD_DIM, PAGE, CacheFormat, Heads, Page, Row
from simdrt.runtime.plan import Task
from simdrt.runtime.protocol import share
from simdrt.simd import F32, I64, WIDTH, Pointer, Struct, Tile, inline, pointer, scalar

NO_WINDOW = 2**30
ROWS_AHEAD = 6  # storing so many heads takes about as long as a miss


class HeadArgs(Struct):
    """One layer's heads, as RoPE and attention see them."""

    q = pointer(Activations)
    k = pointer(Activations)
    v = pointer(Activations)
    rows = pointer(Row)
    span = pointer(Span)
    n_kv_heads = scalar(I64)
    group = scalar(I64)
    head_dim = scalar(I64)
    head_stride = scalar(I64)
    head_bytes = scalar(I64)
    table_start = scalar(I64)  # of this kind of layer's, among a row's page tables
    layer_start = scalar(I64)  # in a page, in bytes
    window = scalar(I64)
    window_ahead = scalar(I64)  # the most positions that a row sees from its own on
    q_gain = pointer(F32)  # of a norm over each head, or null
    k_gain = pointer(F32)
    v_gain = pointer(F32)
    epsilon = scalar(F32)
    q_scale = scalar(F32)
    distance_bias = pointer(F32)  # for scores, as [head][reach + key's position - query's], or null
    reach = scalar(I64)
    sinks = pointer(F32)  # a score for each head, or null


def head_args(heads: Heads, table_start: int, layer_start: int, **fields: object) -> HeadArgs:
    return HeadArgs(
        n_kv_heads=heads.n_kv_heads,
        group=heads.group,
        head_dim=heads.head_dim,
        head_stride=heads.head_stride,
        head_bytes=heads.head_bytes,
        table_start=table_start,
        layer_start=layer_start,
        window=heads.window or NO_WINDOW,
        window_ahead=heads.window or NO_WINDOW,
        **fields,
    )


class Rope(NamedTuple):
    """How a layer tells positions apart. It turns a head's first pairs, or none."""

    frequencies: tuple[float, ...] = ()
    magnitude: float = 1.0  # of the turned pairs
    trained_context: int = NO_WINDOW
    long_frequencies: tuple[float, ...] = ()  # these serve a context that is longer than that
    query_growth: float = 0.0  # queries grow by this times log(1 + whole trained contexts so far)

    def angles(self, positions: np.ndarray, context_length: int) -> np.ndarray:
        """A row of `positions` may have one for each pair."""
        is_long = self.long_frequencies and context_length > self.trained_context
        frequencies = np.array(self.long_frequencies if is_long else self.frequencies)
        return np.reshape(positions, (len(positions), -1)) * frequencies

    def query_factors(self, positions: np.ndarray) -> np.ndarray:
        return 1 + self.query_growth * np.log1p(positions // self.trained_context)

    def table(self, page: int, heads: Heads, places: np.ndarray | None = None) -> np.ndarray:
        """For each position: `head_stride` cosines, as many signed sines, and a query's factor.

        It is computed in float64, and rounded once. A picture gives `places` for the positions.
        """
        positions, stride = np.arange(page * PAGE, (page + 1) * PAGE), heads.head_stride
        places = positions if places is None else np.resize(places, (PAGE, places.shape[1]))
        angles = self.angles(places, heads.context_length)
        table, n_turned = np.zeros((PAGE, stride + WIDTH // 2, 2), np.float32), angles.shape[1]
        cosines, sines, factors = np.split(table, [stride // 2, stride], axis=1)
        cosines[:, : heads.head_dim // 2] = 1
        cosines[:, :n_turned] = self.magnitude * np.cos(angles)[..., np.newaxis]
        sines[:, :n_turned] = self.magnitude * np.sin(angles)[..., np.newaxis] * [-1, 1]
        factors[:, 0, 0] = self.query_factors(positions)
        return table


@inline
def squares_of(x: Pointer, head_dim: int) -> Tile:
    squares = simd.splat(0.0)
    for i in range(0, head_dim, WIDTH):
        values = inside(simd.load(x, i), head_dim - i)
        squares = simd.fma(values, values, squares)
    return squares


@inline
def normalize_head(
    x: Pointer, head_dim: int, gain: Pointer, epsilon: np.float32, out: Pointer
) -> Pointer:
    """Gives `out`, or with no gain x itself."""
    if simd.address(gain) == 0:
        return x
    scale = inverse_root_mean(squares_of(x, head_dim), head_dim, epsilon)
    for i in range(0, head_dim, WIDTH):
        simd.store_some(out + i, head_dim - i, simd.load(x, i) * scale * simd.load(gain, i))
    return out


@inline
def positions_seen(heads: HeadArgs, row: int) -> tuple[int, int]:
    """Their start and stop."""
    position, n_ahead = (heads.rows + row).position, (heads.rows + row).n_ahead
    return max(0, position + 1 - heads.window), position + min(1 + n_ahead, heads.window_ahead)


@inline
def pages_of(args: HeadArgs, row: int) -> Page:
    return (args.rows + row).pages + args.table_start


@inline
def rotation_of(args: HeadArgs, row: int) -> Pointer:
    position = (args.rows + row).position
    page = pages_of(args, row) + position // PAGE
    return page.rotations + position % PAGE * (2 * args.head_stride + WIDTH)


@inline
def inside(values: Tile, n_left: int) -> Tile:
    """Lanes past a head's end hold the next one, and its padding must be zeros."""
    return values if n_left >= WIDTH else simd.select(simd.lane_ids() < n_left, values, 0.0)


@inline
def rotate(args: HeadArgs, row: int, head: Pointer, scale: np.float32, out: Pointer) -> None:
    """Each pair (a, b) turns to (a cos - b sin, b cos + a sin)."""
    head_dim, stride, cosines = args.head_dim, args.head_stride, rotation_of(args, row)
    for i in range(0, stride, WIDTH):
        x, sines = simd.load(head, i), simd.load(cosines, stride + i)
        turned = simd.fma(simd.swap_pairs(x), sines, x * simd.load(cosines, i))
        simd.store(out, i, inside(turned * scale, head_dim - i))


@inline
def rotate_query(args: HeadArgs, row: int, head: int, out: Pointer) -> None:
    """Into a copy, since several threads may need the same query."""
    q = row_of(args.q, row) + head * args.head_dim
    q = normalize_head(q, args.head_dim, args.q_gain, args.epsilon, out)
    rotate(args, row, q, args.q_scale * rotation_of(args, row)[2 * args.head_stride], out)


@inline
def cached_head(args: HeadArgs, page: Page, kv_head: int) -> Pointer:
    return page.cache + (args.layer_start + kv_head * args.head_bytes)


@inline
def prefetch_head(args: HeadArgs, x: Activations, row: int, head: int) -> None:
    """One head's rows lie far apart, which the hardware does not follow."""
    for line in range(args.head_dim // WIDTH):
        simd.prefetch(row_of(x, row), head * args.head_dim + line * WIDTH)


@inline
def store_key_and_value(args: HeadArgs, row: int, kv_head: int, *, cache: CacheFormat) -> None:
    head_dim, stride, position = args.head_dim, args.head_stride, (args.rows + row).position
    key, value = simd.stack(F32, MAX_HEAD_DIM), simd.stack(F32, MAX_HEAD_DIM)
    k, v = row_of(args.k, row) + kv_head * head_dim, row_of(args.v, row) + kv_head * head_dim
    k = normalize_head(k, head_dim, args.k_gain, args.epsilon, key)
    v = normalize_head(v, head_dim, args.v_gain, args.epsilon, value)
    rotate(args, row, k, np.float32(1), key)
    for i in range(0, stride, WIDTH):
        simd.store(value, i, inside(simd.load(v, i), head_dim - i))
    head = cached_head(args, pages_of(args, row) + position // PAGE, kv_head)
    cache.store(head, position % PAGE, key, value, stride)


@inline
def prefetch_share(args: HeadArgs, row: int, kv_head: int) -> None:
    """A row's 64th of its page. The first key to be stored there needs every line."""
    position, n_bytes = (args.rows + row).position, args.head_bytes // PAGE
    head = cached_head(args, pages_of(args, row) + position // PAGE, kv_head)
    for line in range(0, n_bytes, CACHE_LINE):
        simd.prefetch(head, position % PAGE * n_bytes + line)


@simd.kernel
def rope(args: HeadArgs, chunk: int, n_chunks: int, thread: int, *, cache: CacheFormat) -> None:
    # Jobs go head by head: neighbouring rows write to the same cache lines of keys.
    first_row, n_rows = args.span.start, args.span.stop - args.span.start
    start, stop = share(args.n_kv_heads * n_rows, chunk, n_chunks)
    for job in range(start, stop):
        if job + PAGE < stop:
            prefetch_share(args, first_row + (job + PAGE) % n_rows, (job + PAGE) // n_rows)
        row, kv_head = first_row + job % n_rows, job // n_rows
        prefetch_head(args, args.k, row + ROWS_AHEAD, kv_head)
        prefetch_head(args, args.v, row + ROWS_AHEAD, kv_head)
        store_key_and_value[cache](args, row, kv_head)


def rope_task(launch: Launch, heads: Heads, args: HeadArgs) -> Task:
    n_chunks = min(heads.n_kv_heads * launch.max_rows, launch.n_threads)
    return Task(rope[heads.cache], args, n_chunks)
