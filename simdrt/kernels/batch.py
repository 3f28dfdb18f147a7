"""What a pass is told about its input rows, and the layout of the KV cache that they point into.

Each row carries its own position and page table, so a prompt, a single token and the tokens of
several sequences are all the same call.
"""

from dataclasses import dataclass

from simdrt.codegen.structs import BYTE, F16, F32, I64, LANES, Scalar, Struct, pointer, scalar
from simdrt.formats.format import round_up

PAGE = 64  # positions
MAX_HEAD_DIM = 512
CACHE_ELEMENTS = {element.name: element for element in (F32, F16)}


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


@dataclass(frozen=True)
class Heads:
    """Attention's shape. For each of its layers and then each KV head, a page holds

    keys[head_stride][64], so that a lane is a position and scores need no horizontal sum;
    values[64][head_stride], so that a lane is an element of the output.
    """

    n_heads: int
    n_kv_heads: int
    head_dim: int
    element: Scalar
    context_length: int
    window: int | None = None  # the last positions that a query sees, its own included

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.n_heads // self.n_kv_heads

    @property
    def max_pages(self) -> int:
        return pages_for(self.context_length)

    @property
    def head_stride(self) -> int:
        return round_up(self.head_dim, LANES)

    @property
    def layer_elements(self) -> int:
        return self.n_kv_heads * 2 * PAGE * self.head_stride
