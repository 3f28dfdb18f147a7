"""`simdrt.load_encoder`: texts to passes, and their rows to vectors, scores or labels."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, overload

import numpy as np

from simdrt.checkpoints.encoders import DEFAULT_ENCODER, MULTI_LABEL, REGRESSION, Recipe
from simdrt.checks import integer, spelled_out
from simdrt.engine.encoder_engine import EncoderEngine, Tokens, in_passes
from simdrt.errors import SimdrtError
from simdrt.graph.builder import Checkpoint
from simdrt.model import loading
from simdrt.model.excerpts import Excerpt, Excerpter
from simdrt.model.inventory import task_of
from simdrt.model.loading import Loading, LoadOptions, ModelSpec, PathLike, resolve
from simdrt.model.smoothing import smoothed
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.codec import TEXT, Wrapping, checked_text, fitting_lengths

logger = logging.getLogger(__name__)

DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# By task: what such a model does, what the others do not, and one to use.
TASKS = {
    "embed": ("gives vectors", "gives no vectors", f"a model such as {DEFAULT_ENCODER}"),
    "rerank": (
        "is a cross-encoder, which scores pairs",
        "ranks no documents",
        f"a cross-encoder such as {DEFAULT_RERANKER}",
    ),
    "classify": ("gives labels", "has no labels", f"a model such as {DEFAULT_CLASSIFIER}"),
}
# With the names that models give them, so that one program serves many. A model may want only one.
USUAL_PROMPTS = {"query": ["query"], "document": ["document", "passage", "corpus"]}
CHUNK_CHARACTERS = 2**16  # tokenised at once: enough for the library's threads, and little memory
MAX_TEXT_CHARACTERS = 2**24  # one endless word is tokenised whole, at 100 bytes a character

TextOrPair = str | Sequence[str]


class Encoder:
    """A text's result has the same bits in any batch. Threads may share an encoder.

    What follows `classify` is for the rest of simdrt, as are `spec` and `engine`, and may change.
    """

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.source.recipe
        self.spec, self.recipe = spec, (recipe := spec.source.recipe)
        spec = replace(spec, checkpoint=smoothed(spec.checkpoint, spec.formats))
        self.engine, self.tokenizer = engine, tokenizer = loading.build_engine(EncoderEngine, spec)
        self._second_engine = functools.cache(
            lambda: loading.engine_on(engine.weights, EncoderEngine, spec)
        )
        self._wrapping = functools.cache(
            functools.partial(_wrapping, tokenizer, spec.checkpoint, recipe)
        )
        self.task, self.labels = task_of(spec.checkpoint), list(spec.checkpoint.labels)
        self.is_reranker = self.task == "rerank"
        self.dim = min(engine.width, recipe.most_dimensions or engine.width)
        self.context_length = engine.config.context_length  # with the model's markers
        self.n_truncated = 0  # of all the texts so far, those that were cut to that
        self._room(1 + self.is_reranker)
        self._excerpter = Excerpter(tokenizer, self._room(1), recipe.keeps_end, recipe.lowercases)
        self._padding_id = recipe.padding_id if spec.checkpoint.is_causal else None
        if recipe.guesses_pooling:
            logger.warning(
                "%s has no modules.json, so its vectors are the mean of each text's rows. A model "
                "that was trained to embed, such as %s, gives better ones",
                *(spec.name, DEFAULT_ENCODER),
            )

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """float32 (n, dim), pooled and normalised as the model says; (dim,) for one string.

        prompt_name: puts one of the model's prompts before each text, as "query" or "document".
            It is refused if the model's files have none.
        dimensions: keeps so many of each vector's first numbers, before it is normalised.
        """
        dimensions = self.checked_dimensions(dimensions)
        listed = [texts] if isinstance(texts, str) else many_texts("texts", texts)
        passes = self.passes(listed, prompt_name)
        vectors = self._run(passes, (0, dimensions or self.dim), dimensions)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str]) -> np.ndarray:
        """float32 (n,): a cross-encoder's raw scores, in the given order. Higher is better."""
        passes = self.passes(many_texts("documents", documents), query=checked_text(query))
        return self._run(passes, (0,), None)

    @overload
    def classify(self, texts: str) -> dict[str, float]: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, texts: Iterable[TextOrPair]) -> list[dict[str, float]]: ...
    def classify(self, texts: str | Iterable[TextOrPair]) -> Any:
        """For each text, or pair of texts, a dict of label to probability, likeliest first.

        One string gives one dict. A model that was trained for regression gives its raw values.
        """
        listed = [texts] if isinstance(texts, str) else many_texts("texts", texts)
        empty = (0,) if self.is_reranker else (0, len(self.labels))
        scores = self._run(self.passes(listed, task="classify"), empty, None)
        results = [*map(self.labelled, self.probabilities(scores))]
        return results[0] if isinstance(texts, str) else results

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """(n, labels), from what `run` gives, by the rules of `transformers`' pipeline."""
        scores = scores.reshape(-1, len(self.labels)).astype(np.float64)
        if self.recipe.problem_type == REGRESSION:
            return scores.astype(np.float32)
        if self.recipe.problem_type == MULTI_LABEL or len(self.labels) == 1:
            return np.exp(-np.logaddexp(0, -scores)).astype(np.float32)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return (weights / weights.cumsum(axis=1)[:, -1:]).astype(np.float32)  # in one order

    def labelled(self, row: np.ndarray) -> dict[str, float]:
        return {self.labels[n]: float(row[n]) for n in np.argsort(-row, kind="stable")}

    def _run(
        self, passes: Iterable[list[Tokens]], empty: tuple[int, ...], dimensions: int | None
    ) -> np.ndarray:
        results, n_cut = [np.empty(empty, np.float32)], 0
        for batch in passes:
            results.append(self.run(batch, dimensions))
            n_cut += sum(each.is_cut for each in batch)
        with self.engine.team.lock:
            self.n_truncated += n_cut
        if n_cut:
            logger.warning(cut_notice(n_cut, sum(map(len, results)), self.context_length))
        return np.concatenate(results)

    def checked_dimensions(self, dimensions: int | None) -> int | None:
        return None if dimensions is None else integer("dimensions", dimensions, 1, self.dim)

    def prompt(self, name: str | None) -> str:
        prompts = self.recipe.prompts
        if name is None:
            return prompts[self.recipe.default_prompt] if self.recipe.default_prompt else ""
        usual = {
            use: next(filter(None, map(prompts.get, names)), "")
            for use, names in USUAL_PROMPTS.items()
        }
        # One of them may be empty by design. If both are, the files just do not say.
        if any(usual.values()) or self.recipe.needs_no_prompt:
            known = {**prompts, **usual}
        else:
            known = {use: prompt for use, prompt in prompts.items() if use not in usual}
        if not known:
            raise ValueError(
                "prompt_name cannot be used, since this model's files have no prompts. Leave it "
                'out, and put any that its card asks for before each text, such as E5\'s "query: "'
            )
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"prompt_name must be one of {', '.join(known)}, not {name!r}")
        return known[name]

    def passes(
        self,
        texts: Iterable[Any],
        prompt_name: str | None = None,
        query: str | None = None,
        task: str | None = None,
    ) -> Iterator[list[Tokens]]:
        """Tokenises as it goes. With a query, each text is the second of a pair.

        task: by default it is to embed, or with a query to rerank.
        """
        require_task(self.task, task or ("embed" if query is None else "rerank"))
        prompt = self.prompt(prompt_name)
        if task != "classify":
            return in_passes(self._sequences(texts, prompt, query))
        runs = itertools.groupby(map(as_pair, texts), key=lambda pair: pair[0])
        parts = (self._sequences((text for _, text in run), prompt, first) for first, run in runs)
        return in_passes(itertools.chain.from_iterable(parts))

    def run(
        self, batch: Sequence[Tokens], dimensions: int | None = None, *, aside: bool = False
    ) -> np.ndarray:
        """A vector for each sequence of one pass, or a score, or one for each label.

        A pass that runs `aside` has buffers and threads of its own, so it holds up no other.
        """
        engine = self._second_engine() if aside else self.engine
        with engine.team.lock:
            rows = engine.run_pass(batch)[:, :dimensions]
        if not np.isfinite(rows).all():
            raise SimdrtError("the model gave NaN or infinite values; its weights may be damaged")
        if self.labels:
            return rows[:, 0] if self.is_reranker else rows
        # sentence-transformers applies a model's own truncate_dim last of all.
        return (unit_length(rows) if self.recipe.normalizes else rows)[:, : self.dim]

    def _sequences(self, texts: Iterable[str], prompt: str, query: str | None) -> Iterator[Tokens]:
        excerpter = self._excerpter
        first = None if query is None else excerpter.excerpts([prompt + _checked(query)])[0]
        prefix, n_unpooled = "" if first else prompt, 0
        if prefix and not self.recipe.pools_prompt:
            n_unpooled = self._wrapping(1).tokens.index(TEXT) + len(excerpter.encode([prefix])[0])
        for chunk in _chunks(map(_checked, texts)):
            for excerpt in excerpter.excerpts([prefix + text for text in chunk]):
                if first:
                    first, excerpt = excerpter.compared(first, excerpt)
                yield self._wrapped([first, excerpt] if first else [excerpt], n_unpooled)

    def _room(self, n_texts: int) -> int:
        limit = self.context_length
        if (room := limit - self._wrapping(n_texts).n_markers) <= 0:
            raise ValueError(f"a context of {limit} has no room beside the model's markers")
        return room

    def _wrapped(self, parts: list[Excerpt], n_unpooled: int) -> Tokens:
        lengths = [part.n_tokens for part in parts]
        kept = fitting_lengths(lengths, self._room(len(parts)))
        cut = [
            part.ids[len(part.ids) - n :] if self.recipe.keeps_end else part.ids[:n]
            for part, n in zip(parts, kept, strict=True)
        ]
        ids, segments = self._wrapping(len(parts)).around(cut)
        while len(ids) > 1 and ids[-1] == self._padding_id:
            del ids[-1], segments[-1]
        if len(ids) <= n_unpooled:
            raise ValueError("a text has no token to pool, and this model adds none to it")
        if max(ids) >= self.engine.config.vocab_size:
            raise SimdrtError(f"wrong tokenizer: it gave the id {max(ids)}, which the model lacks")
        return Tokens(ids, segments, n_unpooled, is_cut=kept != lengths)


