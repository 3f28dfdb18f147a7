"""One continuation: it turns logits into tokens, tokens into pieces, and pieces into a result."""

from collections.abc import Sequence, Set
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from simdrt.engine.engine import Engine
from simdrt.engine.pictures import tiles_in
from simdrt.errors import SimdrtError
from simdrt.generation.options import Options
from simdrt.generation.output import Completion, FinishReason, Piece, Reader, TokenLogprob
from simdrt.generation.sampler import Sampler, log_softmax
from simdrt.generation.speculation import Drafter
from simdrt.kernels.rows import PAGE

if TYPE_CHECKING:
    from concurrent.futures import Future

    from simdrt.constraints.matcher import Matcher


class Generation:
    """It runs no pass itself: a `Scheduler` gives it the logits that follow its tokens.

    A token is given by the prompt, forced by a `matcher`, or chosen. The first two kinds need no
    logits, unless their log-probabilities are asked for.
    """

    def __init__(
        self,
        engine: Engine,
        end_ids: Set[int],
        prompt_ids: list[int],
        options: Options,
        sampler: Sampler,
        reader: Reader,
        drafter: Drafter | None = None,
        matcher: "Matcher | None" = None,
    ) -> None:
        self.prompt_ids, self.tokens = prompt_ids, list(prompt_ids)
        self.options, self.drafter, self.matcher, self._reader = options, drafter, matcher, reader
        self.sampler, n_prompt = sampler, len(prompt_ids)
        self.pieces: list[Piece] = []
        self.prompt_logprobs: list[TokenLogprob] = []  # from the second token on, if asked for
        self.end_logprob: TokenLogprob | None = None
        self.first_wanted = 0 if options.scores_prompt else n_prompt - 1  # the next logits' place
        self.is_done = False
        self.paused_for: Future[Any] | None = None  # a slow mask, or a tile; then `resume`
        self.tiles = tiles_in(prompt_ids)
        self._tile_asked_at: float | None = None  # while it is paused for one
        self.error: SimdrtError | None = None
        self.n_left = options.token_limit(n_prompt, engine.config.context_length)
        self.n_chosen = self.n_reused = self.n_drafted = 0
        self.forced_places: list[int] = []  # in `tokens`
        self.accepted_places: list[int] = []  # of the draft tokens that were right
        self.prefill_seconds = self.decode_seconds = 0.0
        self._end_ids = frozenset() if options.ignore_eos else end_ids
        self._ending: FinishReason | None = None  # known once it has all its tokens
        self._look_past_last_token()
        self._n_undecoded = self.n_forced  # tokens that the prompt's passes read or choose

    @property
    def n_forced(self) -> int:
        return len(self.forced_places)

    @property
    def n_accepted(self) -> int:
        return len(self.accepted_places)

    @property
    def n_inputs(self) -> int:
        """Of its tokens, how many a cache must take: all but one that is sure to be the last."""
        return len(self.tokens) - bool(self._ending)

    @property
    def n_cached(self) -> int:
        """`n_reused` in whole pages, for clients: the exact count would confirm a guessed token."""
        return self.n_reused - self.n_reused % PAGE

    def advance(self, rows: list[np.ndarray], drafts: Sequence[int]) -> int:
        """`rows` are the logits from `first_wanted` on, the last of them after each draft token.

        A row counts only if the draft tokens before it were right. So each token comes from the
        logits and the random number that it would have had with no drafts. Gives how many were.
        """
        if len(rows) == 1 and self.n_chosen and self.first_wanted + 1 == len(self.tokens):
            self._choose(rows[0])  # a small model would notice the loop
            return 0
        n_sure, n_right, is_prefill = len(self.tokens), 0, not self.n_chosen
        self.n_drafted += len(drafts)
        if self.matcher and drafts:
            rows = rows[: len(rows) - len(drafts) + self.matcher.n_masks - 1]
        for position, logits in enumerate(rows, self.first_wanted):
            if self.is_done or self.paused_for:
                break
            if position >= n_sure:
                if drafts[n_right] != self.tokens[position]:
                    break
                n_right += 1
            if position + 1 == len(self.tokens):
                self._choose(logits)
            elif position == self.first_wanted:
                self._score(logits)
        self.accepted_places += range(n_sure, n_sure + n_right)
        if is_prefill:
            self._n_undecoded += self.n_chosen
        return n_right

    def shortlist(self, drafts: Sequence[int]) -> np.ndarray | None:
        """Call it before `advance`. It gives what `Engine.run_pass` asks for under this name."""
        if not self.matcher or self._ending:
            return None
        allowed = self.matcher.look_ahead(drafts)
        return allowed if self.options.logprobs is None else None

    def waits_for_tile(self, position: int, n_rows: int) -> bool:
        """Pauses it, if a pass from this position could meet one that has not been read."""
        for start, tile in self.tiles.items():
            if tile.read and position - tile.n_tokens < start < position + n_rows:
                self.paused_for, self._tile_asked_at = tile.reading(), perf_counter()
                return True
        return False

    def resume(self) -> None:
        """Once `paused_for` is done. Work that was cancelled before it began is queued again."""
        assert self.paused_for
        work, self.paused_for = self.paused_for, None
        if self._tile_asked_at is None:
            self._take_mask(work)
        else:
            self.prefill_seconds += perf_counter() - self._tile_asked_at
            self._tile_asked_at = None
            if not work.cancelled():
                work.result()  # which raises the tower's error

    def _take_mask(self, work: "Future[list[int]]") -> None:
        assert self.matcher
        if work.cancelled():
            self.paused_for = self.matcher.add_in_background(self.tokens[-1], self.n_left)
        else:
            self._take_forced(work.result())

    def fail(self, error: SimdrtError) -> None:
        self.is_done, self.error, self.drafter, self.matcher = True, error, None, None

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        finish_reason, n_read = self.pieces[-1].finish_reason, len(self.prompt_ids) - self.n_reused
        assert finish_reason
        logprobs = [piece.logprob for piece in self.pieces if piece.logprob]
        n_decoded = self.n_chosen + self.n_forced - self._n_undecoded
        return Completion(
            text="".join(piece.text for piece in self.pieces),
            token_ids=self.tokens[len(self.prompt_ids) :],
            prompt_ids=list(map(int, self.prompt_ids)) if self.tiles else self.prompt_ids,
            finish_reason=finish_reason,
            seed=self.options.seed,
            logprobs=None if self.options.logprobs is None else logprobs,
            prefill_tps=n_read / self.prefill_seconds if self.prefill_seconds else 0.0,
            decode_tps=n_decoded / self.decode_seconds if self.decode_seconds else 0.0,
            n_drafted=self.n_drafted,
            n_accepted=self.n_accepted,
            n_forced=self.n_forced,
        )

    def _choose(self, logits: np.ndarray) -> None:
        n_top, matcher = self.options.logprobs, self.matcher
        logprobs = None if n_top is None else log_softmax(logits)
        if matcher:
            matcher.restrict(logits)
        token = self.sampler.choose(logits, self.tokens)
        self.n_chosen, self.n_left = self.n_chosen + 1, self.n_left - 1
        logprob = None if logprobs is None else _describe(token, logprobs, n_top or 0)
        if token in self._end_ids:
            self.end_logprob = logprob
            return self._finish("stop")
        self.first_wanted += 1
        self.tokens.append(token)
        self.pieces.append(self._reader.add(token, logprob))
        if self._reader.has_stopped:
            self._finish("stop")
        elif matcher and matcher.is_slow:
            self.paused_for = matcher.add_in_background(token, self.n_left)
        elif matcher or not self.n_left:
            self._look_past_last_token(token)

    def _score(self, logits: np.ndarray) -> None:
        """The next token is known already."""
        self.first_wanted = place = self.first_wanted + 1
        logprob = _describe(self.tokens[place], log_softmax(logits), self.options.logprobs or 0)
        if place < len(self.prompt_ids):
            self.prompt_logprobs.append(logprob)
        else:
            self.pieces.append(self._reader.add(self.tokens[place], logprob))
        if self._ending and place + 1 == len(self.tokens):
            self._finish(self._ending)

    def _look_past_last_token(self, *chosen: int) -> None:
        if self.matcher:
            self.matcher.add(list(chosen))
        self._take_forced(self.matcher.add_forced(self.n_left) if self.matcher else [])

    def _take_forced(self, forced: list[int]) -> None:
        """And ends, if no more logits are needed."""
        if matcher := self.matcher:
            self.forced_places += range(len(self.tokens), len(self.tokens) + len(forced))
            self.tokens += forced
            self.n_left -= len(forced)
            self.sampler.rng.skip(len(forced))
            if self.options.logprobs is None:
                self.pieces += map(self._reader.add, forced)
                self.first_wanted += len(forced)
        if matcher and matcher.is_complete:
            self._ending, self.drafter = "stop", None
        elif not self.n_left:
            self._ending, self.drafter = "length", None
        if self._ending and self.first_wanted + 1 == len(self.tokens):
            self._finish(self._ending)

    def _finish(self, reason: FinishReason) -> None:
        self.pieces.append(self._reader.finish(reason))
        self.is_done, self.drafter, self.matcher = True, None, None  # their memory goes too


def _describe(token: int, logprobs: np.ndarray, n_top: int) -> TokenLogprob:
    n_top = min(n_top, len(logprobs))
    cutoff = np.partition(logprobs, -n_top)[-n_top] if n_top else np.inf
    contenders = np.flatnonzero(logprobs >= cutoff)
    top = contenders[np.argsort(-logprobs[contenders], kind="stable")[:n_top]]
    return TokenLogprob(
        token_id=token,
        logprob=float(logprobs[token]),
        top=dict(zip(top.tolist(), logprobs[top].tolist(), strict=True)),
    )
