"""Picks a token from logits, as llama2.c does, with top-k and min-p besides."""

from collections.abc import Callable

import numpy as np

from simdrt.codegen import simd
from simdrt.codegen.jit import inline, native
from simdrt.codegen.structs import (
    F32,
    I32,
    I64,
    LANES,
    Float,
    Pointer,
    Struct,
    Tile,
    pointer,
    scalar,
)

STRIDE = 4 * LANES  # logits are scanned this many at a time
NOT_FINITE = -1

# The nucleus is nearly always a few tokens out of many thousands. So tokens are sorted a band of
# weights at a time, each this much lower than the last, until there are enough.
BAND = np.float32(1 / 64)
LAST_BAND = np.float32(1e-12)
SMALLEST_WEIGHT = np.finfo(np.float32).tiny
TOKEN_BITS = 0xFFFFFFFF


class SampleArgs(Struct):
    logits = pointer(F32)
    n_tokens = scalar(I64)
    size = scalar(I64)  # n_tokens, rounded up to STRIDE; the kernel fills the padding
    temperature = scalar(F32)  # 0 takes the first largest logit
    top_p = scalar(F32)  # 1 is off
    min_p = scalar(F32)  # 0 is off
    top_k = scalar(I64)  # 0 is off
    weights = pointer(F32)  # room for `size` of each of these three
    ranked = pointer(I64)
    spare = pointer(I64)
    token = pointer(I64)  # the result


@inline
def scan(values: Pointer, start: int) -> Tile:
    return simd.load(simd.along_n(values + start, 4, LANES))


@inline
def largest(logits: Pointer, size: int) -> tuple[int, Float]:
    """The first largest logit's id and value, or NOT_FINITE where there is a NaN or +inf."""
    best_start, peak = 0, np.float32(-np.inf)
    for start in range(0, size, STRIDE):
        values = scan(logits, start)
        if simd.lane_mask(values <= peak) != -1:  # seldom: a new peak, or a NaN
            if simd.lane_mask(values < np.inf) != -1:
                return NOT_FINITE, peak
            best_start, peak = start, simd.first_lane(simd.reduce_max(values))
    if peak == -np.inf:
        return NOT_FINITE, peak
    return best_start + simd.lowest_bit(simd.lane_mask(scan(logits, best_start) == peak)), peak


@inline
def weigh(args: SampleArgs, peak: Float) -> Float:
    """Softmax without its division: the largest weight is 1. Returns their sum."""
    logits, weights, inverse = args.logits, args.weights, np.float32(1) / args.temperature
    total = simd.zeros(1, 1)
    for start in range(0, args.size, LANES):
        exponentials = simd.exp((simd.load(logits + start) - peak) * inverse)
        simd.store(weights + start, exponentials)
        total += exponentials
    return simd.first_lane(simd.reduce_add(total))


@inline
def gather(weights: Pointer, size: int, low: Float, high: Float, out: Pointer) -> int:
    """Lists the tokens with low <= weight < high, each as its weight's bits above its id."""
    bits, count = simd.cast(weights, I32), 0
    for start in range(0, size, STRIDE):
        found = simd.lane_mask(scan(weights, start) >= low)
        while found:
            token = start + simd.lowest_bit(found)
            out[count] = bits[token] << 32 | token
            count += weights[token] < high
            found &= found - 1
    return count


@inline
def sort_by_weight(tokens: Pointer, spare: Pointer, count: int) -> None:
    """Heaviest first. A radix sort keeps the order of ties, so the lower id leads."""
    starts = simd.stack(I64, 256)
    for shift in range(32, 64, 8):
        for digit in range(256):
            starts[digit] = 0
        for i in range(count):
            starts[~tokens[i] >> shift & 255] += 1
        before = 0
        for digit in range(256):
            starts[digit], before = before, before + starts[digit]
        for i in range(count):
            digit = ~tokens[i] >> shift & 255
            spare[starts[digit]] = tokens[i]
            starts[digit] += 1
        tokens, spare = spare, tokens


@inline
def weight_at(args: SampleArgs, rank: int) -> Float:
    return args.weights[args.ranked[rank] & TOKEN_BITS]


@inline
def take(args: SampleArgs, n_ranked: int, mass: Float) -> tuple[int, Float]:
    """How many ranked tokens it takes for their sum to pass `mass`, or all; and that sum."""
    total = np.float32(0)
    for rank in range(n_ranked):
        total += weight_at(args, rank)
        if total > mass:
            return rank + 1, total
    return n_ranked, total


@inline
def rank_tokens(args: SampleArgs, count: int, mass: Float, floor: Float) -> int:
    """Ranks tokens of at least `floor` until there are `count`, or their sum passes `mass`."""
    n_ranked, high, low = 0, np.float32(np.inf), np.float32(1)
    while high > floor and n_ranked < count and take(args, n_ranked, mass)[1] <= mass:
        low = max(low * BAND, floor) if low > LAST_BAND else floor
        n_found = gather(args.weights, args.size, low, high, args.ranked + n_ranked)
        sort_by_weight(args.ranked + n_ranked, args.spare, n_found)
        n_ranked, high = n_ranked + n_found, low
    return min(n_ranked, count)


@inline
def draw_from_nucleus(args: SampleArgs, total: Float, draw: Float) -> int:
    """Top-k first, then top-p of the mass that it leaves, then min-p."""
    everything = np.float32(np.inf)
    if args.top_k > 0:
        n_kept = rank_tokens(args, args.top_k, everything, SMALLEST_WEIGHT)
        total = take(args, n_kept, everything)[1]
    mass = args.top_p * total if args.top_p < 1 else everything
    if args.top_k == 0:
        n_kept = rank_tokens(args, args.size, mass, max(args.min_p, SMALLEST_WEIGHT))
    while weight_at(args, n_kept - 1) < args.min_p:
        n_kept -= 1
    n_kept, kept_mass = take(args, n_kept, mass)
    return args.ranked[take(args, n_kept, draw * kept_mass)[0] - 1] & TOKEN_BITS


@inline
def draw_from_all(args: SampleArgs, total: Float, draw: Float) -> int:
    """Walks the ids in order. If rounding leaves the draw unmet, the last possible token wins."""
    weights, mass, passed, last = args.weights, draw * total, 0.0, 0
    for token in range(args.size):
        passed += weights[token]
        last = token if weights[token] > 0 else last
        if passed > mass:
            break
    return last


def sample() -> Callable[..., None]:
    @native
    def kernel(args: SampleArgs, random_bits: int) -> None:
        """`random_bits` is 24 random bits."""
        for padding in range(args.n_tokens, args.size):
            args.logits[padding] = -np.inf
        token, peak = largest(args.logits, args.size)
        if token != NOT_FINITE and args.temperature > 0:
            total, draw = weigh(args, peak), np.float32(random_bits / 2**24)
            if args.top_k > 0 or args.top_p < 1 or args.min_p > 0:
                token = draw_from_nucleus(args, total, draw)
            else:
                token = draw_from_all(args, total, draw)
        args.token[0] = token

    return kernel
