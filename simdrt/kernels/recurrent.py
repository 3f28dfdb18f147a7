"""The layers that carry a state of a fixed size from row to row.

A short causal convolution takes each channel on its own, and its state is the last few inputs. The
others are linear attention, whose memory S is a matrix a head:

    S = decay * S + key * correction         forget a little, and learn
    out = query @ S

They differ in what they learn. Mamba-2 calls its key B and its query C.

    correction = beta * (value - key @ (decay * S))     the gated delta rule
    correction = step * value                           Mamba-2

A prompt's rows take the same steps in the same order as decoding's, and so get the same bits.
A lane is a column of S, so no sum crosses lanes.

A drafted row may be taken back, and to store an S for each would cost as much as its matmuls. So it
stores only its change: the key, the correction and the decay. Whoever goes on from there makes
those changes again, to the last S that was stored. A state's first word points to the one that it
changes, or is null if it is whole.
"""

from typing import NamedTuple

import numpy as np

from simdrt import simd
from simdrt.codegen.jit import Function
from simdrt.formats.format import round_up
from simdrt.kernels import tiling
from simdrt.kernels.buffers import Activations, Launch, Span, row_of, rows_of_chunk
from simdrt.kernels.epilogues import sigmoid_times, swiglu
from simdrt.kernels.prepare import inverse_root_mean
from simdrt.kernels.rope import normalize_head, squares_of
from simdrt.kernels.rows import MAX_HEAD_DIM, Row
from simdrt.runtime.plan import Task
from simdrt.runtime.protocol import share
from simdrt.simd import F32, I64, WIDTH, Pointer, Struct, Tile, inline, pointer, scalar


class ConvolutionArgs(Struct):
    x = pointer(Activations)
    taps = pointer(F32)  # [vector of channels][tap][16], the oldest input's tap first
    n_taps = scalar(I64)
    bias = pointer(F32)
    out = pointer(Activations)
    rows = pointer(Row)
    state_start = scalar(I64)  # laid out as the taps are, less the last
    span = pointer(Span)


