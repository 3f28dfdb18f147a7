"""Finds the model and the tokenizer that a user means."""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simdrt.checkpoints import gguf, hugging_face, llama2c, sampling
from simdrt.checkpoints.encoders import Recipe, no_pooling
from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import ARCHITECTURES, POOLING_KEY, Family, Tracer
from simdrt.files import (
    HeaderOnly,
    Versions,
    blaming,
    is_same_file,
    reading,
    safetensors,
    spelled,
    versions_of,
)
from simdrt.files.gguf import is_gguf, joined, read_gguf, read_header
from simdrt.graph.builder import Checkpoint
from simdrt.hub.names import locate, locate_adapter
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.gguf import read_vocabulary
from simdrt.tokenizer.loading import (
    as_trained,
    end_ids,
    find_in,
    fits,
    in_place_of,
    of_gguf,
    read_tokenizer,
)
from simdrt.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from simdrt.checkpoints.adapters import Adapter


logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    checkpoint: Checkpoint
    files: list[Path]  # that hold the weights
    own_tokenizer: Callable[[], Tokenizer] | None = None
    end_ids: frozenset[int] = frozenset()  # besides the tokenizer's
    vocabulary: Callable[[], Vocabulary] | None = None  # a GGUF file's
    sampling: Callable[[], dict[str, Any]] = dict  # that its makers recommend
    generation_config: Path | None = None  # which has that, unless the weights' file does
    adapter_files: tuple[Path, ...] = ()
    adapter_folder: Path | None = None  # a PEFT adapter's, which may have a tokenizer's files
    recipe: Recipe | None = None  # an encoder's
    has_pooling: bool = False  # even if it was opened to write text
    # Of every file that decides the weights, from when it was opened.
    versions: Versions = field(default_factory=dict)

    @property
    def listed_end_ids(self) -> frozenset[int]:
        """With its own vocabulary's, which takes time to read."""
        return self.end_ids.union(self.vocabulary().end_ids if self.vocabulary else ())


# Gives a model that is about to download, with meaningless weights. It may wait for the network.
Preview = Callable[[], Source]


def open_model(
    name: str | os.PathLike[str],
    progress: bool,
    lora: str | os.PathLike[str] | None = None,
    on_download: Callable[[Preview], object] = lambda preview: None,
    encodes: bool | None = False,
) -> Source:
    """Reads headers only. A file is recognised by its content, not its name.

    `encodes` asks for an encoder, or for a model that writes text. None takes either. If `name`
    is `HeaderOnly`, the weights mean nothing.
    """
    spelled("model", name)
    adapter = None if lora is None else _open_adapter(lora, progress)
    trace = adapter.trace if adapter else Family.trace

    def check(folder: Path) -> None:
        expected = hugging_face.check_config(folder, trace, encodes)
        on_download(lambda: Source(folder, "Hugging Face", expected, []))

    def peek(urls: list[str]) -> None:
        on_download(lambda: _gguf_preview(Path(name), urls, trace, encodes))

    with reading(os.fspath(name)):
        extras = functools.partial(hugging_face.head_files, encodes=encodes)
        path = locate(name, progress, check=check, peek=peek, extras=extras)
        adapter = _adapter_for(path, adapter)
        is_here = not isinstance(name, HeaderOnly)
        source = _open(path, adapter.trace if adapter else trace, encodes, is_here)
    if not adapter:
        return source
    versions = source.versions | adapter.versions
    source = replace(source, adapter_files=tuple(adapter.versions), versions=versions)
    if not (folder := adapter.folder) or is_same_file(folder, path):
        return source
    return replace(_with_sampling_of(folder, source), adapter_folder=folder)


def _with_sampling_of(folder: Path, source: Source) -> Source:
    if not (path := folder / "generation_config.json").exists():
        return source
    recommended = functools.partial(sampling.of_folder, folder)
    return replace(source, sampling=recommended, generation_config=path)


def _open_adapter(name: str | os.PathLike[str], progress: bool) -> "Adapter":
    from simdrt.checkpoints.adapters import open_adapter

    with reading(spelled("lora", name)):
        return open_adapter(locate_adapter(name, progress))


def _adapter_for(model: Path, given: "Adapter | None") -> "Adapter | None":
    """As in `transformers`, a model's folder may hold an adapter for it."""
    folder = model.parent if model.suffix == ".safetensors" else model
    own = folder / safetensors.ADAPTER_CONFIG
    if not (own.is_file() and (folder / "config.json").exists()):
        return given
    if given or model != folder:
        if not (given and any(is_same_file(own, each) for each in given.versions)):
            logger.warning("leaving out the LoRA adapter in %s", folder)
        return given
    if not (weights := safetensors.weight_files(model)[0]).exists():
        raise SimdrtError(f"{model} has no {weights.name}; an adapter goes after --lora")
    advice = f"for the model without it, name {weights}"
    try:
        adapter = _open_adapter(model, False)
    except SimdrtError as error:
        raise SimdrtError(f"{model} has an adapter; {error}; {advice}") from error
    logger.warning("applying the LoRA adapter in %s; %s", model, advice)
    return adapter


