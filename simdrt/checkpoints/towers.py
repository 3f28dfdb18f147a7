"""Finds a model's vision tower: in its own folder, or in the mmproj file beside its GGUF file."""

import importlib
import math
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from simdrt.checkpoints import gguf
from simdrt.checkpoints.hugging_face import describe, stored_tensors, without_nulls
from simdrt.checkpoints.sources import Source
from simdrt.checkpoints.tensors import OTHER_TOWERS, Entry, FileTensors, HuggingFaceTensors
from simdrt.errors import SimdrtError
from simdrt.families import towers
from simdrt.families.blocks.family import Family
from simdrt.families.blocks.tower import Tower, usual_settings
from simdrt.families.blocks.translation import ConfigJson
from simdrt.files import blaming, not_a, read_json_object, safetensors
from simdrt.files.gguf import GgufFile, is_gguf, read_gguf, under
from simdrt.graph.builder import Checkpoint, Graph
from simdrt.hub.names import companions
from simdrt.settings import Settings

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
MMPROJ_TYPES = "q8_0", "-f16", "bf16"  # to download, the best first
# Where Hugging Face has a tower's tensors, and those that join it to the text model.
PREFIX = re.compile(
    r"(model\.)?((vision_tower\.)?vision_model|vision_tower|visual"
    r"|connector|multi_modal_projector|embed_vision)\."
)


class Found(NamedTuple):
    tower: Tower
    checkpoint: Checkpoint
    files: list[Path]  # that decide its weights


def known_towers() -> Iterator[type[Tower]]:
    for file in pkgutil.iter_modules(towers.__path__):
        yield from importlib.import_module(f"{towers.__name__}.{file.name}").TOWERS


def _kind_of(config: Mapping[str, Any]) -> type[Tower] | None:
    if not isinstance(config.get("vision_config"), dict):
        return None
    return next((t for t in known_towers() if config.get("model_type") in t.model_types), None)


def _folder_of(source: Source) -> Path:
    return source.path if source.path.is_dir() else source.path.parent


def open_tower(
    source: Source, name: str, mmproj: Path | None, token_limit: int | None, progress: bool
) -> Found:
    """Reads headers only, but may download. `name` is the model's, as it was given."""
    for file in source.adapter_files:
        changed = safetensors.read_header(file)[0] if file.suffix == ".safetensors" else ()
        if any(re.search(OTHER_TOWERS, tensor) for tensor in changed):
            raise SimdrtError("the adapter changes the vision tower too; merge it, to use pictures")
    text = Settings(source.checkpoint.settings)
    if mmproj or source.kind == "GGUF":
        header = _read_mmproj(path := mmproj or mmproj_for(source, name, progress))
        with blaming(path):
            return _of_gguf(header, text, token_limit)
    if not _may_see(source):
        raise cannot_see("it has no vision tower that simdrt runs")
    download_tower(source, name, progress)
    return _of_folder(_folder_of(source), source.files, text, token_limit)


def has_tower(source: Source, others: Iterable[str] = ()) -> bool:
    """That simdrt runs. `others` are the files of its repository, which need not be here."""
    if source.kind != "GGUF":
        return _may_see(source)
    return any(map(_is_mmproj, [*os.listdir(source.path.parent), *others])) and _may_see(source)


def _may_see(source: Source) -> bool:
    """By its settings or its vocabulary. A GGUF file also needs its mmproj."""
    if source.vocabulary:
        return not {kind.marker for kind in known_towers()}.isdisjoint(source.vocabulary().pieces)
    is_folder = source.kind == "Hugging Face"
    return is_folder and bool(_kind_of(read_json_object(_folder_of(source) / "config.json")))


def download_tower(source: Source, name: str, progress: bool) -> Path | None:
    """What only pictures need of a hub model's files, and the folder that has it."""

    def choose(names: list[str]) -> list[str]:
        if source.kind != "GGUF":
            return [each for each in names if each in PROCESSOR_FILES]
        found = [each for each in names if _is_mmproj(each) and "/" not in each]
        return sorted(found, key=lambda n: [kind not in n.lower() for kind in MMPROJ_TYPES])[:1]

    return companions(name, choose, progress) if _may_see(source) else None


def cannot_see(reason: str) -> ValueError:
    known = ", ".join(sorted(name for kind in known_towers() for name in kind.model_types))
    return ValueError(f"this model cannot see pictures: {reason}. These types can: {known}")


def _of_folder(folder: Path, files: list[Path], text: Settings, token_limit: int | None) -> Found:
    older, newer = (read_json_object(folder / name, optional=True) for name in PROCESSOR_FILES)
    if not isinstance(processor := newer.get("image_processor") or older or None, dict):
        raise SimdrtError(f"{folder} has no {PROCESSOR_FILES[0]}, which says how to scale pictures")
    config = read_json_object(path := folder / "config.json")
    entries = stored_tensors(folder, files, describe(config).scheme)
    if not (own := {n[m.end() :]: e for n, e in entries.items() if (m := PREFIX.match(n))}):
        raise cannot_see("its weights were saved without the vision tower")
    with blaming(folder):
        found = tower_in_config(config, processor, FileTensors(own), text, token_limit)
    return found._replace(files=[*files, path])


