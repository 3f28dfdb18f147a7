"""The tokens that a model's makers ban or favour, as `transformers` applies them."""

from collections import defaultdict
from collections.abc import Sequence, Set

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from simdrt.generation.options import MAX_FACTOR

BAN = -MAX_FACTOR  # not -inf, so that a form that allows nothing else can go on


class TokenRules:
    """The arguments are named as in generation_config.json. It keeps no sequence's state."""

    def __init__(
        self,
        end_ids: Set[int],
        suppress_tokens: Sequence[int] = (),
        begin_suppress_tokens: Sequence[int] = (),
        bad_words_ids: Sequence[Sequence[int]] = (),
        sequence_bias: Sequence[tuple[Sequence[int], float]] = (),
        no_repeat_ngram_size: int = 0,
        min_length: int = 0,
        min_new_tokens: int = 0,
    ) -> None:
        self._end_ids, self._first_bans = [*end_ids], [*begin_suppress_tokens]
        self._ngram_size, self._min_new_tokens = no_repeat_ngram_size, min_new_tokens
        self._min_length = 0 if min_new_tokens else min_length
        words = [word for word in bad_words_ids if len(word) > 1 or word[0] not in end_ids]
        words += [[token] for token in suppress_tokens]
        biases = defaultdict[tuple[int, ...], dict[int, float]](dict)  # by the tokens before
        for (*before, token), bias in [*sequence_bias, *((word, BAN) for word in words)]:
            biases[tuple(before)][token] = min(max(bias, BAN), -BAN)
        self._biases = {
            before: (np.array([*each]), np.array([*each.values()], np.float32))
            for before, each in biases.items()
        }
        self._lengths = sorted({*map(len, biases)})

    def apply(self, logits: np.ndarray, history: Sequence[int], n_prompt: int) -> None:
        n_tokens = len(history)
        for length in self._lengths:
            if length <= n_tokens and (found := self._biases.get((*history[n_tokens - length :],))):
                ids, biases = found
                is_known = ids < len(logits)  # a draft model may have fewer
                logits[ids[is_known]] += biases[is_known]
        bans = self._repeats(history) + (self._first_bans if n_tokens == n_prompt else [])
        if n_tokens < max(self._min_length, n_prompt + self._min_new_tokens):
            bans += self._end_ids
        logits[[token for token in bans if token < len(logits)]] += BAN

    def _repeats(self, history: Sequence[int]) -> list[int]:
        """The tokens that would complete an n-gram which the text already has."""
        if not 0 < self._ngram_size <= len(history):
            return []
        ngrams = sliding_window_view(np.array(history), self._ngram_size)
        return ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1].tolist()
