"""Drafts that a small pass writes: the model's quantised copy, or another model.

The small pass draws with the random bits that the model's own draw will have, so the two agree
wherever their logits are close.
"""

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from time import perf_counter

import numpy as np

from simdrt.background import ahead_of_need
from simdrt.engine.draft_loop import DraftLoop
from simdrt.engine.engine import Engine
from simdrt.engine.kv_cache import KVCache, RowFields
from simdrt.engine.quantized_copy import QuantizedCopy
from simdrt.engine.shortlist import ShortVocabulary, union
from simdrt.errors import SimdrtError
from simdrt.generation.sampler import Draw, Sampler
from simdrt.kernels.buffers import FEW_ROWS
from simdrt.kernels.drafting import Draft

# That a token of each grade of lead is right, before anything is measured.
PRIOR_CHANCES = 0.4, 0.45, 0.5, 0.55, 0.68, 0.82, 0.94, 0.98, 0.995
LEARNING_RATE = 0.04

# The prior for any token counts as so many results. Results fade as tokens pass, so a source that
# has stopped paying gets a try now and then, for about 1% of the time.
PRIOR_CHANCE, PRIOR_WEIGHT = 0.75, 4
FADING = 1 - 1 / 150

PRIOR_SEQUENCE_COST = 0.15  # of each further sequence in a small pass, as a share of the first
COST_LEARNING_RATE, MAX_SURPRISE = 0.2, 1.3

# Making an engine slows the model by about ten tokens' time. So it begins once the model has
# written more than a short answer and has room to win that back, or enough to be lasting.
MIN_PASSES, MIN_TOKENS_LEFT, LASTING_PASSES = 16, 64, 256