@spelled_out
def load_encoder(model: PathLike = DEFAULT_ENCODER, **options: Unpack[Loading]) -> Encoder:
    """Loads a model that embeds, reranks or classifies. The arguments are `load`'s, but for one.

    context: the most tokens of a text; the default is the model's own limit.
    """
    return Encoder(resolve(LoadOptions(model, **options), encodes=True))


def can_do(own: str, task: str) -> bool:
    """A model of one task may do another: a reranker is a classifier with one label."""
    return own == task or (own, task) == ("rerank", "classify")


def require_task(own: str, task: str) -> None:
    if not can_do(own, task):
        (does, _, _), (_, lack, other) = TASKS[own], TASKS[task]
        raise ValueError(f"this model {does}, and {lack}; {own} with it, or {task} with {other}")


def as_pair(given: Any) -> tuple[str | None, str]:
    """One text is the second of a pair that has no first."""
    if not isinstance(given, list | tuple | np.ndarray):
        return None, checked_text(given)
    if len(given) != 2:
        raise ValueError(f"a pair must have two texts, not {len(given):,}")
    return checked_text(given[0]), checked_text(given[1])


def _wrapping(
    tokenizer: Tokenizer, checkpoint: Checkpoint, recipe: Recipe, n_texts: int
) -> Wrapping:
    """A model with one segment gives it to both texts of a pair."""
    wrapping = tokenizer.wrapping(n_texts)
    table = checkpoint.tensors.get("segments")
    n_segments = table.n_rows if table and recipe.has_segments else 1
    if n_segments > 1 and max(wrapping.segments) >= n_segments:
        raise SimdrtError(f"wrong tokenizer: {tokenizer.path} has segments that the model lacks")
    return wrapping if n_segments > 1 else Wrapping.of(wrapping.tokens)


def cut_notice(n_cut: int, n_texts: int, limit: int) -> str:
    return f"texts cut to the limit of {limit:,} tokens: {n_cut:,} of {n_texts:,}"


def many_texts(name: str, texts: Iterable[Any]) -> Iterable[Any]:
    if isinstance(texts, str | bytes | Mapping) or not isinstance(texts, Iterable):
        raise TypeError(f"{name} must be a list of texts, not a {type(texts).__name__}")
    return texts


def unit_length(rows: np.ndarray) -> np.ndarray:
    squares = np.square(rows, dtype=np.float64).cumsum(axis=1)[:, -1:]  # in one order on any CPU
    return (rows / np.maximum(np.sqrt(squares), 1e-12)).astype(np.float32)


def _checked(text: str) -> str:
    if len(checked_text(text)) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"a text is over the limit of {MAX_TEXT_CHARACTERS:,} characters")
    return text


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    chunk, size = list[str](), 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text) + 1) >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
