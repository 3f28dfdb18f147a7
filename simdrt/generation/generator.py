"""An engine with its tokenizer: turns prompts into generations, and runs them."""

import copy
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from simdrt.checkpoints.sampling import RULES
from simdrt.checks import TooLong, about, integer
from simdrt.engine.engine import Engine
from simdrt.engine.kv_cache import KVCache
from simdrt.engine.quantized_copy import QuantizedCopy
from simdrt.errors import SimdrtError
from simdrt.generation.drafts import DraftModel, DraftSource, ModelDraft, OwnCopy
from simdrt.generation.generation import Generation
from simdrt.generation.options import Options
from simdrt.generation.output import Completion, Piece, Reader, TextReader
from simdrt.generation.sampler import Sampler, TokenRules, finite
from simdrt.generation.scheduler import Scheduler
from simdrt.generation.speculation import Drafter, Speculator
from simdrt.graph.values import Config
from simdrt.tokenizer.base import StreamDecoder, Tokenizer
from simdrt.tokenizer.codec import TAG, checked_ids
from simdrt.tokenizer.filling import Files, Filler

if TYPE_CHECKING:
    from simdrt.constraints.matcher import Matcher, TokenTrie
    from simdrt.engine.prompt_cache import PromptCache

logger = logging.getLogger(__name__)


Prompt = str | Sequence[int] | np.ndarray

# Real text has about 4 characters a token. A longer text than this allows is refused unread.
MAX_CHARACTERS_PER_TOKEN = 64

# A finished sequence's cache may start a later one: the next turn of a chat, or another question
# after the same instructions. Each such cache is searched for every new prompt.
N_KEPT_CACHES = 8