class DraftSource(ABC):
    """A small pass, and what is known of its tokens and their cost. A model's sequences share it.

    A subclass says which rows the pass starts from.
    """

    name: str
    stride = 1  # from one draft token's position to the next
    n_hidden = 0  # of a prompt's last hidden states, that it takes
    prior_weight = PRIOR_WEIGHT

    def __init__(self, real: Engine, n_bytes: int, make: Callable[[], Engine]) -> None:
        """`make` gives the pass, which reads `n_bytes` a token. It may be called in a thread."""
        self.engine: Engine | None = None
        self.real, self._make, self._has_failed = real, make, False
        self._maker: threading.Thread | None = None
        self._grade_chances = np.array(PRIOR_CHANCES, np.float32)
        self._n_right = self._n_tried = 0.0
        # Of a pass for so many sequences, where a pass of the model for one row costs 1.
        self._prior_cost, self._costs = n_bytes / real.bytes_per_token, dict[int, float]()

    def new_cache(self) -> KVCache | None:
        """What it keeps for each sequence."""
        return None

    @abstractmethod
    def rows(
        self, tokens: list[int], cache: KVCache, own: KVCache | None, n_ahead: int, room: int
    ) -> AbstractContextManager[list[RowFields]]:
        """Up to `room`, with pages for `n_ahead` more. The last gives the first draft's logits.

        `tokens` are the whole text. `cache` is the model's, and `own` is from `new_cache`.
        """

    # Making it

    def is_ready(self, n_passes: int, n_left: int) -> bool:
        """If not, it may begin to be made: the model has run `n_passes`, and may run `n_left`."""
        if self.engine:
            return True
        if n_passes >= (MIN_PASSES if n_left >= MIN_TOKENS_LEFT else LASTING_PASSES):
            self._begin()
        return False

    def _begin(self) -> None:
        with self.real.team.lock:  # threads may share the model
            if self.is_being_made or self.engine or self._has_failed:  # in this order: it may end
                return
            try:
                self._maker = ahead_of_need(self._set_up, is_optional=True)
            except RuntimeError:  # the system allows no more threads
                self._has_failed = True

    @property
    def is_being_made(self) -> bool:
        """Not in a forked child, which so begins again."""
        return bool(self._maker and self._maker.is_alive())

    def prepare(self) -> bool:
        """Makes it now, if it can be made, and says whether it could."""
        if self._maker:
            self._maker.join()
        if not self.engine:
            self._set_up()
        return bool(self.engine)

    def _set_up(self) -> None:
        try:
            engine = self._make()
            self.loop = DraftLoop(engine, self.stride, self._grade_chances)
            self.engine = engine
        except (SimdrtError, MemoryError, OSError):  # the model needs no draft
            pass
        finally:  # whatever the error, or each token would try again
            self._has_failed = not self.engine

    # Its worth

    @property
    def chance(self) -> float:
        """That a draft token is right, if those before it are."""
        weight = self.prior_weight
        return (self._n_right + weight * PRIOR_CHANCE) / (self._n_tried + weight)

    def cost(self, n_sequences: int) -> float:
        if n_sequences in self._costs:
            return self._costs[n_sequences]
        first = self._costs.get(1, self._prior_cost)
        return first * (1 + PRIOR_SEQUENCE_COST * (n_sequences - 1))

    def score(self, grade: int, is_right: bool) -> None:
        self._n_right, self._n_tried = self._n_right + is_right, self._n_tried + 1
        self._grade_chances[grade] += LEARNING_RATE * (is_right - self._grade_chances[grade])

    def fade(self, n_tokens: int) -> None:
        share = FADING**n_tokens
        self._n_right, self._n_tried = self._n_right * share, self._n_tried * share

    # Using it

    def write(
        self, drafts: dict["ModelDraft", KVCache], most: int, least_hope: float, unit: float
    ) -> float:
        """Up to `most` tokens for each, and gives what that cost, in units of so many seconds.

        It goes on while the sum of the chances that each is right so far is over `least_hope`.
        """
        engine, start = self.engine, perf_counter()
        assert engine
        most = min(most, *(engine.config.context_length + 1 - len(each.text) for each in drafts))
        # Where the small pass fails, the model may well not.
        failures = contextlib.suppress(SimdrtError, MemoryError)
        with engine.team.lock, failures, contextlib.ExitStack() as stack:
            earlier, last, room = list[RowFields](), {}, FEW_ROWS // len(drafts)
            for draft, cache in drafts.items() if most > 0 else ():
                staging = self.rows(draft.text, cache, draft.own, most - 1, room)
                if rows := stack.enter_context(staging):
                    *before, last[draft] = rows
                    earlier += before
            if last:
                start = perf_counter()  # reading a prompt is paid for once
                count = self._run([*earlier, *last.values()], [*last], most, least_hope)
                self._learn_cost(len(last), (perf_counter() - start) / count / unit)
        return (perf_counter() - start) / unit

    def _run(
        self, rows: list[RowFields], drafts: list["ModelDraft"], most: int, least_hope: float
    ) -> int:
        lists = [draft.begin(most) for draft in drafts]
        count = self.loop.run(rows, [each.args for each in drafts], most, least_hope, union(lists))
        for draft in drafts:
            draft.end(count)
        return count

    def _learn_cost(self, n_sequences: int, cost: float) -> None:
        """A slow pass may have been cold or interrupted, and counts for little."""
        known = self.cost(n_sequences)
        self._costs[n_sequences] = known * min(cost / known, MAX_SURPRISE) ** COST_LEARNING_RATE


