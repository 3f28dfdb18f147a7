"""Runs sentence-transformers for `worker.py`, in a Python that need not have simdrt."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers
import torch

VERSION = f"{sentence_transformers.__version__}, torch {torch.__version__}"


def encoder(
    path: Path, job: dict[str, Any], batch: str, sort: str
) -> Callable[[list[str]], np.ndarray]:
    query, size = job["query"], int(batch)
    model = _load(path, job["limit"], reranks=bool(query))

    def by_characters(texts: list[str]) -> np.ndarray:
        options = {"batch_size": size, "show_progress_bar": False}
        if query:
            return model.predict([(query, text) for text in texts], **options)
        return model.encode(texts, **options)

    def by_tokens(texts: list[str]) -> np.ndarray:
        """A call for each batch, since the library would sort them all again."""
        order = np.argsort([-len(ids) for ids in model.tokenizer(texts)["input_ids"]])
        batches = (order[start : start + size] for start in range(0, len(texts), size))
        rows = np.concatenate([by_characters([texts[index] for index in each]) for each in batches])
        return rows[np.argsort(order)]

    return by_tokens if sort == "tokens" else by_characters


@functools.cache
def _load(path: Path, limit: int, reranks: bool) -> Any:
    options = {"device": "cpu", "local_files_only": True}
    if reranks:
        return sentence_transformers.CrossEncoder(str(path), max_length=limit, **options).float()
    model = sentence_transformers.SentenceTransformer(str(path), **options)
    model.max_seq_length = limit
    return model.float()