class Generator:
    prompt_cache: "PromptCache | None" = None

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        end_ids: Set[int],
        load_draft: Callable[[str], "Generator | DraftSource"],
        markers_of: Callable[[Tokenizer], Mapping[str, int]],
        recommended: Callable[[], Mapping[str, Any]] = dict,
        is_llama2c: bool = False,
    ) -> None:
        """The callbacks wait until they are needed, since a plain prompt needs none.

        `markers_of` gives the tags of calls and reasoning, which no form may take for text.
        `recommended` gives the sampling that the model's makers advise.
        """
        self.engine, self.tokenizer, self.speculator = engine, tokenizer, Speculator()
        self.end_ids = frozenset({*end_ids, *tokenizer.turn_ends})
        self._load_draft, self._markers_of, self._recommended = load_draft, markers_of, recommended
        self.is_llama2c, self._has_met_markers = is_llama2c, False
        self._sources = weakref.WeakKeyDictionary[Generator, DraftSource]()

    def with_engine(self, engine: Engine) -> Self:
        """The same model, with its passes run by another engine."""
        other = copy.copy(self)
        other.engine, other.speculator = engine, Speculator()
        other._sources = weakref.WeakKeyDictionary()
        other.prompt_cache = None  # that engine's pass may have other bits
        vars(other).pop("source", None)
        return other

    @property
    def config(self) -> Config:
        return self.engine.config

    @property
    def n_threads(self) -> int:
        return self.engine.team.n_threads

    @property
    def target(self) -> str:
        return self.engine.target.name

    @functools.cached_property
    def recommended_sampling(self) -> Mapping[str, Any]:
        """As options."""
        sampling = dict(self._recommended())
        if sampling:
            said = (k if isinstance(v, list) else f"{k} {v:g}" for k, v in sampling.items())
            logger.info("the model recommends %s", ", ".join(said))
        if rules := {name: sampling.pop(name) for name in RULES if name in sampling}:
            sampling["rules"] = TokenRules(self.end_ids, **rules)
        return sampling

    def generation(self, prompt: Prompt, options: Options) -> Generation:
        ids, form = self.prompt_ids(prompt, options.special, options.suffix), options.form()
        if not form:
            reader = TextReader(StreamDecoder(self.tokenizer, after=ids), options.stop, None)
            return self.start(ids, options, reader)
        reader = TextReader(StreamDecoder(self.tokenizer, is_at_start=False), (), form)
        return self.start(ids, options, reader, form.lark)

    def start(
        self, prompt_ids: list[int], options: Options, reader: Reader, grammar: str | None = None
    ) -> Generation:
        matcher = self._matcher(grammar) if grammar else None
        sampler, drafter = self.sampler(prompt_ids, options), None
        end_ids = self.end_ids
        if options.suffix is not None and not matcher:  # a form says itself where it ends
            end_ids |= self._filler.end_ids
        if options.speculate == "auto":
            source = self.source if options.draft is None else self.draft_source(options.draft)
            draft_ends = frozenset() if options.ignore_eos else end_ids
            draft = ModelDraft(source, sampler, draft_ends) if source else None
            drafter = Drafter(prompt_ids, draft, matcher, reader.keys)
        return Generation(
            self.engine, end_ids, prompt_ids, options, sampler, reader, drafter, matcher
        )

    def sampler(self, prompt_ids: Sequence[int], options: Options) -> Sampler:
        n_tokens, target, team = self.config.vocab_size, self.engine.target, self.engine.team
        return Sampler(options, n_tokens, target, team, prompt_ids, walks=self.is_llama2c)

    def _matcher(self, grammar: str) -> "Matcher":
        from simdrt.constraints.matcher import Matcher  # imports llguidance

        return Matcher(self._trie, grammar)

    @functools.cached_property
    def _trie(self) -> "TokenTrie":
        from simdrt.constraints.matcher import TokenTrie

        markers = {*self._markers_of(self.tokenizer).values()}
        return TokenTrie(self.tokenizer, self.config.vocab_size, self.end_ids, markers)

    @property
    def vision(self) -> Any:
        """What reads pictures for it."""
        raise ValueError("this model cannot see pictures")

    def scheduler(self, n_kept: int = N_KEPT_CACHES) -> Scheduler:
        return Scheduler(self.engine, self.speculator, n_kept, self.prompt_cache)

    def pieces(self, generation: Generation, cache: KVCache | None = None) -> Iterator[Piece]:
        return self.scheduler(n_kept=0).stream(generation, cache)

    def complete(self, generations: Iterable[Generation], n_kept: int = 0) -> list[Completion]:
        work = ((generation, generation.completion) for generation in generations)
        return list(self.scheduler(n_kept).run_in_order(work))

    @functools.cached_property
    def source(self) -> DraftSource | None:
        """Of drafts, where the caller names none."""
        engine = self.engine
        quantized = QuantizedCopy(engine.checkpoint, engine.weights.formats)
        # A user's step is the user's to count and to time.
        could_pay = quantized.could_pay and not engine.user_steps
        source = OwnCopy(engine, quantized) if could_pay else None
        return vars(self).setdefault("source", source)  # from Python 3.12, two threads may be here

    @property
    def is_making_a_draft(self) -> bool:
        """In a thread, which reads the model's weights."""
        source = vars(self).get("source")
        return bool(source and source.is_being_made)

    def prepare_drafts(self) -> str:
        """Makes now what a long answer would make in the background, and says what will draft."""
        return self.source.name if self.source and self.source.prepare() else "lookups"

    def draft_source(self, draft: object) -> DraftSource:
        if isinstance(draft, str | os.PathLike):
            draft = self._load_draft(os.fspath(draft))
        if isinstance(draft, DraftSource):  # a head, which is no model by itself
            return draft
        if not isinstance(draft, Generator):
            raise TypeError(f"draft must be a model or its name, not {draft!r}")
        if draft not in self._sources:
            if not self.tokenizer.codec.has_same_tokens(draft.tokenizer.codec):
                raise SimdrtError("the draft model has another vocabulary")
            self._sources[draft] = DraftModel(self.engine, draft.engine)
        return self._sources[draft]

    @functools.cached_property
    def _filler(self) -> Filler:
        return Filler(self.tokenizer)

    def prompt_ids(
        self, prompt: Prompt, special: bool = False, suffix: str | None = None, files: Files = ()
    ) -> list[int]:
        """With a `suffix`, even an empty one, they ask for the middle. `files` are its context.

        They may be given again as the prompt, with the same suffix.
        """
        if suffix is not None or files:
            before = (
                prompt if isinstance(prompt, str) else checked_ids(prompt, self.config.vocab_size)
            )
            texts = [suffix or "", *(text for file in files for text in file)]
            self.short_text("".join([before, *texts] if isinstance(before, str) else texts))
            with about("suffix"):
                prompt = self._filler.prompt(before, suffix or "", files, special)
        elif isinstance(prompt, str):
            tokenizer, text = self.tokenizer, self.short_text(prompt)
            prompt = tokenizer.encode(text, special=special) or self._start_ids()
            if not special and not self._has_met_markers:
                self._notice_markers(text)
        return fitting_ids(prompt, self.config)

    def _start_ids(self) -> list[int]:
        """A model needs one token to start from. In training, a text follows the end of another."""
        tokenizer, usual = self.tokenizer, self.tokenizer.codec.tags.get("<|endoftext|>")
        ends = [usual, *tokenizer.end_ids, *sorted(self.end_ids)]
        choices = [tokenizer.bos_id, *filter(self.end_ids.__contains__, ends)]
        return [token for token in choices if token is not None][:1]

    def _notice_markers(self, text: str) -> None:
        codec = self.tokenizer.codec
        if not codec.control_ids.isdisjoint(map(codec.tags.get, TAG.findall(text))):
            logger.warning(
                "a marker in the prompt stays text; --special (special=True) makes it a token"
            )
            self._has_met_markers = True

    def short_text(self, text: str) -> str:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self.config.context_length:
            raise TooLong(
                f"the text has over {MAX_CHARACTERS_PER_TOKEN * self.config.context_length:,} "
                f"characters, and the context holds {self.config.context_length} tokens"
            )
        return text


