"""How well a model predicts a text, and how far it is from a reference model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.generation.checks import integer
from simdrt.generation.model import Model
from simdrt.generation.sampler import log_softmax
from simdrt.lab.windows import DEFAULT_WINDOW, windows_of
from simdrt.progress import progress_bar
from simdrt.transformer.engine import MAX_ROWS

SMALLEST_WINDOW = 4  # whose second half has a token to score


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    perplexity: float
    bits_per_byte: float  # unlike perplexity, this compares models with different vocabularies
    n_tokens: int  # that were scored
    kl: float | None  # the mean divergence from the reference's predictions, in nats
    top1_agreement: float | None  # the share of positions where both would choose the same token


def perplexity(
    model: Model,
    text: str,
    *,
    reference: Model | None = None,
    window: int | None = None,
    progress: bool = True,
) -> Perplexity:
    """Scores the second half of each window, so that every token has some context."""
    context = min(m.config.context_length for m in (model, reference or model))
    size = integer(
        "window",
        min(DEFAULT_WINDOW, context) if window is None else window,
        SMALLEST_WINDOW,
        context,
    )
    if reference and not model.tokenizer._has_same_tokens(reference.tokenizer):
        raise SimdrtError("the reference model has another vocabulary")
    n_shared = min(m.tokenizer.vocab_size for m in (model, reference or model))  # not the padding
    windows = windows_of(model, text, size)
    surprise, divergence, n_agreed, n_tokens, n_bytes = 0.0, 0.0, 0, 0, 0
    with progress_bar("Scoring windows", len(windows), shown=progress) as advance:
        for ids in windows:
            theirs = _predictions(reference, ids, n_shared) if reference else None
            for token, ours in zip(
                ids[size // 2 + 1 :], _predictions(model, ids, n_shared), strict=True
            ):
                surprise -= ours[token]
                n_tokens, n_bytes = n_tokens + 1, n_bytes + len(model.tokenizer._piece(token))
                if theirs:
                    truth = next(theirs)
                    divergence += (np.exp(truth) * (truth - ours)).sum()
                    n_agreed += truth.argmax() == ours.argmax()
            advance(1)
    return Perplexity(
        perplexity=float(np.exp(min(surprise / n_tokens, 700))),
        bits_per_byte=float(surprise) / math.log(2) / n_bytes,
        n_tokens=n_tokens,
        kl=float(divergence) / n_tokens if reference else None,
        top1_agreement=int(n_agreed) / n_tokens if reference else None,
    )


def _predictions(model: Model, ids: list[int], n_tokens: int) -> Iterator[np.ndarray]:
    """Log-probabilities over the first `n_tokens`, from the middle of a window on."""
    engine, cache, middle = model._engine, model._engine.new_cache(), len(ids) // 2
    with engine.team.lock:
        engine.feed(cache, ids[:middle])
    for start in range(middle, len(ids) - 1, MAX_ROWS):
        with engine.team.lock:
            rows = [
                row.copy()
                for row in engine.feed_for_every_logit(cache, ids[:-1][start : start + MAX_ROWS])
            ]
        yield from (log_softmax(row[:n_tokens]) for row in rows)
