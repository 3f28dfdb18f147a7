"""An encoder as the rest of simdrt uses it. `Encoder` is its public face."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from simdrt.checks import integer
from simdrt.errors import SimdrtError
from simdrt.loaders.purpose import DEFAULT_ENCODER, Recipe
from simdrt.tokenizer.base import Tokenizer, checked_text
from simdrt.tokenizer.wrapping import TEXT, Wrapping, fitting_lengths
from simdrt.transformer.config import Pooling
from simdrt.transformer.encoder_engine import EncoderEngine, Tokens, in_passes

DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
USUAL_PROMPTS = {"query": "", "document": ""}  # so that one program serves every model
CHUNK_CHARACTERS = 2**16  # tokenised at once: enough for the library's threads, and little memory
MAX_TEXT_CHARACTERS = 2**24  # a text is tokenised whole before it is cut, at 100 bytes a character


class LoadedEncoder:
    def __init__(
        self, engine: EncoderEngine, tokenizer: Tokenizer, wrapping: Wrapping, recipe: Recipe
    ) -> None:
        self.engine, self.tokenizer, self.recipe = engine, tokenizer, recipe
        self._wrapping, self.limit = wrapping, engine.config.context_length
        self.prompts = USUAL_PROMPTS | dict(recipe.prompts)
        self.is_reranker = engine.checkpoint.pooling is Pooling.RANK
        if self.limit <= wrapping.n_markers:
            raise ValueError(f"a context of {self.limit} has no room beside the model's markers")

    def require(self, reranks: bool) -> None:
        if self.is_reranker and not reranks:
            raise ValueError(
                "this model is a cross-encoder, which scores pairs and gives no vectors; "
                f"rerank with it, or embed with a model such as {DEFAULT_ENCODER}"
            )
        if reranks and not self.is_reranker:
            raise ValueError(
                "this model gives vectors, and scores no pairs; embed with it, "
                f"or rerank with a cross-encoder such as {DEFAULT_RERANKER}"
            )

    def checked_dimensions(self, dimensions: int | None) -> int:
        width = self.engine.width
        return width if dimensions is None else integer("dimensions", dimensions, 1, width)

    def prompt(self, name: str | None) -> str:
        if (name := self.recipe.default_prompt if name is None else name) is None:
            return ""
        if not isinstance(name, str) or name not in self.prompts:
            raise ValueError(f"prompt_name must be one of {', '.join(self.prompts)}, not {name!r}")
        if any(marker in self.prompts[name] for marker in self.tokenizer._markers()):
            raise ValueError(f"prompt_name {name!r} has control markers, which is not supported")
        return self.prompts[name]

    def passes(
        self, texts: Iterable[str], prompt_name: str | None = None, query: str | None = None
    ) -> Iterator[list[Tokens]]:
        """Tokenises as it goes. With a query, each text is the second of a pair."""
        self.require(reranks=query is not None)
        return in_passes(self._sequences(texts, self.prompt(prompt_name), query))

    def run(self, batch: Sequence[Tokens], dimensions: int | None = None) -> np.ndarray:
        """A vector for each sequence of one pass, or a score."""
        with self.engine.team.lock:
            rows = self.engine.run_pass(batch)[:, :dimensions]
        if not np.isfinite(rows).all():
            raise SimdrtError("the model gave NaN or infinite values; its weights may be damaged")
        if self.is_reranker:
            return rows[:, 0]
        return unit_length(rows) if self.recipe.normalizes else rows

    def _sequences(self, texts: Iterable[str], prompt: str, query: str | None) -> Iterator[Tokens]:
        first = [] if query is None else self._encode([prompt + _checked(query)])
        prefix, n_unpooled = "" if first else prompt, 0
        if prefix and not self.recipe.pools_prompt:
            n_unpooled = self._wrapping.tokens.index(TEXT) + len(self._encode([prefix])[0])
        for chunk in _chunks(map(_checked, texts)):
            for ids in self._encode([prefix + text for text in chunk]):
                yield self._wrapped([*first, ids], n_unpooled)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self.recipe.lowercases:  # a letter at a time, as `tokenizers` does: no final sigma
            texts = ["".join(map(str.lower, text)) for text in texts]
        return self.tokenizer._encode_all(texts)

    def _wrapped(self, parts: list[list[int]], n_unpooled: int) -> Tokens:
        lengths = list(map(len, parts))
        kept = fitting_lengths(lengths, self.limit - self._wrapping.n_markers)
        starts = np.subtract(lengths, kept) if self.recipe.keeps_end else itertools.repeat(0)
        cut = [part[start : start + n] for part, start, n in zip(parts, starts, kept, strict=False)]
        ids, segments = self._wrapping.around(cut)
        if len(ids) <= n_unpooled:
            raise ValueError("a text has no token to pool, and this model adds none to it")
        if max(ids) >= self.engine.config.vocab_size:
            raise SimdrtError(f"wrong tokenizer: it gave the id {max(ids)}, which the model lacks")
        return Tokens(ids, segments, n_unpooled, is_cut=kept != lengths)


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
