"""Brings a model's files to this machine, and takes them away again."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from simdrt.checkpoints.encoders import MODULES, files_of
from simdrt.checkpoints.sources import Source, open_model, tokenizer_for
from simdrt.checkpoints.towers import download_tower
from simdrt.errors import SimdrtError
from simdrt.files import safetensors
from simdrt.files.gguf import part_names
from simdrt.hub import cache, catalogue, names
from simdrt.hub.downloads import SETTINGS_FILES
from simdrt.model.weight_cache import packed_from
from simdrt.tokenizer.loading import find_in


def pull(name: str, lora: str | None, tokenizer: str | None, progress: bool) -> Source:
    """Gets all that a run reads. Headers that show that it cannot run spare the weights' bytes."""
    source = open_model(name, progress, lora, lambda preview: preview(), encodes=None)
    names.locate(name, progress, extras=_optional_files)
    n_rows = source.checkpoint.config.vocab_size
    # A run may start in another folder, so a tokenizer in this one does not count.
    has_tokenizer = tokenizer or source.own_tokenizer or find_in(source.path.parent, n_rows)
    if not has_tokenizer and (entry := catalogue.tokenizers().get(n_rows)):
        entry.fetch(progress, instead="name it with -z")
    if not source.checkpoint.is_head:  # which has its model's
        tokenizer_for(source, tokenizer, progress)
        download_tower(source, name, progress)
    return source


def _optional_files(folder: Path) -> Iterator[str]:
    """A run goes on without the first when it is offline. With the rest, a decoder may embed."""
    yield from (*SETTINGS_FILES, MODULES)
    with contextlib.suppress(SimdrtError):  # with other modules, it still writes text
        yield from files_of(folder)


@dataclass(frozen=True)
class Removal:
    """What would go, with each file's bytes."""

    packed: dict[Path, int]
    downloaded: dict[Path, int] = field(default_factory=dict)  # into simdrt's own cache
    shared: dict[Path, int] = field(default_factory=dict)  # in Hugging Face's
    remove_shared: Callable[[], None] = field(default=lambda: None, compare=False)

    def run(self) -> None:
        for path in *self.packed, *self.downloaded:
            path.unlink(missing_ok=True)
        self.remove_shared()


def removal_of(name: str) -> Removal:
    """A name means what it does to a run. No model is opened, so a damaged one can go too."""
    if path := names.existing(name):
        return _of_own_files(name, path)
    if (entry := catalogue.models().get(name.removesuffix(".bin"))) and entry.find():
        if not (path := entry.cached_path).exists():
            return _of_own_files(name, catalogue.FOLDER / path.name)
        packed = packed_from([path, catalogue.FOLDER / path.name])
        return Removal(packed, {path: path.stat().st_size})
    if hub := names.hub_name(name):
        from simdrt.hub import removal  # imports Hugging Face's library

        if found := removal.removal_of(hub):
            return Removal(packed_from(found.files), {}, found.files, found.run)
    if name and (
        packed := packed_from([path := Path(name).expanduser(), path / safetensors.WEIGHTS])
    ):
        return Removal(packed)  # of files that the user has deleted
    others = ", ".join(cache.names_in(hub.repo)) if hub else ""
    advice = f"; the cache has {others}" if others else names.guess(name)
    raise SimdrtError(f"{name!r} is not downloaded{advice}")


def _of_own_files(name: str, path: Path) -> Removal:
    """Only their packed weights."""
    if path.is_dir():
        files = [each for each in path.iterdir() if each.suffix in (".safetensors", ".json")]
    elif path.suffix == ".safetensors":
        files = safetensors.named_files(path)
    else:
        files = [*map(path.with_name, part_names(path.name))]
    if not (packed := packed_from(files)):
        raise SimdrtError(f"{name} has no packed weights, and simdrt never deletes your own files")
    return Removal(packed)
