"""The KV cache: pages of 64 positions, allocated as a sequence reaches them.

Sequences share a page by holding the same object. Its memory is free again when the last of them
lets go, so Python does the counting.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from simdrt.codegen.structs import address_of
from simdrt.kernels.batch import PAGE, Heads, Page, pages_for
from simdrt.kernels.rope import rotation_table
from simdrt.system.memory import allocate, require_memory

# Pages are cut from blocks that are large enough for the processor's huge pages, which make
# decoding after 4096 positions 9% faster.
BLOCK_BYTES = 16 * 2**20

# Fresh memory must be cleared, which a small model would notice. So this many blocks are kept even
# when they are empty.
N_LASTING_BLOCKS = 2


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two sequences start with in common."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


@dataclass(frozen=True, eq=False)
class CachePage:
    memory: np.ndarray
    block: "_Block"  # which lives for as long as any of its pages


class _Block:
    def __init__(self, n_pages: int, page_bytes: int) -> None:
        self._memory = allocate(n_pages * page_bytes, huge_pages=True).reshape(n_pages, -1)
        self._holders: list[Callable[[], CachePage | None]] = [lambda: None] * n_pages

    def take(self) -> CachePage | None:
        for slot, holder in enumerate(self._holders):
            if not holder():
                page = CachePage(self._memory[slot], self)
                self._holders[slot] = weakref.ref(page)
                return page
        return None


class PagePool:
    """The pages and the RoPE table of one model."""

    def __init__(self, heads: Heads, n_layers: int, rope_frequencies: np.ndarray) -> None:
        self.heads, self.page_bytes = heads, heads.page_bytes(n_layers)
        self._blocks: list[weakref.ref[_Block]] = []
        self._lasting: list[_Block] = []
        self._frequencies = rope_frequencies
        self._rotations: dict[int, np.ndarray] = {}

    def take(self, index: int) -> CachePage:
        """Memory for a sequence's page number `index`. What it holds at first is never used."""
        for reference in self._blocks:  # the oldest first, so that the newer ones may empty
            if (block := reference()) and (page := block.take()):
                return page
        n_pages = min(max(1, BLOCK_BYTES // self.page_bytes), self.heads.max_pages)
        if index > 0:
            purpose = f"the KV cache past position {index * PAGE:,}"
            require_memory(n_pages * self.page_bytes, purpose, "use a shorter text")
        block = _Block(n_pages, self.page_bytes)
        self._blocks = [*(each for each in self._blocks if each()), weakref.ref(block)]
        if len(self._lasting) < N_LASTING_BLOCKS:
            self._lasting.append(block)
        return self.take(index)

    def rotations(self, index: int) -> np.ndarray:
        if index not in self._rotations:
            stride = self.heads.head_stride
            self._rotations[index] = rotation_table(self._frequencies, index, stride)
        return self._rotations[index]


class KVCache:
    """One sequence: its tokens, and the pages that hold their keys and values."""

    def __init__(self, pool: PagePool) -> None:
        self.tokens: list[int] = []
        self.pages: list[CachePage] = []
        self._pool = pool
        self._table = allocate(pool.heads.max_pages * Page.dtype.itemsize).view(Page.dtype)
        self.table_address = address_of(self._table)

    def reserve(self, n_positions: int) -> None:
        while len(self.pages) * PAGE < n_positions:
            self._append(self._pool.take(len(self.pages)))

    def start_like(self, other: "KVCache", n_positions: int) -> None:
        """Takes another's first positions: whole pages are shared, and the rest is copied.

        From then on, neither may be cut short to the middle of a shared page.
        """
        self.truncate(0)
        for page in other.pages[: n_positions // PAGE]:
            self._append(page)
        self.tokens += other.tokens[: len(self.pages) * PAGE]
        if n_positions % PAGE:
            self.reserve(n_positions)
            self.pages[-1].memory[:] = other.pages[n_positions // PAGE].memory
            self.tokens += other.tokens[len(self.tokens) : n_positions]

    def keep_start_of(self, tokens: list[int]) -> list[int]:
        """Keeps what it shares with `tokens`, and returns the rest: always at least the last."""
        self.truncate(shared_length(self.tokens, tokens[:-1]))
        return tokens[len(self.tokens) :]

    def truncate(self, n_positions: int) -> None:
        del self.tokens[n_positions:]
        del self.pages[pages_for(n_positions) :]

    def _append(self, page: CachePage) -> None:
        index = len(self.pages)
        self._table[index] = address_of(page.memory), address_of(self._pool.rotations(index))
        self.pages.append(page)
