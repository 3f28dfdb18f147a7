"""Which sequences have KV pages: sharing their prefixes, and staying within a budget."""

import functools
from collections import deque
from collections.abc import Iterator

from simdrt.generation.generation import Generation
from simdrt.runtime import system
from simdrt.transformer.engine import Engine
from simdrt.transformer.kv_cache import KVCache, pages_for, shared_length

MEMORY_SHARE = 0.5  # of what is available when a second sequence first needs some
MIN_SHARED = 4  # copying a page costs about as much as reading a token or two
MIN_AWAITED = 16  # shared tokens that are worth waiting a pass for


class Residents:
    def __init__(self, engine: Engine, n_kept: int) -> None:
        """The caches of the last `n_kept` finished sequences stay, for later ones to share."""
        self._engine = engine
        self.running: dict[Generation, KVCache] = {}  # the oldest first
        self._kept: deque[KVCache] = deque(maxlen=n_kept)

    @functools.cached_property
    def max_pages(self) -> int:
        return int(MEMORY_SHARE * system.available_memory()) // self._engine.pool.page_bytes

    def admit(self, generation: Generation) -> bool:
        """Gives it a cache with room for its tokens, unless it should wait."""
        start = generation.tokens[:-1]  # the last is always read, for its logits
        matches = ((shared_length(start, cache.tokens), cache) for cache in self._caches())
        n_shared, donor = max(matches, key=lambda match: match[0], default=(0, None))
        if any(
            shared_length(start, other.tokens) >= n_shared + MIN_AWAITED for other in self.running
        ):
            return False  # another is still reading their common prefix
        cache = self._engine.new_cache()
        if donor and n_shared >= MIN_SHARED:
            with self._engine.team.lock:
                cache.start_like(donor, n_shared)
            if donor in self._kept:  # it has been useful, so it goes last
                self._kept.remove(donor)
                self._kept.append(donor)
        # A page to spare for each that is running, or this one would soon be sent back to wait.
        if not self.grow(cache, len(generation.tokens), n_spare=len(self.running)):
            return False
        self.running[generation] = cache
        if not generation.n_chosen:
            generation.n_reused = len(cache.tokens)
        return True

    def grow(self, cache: KVCache, n_positions: int, n_spare: int = 0) -> bool:
        """Reserves pages if the budget has them, dropping kept caches as it must.

        A sequence that runs alone may pass the budget, since waiting would free nothing.
        """
        n_new = pages_for(n_positions) - len(cache.pages) + n_spare
        while any(other is not cache for other in self._caches()):
            n_used = len({id(page) for each in (cache, *self._caches()) for page in each.pages})
            if n_used + n_new <= self.max_pages:
                break
            if not self._kept:
                return False
            self._kept.popleft()
        with self._engine.team.lock:
            cache.reserve(n_positions)
        return True

    def retire(self, generation: Generation) -> None:
        cache = self.running.pop(generation)
        if len(cache.tokens) >= MIN_SHARED and not generation.error:
            self._kept.append(cache)

    def _caches(self) -> Iterator[KVCache]:
        yield from self.running.values()
        yield from self._kept