def tower_in_config(
    config: Mapping[str, Any],
    processor: Mapping[str, Any],
    stored: FileTensors,
    text: Settings,
    token_limit: int | None,
) -> Found:
    kind, given = _kind_of(config), ConfigJson(without_nulls(processor))
    assert kind
    vision = ConfigJson({**kind.defaults, **without_nulls(config["vision_config"])})
    settings = usual_settings(vision, given) | kind.translate(vision, ConfigJson(config), given)
    settings = without_nulls(settings) | {"projection_dim": text["embedding_length"]}
    names = Family("", (), Graph.embed, tensors=kind.tensors, layer_prefix=kind.layer_prefix)
    tower = kind(Settings(settings), text, token_limit)
    checkpoint = tower.trace(HuggingFaceTensors(stored, names, settings))
    stored.refuse_leftovers(kind.unused)
    return Found(tower, checkpoint, [])


def _projector(file: GgufFile) -> Any:
    return file.settings.get("clip.vision.projector_type") or file.settings.get(
        "clip.projector_type"
    )


def _of_gguf(file: GgufFile, text: Settings, token_limit: int | None) -> Found:
    if not _projector(file):
        raise SimdrtError("it is no mmproj file, or has no vision tower")
    if not (kind := next((t for t in known_towers() if t.projector == _projector(file)), None)):
        raise SimdrtError(f"a vision tower of the type {_projector(file)!r:.60} is not supported")
    settings = Settings(under(file.settings, "clip.vision"))
    if (width := settings.positive("projection_dim")) != text["embedding_length"]:
        raise SimdrtError(f"it is for a model of width {width}, and so not for this one")
    entries = {n.removeprefix("v."): e for n, e in gguf.entries_of(file).items()}
    if table := entries.get("position_embd.weight"):
        settings = Settings({**settings, "position_count": math.prod(table.shape[-2:-1])})
    stored, tower = FileTensors(_unswapped(entries, settings)), kind(settings, text, token_limit)
    checkpoint = tower.trace(stored)
    stored.refuse_leftovers(r"^(mm\.)?a\.")  # an audio tower's
    return Found(tower, checkpoint, [*file.paths])


def _unswapped(entries: dict[str, Entry], settings: Settings) -> dict[str, Entry]:
    """Files of early 2025 have the names of each feed-forward block's two matrices swapped."""
    down, dim = entries.get("blk.0.ffn_down.weight"), settings.get("embedding_length")
    if not down or down.shape[1:] != (dim,) or down.shape[0] == dim:
        return entries
    other = {"up": "down", "down": "up"}
    return {re.sub("(?<=ffn_)(up|down)", lambda m: other[m[0]], n): e for n, e in entries.items()}


def _is_mmproj(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf") and name[:2] != "._"


def _read_mmproj(path: Path) -> GgufFile:
    if not is_gguf(path):
        raise not_a("GGUF file", path, "it does not start like one")
    with blaming(path):
        return read_gguf(path)


def _mmproj_files(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if _is_mmproj(name)]


def mmproj_for(source: Source, name: str, progress: bool) -> Path:
    """A folder may hold other models' too. Of one model's, the smallest is chosen."""
    folder, text = source.path.parent, Settings(source.checkpoint.settings)
    if not _mmproj_files(folder):
        folder = download_tower(source, name, progress) or folder
    origins, markers, faults = dict[Path, str](), dict[Path, str](), list[str]()
    for path in _mmproj_files(folder):
        try:
            file = _read_mmproj(path)
            with blaming(path):
                markers[path] = _of_gguf(file, text, None).tower.marker
            origins[path] = _origin(file)
        except SimdrtError as error:  # which matters only if no other fits
            faults.append(f" ({error})")
    if not (paths := [*origins]):
        raise cannot_see(f"no mmproj file beside it fits{''.join(faults)}; --mmproj names one")
    if len(paths) > 1 and source.vocabulary:  # several families share some widths
        paths = [path for path in paths if markers[path] in source.vocabulary().pieces] or paths
    own = _origin(read_gguf(source.path))
    paths = [path for path in paths if origins[path] == own] or paths
    if len({origins[path] for path in paths}) > 1:
        names = ", ".join(path.name for path in paths)
        raise SimdrtError(f"several vision towers fit this model; give one as --mmproj: {names}")
    return min(paths, key=lambda path: path.stat().st_size)


def _origin(file: GgufFile) -> str:
    return str(file.settings.get("general.name", ""))
