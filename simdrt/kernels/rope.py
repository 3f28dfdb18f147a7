"""RoPE and the cache write: a key is rotated as it is stored, and a query as it is used."""

from collections.abc import Callable

import numpy as np

from simdrt.codegen import simd
from simdrt.codegen.jit import inline, native
from simdrt.codegen.structs import (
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
from simdrt.kernels.batch import CACHE_ELEMENTS, PAGE, Heads, Row
from simdrt.kernels.buffers import Activations, Span, row_of
from simdrt.kernels.launch import Launch
from simdrt.kernels.prepare import Norm, inverse_root_mean
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Task
from simdrt.runtime.protocol import share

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
    q_scale = scalar(F32)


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
        q_scale=heads.head_dim**-0.5,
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
def normalize_head(x: Pointer, head_dim: int, gain: Pointer, epsilon: Float, out: Pointer) -> None:
    squares = simd.zeros(1, 1)
    for i in range(0, head_dim, LANES):
        values = simd.select(simd.lane_ids(1) < head_dim - i, simd.load(x + i), 0.0)
        squares = simd.fma(values, values, squares)
    scale = inverse_root_mean(squares, head_dim, epsilon)
    for i in range(0, head_dim, LANES):
        simd.store_some(out + i, simd.load(x + i) * scale * simd.load(gain + i), head_dim - i)


@inline
def rotated(args: HeadArgs, row: int, head: Pointer, i: int) -> Tile:
    """The vector at head + i, each pair (a, b) turned to (a cos - b sin, b cos + a sin)."""
    position, values = (args.rows + row).position, simd.load(head + i)
    page = (args.rows + row).pages + position // PAGE
    cosines = page.rotations + (position % PAGE * 2 * args.head_stride + i)
    sines = cosines + args.head_stride
    return simd.fma(simd.swap_pairs(values), simd.load(sines), values * simd.load(cosines))


@inline
def rotate_query(args: HeadArgs, row: int, head: int, out: Pointer) -> None:
    """Into a copy, since several threads may need the same query."""
    q = row_of(args.q, row) + head * args.head_dim
    if simd.address(args.q_gain) != 0:
        normalize_head(q, args.head_dim, args.q_gain, args.epsilon, out)
        q = out
    for i in range(0, args.head_dim, LANES):
        simd.store(out + i, rotated(args, row, q, i) * args.q_scale)


@inline
def cached_head(args: HeadArgs, cache: Pointer, kv_head: int) -> tuple[Pointer, Pointer]:
    """A KV head's keys and values in one page."""
    keys = cache + (args.layer_start + kv_head * 2 * PAGE * args.head_stride)
    return keys, keys + PAGE * args.head_stride


@inline
def store_key_and_value(args: HeadArgs, element: Scalar, row: int, kv_head: int) -> None:
    head_dim, position = args.head_dim, (args.rows + row).position
    page, slot = (args.rows + row).pages + position // PAGE, position % PAGE
    keys, values = cached_head(args, simd.cast(page.cache, element), kv_head)
    k, v = row_of(args.k, row) + kv_head * head_dim, row_of(args.v, row) + kv_head * head_dim
    if simd.address(args.k_gain) != 0:
        normalize_head(k, head_dim, args.k_gain, args.epsilon, k)
    key = simd.stack(element, LANES)
    for i in range(0, head_dim, LANES):
        # Lanes past the head's end hold its neighbour. They land in padding, and are never used.
        simd.store(key, rotated(args, row, k, i))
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
            store_key_and_value(args, element, args.span.start + job % n_rows, job // n_rows)

    return kernel


def rope_task(launch: Launch, heads: Heads, args: HeadArgs) -> Task:
    n_chunks = min(heads.n_kv_heads * launch.max_rows, launch.n_threads)
    return Task(Kernel(rope, (heads.element.name,)), args, n_chunks)
