"""One sequence and its KV cache, for callers who run the loop themselves."""

from collections.abc import Iterable

import numpy as np

from simdrt.checks import integer
from simdrt.generation.sampler import finite
from simdrt.tokenizer.base import checked_ids
from simdrt.transformer.config import Config
from simdrt.transformer.engine import Engine


class Session:
    """Get one from `model.session()`. Sessions of one model are independent."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._cache = engine, engine.new_cache()

    @property
    def token_ids(self) -> list[int]:
        """All that has been fed and kept."""
        return list(self._cache.tokens)

    def feed(self, token_ids: Iterable[int]) -> np.ndarray:
        """Appends tokens, and returns the float32 logits that follow the last one."""
        with self._engine.team.lock:
            n_before = len(self._cache.tokens)
            ids = fitting_ids(token_ids, self._engine.config, n_before)
            try:
                return finite(self._engine.feed(self._cache, ids).copy())
            except BaseException:  # Ctrl-C too: a feed happens whole or not at all
                self._cache.truncate(n_before)
                raise

    def truncate(self, n_tokens: int) -> None:
        """Keeps the first `n_tokens` positions only."""
        with self._engine.team.lock:
            self._cache.truncate(integer("n_tokens", n_tokens, 0, len(self._cache.tokens)))


def fitting_ids(token_ids: Iterable[int], config: Config, n_before: int = 0) -> list[int]:
    """Checks that there are ids, that the model has them, and that they fit its context."""
    ids = checked_ids(token_ids, config.vocab_size)
    if not ids:
        raise ValueError("expected at least one token")
    if (n_tokens := n_before + len(ids)) > config.context_length:
        raise ValueError(
            f"the text has {n_tokens} tokens, and the context holds {config.context_length}"
        )
    return ids
