"""The generation loop."""

from collections.abc import Iterator, Set
from time import perf_counter

import numpy as np

from simdrt.generation.options import Options
from simdrt.generation.results import Completion, FinishReason, Piece, TokenLogprob
from simdrt.generation.sampler import Sampler, log_softmax
from simdrt.generation.stop_text import StopText
from simdrt.tokenizer.base import StreamDecoder, Tokenizer
from simdrt.transformer.engine import Engine
from simdrt.transformer.kv_cache import KVCache


class Generation:
    """One continuation: tokens, then pieces of text, then the whole, each built on the last."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        end_ids: Set[int],
        prompt_ids: list[int],
        options: Options,
        cache: KVCache | None = None,
    ) -> None:
        """A `cache` is reused as far as it matches the prompt, and is left holding the text."""
        self._cache = cache
        self._engine, self._tokenizer = engine, tokenizer
        self.prompt_ids, self._options = prompt_ids, options
        self._end_ids = frozenset() if options.ignore_eos else end_ids
        self._sampler = Sampler(options, engine.config.vocab_size, engine.target)
        self.finish_reason: FinishReason = "length"
        self._n_passes, self._prefill_seconds, self._decode_seconds = 0, 0.0, 0.0

    def tokens(self) -> Iterator[tuple[int, TokenLogprob | None]]:
        engine, options, cache = (
            self._engine,
            self._options,
            self._cache or self._engine.new_cache(),
        )
        token, unread = None, cache.keep_start_of(self.prompt_ids)
        try:
            for _ in range(options.token_limit(len(self.prompt_ids), engine.config.context_length)):
                with engine.team.lock:
                    start = perf_counter()
                    logits = (
                        engine.feed(cache, unread) if token is None else engine.step(cache, token)
                    )
                    logprobs = None if options.logprobs is None else log_softmax(logits)
                    token = self._sampler.choose(logits, cache.tokens)
                self._count_pass(perf_counter() - start)
                if token in self._end_ids:
                    self.finish_reason = "stop"
                    return
                yield (
                    token,
                    None if logprobs is None else _describe(token, logprobs, options.logprobs or 0),
                )
        finally:
            if self._cache is None:
                cache.truncate(0)  # its pages go back to the pool

    def pieces(self) -> Iterator[Piece]:
        decoder = StreamDecoder(self._tokenizer, after=self.prompt_ids)
        stop = StopText(self._options.stop)
        for token, logprob in self.tokens():
            yield Piece(stop.add(decoder.add(token)), token, logprob)
            if stop.found:
                break
        rest = "" if stop.found else stop.add(decoder.flush()) + stop.flush()
        self.finish_reason = "stop" if stop.found else self.finish_reason
        yield Piece(rest, None, finish_reason=self.finish_reason)

    def completion(self, pieces: list[Piece]) -> Completion:
        """The whole result, from all that `pieces` gave."""
        return Completion(
            text="".join(piece.text for piece in pieces),
            token_ids=[piece.token_id for piece in pieces if piece.token_id is not None],
            prompt_ids=self.prompt_ids,
            finish_reason=self.finish_reason,
            seed=self._options.seed,
            logprobs=None
            if self._options.logprobs is None
            else [p.logprob for p in pieces if p.logprob],
            prefill_tps=len(self.prompt_ids) / self._prefill_seconds if self._n_passes else 0.0,
            decode_tps=(self._n_passes - 1) / self._decode_seconds if self._n_passes > 1 else 0.0,
        )

    def _count_pass(self, seconds: float) -> None:
        if self._n_passes:
            self._decode_seconds += seconds
        else:
            self._prefill_seconds = seconds
        self._n_passes += 1


def _describe(token: int, logprobs: np.ndarray, n_top: int) -> TokenLogprob:
    n_top = min(n_top, len(logprobs))
    contenders = (
        np.flatnonzero(logprobs >= np.partition(logprobs, -n_top)[-n_top])
        if n_top
        else np.arange(0)
    )
    top = contenders[np.argsort(-logprobs[contenders], kind="stable")[:n_top]]
    return TokenLogprob(
        token_id=token,
        logprob=float(logprobs[token]),
        top=dict(zip(top.tolist(), logprobs[top].tolist(), strict=True)),
    )
