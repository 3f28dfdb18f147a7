"""Tile shapes and sizes of work. None of them can change a bit of any result."""

from typing import NamedTuple

from simdrt.formats.format import Format
from simdrt.kernels.batch import PAGE, Heads
from simdrt.kernels.buffers import Launch
from simdrt.vector.structs import LANES
import os

# Small enough that a thread which falls behind can be helped out, and large enough that claiming
# a chunk costs under 1% of running it.
CHUNK_BYTES = int(os.environ.get("CHUNK", 64)) * 1024
MAX_CHUNKS_PER_THREAD = int(os.environ.get("MAXC", 32))

INPUT_CACHE_BYTES = int(os.environ.get("ICB", 256)) * 1024  # half of a small L2 cache


class MatmulTile(NamedTuple):
    n: int  # panels
    t: int  # input rows
    prefetch_bytes: int


def matmul_tile(launch: Launch, format: Format, n_matrices: int) -> MatmulTile:
    if launch.is_matvec:
        return MatmulTile(*eval(os.environ.get("MV", "2,1,4096")))
    return MatmulTile(*eval(os.environ.get("MM", "1,4,0" if format.is_quantized else "1,6,0")))


class AttentionTile(NamedTuple):
    t: int  # queries
    n_keys: int  # vectors of positions that are scored at once
    n_values: int  # vectors of the output that are mixed at once


def attention_tile(launch: Launch, heads: Heads) -> AttentionTile:
    budget = launch.target.n_accumulators
    # One row offers only the query heads that share a KV head; a prompt offers many rows.
    t = _largest_divisor(heads.group, 6) if launch.is_matvec else int(os.environ.get("AT", 6))
    n_keys = _largest_divisor(PAGE // LANES, budget // t)
    return AttentionTile(t, n_keys, _largest_divisor(heads.head_stride // LANES, budget // t))


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
