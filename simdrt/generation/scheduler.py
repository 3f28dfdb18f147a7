"""The generation loop: each step is one pass, for all the sequences that can take part.

A pass has a row for each sequence that is decoding, and one for each token that its form has
forced. Its other rows read prompts, or, if there are none to read, check drafts. A sequence's
logits have the same bits in any company, so nothing that is decided here can change its output.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from time import perf_counter
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from simdrt.engine.engine import Engine, Feed
from simdrt.engine.kv_cache import KVCache
from simdrt.engine.pictures import end_of_pass
from simdrt.engine.shortlist import union
from simdrt.errors import OUT_OF_MEMORY, NotEnoughMemory, SimdrtError
from simdrt.generation.generation import Generation
from simdrt.generation.output import Piece
from simdrt.generation.prefix_cache import PrefixCache
from simdrt.generation.speculation import Decoding, Speculator
from simdrt.kernels.buffers import FEW_ROWS, MAX_ROWS, PASS_ROWS
from simdrt.kernels.rows import PAGE

if TYPE_CHECKING:
    from simdrt.engine.prompt_cache import PromptCache

# By this many rows arithmetic is the limit, and more would only slow each sequence down.
MAX_RUNNING = FEW_ROWS

# While others wait for their next token, a pass has this many rows at most: enough to read a
# prompt at nearly full speed, and a multiple of every tile's height.
MAX_MIXED_ROWS = 72

# A prompt with more than this left to read shares its passes with shorter ones that came later.
LONG_PROMPT = 4 * PASS_ROWS

# How long a step waits when every sequence is paused. A new one may arrive meanwhile.
PAUSE_SECONDS = 0.002

Result = TypeVar("Result")
# What to run, if anything, and what gives the result once that has ended.
Pending = tuple[Generation | None, Callable[[], Result]]


class Scheduler:
    """One thread at a time may use it. Schedulers of one model take turns, a pass each."""

    def __init__(
        self,
        engine: Engine,
        speculator: Speculator,
        n_kept: int = 0,
        on_disk: "PromptCache | None" = None,
    ) -> None:
        self._engine, self._speculator = engine, speculator
        self._prefix_cache = PrefixCache(engine, n_kept, on_disk)
        self._running, self._waiting = self._prefix_cache.running, deque[Generation]()
        self._updated: list[Generation] = []

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)

    def cancel(self, generation: Generation) -> None:
        """It may be added again."""
        if generation.paused_for:
            generation.paused_for.cancel()
        if generation in self._running:
            self._prefix_cache.retire(generation)
        elif generation in self._waiting:
            self._waiting.remove(generation)

    def free_kept_caches(self) -> None:
        self._prefix_cache.free_kept()

    def limit_memory(self, n_bytes: int) -> None:
        """Of the KV caches, where models share a budget."""
        self._prefix_cache.limit_memory(n_bytes)

    def stream(self, generation: Generation, cache: KVCache | None = None) -> Iterator[Piece]:
        """Runs it alone. A `cache` is used as far as it matches, and is left holding the text."""
        if cache and not generation.is_done:
            cache.keep_start_of(generation.tokens[: generation.first_wanted + 1])
            self._prefix_cache.adopt(generation, cache)
        else:
            self.add(generation)
        n_given = 0
        while self._running or self._waiting:
            self.step()
            yield from generation.pieces[n_given:]
            n_given = len(generation.pieces)
        if generation.error:
            raise generation.error

    def run_in_order(
        self, work: Iterable[Pending[Result]], max_ahead: float = math.inf
    ) -> Iterator[Result]:
        """Keeps the passes full. It takes work only as there is room, and keeps only the results.

        Results wait for those before them, so it takes at most `max_ahead` more than it has given.
        """
        running: dict[Generation, tuple[int, Callable[[], Result]]] = {}
        results: dict[int, Result] = {}
        untaken, n_taken, n_given = iter(work), 0, 0
        while True:
            has_room = len(running) < MAX_RUNNING and n_taken - n_given < max_ahead
            if n_given in results:
                yield results.pop(n_given)
                n_given += 1
            elif has_room and (pending := next(untaken, None)):
                generation, result = pending
                if generation:
                    running[generation] = n_taken, result
                    self.add(generation)
                else:
                    results[n_taken] = result()
                n_taken += 1
            elif running:
                for generation in self.step():
                    if generation.is_done:
                        place, result = running.pop(generation)
                        results[place] = result()
            else:
                return

    def step(self) -> list[Generation]:
        """Runs one pass, and returns the generations that have new pieces or have ended."""
        for generation in self._running:
            if generation.paused_for:
                self._resume()
                break
        if self._waiting:
            self._admit()
        start = perf_counter()
        try:
            if not self._decode_alone(start) and (feeds := self._plan()):
                self._run(feeds, start)
        except OUT_OF_MEMORY as error:
            self._take_pass_back(error)
        updated, self._updated = self._updated, []
        return updated

    def _resume(self) -> None:
        """Those whose masks or tiles are ready. It waits a little if all are paused."""
        paused = {each.paused_for: each for each in self._running if each.paused_for}
        if len(paused) == len(self._running):
            futures.wait(paused, PAUSE_SECONDS, futures.FIRST_COMPLETED)
        for generation in [each for work, each in paused.items() if work.done()]:
            try:
                generation.resume()
            except (SimdrtError, MemoryError) as error:
                self._fail(generation, error)
            if generation.is_done:
                self._prefix_cache.retire(generation)
                self._updated.append(generation)

    def _unpaused(self) -> list[Generation]:
        """One that is paused lends its place to a newer one, and takes it back when it resumes."""
        return [generation for generation in self._running if not generation.paused_for]

    def _take_pass_back(self, error: SimdrtError | MemoryError) -> None:
        """One sequence pays for it: the one that has failed, or else the newest."""
        for generation, cache in self._running.items():
            cache.truncate(min(len(cache.tokens), generation.first_wanted))
        for loser in [each for each in self._running if each.error] or [*self._running][-1:]:
            self._fail(loser, error)
            self._prefix_cache.retire(loser)
            self._updated.append(loser)

    def _fail(self, generation: Generation, error: SimdrtError | MemoryError) -> None:
        if isinstance(error, OUT_OF_MEMORY):
            self.free_kept_caches()
            error = _lack_of_memory(error)
        generation.fail(error.with_traceback(None))  # whose frames would hold on to pages

    def _decode_alone(self, start: float) -> bool:
        """The commonest pass, one row, without the planning that a small model would notice."""
        if len(self._running) != 1:
            return False
        [(generation, cache)] = self._running.items()
        position, tokens = len(cache.tokens), generation.tokens
        if position % PAGE == 0 or position + 1 < len(tokens) or not generation.n_chosen:
            return False
        if generation.matcher or position in cache.snapshots:
            return False
        if self._speculator.is_worth_drafting(generation):
            return False
        with self._engine.team.lock:
            is_typical = self._engine.has_all_plans
            logits = self._engine.step(cache, tokens[-1])
            if is_typical:
                self._speculator.learn(1, 1, perf_counter() - start)
            self._deliver(generation, cache, [logits], drafts=())
        generation.decode_seconds += perf_counter() - start
        return True

    def _admit(self) -> None:
        while len(self._unpaused()) < MAX_RUNNING and (generation := self._next_in_line()):
            try:
                if not generation.is_done and not self._prefix_cache.admit(generation):
                    return
            except (SimdrtError, MemoryError) as error:
                self._fail(generation, error)
            self._waiting.remove(generation)
            if generation.is_done:
                self._updated.append(generation)

    def _next_in_line(self) -> Generation | None:
        """In order of arrival, if the next pass could start on one more prompt."""
        unread = list(map(self._n_unread, self._unpaused()))
        awaited = {t.digest for g in self._running if g.paused_for for t in g.tiles.values()}
        # One with a picture that is being read will share that, and need not hold the others up.
        waiting = (
            g for g in self._waiting if awaited.isdisjoint(t.digest for t in g.tiles.values())
        )
        if sum(unread) < PASS_ROWS:
            return next(waiting, None)
        if (longest := max(unread)) > LONG_PROMPT and sum(unread) - longest < PASS_ROWS:
            return next((each for each in waiting if 2 * each.n_inputs < longest), None)
        return None

    def _n_unread(self, generation: Generation) -> int:
        return generation.n_inputs - len(self._running[generation].tokens)

    def _plan(self) -> dict[Generation, Feed]:
        feeds, readers = {}, []
        for generation in self._unpaused()[:MAX_RUNNING]:
            cache = self._running[generation]
            if generation.tiles and generation.waits_for_tile(len(cache.tokens), MAX_ROWS):
                continue
            if generation.n_inputs - len(cache.tokens) <= (FEW_ROWS if generation.n_chosen else 1):
                feeds[generation] = _feed(generation, cache, FEW_ROWS)
            else:
                readers.append(generation)
        if readers:
            self._add_prompts(feeds, readers)
        elif feeds:
            self._add_drafts(feeds)
        for generation, (cache, tokens, _, n_drafted) in list(feeds.items()):
            if generation in feeds and cache.n_bytes_short(len(tokens), n_drafted):
                self._find_pages(generation, feeds)
        return feeds

    def _add_prompts(self, feeds: dict[Generation, Feed], readers: list[Generation]) -> None:
        room = MAX_MIXED_ROWS - _n_rows(feeds) if feeds else PASS_ROWS
        for generation in readers:
            if room > 0:
                shares = generation is not readers[-1] and self._n_unread(generation) > LONG_PROMPT
                most = math.ceil(room / 2) if shares else room
                feed = _feed(generation, self._running[generation], most)
                if len(feed.tokens) + _n_rows(feeds) > MAX_ROWS:  # a tile that must be whole
                    if generation is not readers[0]:
                        return
                    feeds.clear()
                feeds[generation] = feed
                room -= len(feed.tokens)
                # Where its prompt ends, it may draft an opening quote, say.
                lookup = generation.drafter and generation.drafter.in_form
                if room > 0 and feed.n_wanted and not shares and lookup:
                    drafts = lookup.likely(generation.tokens)[: min(room, generation.n_left - 1)]
                    feeds[generation] = feed.with_drafts(drafts)
                    room -= len(drafts)

    def _add_drafts(self, feeds: dict[Generation, Feed]) -> None:
        caches: dict[Decoding, KVCache] = {each: feed.cache for each, feed in feeds.items()}
        all_drafts = self._speculator.drafts(caches, n_forced=_n_rows(feeds) - len(feeds))
        for (generation, feed), drafts in zip(feeds.items(), all_drafts, strict=True):
            if drafts:
                feeds[generation] = feed.with_drafts(drafts)

    def _find_pages(self, generation: Generation, feeds: dict[Generation, Feed]) -> None:
        """If they run out, drafts go first. Then the newest sequence waits, to be read again."""
        while feed := feeds.get(generation):
            try:
                if self._prefix_cache.grow(feed.cache, len(feed.tokens), feed.n_drafted):
                    return
            except (SimdrtError, MemoryError) as error:
                self._fail(generation, error)
                self._prefix_cache.retire(generation)
                self._updated.append(generation)
                del feeds[generation]
                return
            if drafting := [each for each in feeds if feeds[each].n_drafted]:
                loser = generation if feed.n_drafted else drafting[-1]
                cache, tokens, _, n_drafted = feeds[loser]
                cache.truncate(len(cache.tokens))  # frees the states that it reserved for them
                feeds[loser] = _feed(loser, cache, len(tokens) - n_drafted)
            else:
                self._waiting.appendleft(newest := self._prefix_cache.evict_newest())
                feeds.pop(newest, None)

    def _run(self, feeds: dict[Generation, Feed], start: float) -> None:
        had_started = [generation.n_chosen > 0 for generation in feeds]
        with self._engine.team.lock:  # until the logits have been read
            pass_start, is_typical = perf_counter(), self._engine.has_all_plans
            has_form = any(generation.matcher for generation in feeds)
            shortlist = functools.partial(_shortlist, feeds) if has_form else None
            rows = self._engine.run_pass(list(feeds.values()), shortlist)
            if is_typical and all(had_started) and (n_rows := _n_rows(feeds)) <= FEW_ROWS:
                self._speculator.learn(len(feeds), n_rows, perf_counter() - pass_start)
            for generation, feed in feeds.items():
                if feed.n_wanted:
                    self._deliver(generation, feed.cache, rows[: feed.n_wanted], feed.drafts)
                    rows = rows[feed.n_wanted :]
        seconds = perf_counter() - start
        for generation, is_decoding in zip(feeds, had_started, strict=True):
            if is_decoding:
                generation.decode_seconds += seconds
            else:
                generation.prefill_seconds += seconds
                if generation.n_chosen:
                    self._prefix_cache.save(generation)

    def _deliver(
        self, generation: Generation, cache: KVCache, rows: list[np.ndarray], drafts: Sequence[int]
    ) -> None:
        n_right = 0
        try:
            n_right = generation.advance(rows, drafts)
        except (SimdrtError, MemoryError) as error:
            self._fail(generation, error)
        if drafts:  # the wrong ones leave the cache
            cache.truncate(len(cache.tokens) - len(drafts) + n_right)
        if generation.is_done:
            self._prefix_cache.retire(generation)
        self._updated.append(generation)


def _feed(generation: Generation, cache: KVCache, most: int) -> Feed:
    start, stop = len(cache.tokens), min(len(cache.tokens) + most, generation.n_inputs)
    stop = end_of_pass(generation.tokens, start, stop) if generation.tiles else stop
    return Feed(cache, generation.tokens[start:stop], max(0, stop - generation.first_wanted))


def _lack_of_memory(error: Exception) -> NotEnoughMemory:
    return NotEnoughMemory(str(error) if isinstance(error, SimdrtError) else "not enough memory")


def _n_rows(feeds: dict[Generation, Feed]) -> int:
    return sum(len(feed.tokens) for feed in feeds.values())


def _shortlist(feeds: dict[Generation, Feed]) -> np.ndarray | None:
    """The tokens that any of the sequences may choose."""
    masks = []
    for generation, feed in feeds.items():
        try:
            masks += [generation.shortlist(feed.drafts)] if feed.n_wanted else []
        except MemoryError as error:  # its form may be left in the middle of a draft
            generation.fail(_lack_of_memory(error))
            raise
    return union(masks)
