"""The models that are downloaded, by their headers. It asks no network."""

import os
from dataclasses import dataclass
from pathlib import Path

from simdrt import registry
from simdrt.checkpoints.sources import Source, open_model
from simdrt.checkpoints.towers import has_tower
from simdrt.errors import SimdrtError
from simdrt.files import versions_of
from simdrt.files.gguf import part_names
from simdrt.graph.builder import Checkpoint
from simdrt.hub import cache, catalogue
from simdrt.hub.downloads import WHOLE_VOCABULARIES
from simdrt.hub.names import hub_name


@dataclass(frozen=True)
class Downloaded:
    name: str  # which reaches it with no network
    path: Path
    task: str  # "generate", "embed", "rerank", "classify" or "draft"
    architecture: str
    n_bytes: int  # of its weights' files
    context_length: int
    files: tuple[Path, ...] = ()  # that hold its weights
    guesses_pooling: bool = False  # an encoder that was not trained for its task
    sees_pictures: bool = False

    @classmethod
    def of(cls, name: str, source: Source) -> "Downloaded":
        checkpoint = source.checkpoint
        n_bytes = sum(file.stat().st_size for file in source.files)
        context_length = checkpoint.config.context_length
        task, guesses = task_of(checkpoint), bool(source.recipe and source.recipe.guesses_pooling)
        sees = has_tower(source)
        sizes = n_bytes, context_length, tuple(source.files)
        return cls(name, source.path, task, checkpoint.architecture, *sizes, guesses, sees)


def task_of(checkpoint: Checkpoint) -> str:
    """A decoder with one label is a reward model, or else needs its pairs in a template."""
    if labels := checkpoint.labels:
        return "classify" if len(labels) > 1 or checkpoint.is_causal else "rerank"
    return "embed" if checkpoint.pooling else "draft" if checkpoint.is_head else "generate"


# By name: all that decided a description, and that description, or None for what cannot run.
_remembered: dict[str, tuple[object, Downloaded | None]] = {}


def downloaded(prefix: str = "") -> list[Downloaded]:
    """Those that are whole and that simdrt can run. A later call opens only what has changed."""
    paths = {name: path for name, entry in catalogue.models().items() if (path := entry.find())}
    # Other libraries keep some repositories under old names with no owner.
    paths |= {n if hub_name(n) else str(path): path for n, path in cache.hub_paths().items()}
    found = (_recalled(name, path) for name, path in paths.items() if name.startswith(prefix))
    return [model for model in found if model]


def _recalled(name: str, path: Path) -> Downloaded | None:
    state = versions_of(_files_of(path)), registry.plugins()  # a plug-in may bring its family
    if name not in _remembered or _remembered[name][0] != state:
        _remembered[name] = state, _described(name, path)
    return _remembered[name][1]


def _files_of(path: Path) -> list[Path]:
    inside = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    return inside or [path.with_name(name) for name in part_names(path.name)]


def _described(name: str, path: Path) -> Downloaded | None:
    if os.path.isdir(path) and not any(cache.has(path, file) for file in WHOLE_VOCABULARIES):
        return None
    # A decoder that was trained to embed says so only in sentence-transformers' file.
    encodes = cache.has(path, "modules.json") or None
    try:
        return Downloaded.of(name, open_model(path, False, encodes=encodes))
    except (SimdrtError, OSError):  # another process may be removing it
        return None