@simd.kernel
def convolve(args: ConvolutionArgs, chunk: int, n_chunks: int, thread: int) -> None:
    """A chunk takes some channels through all the rows, in order."""
    n_taps, (first, last) = args.n_taps, share(-(-args.x.width // WIDTH), chunk, n_chunks)
    for row in range(args.span.start, args.span.stop):
        x, out, entry = row_of(args.x, row), row_of(args.out, row), args.rows + row
        for i in range(first * WIDTH, last * WIDTH, WIDTH):
            at, total = args.state_start + i * (n_taps - 1), simd.load(args.bias, i)
            old, new, taps = entry.state + at, entry.next_state + at, args.taps + i * n_taps
            for tap in range(n_taps):
                value = simd.load(old + tap * WIDTH if tap < n_taps - 1 else x + i, 0)
                total = simd.fma(value, simd.load(taps, tap * WIDTH), total)
                if tap > 0:
                    simd.store(new, (tap - 1) * WIDTH, value)
            simd.store(out, i, total)


def convolution_task(
    launch: Launch,
    x: Activations,
    taps: np.ndarray,
    bias: np.ndarray,
    out: Activations,
    rows: np.ndarray,
    state_start: int,
    span: Span,
) -> Task:
    """`taps` are shaped (channels, taps), and padded as `bias` is."""
    n_taps = taps.shape[1]
    args = ConvolutionArgs(
        x=x,
        taps=np.ascontiguousarray(taps.reshape(-1, WIDTH, n_taps).swapaxes(1, 2)),
        n_taps=n_taps,
        bias=bias,
        out=out,
        rows=rows,
        state_start=state_start,
        span=span,
    )
    return Task(convolve, args, launch.n_threads)


LENGTH_EPSILON = np.float32(1e-6)  # under the root, as queries and keys get a length of 1


class MemoryHeads(NamedTuple):
    """Several value heads, each with its own S, may use one query and one key."""

    n_key_heads: int
    n_value_heads: int
    key_dim: int
    value_dim: int

    @property
    def state_size(self) -> int:
        """In floats: [head][strip of columns][key_dim][a strip's n vectors]."""
        return self.n_value_heads * self.key_dim * round_up(self.value_dim, WIDTH)

    @property
    def change_size(self) -> int:
        """For each head: the correction, a vector of the decay, and the key."""
        parts = self.value_dim, WIDTH, self.key_dim
        return self.n_value_heads * sum(round_up(each, WIDTH) for each in parts)


class Link(Struct):
    """The start of a state."""

    previous = pointer(F32)


class RecurrenceArgs(Struct):
    qkv = pointer(Activations)  # the queries, keys and values; Mamba-2 has the values first
    gates = pointer(Activations)  # each head's beta, or each output's gate, before its activation
    alpha = pointer(Activations)  # step = softplus(alpha), and decay = exp(rate * step)
    rates = pointer(F32)
    alpha_bias = pointer(F32)  # Mamba-2's
    skips = pointer(F32)  # Mamba-2 adds so much of a head's value to its output
    gain = pointer(F32)  # the delta rule normalises each head's output
    epsilon = scalar(F32)
    n_key_heads = scalar(I64)
    n_value_heads = scalar(I64)
    key_dim = scalar(I64)
    value_dim = scalar(I64)
    query_scale = scalar(F32)
    out = pointer(Activations)
    rows = pointer(Row)
    state_start = scalar(I64)
    change_start = scalar(I64)
    span = pointer(Span)
    scratch = pointer(F32)  # one head's S for each thread


@inline
def softplus(x: Tile) -> Tile:
    """out[i] = log(1 + e**x[i])"""
    # It is max(x, 0) + log(1 + y), with y = e**-|x|; and that logarithm is 2 atanh(y / (2 + y)).
    y = simd.exp(0.0 - abs(x))
    s = y / (2.0 + y)  # at most 1/3, so atanh's series is soon done
    square = s * s
    series = simd.fma(simd.fma(simd.fma(square, 1 / 15, 1 / 13), square, 1 / 11), square, 1 / 9)
    series = simd.fma(
        simd.fma(simd.fma(simd.fma(series, square, 1 / 7), square, 1 / 5), square, 1 / 3),
        square,
        1.0,
    )
    return simd.fma(s + s, series, simd.maximum(0.0, x))


@inline
def inverse_length(x: Pointer, size: int) -> np.float32:
    return inverse_root_mean(squares_of(x, size), 1, LENGTH_EPSILON)


@inline
def padded(size: int) -> int:
    return -(-size // WIDTH) * WIDTH


@inline
def is_whole(state: Pointer) -> bool:
    return simd.address(simd.cast(state, Link).previous) == 0


@inline
def memory_of(args: RecurrenceArgs, state: Pointer, head: int) -> Pointer:
    """A whole state's S."""
    return state + (args.state_start + head * args.key_dim * padded(args.value_dim))


@inline
def change_of(args: RecurrenceArgs, state: Pointer, head: int) -> tuple[Pointer, Pointer, Pointer]:
    """Its correction, decay and key."""
    width = padded(args.value_dim)
    start = state + (args.change_start + head * (width + WIDTH + padded(args.key_dim)))
    return start, start + width, start + (width + WIDTH)


@inline
def earlier(state: Pointer, n_links: int) -> Pointer:
    for _ in range(n_links):
        state = simd.cast(state, Link).previous
    return state


@inline
def replay(args: RecurrenceArgs, state: Pointer, head: int, out: Pointer, *, n: int) -> Pointer:
    """Gives a state's S: its own if it is whole, and else `out`, with the changes made again."""
    key_dim, n_links = args.key_dim, 0
    while not is_whole(earlier(state, n_links)):
        n_links += 1
    stored = memory_of(args, earlier(state, n_links), head)
    for column in range(0, args.value_dim, n * WIDTH):
        old = simd.along_n(stored + column * key_dim, n)
        new = simd.along_n(out + column * key_dim, n)
        for age in range(n_links - 1, -1, -1):
            corrections, decays, key = change_of(args, earlier(state, age), head)
            correction, decay = (
                simd.load(simd.along_n(corrections, n), column),
                simd.load(decays, 0),
            )
            for i in range(key_dim):
                memory = simd.fma(correction, key[i], simd.load(old, i * n * WIDTH) * decay)
                simd.store(new, i * n * WIDTH, memory)
            old = new
    return out if n_links else stored


@inline
def note_change(args: RecurrenceArgs, row: int, head: int, decay: Tile, key: Pointer) -> Pointer:
    """Gives the place for its correction. Only a drafted row has one."""
    corrections, decays, noted_key = change_of(args, (args.rows + row).next_state, head)
    simd.store(decays, 0, decay)
    for i in range(0, args.key_dim, WIDTH):
        simd.store(noted_key, i, simd.load(key, i))
    return corrections


@inline
def learn(
    old: Pointer,
    new: Pointer,
    decay: Tile,
    correction: Tile,
    key: Pointer,
    query: Pointer,
    key_dim: int,
    *,
    n: int,
) -> Tile:
    """Changes a strip of S, and gives its answer to the query."""
    answer = simd.zeros(n, 1)
    for i in range(key_dim):
        memory = simd.fma(correction, key[i], simd.load(old, i * n * WIDTH) * decay)
        simd.store(new, i * n * WIDTH, memory)
        answer = simd.fma(memory, query[i], answer)
    return answer


@inline
def delta_rule(
    args: RecurrenceArgs, row: int, head: int, before: Pointer, after: Pointer, *, n: int
) -> None:
    """n vectors of columns at a time, which the second sweep finds still in the L1 cache."""
    key_dim, value_dim = args.key_dim, args.value_dim
    qkv, n_keys = row_of(args.qkv, row), args.n_key_heads * key_dim
    query = qkv + head % args.n_key_heads * key_dim
    key, value = query + n_keys, qkv + (2 * n_keys + head * value_dim)
    key_scale = inverse_length(key, key_dim)
    query_scale = inverse_length(query, key_dim) * args.query_scale
    zero, out = simd.splat(0.0), simd.stack(F32, MAX_HEAD_DIM)
    beta = sigmoid_times(1.0, zero + row_of(args.gates, row)[head])
    decay = simd.exp(softplus(zero + row_of(args.alpha, row)[head]) * args.rates[head])

    is_draft = not is_whole((args.rows + row).next_state)
    corrections = note_change(args, row, head, decay, key) if is_draft else key
    for column in range(0, value_dim, n * WIDTH):
        old = simd.along_n(before + column * key_dim, n)
        new = simd.along_n(after + column * key_dim, n)
        recalled = simd.zeros(n, 1)
        for i in range(key_dim):
            recalled = simd.fma(simd.load(old, i * n * WIDTH), key[i], recalled)
        wanted = simd.load(simd.along_n(value, n), column)
        correction = (wanted - recalled * (decay * key_scale)) * (beta * key_scale)
        if is_draft:
            simd.store(simd.along_n(corrections, n), column, correction)
        answer = learn[n](old, new, decay, correction, key, query, key_dim)
        simd.store(simd.along_n(out, n), column, answer * query_scale)
    place = row_of(args.out, row) + head * value_dim
    normalize_head(out, value_dim, args.gain, args.epsilon, place)


@inline
def selective_scan(
    args: RecurrenceArgs, row: int, head: int, before: Pointer, after: Pointer, *, n: int
) -> None:
    """Mamba-2's rule, and its gate. Neighbouring heads share a key."""
    key_dim, value_dim, n_heads = args.key_dim, args.value_dim, args.n_value_heads
    qkv, first = row_of(args.qkv, row), head * value_dim
    key = qkv + (n_heads * value_dim + head * args.n_key_heads // n_heads * key_dim)
    query, out = key + args.n_key_heads * key_dim, simd.stack(F32, MAX_HEAD_DIM)
    step = softplus(simd.splat(0.0) + (row_of(args.alpha, row)[head] + args.alpha_bias[head]))
    decay = simd.exp(step * args.rates[head])

    is_draft = not is_whole((args.rows + row).next_state)
    corrections = note_change(args, row, head, decay, key) if is_draft else key
    for column in range(0, value_dim, n * WIDTH):
        old = simd.along_n(before + column * key_dim, n)
        new = simd.along_n(after + column * key_dim, n)
        value = simd.load(simd.along_n(qkv, n), first + column)
        if is_draft:
            simd.store(simd.along_n(corrections, n), column, value * step)
        answer = learn[n](old, new, decay, value * step, key, query, key_dim)
        simd.store(simd.along_n(out, n), column, simd.fma(value, args.skips[head], answer))
    gates, place = row_of(args.gates, row) + first, row_of(args.out, row) + first
    for i in range(0, value_dim, WIDTH):
        gated = swiglu(simd.load(out, i), simd.load(gates, i), 1.0)
        simd.store_some(place + i, value_dim - i, gated)


@simd.kernel
def recur(
    args: RecurrenceArgs, chunk: int, n_chunks: int, thread: int, *, rule: Function, n: int
) -> None:
    """A job takes one head through all the rows, in order."""
    scratch = args.scratch + thread * args.key_dim * padded(args.value_dim)
    for head in range(*share(args.n_value_heads, chunk, n_chunks)):
        latest = memory = scratch  # the state that it has just made, none yet, and its S
        for row in range(args.span.start, args.span.stop):
            state, next_state = (args.rows + row).state, (args.rows + row).next_state
            after = memory_of(args, next_state, head) if is_whole(next_state) else scratch
            if simd.address(state) != simd.address(latest):
                memory = replay[n](args, state, head, after)
            rule(args, row, head, memory, after)
            latest, memory = next_state, after


def recurrence_task(
    launch: Launch, rule: Function, heads: MemoryHeads, args: RecurrenceArgs
) -> Task:
    args.n_key_heads, args.n_value_heads, args.key_dim, args.value_dim = heads
    args.query_scale = heads.key_dim**-0.5
    head_bytes = 4 * heads.state_size // heads.n_value_heads
    args.scratch = launch.scratch("recurrence", launch.n_threads * head_bytes).view(np.float32)
    n = tiling.recurrence_vectors(launch.target, heads.value_dim)
    return Task(recur[rule[n], n], args, heads.n_value_heads)


class GroupNormArgs(Struct):
    x = pointer(Activations)
    group_width = scalar(I64)
    gain = pointer(F32)
    epsilon = scalar(F32)
    out = pointer(Activations)
    span = pointer(Span)


@simd.kernel
def normalize_groups(args: GroupNormArgs, chunk: int, n_chunks: int, thread: int) -> None:
    """An RMS norm of each run of `group_width` columns."""
    for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
        x, out = row_of(args.x, row), row_of(args.out, row)
        for i in range(0, args.x.width, args.group_width):
            normalize_head(x + i, args.group_width, args.gain + i, args.epsilon, out + i)