class ModelDraft:
    """One sequence's drafts from a source."""

    def __init__(self, source: DraftSource, sampler: Sampler, end_ids: Set[int]) -> None:
        self.source, self._sampler, self._end_ids = source, sampler, end_ids
        self.text, self._n_read = list[int](), 0
        self.tokens, self.chances, self._grades = list[int](), list[float](), list[int]()

    @functools.cached_property
    def own(self) -> KVCache | None:
        return self.source.new_cache()

    def free_pages(self) -> None:
        if own := vars(self).get("own"):
            own.truncate(0)

    def follow(self, text: list[int]) -> None:
        """Scores the last draft, up to its first wrong token."""
        if new := text[self._n_read :] if self._n_read else []:
            self.source.fade(len(new))
            for draft, grade, token in zip(self.tokens, self._grades, new, strict=False):
                self.source.score(grade, draft == token)
                if draft != token:
                    break
        self.text, self._n_read, self.tokens, self.chances = text, len(text), [], []

    def begin(self, most: int) -> np.ndarray | None:
        """Readies `args` for the loop, and gives a bit for each token whose logit it needs."""
        draw, vocabulary = self._draw, self._vocabulary
        if not draw.is_greedy:
            self.args.random_bits.view(np.uint64)[:most] = self._sampler.rng.peek(most)
        vocabulary.follow(self.text)
        offsets = vocabulary.offsets if vocabulary.pays else None
        if self._sampler.adjusts:
            offsets = self._sampler.offsets(self.text, len(vocabulary.offsets), offsets)
        draw.args.offsets = offsets
        return vocabulary.bits if vocabulary.pays else None

    def end(self, count: int) -> None:
        args = self.args
        self.tokens, self._grades = args.tokens[:count].tolist(), args.grades[:count].tolist()
        self.chances = args.chances[:count].tolist()

    @functools.cached_property
    def args(self) -> Draft:
        draw, ends = self._draw, np.array([*self._end_ids], np.int64)
        return Draft(draw=draw.args, draw_steps=draw.plan.address, ends=ends, n_ends=len(ends))

    @functools.cached_property
    def _draw(self) -> Draw:
        source = self.source
        assert source.engine
        n_tokens = min(each.config.vocab_size for each in (source.real, source.engine))  # padding
        return self._sampler.new_draw(n_tokens)

    @functools.cached_property
    def _vocabulary(self) -> ShortVocabulary:
        n_tokens, cost = int(self._draw.args.n_tokens), self.source.loop.classifier_share
        return ShortVocabulary(n_tokens, self.text, self._end_ids, cost)


@contextlib.contextmanager
def tentative_rows(
    cache: KVCache, tokens: Sequence[int], n_tentative: int, n_ahead: int
) -> Iterator[list[RowFields]]:
    """For a pass that appends tokens. Then their last few are taken back, and what followed."""
    n_kept = len(cache.tokens) + len(tokens) - n_tentative
    try:
        cache.reserve(len(tokens) + n_ahead)
        yield cache.rows(tokens, n_tentative, goes_on=True)
        cache.tokens += tokens
    finally:
        cache.truncate(n_kept)


class OwnCopy(DraftSource):
    """It writes its keys ahead in the model's own cache, where the check overwrites them.

    So it reads no prompt, keeps nothing, and attends to the model's exact keys.
    """

    def __init__(self, real: Engine, copy: QuantizedCopy) -> None:
        super().__init__(real, copy.bytes_per_token, lambda: copy.make(real))
        self.name = f"a {copy.format} copy"

    def rows(
        self, tokens: list[int], cache: KVCache, own: KVCache | None, n_ahead: int, room: int
    ) -> AbstractContextManager[list[RowFields]]:
        if len(unread := tokens[len(cache.tokens) :]) > room:
            return contextlib.nullcontext([])
        return tentative_rows(cache, unread, len(unread), n_ahead)


class DraftModel(DraftSource):
    """Another model, with a cache of its own. Its first pass reads what has been written since."""

    name = "a draft model"

    def __init__(self, real: Engine, engine: Engine) -> None:
        super().__init__(real, engine.bytes_per_token, lambda: engine)
        self._small = engine
        self.prepare()

    def new_cache(self) -> KVCache:
        return self._small.new_cache()

    def rows(
        self, tokens: list[int], cache: KVCache, own: KVCache | None, n_ahead: int, room: int
    ) -> AbstractContextManager[list[RowFields]]:
        assert own
        if max(unread := tokens[len(own.tokens) :]) >= self._small.config.vocab_size:
            return contextlib.nullcontext([])
        if len(unread) > room:
            try:
                self._small.feed(own, unread[:-1])
            finally:
                own.truncate(len(own.tokens))  # after a failure, its states have moved on
            unread = unread[-1:]
        return tentative_rows(own, unread, 1, n_ahead)
