"""One continuation: it turns logits into tokens, tokens into pieces, and pieces into a result."""

from collections.abc import Sequence, Set

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.generation.drafting import Drafter
from simdrt.generation.options import Options
from simdrt.generation.results import Completion, FinishReason, Piece, TokenLogprob
from simdrt.generation.sampler import Sampler, log_softmax
from simdrt.generation.stop_text import StopText
from simdrt.tokenizer.base import StreamDecoder, Tokenizer
from simdrt.transformer.engine import Engine


class Generation:
    """It runs no pass itself: a `Scheduler` gives it the logits that follow its tokens."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        end_ids: Set[int],
        prompt_ids: list[int],
        options: Options,
        drafter: Drafter | None = None,
    ) -> None:
        self.prompt_ids, self.tokens = prompt_ids, list(prompt_ids)
        self.options, self.drafter = options, drafter
        self.sampler = Sampler(options, engine.config.vocab_size, engine.target, engine.team)
        self.pieces: list[Piece] = []
        self.is_done = False
        self.error: SimdrtError | None = None
        self.n_left = options.token_limit(len(prompt_ids), engine.config.context_length)
        self.n_chosen = self.n_reused = self.n_drafted = self.n_accepted = 0
        self.prefill_seconds = self.decode_seconds = 0.0
        self._end_ids = frozenset() if options.ignore_eos else end_ids
        self._decoder = StreamDecoder(tokenizer, after=prompt_ids)
        self._stop = StopText(options.stop)
        if not self.n_left:
            self._finish("length")

    def advance(self, rows: list[np.ndarray], drafts: Sequence[int]) -> None:
        """`rows` are the logits after the last token, and after each draft token.

        A row counts only if the draft tokens before it were what the sampler chose. So each token
        comes from the logits and the random number that it would have had with no drafts.
        """
        self._choose(rows[0])
        self.n_drafted += len(drafts)
        for row, draft in enumerate(drafts, 1):
            if self.is_done or draft != self.tokens[-1]:
                break
            self.n_accepted += 1
            self._choose(rows[row])

    def fail(self, error: SimdrtError) -> None:
        self.is_done, self.error, self.drafter = True, error, None

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        finish_reason, n_read = self.pieces[-1].finish_reason, len(self.prompt_ids) - self.n_reused
        assert finish_reason
        logprobs = [piece.logprob for piece in self.pieces if piece.logprob]
        return Completion(
            text="".join(piece.text for piece in self.pieces),
            token_ids=self.tokens[len(self.prompt_ids) :],
            prompt_ids=self.prompt_ids,
            finish_reason=finish_reason,
            seed=self.options.seed,
            logprobs=None if self.options.logprobs is None else logprobs,
            prefill_tps=n_read / self.prefill_seconds if self.prefill_seconds else 0.0,
            decode_tps=(self.n_chosen - 1) / self.decode_seconds if self.decode_seconds else 0.0,
            n_drafted=self.n_drafted,
            n_accepted=self.n_accepted,
        )

    def _choose(self, logits: np.ndarray) -> None:
        n_top = self.options.logprobs
        logprobs = None if n_top is None else log_softmax(logits)
        token = self.sampler.choose(logits, self.tokens)
        self.n_chosen, self.n_left = self.n_chosen + 1, self.n_left - 1
        if token in self._end_ids:
            return self._finish("stop")
        self.tokens.append(token)
        logprob = None if logprobs is None else _describe(token, logprobs, n_top or 0)
        self.pieces.append(Piece(self._stop.add(self._decoder.add(token)), token, logprob))
        if self._stop.found:
            self._finish("stop")
        elif not self.n_left:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        """Releases the text that was held back, whose last character may complete a stop text."""
        stop = self._stop
        rest = "" if stop.found else stop.add(self._decoder.flush()) + stop.flush()
        self.pieces.append(Piece(rest, None, finish_reason="stop" if stop.found else reason))
        self.is_done, self.drafter = True, None  # a draft model's cache goes with it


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
