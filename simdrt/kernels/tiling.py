"""Tile shapes and sizes of work. None of them can change a bit of any result.

The AVX2 values were measured on Zen 3, and the AVX-512 ones on Zen 4 and 5, Skylake and Ice Lake.
Those of `avxvnni` are from Zen 5, which runs it but would not choose it.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from simdrt.codegen.targets import Target
from simdrt.formats.format import Format
from simdrt.formats.inputs import PAIRED_BYTES, InputForm
from simdrt.kernels.buffers import Launch
from simdrt.kernels.rows import PAGE, Heads
from simdrt.simd import WIDTH
from simdrt.system import cpus

T = TypeVar("T")

# Small enough that a thread which falls behind can be helped out, and large enough that claiming
# a chunk costs under 1% of running it.
CHUNK_BYTES = 64 * 1024
MAX_CHUNKS_PER_THREAD = 32
MIN_CHUNK_BYTES = 8 * 1024  # less is read sooner than another core can be told of it
MAX_IMBALANCE = 1.1  # fewer streams would lose about as much
JOBS_PER_THREAD = 8  # threads wait half a job for the last one: 6% of the step at most

FLOAT_INPUT_BYTES = 256 * 1024  # half of a small L2 cache, which the weights pass through too
QUANTISED_INPUT_BYTES = 3 * 2**20  # bytes are used slowly enough to come from the L3 cache
L3_CACHE_BYTES = 12 * 2**20  # a laptop's
LARGE_L3_BYTES = 32 * 2**20  # a Zen core's
HELD_ROWS = 132  # their sums and inputs stay in the L1 cache; a prompt's pass has twice as many
LONG_STREAMS_BYTES = 300 * 10**6  # in q4_0, four streams lose 5% at 76 MB and gain 8% at 960

# Six queries keep both FMA units busy with one vector of keys; three read a prompt 15% slower.
MAX_QUERIES = 6


class MatmulTile(NamedTuple):
    """The weights' bits are taken apart in one of four ways:

    inline: for each tile.
    expanded: once for all the rows, into scratch memory.
    held: once for all the rows, into registers, a part at a time. The sums are then in memory.
    paired: as held, with Winograd's trick for four-bit weights.
    """

    n: int  # panels
    t: int  # input rows
    prefetch_bytes: int  # how far ahead of each panel; 0 leaves it to the hardware
    unpacking: str = "inline"
    short_t: int = 0  # the height of a second tile, for rows that would leave the first too empty


class Design(NamedTuple):
    """Where one design of AVX-512 core was measured to want other than the rules below.

    Each field maps a kind of format to a value: see `for_format`.
    """

    prompt_tile: Mapping[str, tuple[int, int]] = {}
    prompt_prefetch: Mapping[str, int] = {}  # a panel that is prefetched is not expanded
    held_tile: Mapping[str, tuple[int, int]] = {}
    few_rows_panels: Mapping[str, int] = {}
    few_rows_heights: Mapping[str, tuple[int, int]] = {}  # for weights that come from memory
    few_rows_prefetch: Mapping[str, int] = {}
    matvec_streams: Mapping[str, int] = {}
    matvec_matrices: Mapping[str, int] = {}  # one panel of each, of so many at most
    matvec_prefetch: Mapping[str, int] = {}
    matvec_prefetch_from_memory: Mapping[str, int] = {}


ZEN_4 = Design(
    # It splits nibbles in pipes that VNNI leaves idle, and expanded panels overflow its L1. With
    # one panel, each input is broadcast by the instruction that uses it: that gains 6%.
    prompt_tile={"coarse": (1, 8)},
    prompt_prefetch={"coarse": 4096},  # gains 3%, and 13% for an expert's few rows
    few_rows_prefetch={"superblocks": 2048, "any": 1024},  # gains 3 to 9%
    matvec_matrices={"superblocks": 1, "any": 2},  # more streams lose 10%
    matvec_prefetch={"any": 0},  # it costs 15 to 30%
)
ZEN_5 = Design(
    prompt_prefetch={"any": 2048},  # gains 1 to 4%
    # With two panels of eight words, a taller tile would spill. Holding gains 3 to 8%, and pairing
    # 12% more: this core adds in two pipes while it multiplies in two others.
    held_tile={"coarse": (2, 2), "by row": (3, 2), "superblocks": (2, 2), "quantized": (2, 4)},
    # It multiplies so many rows of floats in the time that it takes to read them.
    few_rows_heights={"f32": (8, 4), "quantized": (4, 2), "any": (6, 4)},
    few_rows_prefetch={"any": 4096},  # gains 3 to 17%
    matvec_streams={"any": 2},  # more gain nothing
    matvec_prefetch={"superblocks": 4096, "any": 1024},  # gains 1 to 7%
    matvec_prefetch_from_memory={"any": 4096},  # gains up to 11% more
)
ICE_LAKE = Design(  # and Intel's other cores with VNNI, none of which has been measured
    prompt_tile={"coarse": (3, 4)},  # as on Zen 5
    few_rows_panels={"coarse": 4},  # gains 6% at 8 rows
    matvec_streams={"superblocks": 4, "quantized": 6},  # up to 13% faster than two
)


def design_of(target: Target) -> Design:
    generation = cpus.zen_generation()
    if target.has_wide_registers and generation >= 4:
        return ZEN_4 if generation == 4 else ZEN_5
    return ICE_LAKE if target.name == "avx512vnni" and not generation else Design()


def for_format(values: Mapping[str, T], format: Format, otherwise: T) -> T:
    """The value under the first key that describes the format, whatever its name."""
    return next((values[kind] for kind in _kinds_of(format) if kind in values), otherwise)


@functools.cache  # a start asks thousands of times
def _kinds_of(format: Format) -> tuple[str, ...]:
    fits = {
        "f32": format.bits_per_weight == 32,
        "by row": format.is_by_row,
        "coarse": format.is_coarse and format.n_parts == 1,
        "superblocks": format.n_parts > 1 and not format.is_by_row,
        "bytes": is_in_bytes(format),
        "quantized": format.is_quantized,
        "any": True,
    }
    return tuple(filter(fits.get, fits))


def is_in_bytes(format: Format) -> bool:
    """Whether there are no bits to take apart."""
    return format.bits_per_weight >= (8 if format.is_quantized else 16)


def matmul_tile(launch: Launch, format: Format, n_matrices: int) -> MatmulTile:
    design = design_of(launch.target)
    if launch.is_matvec:
        return _matvec_tile(launch, format, design, n_matrices)
    if not launch.is_prompt:
        return _few_rows_tile(launch, format, design)
    ahead = for_format(design.prompt_prefetch, format, 0)
    if (held := for_format(design.held_tile, format, None)) and not launch.tuned.tile:
        is_paired = format.is_coarse and launch.target.byte_dot == "vpdpbusd"
        return MatmulTile(*held, ahead, "paired" if is_paired else "held")
    usual = _prompt_tile(launch.target, format)
    n, t = launch.tuned.tile or for_format(design.prompt_tile, format, usual)
    # Expanding gains 5% for q4_0, 35% for q4_k and 60% for q6_k.
    return MatmulTile(n, t, ahead, "inline" if ahead or is_in_bytes(format) else "expanded")


def input_form(launch: Launch, format: Format) -> InputForm:
    is_paired = launch.is_prompt and matmul_tile(launch, format, 1).unpacking == "paired"
    return PAIRED_BYTES if is_paired else format.input


def _prompt_tile(target: Target, format: Format) -> tuple[int, int]:
    # Many rows reuse each weight, so arithmetic is the limit and the tile fills the registers.
    # A quantised cell has two sums: the block's integers, and the row's floats.
    if target.has_wide_registers:
        return (4, 6) if format.is_by_row else (2, 6 if format.is_quantized else 8)
    if target.name == "avxvnni":  # it needs no registers for products; six rows gain 2 to 6%
        return 1, 6
    if target.name == "avx2" and format.is_narrow:  # six rows gain 6% here too
        return 1, 6
    # AVX2 keeps only the integer sums in registers: the floats, used once a block, spill cheaply.
    # Four-bit products are so quick that even that shows, and three rows gain 3 to 8%.
    is_quick = 0 < format.bits <= 4 and not format.in_halves
    return 1, 3 if is_quick else 4 if format.is_quantized else 6


def _few_rows_tile(launch: Launch, format: Format, design: Design) -> MatmulTile:
    """Both memory and arithmetic count, and so does each row that a tile wastes."""
    # Prefetching gains 15% at 2 to 8 rows. Expanding would cost as much as two rows.
    n = for_format(design.few_rows_panels, format, 2 if launch.target.has_wide_registers else 1)
    heights = design.few_rows_heights if launch.weight_bytes > LARGE_L3_BYTES else {}
    t, short_t = for_format(heights, format, (4, 2))
    return MatmulTile(
        n, t, for_format(design.few_rows_prefetch, format, 4096 // n), short_t=short_t
    )


def _matvec_tile(launch: Launch, format: Format, design: Design, n_matrices: int) -> MatmulTile:
    """One row uses each weight once, so memory is the limit, and each panel is a stream from it."""
    if format.has_code_book and not launch.tuned.streams:  # a second panel spills, and loses 10%
        return MatmulTile(1, 1, _prefetch_bytes(launch, format, design, 1))
    if (most := for_format(design.matvec_matrices, format, 0)) and not launch.tuned.streams:
        # From the cache, one stream of floats would only wait for its own additions.
        is_waiting = not format.is_quantized and launch.weight_bytes < L3_CACHE_BYTES
        n = 2 if is_waiting else min(n_matrices, most)
        return MatmulTile(n, 1, _prefetch_bytes(launch, format, design, n))
    # Four streams run up to 19% faster than two. If they must be unpacked, they crowd the
    # registers, and pay only where they are long.
    is_long = format.n_parts == 1 and launch.weight_bytes > LONG_STREAMS_BYTES
    usual = 4 if is_in_bytes(format) or is_long else 2
    n_streams = launch.tuned.streams or for_format(design.matvec_streams, format, usual)
    most_panels = launch.target.n_accumulators // (3 if format.is_quantized else 1)
    n = min(n_matrices * max(1, n_streams // n_matrices), max(most_panels, n_streams))
    return MatmulTile(n, 1, _prefetch_bytes(launch, format, design, n_streams))


def _prefetch_bytes(launch: Launch, format: Format, design: Design, n_streams: int) -> int:
    if launch.tuned.prefetch_bytes is not None:
        return launch.tuned.prefetch_bytes
    least = max(1024, format.block.dtype.itemsize)  # a block is not read in order
    if launch.target.has_wide_registers:  # these cores read about 4 KB in one miss's time
        usual = for_format(design.matvec_prefetch, format, max(least, 4096 // n_streams))
        is_far = launch.weight_bytes > LARGE_L3_BYTES
        return for_format(design.matvec_prefetch_from_memory if is_far else {}, format, usual)
    # Prefetching gains 9% on two streams from memory, and loses 7% on weights in the L3 cache.
    # With four streams, the hardware does better on its own.
    if n_streams >= 4 or launch.weight_bytes < L3_CACHE_BYTES:
        return 0
    return least


def shared_evenly(tile: MatmulTile, n_panels: int, n_threads: int) -> MatmulTile:
    """A matvec reads fewer panels at once where that spares its busiest thread enough."""

    def busiest(n: int) -> int:
        return math.ceil(n_panels / n / n_threads) * n

    while tile.t == 1 and n_threads > 2 and busiest(tile.n) > MAX_IMBALANCE * busiest(1):
        tile = tile._replace(n=tile.n // 2)
    return tile


def row_slices(launch: Launch, tile: MatmulTile, n_bundles: int) -> int:
    """Each slice reads the weights again, so rows are cut up only for want of bundles."""
    wanted = JOBS_PER_THREAD * launch.n_threads if launch.is_prompt else launch.n_threads
    return min(math.ceil(wanted / n_bundles), max(1, launch.max_rows // tile.t))


def rows_per_pass(format: Format, row_bytes: int, tile: MatmulTile) -> int:
    """Input rows that the weights stream by once."""
    t = tile.t
    if tile.unpacking in ("held", "paired"):
        return HELD_ROWS // t * t
    room = QUANTISED_INPUT_BYTES if format.is_quantized else FLOAT_INPUT_BYTES
    return max(room // max(row_bytes * t, 1), 1) * t


def matmul_chunks(launch: Launch, weight_bytes: int) -> int:
    """The same number for each thread that the step has work for."""
    work = weight_bytes * (launch.max_rows if launch.is_prompt else 1)
    n_threads = min(launch.n_threads, work // MIN_CHUNK_BYTES)
    if n_threads <= 1:
        return 1
    return n_threads * min(max(1, round(work / CHUNK_BYTES) // n_threads), MAX_CHUNKS_PER_THREAD)


def outnumbers_heads(launch: Launch, heads: Heads) -> bool:
    """Whether threads would stand idle if each took a KV head."""
    return launch.n_threads >= 2 * heads.n_kv_heads


def attention_chunks(launch: Launch) -> int:
    # A chunk of one row's attention prepares its own queries, so more than one a thread loses 3%.
    is_cut_finely = launch.n_threads > 1 and launch.is_prompt
    return launch.n_threads * (MAX_CHUNKS_PER_THREAD if is_cut_finely else 1)


class AttentionTile(NamedTuple):
    t: int  # queries
    n_keys: int  # vectors of positions that are scored at once
    n_values: int  # vectors of the output that are mixed at once


def attention_tile(launch: Launch, heads: Heads) -> AttentionTile:
    # Decoding offers only the query heads that share a KV head; a prompt offers many rows.
    n_tiles = math.ceil(heads.group / MAX_QUERIES)
    t = MAX_QUERIES if launch.is_prompt else math.ceil(heads.group / n_tiles)
    n_sums = 2 if heads.cache.name == "q8_0" else 1  # in each cell, as in a quantised matmul
    most_vectors = max(1, launch.target.n_accumulators // (t * n_sums))
    n_keys = _largest_divisor(PAGE // WIDTH, most_vectors)
    return AttentionTile(t, n_keys, _largest_divisor(heads.head_stride // WIDTH, most_vectors))


def recurrence_vectors(target: Target, value_dim: int) -> int:
    """Enough sums to hide an FMA's latency. Each has a correction in a register beside it."""
    return _largest_divisor(-(-value_dim // WIDTH), 4 if target.has_wide_registers else 2)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
