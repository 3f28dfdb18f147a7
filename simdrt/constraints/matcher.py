"""Follows one sequence through a grammar, and says which tokens may come next."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence, Set
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from simdrt.constraints.trial import LIMITS
from simdrt.errors import SimdrtError, is_lack_of_memory
from simdrt.system.interrupts import deferred_interrupts
from simdrt.tokenizer.base import Tokenizer

_this_thread = threading.local()


@contextlib.contextmanager
def _deferred_failures() -> Iterator[None]:
    """llguidance panics if a `Speller` raises. So Ctrl-C and a lack of memory wait until after."""
    _this_thread.lacked_memory = False
    with deferred_interrupts():
        try:
            yield
        finally:
            if _this_thread.lacked_memory:
                raise MemoryError


class Speller:
    """A tokenizer, as llguidance's `TokenizerWrapper` reads one."""

    def __init__(self, tokenizer: Tokenizer, size: int, markers: Set[int], eos_id: int) -> None:
        self._tokenizer, self.eos_token_id, self.bos_token_id = tokenizer, eos_id, None
        pieces = [*map(tokenizer._piece, range(tokenizer.vocab_size))]
        pieces += [b""] * (size - len(pieces))
        self._texts = [b"" if token in markers else piece for token, piece in enumerate(pieces)]
        self._byte_ids = {text[0]: t for t, text in enumerate(self._texts) if len(text) == 1}
        self.special_token_ids = [token for token, text in enumerate(self._texts) if not text]
        self.tokens = [text or b"<%d>" % token for token, text in enumerate(self._texts)]

    def __call__(self, text: str) -> list[int]:
        """Byte by byte where the tokenizer fails, normalises the text, or makes a marker of it."""
        exact = text.encode()
        try:
            ids = self._tokenizer._encode_continuation(text)
            if b"".join(self._texts[token] for token in ids) == exact:
                return ids
        except (MemoryError, SimdrtError) as error:
            if is_lack_of_memory(error):
                _this_thread.lacked_memory = True
        return [self._byte_ids[byte] for byte in takewhile(self._byte_ids.__contains__, exact)]


class TokenTrie:
    """A model's tokens, ready for matching. Control tokens and `markers` are never text."""

    @_deferred_failures()
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_ids: Set[int], markers: Set[int]
    ) -> None:
        self.vocab_size = vocab_size
        # llguidance needs an end token. One past the vocabulary is never chosen.
        self.end_ids = sorted(end for end in end_ids if 0 <= end < vocab_size) or [vocab_size]
        size, hidden = max(vocab_size, self.end_ids[0] + 1), {*markers, *tokenizer._control_ids}
        speller = Speller(tokenizer, size, hidden.union(end_ids), self.end_ids[0])
        self.inner = LLTokenizer(TokenizerWrapper(speller), eos_token=self.end_ids)


class Matcher:
    def __init__(self, trie: TokenTrie, grammar: str) -> None:
        self._trie, self._inner = trie, LLMatcher(trie.inner, grammar, log_level=0, limits=LIMITS)
        if self._inner.is_error():
            raise ValueError(f"the form cannot be used: {self._problem()}")
        self._masks: list[np.ndarray] = []  # for now, and for after each draft token

    @property
    def is_complete(self) -> bool:
        """Whether nothing can follow."""
        return self._inner.is_stopped()

    def add(self, tokens: list[int]) -> None:
        self._inner.consume_tokens(tokens)
        del self._masks[: len(tokens)]
        self._check()

    @_deferred_failures()
    def add_forced(self, most: int) -> list[int]:
        """The tokens that must come next, less any that could merge with what follows them."""
        if forced := [] if self.is_complete else self._inner.compute_ff_tokens()[:most]:
            self.add(forced)
        self._check()
        return forced

    def likely(self) -> list[int]:
        """The usual spelling of the rest of the forced text, such as a string's opening quote."""
        text = self._inner.compute_ff_bytes()
        return self.tokens_for(text) if text else []

    @_deferred_failures()
    def tokens_for(self, text: bytes) -> list[int]:
        return self.fitting(self._trie.inner.tokenize_bytes(text))

    def spelling(self, tokens: list[int]) -> bytes:
        return self._trie.inner.decode_bytes(tokens)

    def fitting(self, drafts: Sequence[int]) -> list[int]:
        """As many of them as the grammar allows."""
        drafts = list(takewhile(lambda token: token not in self._trie.end_ids, drafts))
        return drafts[: self._inner.validate_tokens(drafts)]

    @_deferred_failures()
    def look_ahead(self, drafts: Sequence[int]) -> np.ndarray:
        """Computes the masks for a pass, and gives their union. `fitting` must allow the drafts."""
        self._masks = [self._mask()]
        for draft in drafts:
            self._inner.consume_token(draft)
            self._masks.append(self._mask())
        if drafts:
            self._inner.rollback(len(drafts))
        return functools.reduce(np.bitwise_or, self._masks)

    def restrict(self, logits: np.ndarray) -> None:
        """Whatever the other tokens' logits were, even if they were never computed."""
        self._check()
        allowed = np.unpackbits(self._masks[0], count=len(logits), bitorder="little").view(bool)
        if (n_allowed := np.count_nonzero(allowed)) > len(logits) // 2:
            logits[np.flatnonzero(~allowed)] = -np.inf
        elif n_allowed:
            kept = logits[ids := np.flatnonzero(allowed)]
            logits.fill(-np.inf)
            logits[ids] = kept
        else:
            raise SimdrtError("the model has no token that the form allows here")

    def _mask(self) -> np.ndarray:
        """A bit for each of the model's tokens, lowest first, in whole words."""
        bits = np.frombuffer(self._inner.compute_bitmask(), np.uint8)
        return bits[: -(-self._trie.vocab_size // 16) * 2]

    def _check(self) -> None:
        if self._inner.is_error():
            raise SimdrtError(f"the form cannot be followed any further: {self._problem()}")

    def _problem(self) -> str:
        return self._inner.get_error().partition("\n")[0]
