"""The model that a job names: a checksum of it that needs no loading, and then the model itself."""

import copy
import os
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from simdrt.batch.job import checksum
from simdrt.families.blocks.rope import linear_divisors
from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.loading import build, draw_up
from simdrt.loaders.files import read_json_object, reading
from simdrt.loaders.sources import tokenizer_for
from simdrt.loaders.tokenizer_stamp import first_stamp_of, stamp_of
from simdrt.transformer.cache_type import default_cache_type, warn_of_large_biases
from simdrt.transformer.fusion import fusion_names

READ_BYTES = 2**20  # small enough to be summed while it is still in the CPU's cache

FIRST_DEFAULT_CONTEXT = 2048

# Stamps cover these settings in other ways. A model that has any other adds them all.
FIRST_KEYS = {
    *("vocab_size", "context_length", "block_count", "embedding_length", "feed_forward_length"),
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length")),
    *("attention.layer_norm_rms_epsilon", "attention.sliding_window", "rope_freqs"),
    *("rope.freq_base", "rope.dimension_count", "rope.scaling.type", "rope.scaling.factor"),
}


@dataclass(frozen=True, kw_only=True)
class ModelChoice:
    """The arguments of `simdrt.load`, and a draft model's name. It can be sent to a worker."""

    model: str
    quantize: str | None = None
    pure: bool = False
    threads: int | None = None
    tokenizer: str | None = None
    context: int | None = None
    lora: str | None = None
    kv_cache: str | None = None
    chat_template: str | None = None
    no_fuse: str | None = None
    draft: str | None = None
    as_first_release: bool = False  # for a job that the first release began
    lacked_template: bool = False  # that release did not fetch one that the hub's cache lacked

    def from_any_folder(self) -> "ModelChoice":
        """With absolute paths. Names in the catalogue or on the hub stay as they are."""

        def anchored(name: str) -> str:
            return os.path.abspath(name) if os.path.exists(name) else name

        return replace(
            self,
            model=anchored(self.model),
            tokenizer=self.tokenizer and anchored(self.tokenizer),
            lora=self.lora and anchored(self.lora),
            chat_template=self.chat_template and anchored(self.chat_template),
            draft=self.draft and anchored(self.draft),
        )


class ModelFiles:
    def __init__(self, choice: ModelChoice, progress: bool) -> None:
        self.choice, self._progress = choice, progress
        self._no_fuse = fusion_names(choice.no_fuse)
        self._blueprint = draw_up(
            choice.model,
            quantize=choice.quantize,
            pure=choice.pure,
            threads=choice.threads,
            context=choice.context,
            lora=choice.lora,
            kv_cache=choice.kv_cache,
            chat_template=choice.chat_template,
            progress=progress,
        )
        warn_of_large_biases(self._blueprint.checkpoint, self._blueprint.cache_type)
        self._tokenizer = tokenizer_for(
            self._blueprint.source, choice.tokenizer, progress, self._blueprint.chat_template
        )

    def as_stamped(self, model_checksum: str) -> "ModelFiles":
        """A job that the first release began must go on with the bits that it had."""
        if self.checksum() == model_checksum:
            return self
        choice = self._as_first_release_read_it()
        first = copy.copy(self) if choice == self.choice else ModelFiles(choice, self._progress)
        for lacked_template in False, True:
            first.choice = replace(choice, as_first_release=True, lacked_template=lacked_template)
            if first.checksum() == model_checksum:
                return first
        return self

    def _as_first_release_read_it(self) -> ModelChoice:
        """It saw no adapter in a model's folder, and had one default context for all families."""
        choice, source = self.choice, self._blueprint.source
        if source.kind != "Hugging Face":
            return choice
        if source.adapter_files and not choice.lora:
            choice = replace(choice, model=str(source.files[0]))
        config = read_json_object(source.files[0].with_name("config.json"))
        if not (choice.context or config.get("max_position_embeddings")):
            context = min(FIRST_DEFAULT_CONTEXT, self._blueprint.checkpoint.config.context_length)
            choice = replace(choice, context=context)
        return choice

    @cached_property
    def _file_checksums(self) -> list[int]:
        source = self._blueprint.source
        files = {*source.files, *source.adapter_files, self._tokenizer._path}
        return sorted(map(_file_checksum, files))

    def checksum(self) -> str:
        """Of what can change the output: the files' contents, and not their names or the CPU."""
        blueprint = self._blueprint
        source, config = blueprint.source, blueprint.checkpoint.config
        settings = blueprint.checkpoint.settings
        is_as_first = source.kind != "Hugging Face" or settings.keys() <= FIRST_KEYS
        has_default_cache = blueprint.cache_type is default_cache_type(blueprint.formats)
        theta = config.rope_theta
        if source.kind == "GGUF" and theta.is_integer():  # as stamps have always spelled it
            theta = int(theta)
        return checksum(
            {
                "files": self._file_checksums,
                # A matrix's name is part of every stamp, so it can never change.
                "formats": {name: format.name for name, format in blueprint.formats.items()},
                # A Hugging Face folder keeps the rest in other files.
                "context": [config.context_length, config.sliding_window],
                "norm": config.norm_epsilon,
                "rope": [theta, _rounded(linear_divisors(settings))],
            }
            | self._tokenizer_stamp()
            | ({} if is_as_first else {"settings": {k: _rounded(v) for k, v in settings.items()}})
            | ({} if has_default_cache else {"kv_cache": blueprint.cache_type.name})
            | ({} if self.choice.as_first_release else {"release": 2})
        )

    def _tokenizer_stamp(self) -> dict[str, Any]:
        if self.choice.as_first_release and not self._blueprint.chat_template:
            lacked_template = self.choice.lacked_template
            return first_stamp_of(self._tokenizer, self._blueprint.source, lacked_template)
        return stamp_of(self._tokenizer, self._blueprint.source)

    def load(self, max_threads: int | None = None) -> tuple[LoadedModel, LoadedModel | None]:
        """The model and its draft. `max_threads` gives way to a count that was asked for."""
        choice = self.choice
        blueprint = (
            self._blueprint.as_first_release() if choice.as_first_release else self._blueprint
        )
        if max_threads and not choice.threads:
            blueprint = blueprint.with_threads(min(max_threads, blueprint.tuning.prefill_threads))
        # A tokenizer that was searched for is named, so that it is not reported twice.
        found = None if blueprint.source.own_tokenizer else self._tokenizer._path
        model = build(blueprint, choice.tokenizer or found, self._no_fuse, self._progress)
        return model, None if choice.draft is None else model.draft_model(choice.draft)


def _file_checksum(path: Path) -> int:
    total = 0
    with reading(path), path.open("rb") as file:
        while block := file.read(READ_BYTES):
            total = zlib.crc32(block, total)
    return total


def _rounded(values: Any) -> Any:
    """To float32, since the last bits of a computed float64 differ between machines."""
    return values if isinstance(values, str) else np.asarray(values, np.float32).ravel().tolist()
