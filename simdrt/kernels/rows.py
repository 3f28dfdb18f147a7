"""What a pass is told about its input rows, and the layout of the KV cache that they point into.

Each row carries its own position and page table, so a prompt, a single token and the tokens of
several sequences are all the same call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from simdrt.codegen.jit import Function
from simdrt.formats.format import round_up
from simdrt.simd import BYTE, F32, I64, Struct, pointer, scalar

PAGE = 64  # positions
MAX_HEAD_DIM = 512


def pages_for(n_positions: int) -> int:
    return -(-n_positions // PAGE)


class Page(Struct):
    """An entry of a page table."""

    cache = pointer(BYTE)  # laid out as `Heads` says
    rotations = pointer(F32)  # as `rope.Rope.table` makes them


class Row(Struct):
    token = scalar(I64)
    position = scalar(I64)
    pages = pointer(Page)  # a table for each kind of attention layer, end to end
    state = pointer(F32)  # of all the recurrent layers, before this row
    next_state = pointer(F32)  # after it: the same memory, unless the old state is to be kept
    n_ahead = scalar(I64)  # the later positions that it sees: an encoder's all; -1, not its own
    segment = scalar(I64)  # which text of a pair it belongs to
    embedding = pointer(F32)  # a picture's, in place of its token's; or null
    vector = pointer(F32)  # or null. A pass may read it first, and leave its hidden state there


@dataclass(frozen=True, eq=False)
class CacheFormat:
    """How a page holds a KV head, and attention's two products on that.

    A lane of the keys is a position, so scores need no horizontal sum. A lane of the values is an
    element of the output. `head` points at the bytes of both, and `soon` at those to be read next.
    """

    name: str
    columns: int  # a head is padded with zeros to a multiple of this: its `stride`
    head_bytes: Callable[[int], int]  # of a stride
    store: Function  # store(head, slot, key, value, stride), which may spoil the two
    load: Function  # its inverse, with the same arguments, for a user's own attention
    # These two turn floats, in place, into what the products take.
    encode_query: Function  # encode_query(query, stride)
    encode_weights: Function  # encode_weights(weights, head, stride) gives what `mix` is divided by
    # These two work on n vectors at a time, and on tiles of t pointers.
    score: Function  # score[n, t](head, head_dim, n_used, queries, out)
    mix: Function  # mix[n, t](head, stride, n_used, weights, out, soon)


class Heads(NamedTuple):
    """Attention's shape. A page holds each of its layers in turn, and in them each KV head."""

    n_heads: int
    n_kv_heads: int
    head_dim: int
    cache: CacheFormat
    context_length: int
    window: int | None = None  # how far a query sees, its own position included

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.n_heads // self.n_kv_heads

    @property
    def max_pages(self) -> int:
        return pages_for(self.context_length)

    @property
    def head_stride(self) -> int:
        return round_up(self.head_dim, self.cache.columns)

    @property
    def head_bytes(self) -> int:
        return self.cache.head_bytes(self.head_stride)

    @property
    def layer_bytes(self) -> int:
        return self.n_kv_heads * self.head_bytes
