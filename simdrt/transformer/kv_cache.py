"""The KV cache: pages of 64 positions, allocated as a sequence reaches them."""

import itertools

import numpy as np

from simdrt.kernels.batch import PAGE, Heads, Page
from simdrt.kernels.rope import rotation_table
from simdrt.runtime import system
from simdrt.vector.structs import address_of

# Pages are cut from blocks that are large enough for the processor's huge pages, which make
# decoding after 4096 positions 9% faster.
BLOCK_BYTES = 16 * 2**20

# Fresh memory must be cleared, which a small model would notice. So pages are kept for reuse, from
# this many blocks at most: one page keeps its whole block.
MAX_SPARE_BLOCKS = 2


class PagePool:
    """The pages and the RoPE table of one model."""

    def __init__(self, heads: Heads, n_layers: int, rope_frequencies: np.ndarray) -> None:
        self._page_bytes, self._head_stride = heads.page_bytes(n_layers), heads.head_stride
        self._max_pages = heads.max_pages
        self._spare: list[np.ndarray] = []
        self._frequencies = rope_frequencies
        self._rotations: dict[int, np.ndarray] = {}

    def take(self, index: int) -> np.ndarray:
        """Memory for a sequence's page number `index`. What it holds at first is never used."""
        if self._spare:
            return self._spare.pop()
        n_pages = min(max(1, BLOCK_BYTES // self._page_bytes), self._max_pages)
        if index > 0:
            purpose = f"the KV cache past position {index * PAGE:,}"
            system.require_memory(n_pages * self._page_bytes, purpose, "use a shorter text")
        block = system.allocate(n_pages * self._page_bytes, huge_pages=True)
        first, *others = block.reshape(n_pages, -1)
        self._spare += reversed(others)
        return first

    def give_back(self, pages: list[np.ndarray]) -> None:
        blocks = {id(page.base) for page in self._spare}
        for page in pages:
            if id(page.base) in blocks or len(blocks) < MAX_SPARE_BLOCKS:
                blocks.add(id(page.base))
                self._spare.append(page)

    def rotations(self, index: int) -> np.ndarray:
        if index not in self._rotations:
            self._rotations[index] = rotation_table(self._frequencies, index, self._head_stride)
        return self._rotations[index]


class KVCache:
    """One sequence: its tokens, and the pages that hold their keys and values."""

    def __init__(self, pool: PagePool, context_length: int) -> None:
        self.tokens: list[int] = []
        self.capacity = 0  # positions that have a page
        self._pool, self._pages = pool, list[np.ndarray]()
        n_entries = -(-context_length // PAGE)
        self._table = system.allocate(n_entries * Page.dtype.itemsize).view(Page.dtype)
        self.table_address = address_of(self._table)

    def reserve(self, n_positions: int) -> None:
        while self.capacity < n_positions:
            index = self.capacity // PAGE
            self._pages[index:] = [self._pool.take(index)]
            self._table[index] = (
                address_of(self._pages[index]),
                address_of(self._pool.rotations(index)),
            )
            self.capacity += PAGE

    def keep_start_of(self, tokens: list[int]) -> list[int]:
        """Keeps what it shares with `tokens`, and returns the rest: always at least the last."""
        pairs = zip(self.tokens, tokens[:-1], strict=False)
        self.truncate(sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return tokens[len(self.tokens) :]

    def truncate(self, n_positions: int) -> None:
        del self.tokens[n_positions:]
        n_kept = -(-n_positions // PAGE)
        self.capacity = n_kept * PAGE
        unused, self._pages = self._pages[n_kept:], self._pages[:n_kept]
        if unused:
            self._pool.give_back(unused)
