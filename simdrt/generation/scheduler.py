"""The generation loop: each step is one pass, for all the sequences that can take part.

A pass has a row for each sequence that is decoding. Its other rows read prompts, or, if there are
none to read, check guesses. A sequence's logits have the same bits in any company, so nothing that
is decided here can change its output.
"""

from collections import deque
from collections.abc import Iterator
from time import perf_counter

from simdrt.errors import SimdrtError
from simdrt.generation.generation import Generation
from simdrt.generation.residents import Residents
from simdrt.generation.results import Piece
from simdrt.generation.speculation import Speculator
from simdrt.kernels.batch import PAGE
from simdrt.kernels.launch import FEW_ROWS
from simdrt.transformer.engine import MAX_ROWS, Engine, Feed
from simdrt.transformer.kv_cache import KVCache

# By this many rows arithmetic is the limit, and more would only slow each sequence down.
MAX_RUNNING = FEW_ROWS

# While others wait for their next token, a pass has this many rows at most: enough to read a
# prompt at nearly full speed, and a multiple of every tile's height.
MAX_MIXED_ROWS = 72


class Scheduler:
    """One thread at a time may use it. Schedulers of one model take turns, a pass each."""

    def __init__(self, engine: Engine, speculator: Speculator, n_kept: int = 0) -> None:
        self._engine, self._speculator = engine, speculator
        self._residents = Residents(engine, n_kept)
        self._running, self._waiting = self._residents.running, deque[Generation]()
        self._news: list[Generation] = []

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)

    def cancel(self, generation: Generation) -> None:
        if generation in self._running:
            self._residents.retire(generation)
        elif generation in self._waiting:
            self._waiting.remove(generation)

    def stream(self, generation: Generation, cache: KVCache | None = None) -> Iterator[Piece]:
        """Runs it alone. A `cache` is used as far as it matches, and is left holding the text."""
        if cache and not generation.is_done:
            cache.keep_start_of(generation.tokens)
            self._running[generation], generation.n_reused = cache, len(cache.tokens)
        else:
            self.add(generation)
        n_given = 0
        while len(self) or n_given < len(generation.pieces):
            self.step()
            yield from generation.pieces[n_given:]
            n_given = len(generation.pieces)
        if generation.error:
            raise generation.error

    def step(self) -> list[Generation]:
        """Runs one pass, and returns the generations that have new pieces or have ended."""
        self._news = []
        if self._waiting:
            self._admit()
        start = perf_counter()
        if feeds := self._plan():
            self._run(feeds, start)
        return self._news

    def _admit(self) -> None:
        """In order of arrival, while the next pass could start on one more prompt."""
        while self._waiting and len(self._running) < MAX_RUNNING and self._n_unread() < MAX_ROWS:
            generation = self._waiting[0]
            try:
                if not generation.is_done and not self._residents.admit(generation):
                    return
            except SimdrtError as error:
                generation.fail(error)
            if self._waiting.popleft().is_done:
                self._news.append(generation)

    def _n_unread(self) -> int:
        return sum(len(each.tokens) - len(cache.tokens) for each, cache in self._running.items())

    def _plan(self) -> dict[Generation, Feed]:
        feeds, readers = {}, []
        for generation, cache in self._running.items():
            if len(cache.tokens) + 1 == len(generation.tokens):
                feeds[generation] = Feed(cache, generation.tokens[-1:], 1)
            else:
                readers.append(generation)
        if readers:
            self._add_prompts(feeds, readers)
        elif feeds:
            self._add_guesses(feeds)
        for generation, (cache, tokens, _) in list(feeds.items()):
            if (n_positions := len(cache.tokens) + len(tokens)) > len(cache.pages) * PAGE:
                self._find_pages(generation, n_positions, feeds)
        return feeds

    def _add_prompts(self, feeds: dict[Generation, Feed], readers: list[Generation]) -> None:
        room = MAX_MIXED_ROWS - len(feeds) if feeds else MAX_ROWS
        for generation in readers:
            cache = self._running[generation]
            if chunk := generation.tokens[len(cache.tokens) : len(cache.tokens) + room]:
                is_whole = len(cache.tokens) + len(chunk) == len(generation.tokens)
                feeds[generation] = Feed(cache, chunk, n_wanted=int(is_whole))
                room -= len(chunk)

    def _add_guesses(self, feeds: dict[Generation, Feed]) -> None:
        generations = list(feeds)
        for generation, count in zip(generations, self._speculator.allot(generations), strict=True):
            if count and generation.guesser:
                cache, last, _ = feeds[generation]
                guesses = generation.guesser.guess(count, generation.tokens, generation.sampler)
                feeds[generation] = Feed(cache, [*last, *guesses], 1 + len(guesses))

    def _find_pages(
        self, generation: Generation, n_positions: int, feeds: dict[Generation, Feed]
    ) -> None:
        """If they run out, the newest sequence gives up its own, and reads its text again later."""
        try:
            while generation in self._running:
                if self._residents.grow(self._running[generation], n_positions):
                    return
                newest = self._running.popitem()[0]
                feeds.pop(newest, None)
                self._waiting.appendleft(newest)
        except SimdrtError as error:
            generation.fail(error)
            del feeds[generation], self._running[generation]
            self._news.append(generation)

    def _run(self, feeds: dict[Generation, Feed], start: float) -> None:
        is_decoding = {generation: generation.n_chosen > 0 for generation in feeds}
        with self._engine.team.lock:
            pass_start = perf_counter()
            rows, n_used = self._engine.run_pass(list(feeds.values())), 0
            if sum(len(feed.tokens) for feed in feeds.values()) == len(rows) <= FEW_ROWS:
                self._speculator.learn(len(rows), perf_counter() - pass_start)
            for generation, (cache, tokens, n_wanted) in feeds.items():
                if n_wanted:
                    guesses = list(tokens[len(tokens) - n_wanted + 1 :])
                    try:
                        generation.advance(rows[n_used : n_used + n_wanted], guesses)
                    except SimdrtError as error:
                        generation.fail(error)
                    if guesses:
                        cache.truncate(min(len(cache.tokens), len(generation.tokens) - 1))
                    if generation.is_done:
                        self._residents.retire(generation)
                    self._news.append(generation)
                    n_used += n_wanted
        seconds = perf_counter() - start
        for generation, was_decoding in is_decoding.items():
            if was_decoding:
                generation.decode_seconds += seconds
            else:
                generation.prefill_seconds += seconds
