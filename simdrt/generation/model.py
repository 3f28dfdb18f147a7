"""A loaded model."""

import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.generation.drafting import Drafter, DraftModel
from simdrt.generation.generation import Generation
from simdrt.generation.options import DEFAULT_TEMPERATURE, DEFAULT_TOP_P, Options
from simdrt.generation.results import Completion, Piece, Score
from simdrt.generation.sampler import finite, log_softmax
from simdrt.generation.scheduler import Scheduler
from simdrt.generation.session import Session, fitting_ids
from simdrt.generation.speculation import Speculator
from simdrt.kernels.launch import MAX_ROWS
from simdrt.system.memory import require_memory
from simdrt.tokenizer.base import Tokenizer
from simdrt.transformer.config import Config
from simdrt.transformer.engine import Engine
from simdrt.transformer.kv_cache import KVCache

Prompt = str | Sequence[int] | np.ndarray

# Real text has about 4 characters a token. A longer text than this allows is refused unread.
MAX_CHARACTERS_PER_TOKEN = 64

# A finished sequence's cache may start a later one: the next turn of a chat, or another question
# after the same instructions. Each such cache is searched for every new prompt.
N_KEPT_CACHES = 8


class Model:
    """Get one from `simdrt.load`. Threads may share it; their passes take turns."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        end_ids: Set[int],
        load_draft: Callable[[str], "Model"],
    ) -> None:
        self._engine, self._tokenizer, self._end_ids = engine, tokenizer, end_ids
        self._speculator, self._load_draft = Speculator(), load_draft
        self._drafts: weakref.WeakSet[Model] = weakref.WeakSet()  # those that have been checked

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
        speculate: str = "auto",
        draft: "Model | str | os.PathLike[str] | None" = None,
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
        speculate: "auto" drafts tokens and checks them, where that is faster; "off" never does.
        draft: a smaller model with the same vocabulary to draft with, or its name. Neither of
            these two changes the output.
        """
        return self._complete([self._generation(prompt, Options.among(locals()))])[0]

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
        speculate: str = "auto",
        draft: "Model | str | os.PathLike[str] | None" = None,
    ) -> Iterator[Piece]:
        """As `generate`, a piece at a time. The arguments are checked at once."""
        return self._pieces(self._generation(prompt, Options.among(locals())))

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int | None = None,
        steps: int | None = None,
        temperature: float = DEFAULT_TEMPERATURE,
        top_p: float = DEFAULT_TOP_P,
        top_k: int = 0,
        min_p: float = 0.0,
        repeat_penalty: float = 1.0,
        seed: int | Iterable[int | None] | None = None,
        stop: str | Iterable[str] | None = None,
        ignore_eos: bool = False,
        logprobs: int | None = None,
        logit_bias: Mapping[int, float] | None = None,
        speculate: str = "auto",
        draft: "Model | str | os.PathLike[str] | None" = None,
    ) -> list[Completion]:
        """What `generate` gives for each prompt, in order, from passes that they share.

        seed: one for all the prompts, or one for each.
        """
        if isinstance(prompts, str | Mapping | Set):
            raise TypeError(f"prompts must be a list of prompts, not a {type(prompts).__name__}")
        options, all_ids = Options.among(locals() | {"seed": 0}), []
        for index, prompt in enumerate(prompts):
            try:
                all_ids.append(self._prompt_ids(prompt))
            except (TypeError, ValueError) as error:
                error.args = (f"prompts[{index}]: {error}",)
                raise
        seeds: list[Any] = [seed] * len(all_ids)
        if isinstance(seed, Iterable) and not isinstance(seed, str | bytes):
            seeds = list(itertools.islice(seed, len(all_ids) + 1))
        if len(seeds) != len(all_ids):
            raise ValueError(f"seed must be one integer, or one for each of {len(all_ids)} prompts")
        seeded = [replace(options, seed=each) for each in seeds]
        return self._complete(map(self._generation, all_ids, seeded), n_kept=N_KEPT_CACHES)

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
            require_memory(n_bytes, "the array of logits", "feed a session instead")
        out = np.empty((len(ids), self.config.vocab_size), np.float32)
        with engine.team.lock:
            for position, logits in enumerate(engine.feed_for_every_logit(engine.new_cache(), ids)):
                out[position] = logits
        return finite(out)

    def session(self) -> Session:
        """A new, empty sequence with a KV cache of its own."""
        return Session(self._engine)

    def _generation(self, prompt: Prompt, options: Options) -> Generation:
        ids, draft = self._prompt_ids(prompt), None
        if options.speculate == "auto" and options.draft is not None:
            draft = DraftModel(self._draft(options.draft)._engine, self._engine, options)
        drafter = Drafter(draft) if options.speculate == "auto" else None
        return Generation(self._engine, self._tokenizer, self._end_ids, ids, options, drafter)

    def _scheduler(self, n_kept: int = N_KEPT_CACHES) -> Scheduler:
        return Scheduler(self._engine, self._speculator, n_kept)

    def _pieces(self, generation: Generation, cache: KVCache | None = None) -> Iterator[Piece]:
        return self._scheduler(n_kept=0).stream(generation, cache)

    def _complete(self, generations: Iterable[Generation], n_kept: int = 0) -> list[Completion]:
        work = ((generation, generation.completion) for generation in generations)
        return list(self._scheduler(n_kept).run_in_order(work))

    def _draft(self, draft: object) -> "Model":
        if isinstance(draft, str | os.PathLike):
            draft = self._load_draft(os.fspath(draft))
        if not isinstance(draft, Model):
            raise TypeError(f"draft must be a model or its name, not {draft!r}")
        if draft not in self._drafts and not self._tokenizer._has_same_tokens(draft.tokenizer):
            raise SimdrtError("the draft model has another vocabulary")
        self._drafts.add(draft)
        return draft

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