def _open(path: Path, trace: Tracer, encodes: bool | None, is_here: bool) -> Source:
    if path.is_dir() or safetensors.is_safetensors(path):
        return _hugging_face_source(path, trace, encodes, is_here)
    if is_gguf(path):
        return _gguf_source(path, trace, encodes, is_here)
    checkpoint = llama2c.open_checkpoint(path, trace)
    if encodes:
        raise no_pooling(ARCHITECTURES.find(checkpoint.architecture))
    return Source(path, "llama2.c", checkpoint, [path], versions=versions_of([path]))


def _hugging_face_source(path: Path, trace: Tracer, encodes: bool | None, is_here: bool) -> Source:
    """A folder, or a safetensors file in one: a shard stands for them all."""
    folder = path if path.is_dir() else path.parent
    files = safetensors.named_files(path)
    settings = folder / "config.json", folder / safetensors.SHARD_INDEX
    versions = versions_of([*sorted(files), *settings])
    description = hugging_face.read_config(folder, encodes)
    versions |= versions_of(head.dense_files.values() if (head := description.head) else ())
    stored: list[Path] = files if is_here else [*map(HeaderOnly, files)]
    checkpoint = hugging_face.open_checkpoint(folder, description, stored, trace)
    if head:
        context = min(head.recipe.limit, checkpoint.config.context_length)
        checkpoint = checkpoint.with_context(context)
    own_tokenizer = functools.partial(read_tokenizer, folder)
    source = Source(path, "Hugging Face", checkpoint, files, own_tokenizer, end_ids(folder))
    recipe, pools = head.recipe if head else None, (folder / "modules.json").exists()
    source = replace(source, versions=versions, recipe=recipe, has_pooling=pools)
    return _with_sampling_of(folder, source)


def _gguf_source(path: Path, trace: Tracer, encodes: bool | None, is_here: bool) -> Source:
    with blaming(path):
        file = read_gguf(path)
        checkpoint = gguf.open_checkpoint(file, trace, encodes, is_here)
    files = [*{entry.path for entry in file.entries.values()}]
    own_tokenizer = functools.partial(of_gguf, file, path)
    vocabulary = functools.cache(blaming(path)(functools.partial(read_vocabulary, file)))
    versions = versions_of(file.paths)
    source = Source(path, "GGUF", checkpoint, files, own_tokenizer, vocabulary=vocabulary)
    recommended = functools.partial(sampling.of_gguf, file.settings)
    recipe = Recipe() if checkpoint.pooling else None
    pools = bool(file.settings.get(f"{checkpoint.architecture}.{POOLING_KEY}"))
    return replace(
        source, versions=versions, sampling=recommended, recipe=recipe, has_pooling=pools
    )


def _gguf_preview(path: Path, urls: list[str], trace: Tracer, encodes: bool | None) -> Source:
    from simdrt.hub.downloads import RemoteFile, explained

    parts = []
    for url in urls:
        with explained(url):
            parts.append(read_header(file := RemoteFile(url), file.size, path))
    expected = gguf.open_checkpoint(joined(parts), trace, encodes, is_here=False)
    return Source(path, "GGUF", expected, [])


def open_tokenizer(name: str | os.PathLike[str], progress: bool) -> Tokenizer:
    """From a tokenizer file, a GGUF file, a folder with a tokenizer file, or a hub name."""
    with reading(spelled("a tokenizer", name)):
        return read_tokenizer(locate(name, progress, with_weights=False))


def tokenizer_for(
    source: Source,
    name: str | os.PathLike[str] | None,
    progress: bool,
    chat_template: str | None = None,  # in place of its own
) -> Tokenizer:
    n_rows = source.checkpoint.config.vocab_size
    if name is not None:
        tokenizer = open_tokenizer(name, progress)
        if source.vocabulary:
            tokenizer = in_place_of(source.vocabulary(), tokenizer)
    elif source.own_tokenizer:
        tokenizer = source.own_tokenizer()
    else:
        tokenizer = _search(source.path.parent, n_rows, progress)
        logger.info("using the tokenizer %s", tokenizer.path)
    if chat_template:
        tokenizer = replace(tokenizer, chat_template=chat_template, other_templates={})
    if folder := source.adapter_folder:
        tokenizer = as_trained(tokenizer, folder, n_rows, name is not None, bool(chat_template))
    if not fits(tokenizer.vocab_size, n_rows):
        raise SimdrtError(
            f"wrong tokenizer: {tokenizer.path} has {tokenizer.vocab_size} tokens, "
            f"and the model has {n_rows}"
        )
    return replace(tokenizer, n_rows=n_rows)


def _search(model_folder: Path, n_rows: int, progress: bool) -> Tokenizer:
    """Looks beside the model, then in the working folder, then in the catalogue."""
    if found := find_in(model_folder, n_rows) or find_in(Path(), n_rows):
        return found
    from simdrt.hub import catalogue

    if entry := catalogue.tokenizers().get(n_rows):
        return read_tokenizer(entry.fetch(progress, instead="name it with -z"))
    raise SimdrtError(f"found no tokenizer of {n_rows} tokens beside the model; name one with -z")
