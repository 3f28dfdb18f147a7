"""Runs an encoder's pass: whole sequences in, packed end to end, and one row out for each."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simdrt.codegen.structs import address_of
from simdrt.engine.engine import CompiledPass, steps_per_call
from simdrt.engine.kv_cache import layers_by_kind
from simdrt.graph.frame import Buffers, Place, Places
from simdrt.graph.values import Pooling
from simdrt.kernels.buffers import FEW_ROWS, PASS_ROWS
from simdrt.kernels.rope import Rope
from simdrt.kernels.rows import PAGE, CacheFormat, Heads, Page, pages_for
from simdrt.runtime.plan import Plan
from simdrt.system.memory import allocate, require_memory

assert FEW_ROWS <= PAGE, "a few rows' attention looks for no page ahead"

MAX_SEQUENCES = 64  # in a pass. Each starts a page, however short it is


class Tokens(NamedTuple):
    ids: Sequence[int]  # at least one
    segments: Sequence[int]  # which text of a pair each belongs to
    n_unpooled: int = 0  # the first ones, which pooling leaves out
    is_cut: bool = False  # whether the text had more


def count_tokens(sequences: Iterable[Tokens]) -> int:
    return sum(len(each.ids) for each in sequences)


def in_passes(sequences: Iterable[Tokens]) -> Iterator[list[Tokens]]:
    """In order. A pass ends with the sequence that brings it to PASS_ROWS."""
    batch, n_rows = list[Tokens](), 0
    for sequence in sequences:
        batch.append(sequence)
        n_rows += len(sequence.ids)
        if n_rows >= PASS_ROWS or len(batch) == MAX_SEQUENCES:
            yield batch
            batch, n_rows = [], 0
    if batch:
        yield batch


class _SharedPages:
    """One kind of layer's. No later pass reads the keys, so each layer overwrites the last's."""

    def __init__(self, heads: Heads, rope: Rope, table: np.ndarray) -> None:
        self._memory, self._table = allocate(len(table) * heads.layer_bytes), table
        table["cache"] = address_of(self._memory) + np.arange(len(table)) * heads.layer_bytes
        self.row_bytes = heads.layer_bytes // PAGE
        self._rotations = functools.cache(lambda index: rope.table(index, heads))
        self._table_for = functools.partial(rope.table, 0, heads)

    def deal(self, indices: list[int]) -> None:
        """Tells the first pages which of its sequence's each one is."""
        self._table["rotations"][: len(indices)] = [address_of(self._rotations(i)) for i in indices]

    def turn(self, places: list[np.ndarray]) -> None:
        """Gives the first pages' rows these places, and not their positions."""
        self._turned = list(map(self._table_for, places))
        self._table["rotations"][: len(places)] = list(map(address_of, self._turned))


class EncoderEngine(CompiledPass):
    """Hold `team.lock` to use it."""

    def _lay_out(self, cache_type: CacheFormat) -> Places:
        checkpoint = self.checkpoint
        assert checkpoint.pooling
        self.width, self._pooling = checkpoint.operations[-1].writes[0].width, checkpoint.pooling
        context = checkpoint.config.context_length
        self.plan_sizes = FEW_ROWS, PASS_ROWS + context
        n_pages = pages_for(PASS_ROWS + context) + MAX_SEQUENCES
        kinds, places = layers_by_kind(checkpoint.values, cache_type, context), Places({}, {})
        self._tables, self._pages = np.zeros((len(kinds), n_pages), Page.dtype), []
        for index, ((heads, rope), layers) in enumerate(kinds.items()):
            self._pages.append(_SharedPages(heads, rope, self._tables[index]))
            places.keys.update(dict.fromkeys(layers, Place(heads, index * n_pages, 0)))
        return places

    def _make_buffers(self) -> None:
        self._buffers, self._most_rows = Buffers(self.plan_sizes[-1], self.width), 0

    def _buffers_for(self, max_rows: int) -> Buffers:
        return self._buffers

    def plan_for(self, n_rows: int) -> Plan:
        return self.plans[self.plan_sizes[n_rows > FEW_ROWS]]

    def run_pass(self, batch: Sequence[Tokens]) -> np.ndarray:
        """Takes one of `in_passes`."""
        self._make_room(n_rows := count_tokens(batch))
        self._stage(batch, n_rows)
        self.rows_team.run(self.plan_for(n_rows), steps_per_call(n_rows))
        return self._buffers.logits.array[: len(batch), : self.width].copy()

    def _make_room(self, n_rows: int) -> None:
        """The buffers are as long as the context, but take memory only as rows reach them."""
        if n_rows > self._most_rows:
            row_bytes = self._buffers.row_bytes + sum(each.row_bytes for each in self._pages)
            n_bytes = (n_rows - self._most_rows) * row_bytes
            require_memory(n_bytes, f"a pass of {n_rows:,} tokens", "give a smaller context (-c)")
            self._most_rows = n_rows

    def stage_alone(self, tokens: Sequence[int]) -> None:
        self._stage([Tokens(tokens, [0] * len(tokens))], len(tokens))

    def _stage(self, batch: Sequence[Tokens], n_rows: int) -> None:
        buffers, lengths = self._buffers, np.array([len(each.ids) for each in batch])
        stops, n_pages = np.cumsum(lengths), -(-lengths // PAGE)
        first_pages = np.cumsum(n_pages) - n_pages
        rows, tables = buffers.rows[:n_rows], first_pages * Page.dtype.itemsize
        rows["token"] = [*itertools.chain.from_iterable(each.ids for each in batch)]
        rows["segment"] = [*itertools.chain.from_iterable(each.segments for each in batch)]
        rows["position"] = np.arange(n_rows) - np.repeat(stops - lengths, lengths)
        rows["pages"] = np.repeat(address_of(self._tables) + tables, lengths)
        if not self.checkpoint.is_causal:
            rows["n_ahead"] = np.repeat(stops - 1, lengths) - np.arange(n_rows)
        for pages in self._pages:
            pages.deal([index for count in n_pages.tolist() for index in range(count)])
        starts = stops - lengths + [each.n_unpooled for each in batch]
        if self._pooling.takes_every_row:
            pooled = buffers.pooled_rows[: len(batch)]
            pooled["start"], pooled["stop"] = starts, stops
        else:  # rows may come in any order, since every key is stored before any is read
            wanted = stops - 1 if self._pooling is Pooling.LAST else starts
            rows[:] = np.concatenate([rows[wanted], np.delete(rows, wanted)])
        buffers.every_row.stop, buffers.wanted_rows.stop = n_rows, len(batch)
