"""RoPE and the cache write: rotates a row's queries and key, and stores its key and value."""

from collections.abc import Callable

import numpy as np

from simdrt.kernels.batch import CACHE_ELEMENTS, PAGE, Heads, Row
from simdrt.kernels.buffers import Activations, Launch, Span, row_of
from simdrt.kernels.prepare import Norm, inverse_root_mean
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Task
from simdrt.runtime.protocol import share
from simdrt.vector import simd
from simdrt.vector.jit import inline, native
from simdrt.vector.structs import (
    F32,
    I64,
    LANES,
    Float,
    Pointer,
    Scalar,
    Struct,
    Tile,
    pointer,
    scalar,
)

NO_WINDOW = 2**30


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
    layer_start = scalar(I64)  # in a page, in elements
    window = scalar(I64)
    q_gain = pointer(F32)  # of a norm over each head, or null
    k_gain = pointer(F32)
    epsilon = scalar(F32)


def head_args(
    heads: Heads,
    layer: int,
    qkv: tuple[Activations, Activations, Activations],
    rows: np.ndarray,
    span: Span,
    norms: tuple[Norm, Norm] | None = None,
) -> HeadArgs:
    """`norms` are for each query and each key, before RoPE."""
    args = HeadArgs(
        **dict(zip("qkv", qkv, strict=True)),
        rows=rows,
        span=span,
        n_kv_heads=heads.n_kv_heads,
        group=heads.group,
        head_dim=heads.head_dim,
        head_stride=heads.head_stride,
        layer_start=layer * heads.layer_elements,
        window=heads.window or NO_WINDOW,
    )
    if norms:
        args.q_gain, args.k_gain, args.epsilon = norms[0].gain, norms[1].gain, norms[0].epsilon
    return args


def rotation_table(frequencies: np.ndarray, page: int, head_stride: int) -> np.ndarray:
    """A page's `rotations`, computed in float64 and rounded once."""
    angles = np.outer(np.arange(page * PAGE, (page + 1) * PAGE), frequencies)
    table = np.zeros((PAGE, 2, head_stride // 2, 2), np.float32)
    table[:, 0, : len(frequencies)] = np.cos(angles)[..., np.newaxis]
    table[:, 1, : len(frequencies)] = np.sin(angles)[..., np.newaxis] * [-1, 1]
    return table


@inline
def normalize_head(x: Pointer, head_dim: int, gain: Pointer, epsilon: Float) -> None:
    squares = simd.zeros(1, 1)
    for i in range(0, head_dim, LANES):
        values = simd.select(simd.lane_ids(1) < head_dim - i, simd.load(x + i), 0.0)
        squares = simd.fma(values, values, squares)
    scale = inverse_root_mean(squares, head_dim, epsilon)
    for i in range(0, head_dim, LANES):
        simd.store_first(x + i, simd.load(x + i) * scale * simd.load(gain + i), head_dim - i)


@inline
def rotated(x: Pointer, cosines: Pointer, sines: Pointer) -> Tile:
    """Each adjacent pair (a, b) becomes (a cos - b sin, b cos + a sin)."""
    values = simd.load(x)
    return simd.fma(simd.swap_pairs(values), simd.load(sines), values * simd.load(cosines))


@inline
def cached_head(args: HeadArgs, cache: Pointer, kv_head: int) -> tuple[Pointer, Pointer]:
    """A KV head's keys and values in one page."""
    keys = cache + (args.layer_start + kv_head * 2 * PAGE * args.head_stride)
    return keys, keys + PAGE * args.head_stride


@inline
def rotate_and_store(args: HeadArgs, element: Scalar, row: int, kv_head: int) -> None:
    head_dim, position = args.head_dim, (args.rows + row).position
    page, slot = (args.rows + row).pages + position // PAGE, position % PAGE
    keys, values = cached_head(args, simd.cast(page.cache, element), kv_head)
    q = row_of(args.q, row) + kv_head * args.group * head_dim
    k, v = row_of(args.k, row) + kv_head * head_dim, row_of(args.v, row) + kv_head * head_dim
    if simd.address(args.q_gain) != 0:
        normalize_head(k, head_dim, args.k_gain, args.epsilon)
        for member in range(args.group):
            normalize_head(q + member * head_dim, head_dim, args.q_gain, args.epsilon)
    key = simd.stack(element, LANES)
    for i in range(0, head_dim, LANES):
        cosines = page.rotations + (slot * 2 * args.head_stride + i)
        sines = cosines + args.head_stride
        for start in range(i, args.group * head_dim, head_dim):
            simd.store_first(q + start, rotated(q + start, cosines, sines), head_dim - i)
        # Lanes past the head's end hold its neighbour. They land in padding, and are never used.
        simd.store(key, rotated(k + i, cosines, sines))
        for lane in range(LANES):
            keys[(i + lane) * PAGE + slot] = key[lane]
        simd.store(values + (slot * args.head_stride + i), simd.load(v + i))


def rope(element_name: str) -> Callable[..., None]:
    element = CACHE_ELEMENTS[element_name]

    @native
    def kernel(args: HeadArgs, chunk: int, n_chunks: int, thread: int) -> None:
        # Jobs go head by head: neighbouring rows write to the same cache lines of keys.
        n_rows = args.span.stop - args.span.start
        for job in range(*share(args.n_kv_heads * n_rows, chunk, n_chunks)):
            rotate_and_store(args, element, args.span.start + job % n_rows, job // n_rows)

    return kernel


def rope_task(launch: Launch, heads: Heads, args: HeadArgs) -> Task:
    n_chunks = min(heads.n_kv_heads * launch.max_rows, launch.n_threads)
    return Task(Kernel(rope, (heads.element.name,)), args, n_chunks)
