"""The prefix cache: which sequences have KV pages, what they share, and their memory budget."""

import contextlib
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from simdrt.engine.engine import Engine
from simdrt.engine.kv_cache import NEVER, KVCache, shared_length
from simdrt.errors import OUT_OF_MEMORY
from simdrt.generation.generation import Generation
from simdrt.kernels.rows import PAGE
from simdrt.system import memory

if TYPE_CHECKING:
    from simdrt.engine.prompt_cache import PromptCache

MEMORY_SHARE = 0.5  # of what is available when a second sequence first needs some
MIN_SHARED = 4  # copying a page costs about as much as reading a token or two
MIN_AWAITED = 16  # shared tokens that are worth waiting a pass for

# A chat's next turn may spell the end of this one's prompt otherwise, so a snapshot comes earlier.
SNAPSHOT_MARGIN = 16


class PrefixCache:
    """A sequence that runs alone may pass the budget, since waiting would free nothing.

    Sharing shows in the time to a first token, so only sequences with the same salt share or wait.
    """

    def __init__(self, engine: Engine, n_kept: int, on_disk: "PromptCache | None") -> None:
        """The caches of the last `n_kept` finished sequences stay, for later ones to share."""
        self._engine, self._n_kept, self._on_disk = engine, n_kept, on_disk
        self._unsaved = set[Generation]()  # that are running, and whose prompts will go to disk
        self.running: dict[Generation, KVCache] = {}  # the oldest first
        self._kept: dict[KVCache, object] = {}  # with their salts, the least recently used first

    @functools.cached_property
    def max_bytes(self) -> int:
        return int(MEMORY_SHARE * memory.available_memory())

    def limit_memory(self, n_bytes: int) -> None:
        """Kept caches go now, and running ones wait as they next need a page."""
        self.max_bytes = n_bytes
        while self._kept and _n_bytes(self._caches()) > n_bytes:
            del self._kept[next(iter(self._kept))]

    def admit(self, generation: Generation) -> bool:
        """Gives it a cache with room for its tokens, unless it should wait."""
        start = generation.tokens[: generation.first_wanted]  # the rest are read for their logits
        if (cache := self._cache_like(start, _salt(generation))) is None:
            return False
        if has_room := self.grow(cache, generation.n_inputs - len(cache.tokens)):
            self.adopt(generation, cache)
        return has_room

    def adopt(self, generation: Generation, cache: KVCache) -> None:
        if self._on_disk and (options := generation.options).cache_prompt:
            start = generation.tokens[: generation.first_wanted]
            self._on_disk.restore(cache, start, options.cache_salt)
            if not generation.prefill_seconds:  # one that was evicted has no memory to spare
                self._on_disk.mark(cache, len(generation.prompt_ids))
            self._unsaved.add(generation)
        self.running[generation] = cache
        draft = generation.drafter and generation.drafter.model
        n_hidden = draft.source.n_hidden if draft else 0
        cache.vectors_from = len(generation.tokens) - n_hidden if n_hidden else NEVER
        if (end := len(generation.prompt_ids) - SNAPSHOT_MARGIN) >= len(cache.tokens) + MIN_AWAITED:
            cache.snapshot(end)
        if not generation.n_chosen:
            generation.n_reused = min(len(cache.tokens), len(generation.prompt_ids))

    def grow(self, cache: KVCache, n_tokens: int, n_drafted: int = 0) -> bool:
        """Reserves pages, dropping kept caches but not for drafts. False if there is no room."""
        while True:
            others = [each for each in self._caches() if each is not cache]
            n_new = cache.n_bytes_short(n_tokens, n_drafted)
            if not others or _n_bytes([cache, *others]) + n_new <= self.max_bytes:
                try:
                    with self._engine.team.lock:
                        cache.reserve(n_tokens, n_drafted)
                    return True
                except OUT_OF_MEMORY:  # another program has taken what the budget counted on
                    if not others and not n_drafted:
                        raise
            if n_drafted or not self._kept:
                return False
            del self._kept[next(iter(self._kept))]

    def save(self, generation: Generation) -> None:
        """To disk, once: when it has its first token, or leaves without."""
        if self._on_disk and generation in self._unsaved:
            self._unsaved.remove(generation)
            cache, n_prompt = self.running[generation], len(generation.prompt_ids)
            if not generation.error:
                self._on_disk.save(cache, n_prompt, generation.options.cache_salt)

    def retire(self, generation: Generation) -> None:
        """Its cache may be kept."""
        self.save(generation)
        cache = self.running.pop(generation)
        is_sharable = generation.options.cache_prompt and not generation.error
        if is_sharable and len(cache.tokens) >= MIN_SHARED:
            self._kept[cache] = _salt(generation)
        if len(self._kept) > self._n_kept:
            del self._kept[next(iter(self._kept))]

    def free_kept(self) -> None:
        self._kept.clear()

    def evict_newest(self) -> Generation:
        generation, cache = self.running.popitem()
        self._unsaved.discard(generation)
        cache.truncate(0)
        if generation.drafter and generation.drafter.model:
            generation.drafter.model.free_pages()
        return generation

    def _matches(self, start: list[int], salt: object) -> dict[KVCache, int]:
        """The caches that it may share, each with the count of tokens in common."""
        caches = [cache for other, cache in self.running.items() if _salt(other) == salt]
        caches += [cache for cache, its_salt in self._kept.items() if its_salt == salt]
        return {cache: shared_length(start, cache.tokens) for cache in caches}

    def _should_wait(self, start: list[int], matches: dict[KVCache, int], n_ready: int) -> bool:
        n_shared = 0  # with running ones
        for other, cache in self.running.items():
            if (n_common := matches.get(cache, -1)) == len(cache.tokens) and not other.paused_for:
                n_common = shared_length(start, other.tokens)
                if n_common >= max(n_ready + MIN_AWAITED, len(cache.tokens) + 1):
                    cache.snapshot(n_common)
                    return True  # it is still reading their common prefix
            n_shared = max(n_shared, min(n_ready, n_common))
        layout = self._engine.layout
        n_new = layout.most_bytes(len(start) + 1) - layout.shared_bytes(n_shared)
        # A page to spare for each that is running, or this one would soon be sent back to wait.
        n_spare = len(self.running) * layout.shared_bytes(PAGE)
        return _n_bytes(self.running.values()) + n_new + n_spare > self.max_bytes

    def _cache_like(self, start: list[int], salt: object) -> KVCache | None:
        """A new cache, with as much of `start` as any other can give; or None if it should wait."""
        matches = self._matches(start, salt)
        offers = [(cache.resumable(n), n, cache) for cache, n in matches.items()]
        n_ready, n_shared, donor = max(offers, key=lambda offer: offer[:2], default=(0, 0, None))
        if self.running and self._should_wait(start, matches, n_ready):
            return None
        cache = self._engine.new_cache()
        if donor and n_shared >= MIN_SHARED:
            with self._engine.team.lock, contextlib.suppress(*OUT_OF_MEMORY):
                cache.fork(donor, n_shared)
            if donor in self._kept:  # it has been useful, so it goes last
                self._kept[donor] = self._kept.pop(donor)
        return cache

    def _caches(self) -> list[KVCache]:
        return [*self.running.values(), *self._kept]


def _salt(generation: Generation) -> object:
    """Without `cache_prompt`, it equals no other's."""
    return generation.options.cache_salt if generation.options.cache_prompt else generation


def _n_bytes(caches: Iterable[KVCache]) -> int:
    return sum(page.memory.nbytes for page in {page for cache in caches for page in cache.pages})