def fitting_ids(token_ids: Iterable[int], config: Config, n_before: int = 0) -> list[int]:
    """Checks that there are ids, that the model has them, and that they fit its context."""
    ids = checked_ids(token_ids, config.vocab_size)
    if not ids:
        raise ValueError("expected at least one token")
    if (n_tokens := n_before + len(ids)) > config.context_length:
        raise TooLong(
            f"the text has {n_tokens} tokens, and the context holds {config.context_length}"
        )
    return ids


class Session:
    """One sequence and its KV cache, for callers who run the loop themselves.

    Get one from `model.session()`. Sessions of one model are independent.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._cache = engine, engine.new_cache()
        self._tokens: list[int] = []  # the cache may have gone back further, to catch up later
        self._last_cut = 0

    @property
    def token_ids(self) -> list[int]:
        """All that has been fed and kept."""
        return list(self._tokens)

    def feed(self, token_ids: Iterable[int]) -> np.ndarray:
        """Appends tokens, and returns the float32 logits that follow the last one."""
        with self._engine.team.lock:
            cache, n_before = self._cache, len(self._tokens)
            ids = fitting_ids(token_ids, self._engine.config, n_before)
            if len(ids) > 1:  # callers often come back to where a piece began, or they last did
                cache.snapshot(min(self._last_cut, n_before))
                cache.snapshot(n_before)
            try:
                logits = self._engine.feed(cache, self._tokens[len(cache.tokens) :] + ids)
                logits = finite(logits.copy())
                self._tokens += ids
                return logits
            except BaseException:  # Ctrl-C too: a feed happens whole or not at all
                del self._tokens[n_before:]
                cache.truncate(n_before)
                raise

    def truncate(self, n_tokens: int) -> None:
        """Keeps the first `n_tokens` positions only."""
        with self._engine.team.lock:
            n_tokens = integer("n_tokens", n_tokens, 0, len(self._tokens))
            self._cache.truncate(n_tokens)  # first: it may lag behind the tokens, but never lead
            del self._tokens[n_tokens:]
            self._last_cut = n_tokens
