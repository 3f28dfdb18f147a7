"""What a sequence remembers of its tokens, in three kinds that offer the same few methods.

- Pages of keys and values, 64 positions each, allocated as the sequence reaches them.
- A window of such pages, which lets the old ones go.
- A recurrent state, which each row overwrites.

The last two can go back only to a position that they were told to keep. Sequences share a page by
holding the same object, so Python counts who still needs it.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from simdrt.codegen.structs import address_of
from simdrt.engine.pictures import PictureToken, Tile, rope_places, tiles_in
from simdrt.formats.format import round_up
from simdrt.graph.frame import Place, Places
from simdrt.graph.values import Bulk, Cached, Hidden, State, Value
from simdrt.kernels.buffers import FEW_ROWS, MAX_ROWS
from simdrt.kernels.rope import Rope
from simdrt.kernels.rows import PAGE, CacheFormat, Heads, Page, pages_for
from simdrt.simd import WIDTH
from simdrt.system.memory import allocate, require_memory

# Pages are cut from blocks that are large enough for the processor's huge pages, which make
# decoding after 4096 positions 9% faster.
BLOCK_BYTES = 16 * 2**20

# Fresh memory must be cleared, which costs a prompt up to a tenth of its time. So the blocks that a
# usual request has filled are kept when they are empty.
N_LASTING_BLOCKS, N_LASTING_PAGES = 2, 1024 // PAGE  # whichever is more

N_SNAPSHOTS = 2  # a sequence's: where it parted from another, and where its prompt ends

N_VECTORS = 256  # the most that a sequence keeps, of its last positions
PADDING = 0  # what a picture's rows look up in any further table, such as each layer's
NEVER = sys.maxsize  # as a position


class Coming(NamedTuple):
    """A pass, as a cache makes room for it."""

    positions: range
    kept: set[int]  # those that it must be able to go back to
    drafted: range  # the last of them


class Part(NamedTuple):
    """Names a page of a sequence, or the state where that page ends."""

    page: int
    kind: int  # a place in `Layout.pools`


class CachePage:
    def __init__(self, memory: np.ndarray, block: "_Block") -> None:
        self.memory, self.address = memory, address_of(memory)
        self.block = block  # which lives for as long as any of its pages
        self.rotations: np.ndarray | None = None  # the RoPE table of its positions
        self.previous: CachePage | None = None  # of a state that holds only changes to that one
        self.n_changes = 0  # it grows before anything that the page holds is overwritten

    def link(self, previous: "CachePage | None") -> None:
        """Kernels find it in the first word."""
        self.previous = previous
        self.memory[:8].view(np.int64)[0] = previous.address if previous else 0

    def chain(self) -> Iterator["CachePage"]:
        yield self
        yield from self.previous.chain() if self.previous else ()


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


class Pool:
    """Pages of one size, for all the sequences of a model."""

    def __init__(self, page_bytes: int, most_pages: int) -> None:
        self.page_bytes = page_bytes
        self._block_pages = min(max(1, BLOCK_BYTES // page_bytes), most_pages)
        self._n_lasting = max(N_LASTING_BLOCKS, N_LASTING_PAGES // self._block_pages)
        self._blocks: list[weakref.ref[_Block]] = []
        self._lasting: list[_Block] = []

    def take(self, position: int) -> CachePage:
        """What it holds at first is never used. A model has room for one page once it loads."""
        for reference in self._blocks:  # the oldest first, so that the newer ones may empty
            if (block := reference()) and (page := block.take()):
                return page
        if self._blocks:
            purpose = f"the KV cache past position {position:,}"
            require_memory(self._block_pages * self.page_bytes, purpose, "use a shorter text")
        block = _Block(self._block_pages, self.page_bytes)
        self._blocks = [*(each for each in self._blocks if each()), weakref.ref(block)]
        if len(self._lasting) < self._n_lasting:
            self._lasting.append(block)
        return self.take(position)

    def copy_of(self, page: CachePage, position: int) -> CachePage:
        copy = self.take(position)
        copy.memory[:] = page.memory
        return copy


class PageKind:
    """The attention layers with one window and one RoPE. A page holds 64 positions of them all."""

    def __init__(self, heads: Heads, rope: Rope, n_layers: int) -> None:
        self.heads, self.rope = heads, rope
        self.window = heads.window or heads.context_length
        self.slides = self.window < heads.context_length
        # Behind a window, a table goes when its pages do.
        self._rotations = weakref.WeakValueDictionary[int, np.ndarray]() if self.slides else {}
        page_bytes = n_layers * heads.layer_bytes
        self.pool = Pool(page_bytes, heads.max_pages)

    def rotations(self, index: int) -> np.ndarray:
        if (table := self._rotations.get(index)) is None:
            table = self._rotations[index] = self.rope.table(index, self.heads)
        return table

    def seen_from(self, position: int) -> range:
        """The pages that hold what a row at this position attends to, but for itself."""
        return range(max(0, position + 1 - self.window) // PAGE, pages_for(position))


class Pages:
    """One sequence's, of one kind."""

    def __init__(self, kind: PageKind, table: np.ndarray) -> None:
        self._kind, self._table = kind, table
        self._held: dict[int, CachePage] = {}  # in ascending order

    def pages(self) -> Iterable[CachePage]:
        return self._held.values()

    def n_bytes_short(self, coming: Coming) -> int:
        """Of what `reserve` would take."""
        return len(self._missing(coming.positions)) * self._kind.pool.page_bytes

    def reserve(self, coming: Coming) -> None:
        """Makes room for the next positions, and lets go of what is no longer needed."""
        positions, kept, _ = coming
        if self._kind.slides:
            first = self._kind.seen_from(positions.start).start
            needed = {index for position in kept for index in self._kind.seen_from(position)}
            self._held = {i: page for i, page in self._held.items() if i >= first or i in needed}
        for index in self._missing(positions):
            self._hold(index, self._kind.pool.take(index * PAGE))

    def turn(self, places: dict[int, np.ndarray]) -> None:
        """For the next pass, RoPE takes these for the positions of these pages."""
        kind = self._kind
        self._turned = {i: kind.rope.table(i, kind.heads, each) for i, each in places.items()}
        for index, table in self._turned.items():
            self._table["rotations"][index] = address_of(table)

    def can_resume(self, position: int) -> bool:
        return not self._kind.slides or all(i in self._held for i in self._kind.seen_from(position))

    def rewind(self, position: int) -> None:
        while self._held and next(reversed(self._held)) >= pages_for(position):
            self._held.popitem()
        if cut := self._held.get(position // PAGE):
            cut.n_changes += 1

    def page(self, index: int) -> CachePage | None:
        return self._held.get(index)

    def skip(self, indices: range, pages: dict[int, CachePage]) -> None:
        """Of these indices, it then has only the `pages`."""
        self._held = {index: page for index, page in self._held.items() if index not in indices}
        for index, page in pages.items():
            self._hold(index, page)
        self._held = {index: self._held[index] for index in sorted(self._held)}

    def fork(self, other: Self, position: int) -> None:
        """While it is empty, takes what another has at a position where that one can resume.

        Whole pages are shared, so from now on neither may be cut back into one of those.
        """
        for index in self._kind.seen_from(position):
            page, is_whole = other._held[index], index < position // PAGE
            self._hold(index, page if is_whole else self._kind.pool.copy_of(page, index * PAGE))

    def _missing(self, positions: range) -> list[int]:
        if self._kind.slides:  # a pass at a time, so that a long prompt needs no more
            positions = positions[:MAX_ROWS]
        pages = range(positions.start // PAGE, pages_for(positions.stop))
        return [index for index in pages if index not in self._held]

    def _hold(self, index: int, page: CachePage) -> None:
        page.rotations = self._kind.rotations(index)
        self._table[index] = page.address, address_of(page.rotations)
        self._held[index] = page


class States:
    """The recurrent layers' state before some positions. A row that is to leave its own behind
    writes the next one elsewhere, which costs no copy.

    A drafted row writes a short page, with no `Bulk`, that links to the page before it.
    """

    def __init__(self, layout: "Layout") -> None:
        (self._whole, self._short), self._zeros = layout.state_pools, layout.first_state
        self._held = dict[int, CachePage]()
        self._being_read = set[CachePage]()  # no longer held, but not free until the pass has run
        self._spare: dict[Pool, list[CachePage]] = {pool: [] for pool in layout.state_pools}

    def pages(self) -> Iterable[CachePage]:
        linked = {page for held in self._held.values() for page in held.chain()}
        return [*linked, *self._spare[self._whole], *self._spare[self._short]]

    def n_bytes_short(self, coming: Coming) -> int:
        return sum(pool.page_bytes * count for pool, count in self._missing(coming).items())

    def reserve(self, coming: Coming) -> None:
        start = coming.positions.start
        self._being_read.clear()
        self._held = {at: s for at, s in self._held.items() if at == start or at in coming.kept}
        for pool, count in self._missing(coming).items():
            self._spare[pool] += [pool.take(start) for _ in range(count)]

    def advance(self, position: int, coming: Coming) -> tuple[int, int]:
        """The addresses that the row at this position reads and writes."""
        pool, old = self._source(position, coming), self._held.get(position)
        if old and position not in coming.kept:
            self._being_read.add(self._held.pop(position))
        if pool:
            new = self._spare[pool].pop()
            new.link(old if pool is self._short else None)
        else:
            assert old
            *_, new = old.chain()
            new.n_changes += 1
        self._held[position + 1] = new
        return old.address if old else address_of(self._zeros), new.address

    def can_resume(self, position: int) -> bool:
        return position == 0 or position in self._held

    def rewind(self, position: int) -> None:
        self._held = {at: s for at, s in self._held.items() if at <= position}
        self._spare = {pool: [] for pool in self._spare}

    def page(self, index: int) -> CachePage | None:
        """The state where that page ends, if it is a whole one."""
        state = self._held.get((index + 1) * PAGE)
        return None if not state or state.previous else state

    def skip(self, indices: range, pages: dict[int, CachePage]) -> None:
        self._held[indices.stop * PAGE] = state = pages[indices[-1]]
        state.link(None)

    def fork(self, other: Self, position: int) -> None:
        for page in reversed([*other._held[position].chain()] if position else []):
            copy = (self._short if page.previous else self._whole).copy_of(page, position)
            copy.link(self._held.get(position))
            self._held[position] = copy

    def _source(self, position: int, coming: Coming) -> Pool | None:
        """Of the page that a row writes. With none, it overwrites the whole one that it reads."""
        if position and position in coming.drafted:
            return self._short
        if position == 0 or position in coming.kept:
            return self._whole
        # A snapshot may be among the pages that a short one links to.
        page, kept = self._held.get(position), map(self._held.get, coming.kept)
        is_needed = page and page.previous and not {*page.chain()}.isdisjoint(kept)
        return self._whole if is_needed else None

    def _missing(self, coming: Coming) -> dict[Pool, int]:
        positions = coming.positions
        starts = (at for at in {positions.start, *coming.kept} if at in positions)
        pools = [self._source(at, coming) for at in starts]
        return {pool: max(0, pools.count(pool) - len(spare)) for pool, spare in self._spare.items()}


def layers_by_kind(
    values: Iterable[Value], cache: CacheFormat, context_length: int
) -> dict[tuple[Heads, Rope], list[Cached]]:
    kinds: dict[tuple[Heads, Rope], list[Cached]] = {}
    for cached in (value for value in values if type(value) is Cached):
        layer = cached.config
        shape = layer.n_heads, layer.n_kv_heads, layer.head_dim
        heads = Heads(*shape, cache, context_length, layer.sliding_window)
        kinds.setdefault((heads, cached.rope), []).append(cached)
    return kinds


class Layout:
    """Where each layer of a model keeps what it remembers, and the pools that this comes from."""

    def __init__(self, values: Sequence[Value], cache: CacheFormat, context_length: int) -> None:
        kinds, self.places = layers_by_kind(values, cache, context_length), Places({}, {})
        self.cache_type = cache
        states = [value for value in values if isinstance(value, State)]
        n_floats = n_short = WIDTH if states else 0  # they start with a link
        for state in sorted(states, key=lambda state: isinstance(state, Bulk)):
            self.places.states[state] = n_floats
            n_floats += round_up(state.width, WIDTH)
            n_short = n_short if isinstance(state, Bulk) else n_floats
        for table, ((heads, _), layers) in enumerate(kinds.items()):
            for index, cached in enumerate(layers):
                start = index * heads.layer_bytes
                self.places.keys[cached] = Place(heads, table * heads.max_pages, start)
        self.kinds = [PageKind(heads, rope, len(layers)) for (heads, rope), layers in kinds.items()]
        self.max_pages, self.state_bytes = pages_for(context_length), 4 * n_floats
        self.hidden_width = next((each.width for each in values if isinstance(each, Hidden)), 0)
        self.pools = [kind.pool for kind in self.kinds]
        if states:  # a draft takes pages for a moment, so enough for that stay once used
            sizes = self.state_bytes, 4 * n_short
            self.state_pools = [Pool(size, FEW_ROWS) for size in sizes]
            self.pools.append(self.state_pools[0])
            self.first_state = allocate(self.state_bytes)

    def parts(self, position: int, since: int = 0) -> Iterator[Part]:
        """What a sequence needs to go on from a page's end, if it could from `since`."""
        if self.state_bytes:
            yield Part(position // PAGE - 1, len(self.kinds))
        for place, kind in enumerate(self.kinds):
            seen = kind.seen_from(position)
            for index in reversed(range(max(seen.start, since // PAGE), seen.stop)):
                yield Part(index, place)

    def most_bytes(self, n_positions: int) -> int:
        """That one sequence of this length can hold, drafts aside."""
        n_bytes = (1 + N_SNAPSHOTS) * self.state_bytes
        for kind in self.kinds:
            windows = (1 + N_SNAPSHOTS) * (pages_for(kind.window) + 1) + pages_for(MAX_ROWS)
            n_bytes += min(pages_for(n_positions), windows) * kind.pool.page_bytes
        return n_bytes

    def shared_bytes(self, n_positions: int) -> int:
        """Of the whole pages of a prefix, in the layers that keep them all."""
        kinds = [kind for kind in self.kinds if not kind.slides]
        return n_positions // PAGE * sum(kind.pool.page_bytes for kind in kinds)

    def bytes_read(self, position: int) -> int:
        """By the row at a position."""
        seen = (min(position, kind.window) * kind.pool.page_bytes // PAGE for kind in self.kinds)
        return self.state_bytes + sum(seen)


RowFields = tuple[int, int, int, int, int, int, int, int, int]  # as `Row` has them


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two sequences start with in common."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


class KVCache:
    """Going back may take it further than was asked, to a snapshot or to the start. The tokens
    between are then read again, with the same bits, and leave a snapshot where one was missed."""

    def __init__(self, layout: Layout) -> None:
        self.tokens: list[int] = []
        self.snapshots = deque[int](maxlen=N_SNAPSHOTS)
        self.marks = set[int]()  # further positions to keep, for `pages_at`
        # From this position on, a row has a vector: its input, if one is put here beforehand, and
        # after its pass its hidden state.
        self.vectors_from, self.vectors = NEVER, dict[int, np.ndarray]()
        self._vector_size = round_up(layout.hidden_width, WIDTH)
        n_bytes = max(1, len(layout.kinds)) * layout.max_pages * Page.dtype.itemsize
        tables = allocate(n_bytes).view(Page.dtype).reshape(-1, layout.max_pages)
        self._tables_address = address_of(tables)
        self._layout = layout
        self._states = States(layout) if layout.state_bytes else None
        self._memories: list[Pages | States] = list(map(Pages, layout.kinds, tables))
        self._memories += filter(None, [self._states])
        self._reserves_every = 1 if self._states else PAGE  # positions
        self._planes: dict[int, Tile] | None = None  # by their starts: tiles that have `places`

    @property
    def pages(self) -> list[CachePage]:
        return [page for memory in self._memories for page in memory.pages()]

    def snapshot(self, position: int) -> None:
        """Asks to be able to go back here, once it has come so far. The oldest request lapses."""
        if position in self.snapshots:
            self.snapshots.remove(position)
        if position > 0 and (position >= len(self.tokens) or self.resumable(position) == position):
            self.snapshots.append(position)

    def n_bytes_short(self, n_tokens: int, n_drafted: int = 0) -> int:
        if n_tokens == 1 and len(self.tokens) % self._reserves_every:
            return 0
        coming = self._coming(n_tokens, n_drafted)
        return sum(memory.n_bytes_short(coming) for memory in self._memories)

    def reserve(self, n_tokens: int, n_drafted: int = 0) -> Coming:
        """For so many more, of which the last `n_drafted` must be cheap to take back."""
        return self._reserve(self._coming(n_tokens, n_drafted))

    def _reserve(self, coming: Coming) -> Coming:
        for memory in self._memories:
            memory.reserve(coming)
        return coming

    def rows(
        self, tokens: Sequence[int], n_drafted: int = 0, goes_on: bool = False
    ) -> list[RowFields]:
        """Moves the states on, for a pass that appends these. If that fails, truncate.

        A draft loop `goes_on` by overwriting the last row's state, which must then be whole.
        """
        start = len(self.tokens)
        is_plain = start < self.vectors_from and type(tokens[-1]) is not PictureToken
        if len(tokens) == 1 and start % self._reserves_every and is_plain:
            return [self.row(tokens[0])]
        rows, states, coming = [], self._states, self._coming(len(tokens), n_drafted)
        coming = self._reserve(coming._replace(drafted=range(0)) if goes_on else coming)
        for position, token in zip(coming.positions, tokens, strict=True):
            old_state, new_state = states.advance(position, coming) if states else (0, 0)
            vector = self._vector_at(position) if position >= self.vectors_from else 0
            n_ahead = embedding = 0
            if type(token) is PictureToken and token.tile.layout is self._layout:
                embedding = address_of(token.tile.require_embeddings()[token.index])
                self._note_planes({position - token.index: token.tile})
                n_ahead, token = token.n_ahead, PADDING
            where = position, self._tables_address, old_state, new_state
            rows.append((token, *where, n_ahead, 0, embedding, vector))
        if self._planes is not None:
            self._turn(range(start // PAGE, pages_for(coming.positions.stop)), self._planes)
        return rows

    def _note_planes(self, tiles: dict[int, Tile]) -> None:
        for start, tile in tiles.items():
            if tile.places is not None and tile.layout is self._layout:
                self._planes, self._reserves_every = (self._planes or {}) | {start: tile}, 1

    def _turn(self, pages: range, planes: dict[int, Tile]) -> None:
        places = {i: rope_places(planes, np.arange(i * PAGE, (i + 1) * PAGE)) for i in pages}
        for memory in self._memories:
            if isinstance(memory, Pages):
                memory.turn(places)

    def row(self, token: int) -> RowFields:
        """As `rows`. Most have nothing to reserve, and a small model would notice asking."""
        position = len(self.tokens)
        is_plain = position < self.vectors_from and type(token) is not PictureToken
        if position % self._reserves_every and is_plain:
            return token, position, self._tables_address, 0, 0, 0, 0, 0, 0
        return self.rows([token])[0]

    def borrowing_row(self, token: int, vector: np.ndarray) -> RowFields:
        """At the next position, for a pass that only reads the keys before it."""
        self.reserve(1)  # a page has its positions' RoPE table
        return token, len(self.tokens), self._tables_address, 0, 0, -1, 0, 0, address_of(vector)

    def _vector_at(self, position: int) -> int:
        """Its address. The oldest lapses."""
        vectors = self.vectors
        if position not in vectors:
            vectors[position] = np.zeros(self._vector_size, np.float32)
        if (oldest := next(iter(vectors))) < len(self.tokens) - N_VECTORS:
            del vectors[oldest]
        return address_of(vectors[position])

    def resumable(self, n_positions: int) -> int:
        """The most of its first positions, up to so many, from which it could go on."""
        for position in sorted({n_positions, *self.snapshots}, reverse=True):
            if position <= n_positions and all(m.can_resume(position) for m in self._memories):
                return position
        return 0

    def truncate(self, n_positions: int) -> None:
        """Keeps so many positions at most."""
        n_kept = self.resumable(min(n_positions, len(self.tokens)))
        del self.tokens[n_kept:]
        if self._planes:
            self._planes = {at: tile for at, tile in self._planes.items() if at < n_kept}
        while self.vectors and next(reversed(self.vectors)) >= n_kept:
            self.vectors.popitem()
        for memory in self._memories:
            memory.rewind(n_kept)
        self.snapshots = deque([at for at in self.snapshots if at <= n_kept], N_SNAPSHOTS)
        self._snapshot_if_wanted(n_positions, self.snapshots)
        self.reserve(0)  # lets go of the states that drafts left behind

    def keep_start_of(self, tokens: list[int]) -> list[int]:
        """Keeps what it can of `tokens`, and returns the rest: always at least the last."""
        self.truncate(shared_length(self.tokens, tokens[:-1]))
        return tokens[len(self.tokens) :]

    def fork(self, other: "KVCache", n_positions: int) -> None:
        """Becomes what `other` would be if it were truncated. If that fails, it is empty."""
        self.truncate(0)
        n_kept = other.resumable(n_positions)
        try:
            for ours, theirs in zip(self._memories, other._memories, strict=True):
                ours.fork(theirs, n_kept)  # type: ignore[arg-type]
        except BaseException:
            self.truncate(0)
            raise
        self.tokens += other.tokens[:n_kept]
        self._note_planes({at: t for at, t in (other._planes or {}).items() if at < n_kept})
        self.vectors = {at: vector for at, vector in other.vectors.items() if at < n_kept}
        self._snapshot_if_wanted(n_positions, other.snapshots)

    def pages_at(self, position: int) -> dict[Part, CachePage]:
        """All that it takes to go on from a page's end that it has reached, or else nothing."""
        parts = [*self._layout.parts(position)]
        pages = {p: page for p in parts if (page := self._memories[p.kind].page(p.page))}
        return pages if len(pages) == len(parts) else {}

    def blank_page(self, part: Part) -> CachePage:
        """To fill for `skip_to`: the one that it has reserved there, or a new one."""
        is_unused = part.page >= pages_for(len(self.tokens))
        reserved = self._memories[part.kind].page(part.page) if is_unused else None
        return reserved or self._layout.pools[part.kind].take(part.page * PAGE)

    def skip_to(self, tokens: list[int], pages: dict[Part, CachePage]) -> None:
        """Goes on to the end of these tokens, given `Layout.parts`. If that fails, it is empty."""
        indices = range(len(self.tokens) // PAGE, len(tokens) // PAGE)
        try:
            for kind, memory in enumerate(self._memories):
                memory.skip(indices, {p.page: page for p, page in pages.items() if p.kind == kind})
            self.tokens[:] = tokens
            self._note_planes(tiles_in(tokens))
            self.reserve(0)
        except BaseException:
            self.truncate(0)
            raise

    def _snapshot_if_wanted(self, position: int, earlier: Sequence[int]) -> None:
        """After going back towards a position: if a snapshot there was missed, or was of use."""
        if len(self.tokens) < position or position in earlier:
            self.snapshot(position)

    def _coming(self, n_tokens: int, n_drafted: int) -> Coming:
        stop = len(self.tokens) + n_tokens
        drafted = range(stop - n_drafted, stop)
        kept = {*self.snapshots, *self.marks, *drafted}
        return Coming(range(len(self.tokens), stop), kept, drafted)
