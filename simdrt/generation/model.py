"""A loaded model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

import numpy as np

from simdrt.generation.loop import Generation
from simdrt.generation.options import DEFAULT_TEMPERATURE, DEFAULT_TOP_P, Options
from simdrt.generation.results import Completion, Piece, Score
from simdrt.generation.sampler import finite, log_softmax
from simdrt.generation.session import Session, fitting_ids
from simdrt.runtime import system
from simdrt.tokenizer.base import Tokenizer
from simdrt.transformer.config import Config
from simdrt.transformer.engine import MAX_ROWS, Engine

Prompt = str | Sequence[int] | np.ndarray

# Real text has about 4 characters a token. A longer text than this allows is refused unread.
MAX_CHARACTERS_PER_TOKEN = 64


class Model:
    """Get one from `simdrt.load`. Threads may share it; their passes take turns."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, end_ids: Set[int]) -> None:
        self._engine, self._tokenizer, self._end_ids = engine, tokenizer, end_ids

    @property
    def config(self) -> Config:
        return self._engine.config

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def n_threads(self) -> int:
        return self._engine.team.n_threads

    @property
    def target(self) -> str:
        return self._engine.target.name

    def generate(
        self,
        prompt: Prompt = "",
        *,
        max_tokens: int | None = None,
        steps: int | None = None,
        temperature: float = DEFAULT_TEMPERATURE,
        top_p: float = DEFAULT_TOP_P,
        top_k: int = 0,
        min_p: float = 0.0,
        repeat_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        ignore_eos: bool = False,
        logprobs: int | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Completion:
        """Continues a prompt, which is text or token ids.

        max_tokens: new tokens at most; 256 unless `steps` is given.
        steps: positions to run, the prompt included, as llama2.c counts; 0 is the whole context.
        temperature: 0 always takes the likeliest token.
        top_k, top_p, min_p: keep the k likeliest tokens; then the fewest whose share passes p; then
            those at least `min_p` times as likely as the first. 0 turns each off.
        repeat_penalty: above 1, makes the last 64 tokens less likely.
        seed: any integer repeats; the default is random, and is in the result.
        stop: a text, or several, at which to end.
        ignore_eos: go on past an end-of-text token.
        logprobs: also report each token's log-probability, and this many of the likeliest.
        logit_bias: token id -> a number to add to its logit; -inf bans it.
        """
        generation = self._start(prompt, Options.among(locals()))
        return generation.completion(list(generation.pieces()))

    def stream(
        self,
        prompt: Prompt = "",
        *,
        max_tokens: int | None = None,
        steps: int | None = None,
        temperature: float = DEFAULT_TEMPERATURE,
        top_p: float = DEFAULT_TOP_P,
        top_k: int = 0,
        min_p: float = 0.0,
        repeat_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
        ignore_eos: bool = False,
        logprobs: int | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> Iterator[Piece]:
        """As `generate`, a piece at a time. The arguments are checked at once."""
        return self._start(prompt, Options.among(locals())).pieces()

    def score(self, prefix: Prompt, continuations: Iterable[Prompt]) -> list[Score]:
        """The log-probability of each continuation after the prefix, which runs once.

        The two are encoded apart. Spaces at the end of a prefix count as the continuations'.
        """
        if isinstance(continuations, str):
            raise TypeError("continuations must be a list of texts, not one text")
        texts, spaces = list(continuations), ""
        if isinstance(prefix, str) and all(isinstance(text, str) for text in texts):
            prefix, spaces = prefix.rstrip(" "), prefix[len(prefix.rstrip(" ")) :]
        engine, prefix_ids = self._engine, self._prompt_ids(prefix)
        endings = []
        for text in texts:
            if isinstance(text, str):
                starts_the_text = prefix_ids == [self._tokenizer.bos_id]
                text = self._tokenizer._encode_continuation(
                    self._short(spaces + text), starts_the_text
                )
            endings.append(fitting_ids(text, self.config, n_before=len(prefix_ids)))
        scores, cache = [], engine.new_cache()
        with engine.team.lock:
            after_prefix = log_softmax(engine.feed(cache, prefix_ids))
            for ids in endings:
                logprobs = [float(after_prefix[ids[0]])]
                for logits in engine.feed_for_every_logit(cache, ids[:-1]):
                    logprobs.append(float(log_softmax(logits)[ids[len(logprobs)]]))
                scores.append(
                    Score(logprob=math.fsum(logprobs), token_logprobs=logprobs, token_ids=ids)
                )
                cache.truncate(len(prefix_ids))
        return scores

    def logits(self, prompt: Prompt) -> np.ndarray:
        """The float32 logits that follow each token, shaped (tokens, vocab_size)."""
        engine, ids = self._engine, self._prompt_ids(prompt)
        n_bytes = len(ids) * self.config.vocab_size * 4
        if len(ids) > MAX_ROWS:
            system.require_memory(n_bytes, "the array of logits", "feed a session instead")
        out = np.empty((len(ids), self.config.vocab_size), np.float32)
        with engine.team.lock:
            for position, logits in enumerate(engine.feed_for_every_logit(engine.new_cache(), ids)):
                out[position] = logits
        return finite(out)

    def session(self) -> Session:
        """A new, empty sequence with a KV cache of its own."""
        return Session(self._engine)

    def _start(self, prompt: Prompt, options: Options) -> Generation:
        return Generation(
            self._engine, self._tokenizer, self._end_ids, self._prompt_ids(prompt), options
        )

    def _prompt_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            tokenizer = self._tokenizer
            # A model needs one token to start from, even where its rule is to have no BOS.
            needs_start = not prompt and tokenizer.bos_id is not None
            prompt = tokenizer.encode(self._short(prompt), bos=needs_start or None)
        return fitting_ids(prompt, self.config)

    def _short(self, text: str) -> str:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.config.context_length:
            raise ValueError(
                f"the text has over {MAX_CHARACTERS_PER_TOKEN * self.config.context_length:,} "
                f"characters, and the context holds {self.config.context_length} tokens"
            )
        return text
