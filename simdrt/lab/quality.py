"""How well a model predicts a text, and how far it is from a reference model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from simdrt.checks import integer, spelled_out
from simdrt.errors import SimdrtError
from simdrt.generation.sampler import log_softmax
from simdrt.kernels.buffers import PASS_ROWS
from simdrt.lab.models import AnyModel, Loaded, spec_of
from simdrt.lab.reports import COLOURS, Report, Table
from simdrt.model.loading import Loading
from simdrt.model.model import Model
from simdrt.progress import progress_bar
from simdrt.quantization.windows import DEFAULT_WINDOW, windows_of

SMALLEST_WINDOW = 4  # whose second half has a token to score
LARGEST_EXPONENT = 700  # e to a larger power soon overflows


@dataclass(frozen=True, kw_only=True, repr=False)
class Perplexity(Report):
    perplexity: float
    bits_per_byte: float  # unlike perplexity, this compares models with different vocabularies
    n_tokens: int  # that were scored
    kl: float | None  # the mean divergence from the reference's predictions, in nats
    top1_agreement: float | None  # the share of positions where both would choose the same token
    window_perplexities: list[float]

    def figures(self) -> dict[str, float]:
        names = "perplexity", "bits_per_byte", "n_tokens", "kl", "top1_agreement"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _tables(self) -> list[Table]:
        return [Table("", [[name, str(round(value, 4))] for name, value in self.figures().items()])]

    def plot(self) -> Any:
        plot = self._figure(
            7, 3.5, f"Perplexity {self.perplexity:.4g}, over {self.n_tokens:,} tokens"
        )
        logs = np.log(self.window_perplexities)
        axes, margin = plot.subplots(), 2 * logs.std() / max(len(logs) - 1, 1) ** 0.5
        axes.plot(range(1, len(logs) + 1), self.window_perplexities, "o", color=COLOURS[0])
        axes.axhline(self.perplexity, color=COLOURS[1], label="the whole text, ± 2 standard errors")
        axes.axhspan(*self.perplexity * np.exp([-margin, margin]), color=COLOURS[1], alpha=0.2)
        axes.set(xlabel="window", ylabel="perplexity a token")
        axes.locator_params(axis="x", integer=True)
        axes.legend()
        return plot


@spelled_out
def perplexity(
    model: AnyModel,
    text: str,
    *,
    reference: AnyModel | None = None,
    window: int | None = None,
    **options: Unpack[Loading],
) -> Perplexity:
    """How well a model predicts a text: the second half of each window, so that each has context.

    A reference that is a name gets only the model's threads, tokenizer and target.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be the text itself, not {type(text).__name__}")
    ours, theirs, progress = _decoder(model, options), None, options["progress"]
    if reference is not None:
        shared = () if isinstance(reference, Loaded) else ("threads", "tokenizer", "target")
        same = {name: getattr(ours.spec.options, name) for name in shared}
        theirs = _decoder(reference, same | {"progress": progress})
    return _score(ours, text, theirs, window, progress)


def _decoder(model: AnyModel, arguments: Mapping[str, Any]) -> Model:
    if (spec := spec_of(model, arguments, encodes=False)).is_encoder:
        raise ValueError(f"{spec.name} is an encoder, which predicts no tokens")
    return model if isinstance(model, Model) else Model(spec)


def _score(
    model: Model, text: str, reference: Model | None, window: int | None, progress: bool
) -> Perplexity:
    models, codec = [model, *filter(None, [reference])], model.tokenizer.codec
    context = min(each.config.context_length for each in models)
    size = min(DEFAULT_WINDOW, context) if window is None else window
    size = integer("window", size, SMALLEST_WINDOW, context)
    if reference and not codec.has_same_tokens(reference.tokenizer.codec):
        raise SimdrtError("the reference model has another vocabulary")
    n_shared = min(each.tokenizer.vocab_size for each in models)  # not the padding
    windows, surprises = windows_of(model, text, size), list[float]()
    divergence, n_agreed, n_bytes = 0.0, 0, 0
    with progress_bar("Scoring windows", len(windows), shown=progress) as advance:
        for ids in windows:
            streams = [_predictions(each, ids, n_shared) for each in models]
            for token, ours, *theirs in zip(ids[size // 2 + 1 :], *streams, strict=True):
                surprises.append(-float(ours[token]))
                n_bytes += len(codec.piece(token))
                for truth in theirs:
                    divergence += float((np.exp(truth) * (truth - ours)).sum())
                    n_agreed += int(truth.argmax() == ours.argmax())
            advance(1)
    n_tokens, by_window = len(surprises), np.reshape(surprises, (len(windows), -1)).mean(axis=1)
    return Perplexity(
        perplexity=math.exp(min(sum(surprises) / n_tokens, LARGEST_EXPONENT)),
        bits_per_byte=sum(surprises) / math.log(2) / n_bytes,
        n_tokens=n_tokens,
        kl=divergence / n_tokens if reference else None,
        top1_agreement=n_agreed / n_tokens if reference else None,
        window_perplexities=np.exp(by_window.clip(max=LARGEST_EXPONENT)).tolist(),
    )


def _predictions(model: Model, ids: list[int], n_tokens: int) -> Iterator[np.ndarray]:
    """Log-probabilities over the first `n_tokens`, from the middle of a window on."""
    engine, cache, middle = model.engine, model.engine.new_cache(), len(ids) // 2
    with engine.team.lock:
        engine.feed(cache, ids[:middle])
    for start in range(middle, len(ids) - 1, PASS_ROWS):
        with engine.team.lock:
            rows = [
                row.copy()
                for row in engine.feed_for_every_logit(cache, ids[:-1][start : start + PASS_ROWS])
            ]
        yield from (log_softmax(row[:n_tokens]) for row in rows)
