"""How a model would run and what it could do, whether or not it is downloaded."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from simdrt.chat.dialect import dialect_of, reasoning_of
from simdrt.checkpoints import hugging_face
from simdrt.checkpoints.towers import has_tower
from simdrt.engine.quantized_copy import draft_copy_bytes
from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import Family
from simdrt.graph import weights
from simdrt.hub import downloads, outlines
from simdrt.hub.names import hub_name, locate
from simdrt.kernels.cache_formats import CACHE_FORMATS
from simdrt.model.loading import LoadOptions, ModelSpec, resolve
from simdrt.tokenizer.filling import Filler

# Python, the libraries and the buffers stay under this: bench/memory.py
RUNTIME_BYTES = 200 * 10**6
KEY_BIASES = "attn_k.bias", "attn_qkv.bias"


class Preview(NamedTuple):
    spec: ModelSpec
    download_bytes: int  # 0 if it is here
    abilities: dict[str, bool]  # less those that only a tokenizer shows, if that has a problem
    tokenizer_problem: str | None


def preview_of(options: LoadOptions) -> Preview:
    """It leaves none of a hub model's files behind. One that cannot run raises why."""
    name = os.fspath(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        path, n_bytes = _headers_of(name, Path(scratch))
        with _as_verdict(name, path if n_bytes else None):
            spec = resolve(replace(options, model=path), encodes=None)
        # Only their values would tell whether the KV cache must be in floats.
        stored = (each.stored_name for each in spec.checkpoint.weights.values())
        if n_bytes and any(tensor.endswith(KEY_BIASES) for tensor in stored):
            spec = replace(spec, kv_cache=spec.kv_cache or CACHE_FORMATS["f32"])
        abilities = {"pictures": has_tower(spec.source, _listing(name, spec) if n_bytes else ())}
        try:
            return Preview(spec, n_bytes, _abilities_in_text(spec) | abilities, None)
        except SimdrtError as error:
            return Preview(spec, n_bytes, abilities, _named(error, name, path if n_bytes else None))


def _listing(name: str, spec: ModelSpec) -> list[str]:
    """Of a GGUF model's repository, which may have its vision tower. Offline, it has none."""
    hub = None if os.path.exists(name) or spec.source.kind != "GGUF" else hub_name(name)
    with contextlib.suppress(SimdrtError):
        return downloads.Repository(hub.repo, hub.revision, False).names() if hub else []
    return []


def _abilities_in_text(spec: ModelSpec) -> dict[str, bool]:
    abilities = dict.fromkeys(["chat", "tools", "reasoning", "infill"], False)
    # A llama2.c checkpoint has none of these, and looking for its tokenizer may download one.
    if spec.checkpoint.is_head or not spec.source.own_tokenizer:
        return abilities
    tokenizer = spec.tokenizer  # an encoder needs one too
    if spec.is_encoder:
        return abilities
    if tokenizer.chat_template or tokenizer.guessed_template:
        dialect = dialect_of(tokenizer.template(has_tools=True), **tokenizer.named_tokens)
        reasoning = reasoning_of(tokenizer, tokenizer.template())
        abilities |= {"chat": True, "tools": dialect.lists_tools, "reasoning": bool(reasoning)}
    return abilities | {"infill": Filler(tokenizer).can_fill}


def _headers_of(name: str, scratch: Path) -> tuple[Path, int]:
    """The model itself if it is all here, or else its outline."""

    def extras(folder: Path) -> Iterator[str]:
        with _as_verdict(name, folder):
            yield from hugging_face.head_files(folder, encodes=None)

    def check(folder: Path) -> None:
        with _as_verdict(name, folder):
            hugging_face.check_config(folder, Family.trace, encodes=None)

    with contextlib.suppress(downloads.ForbiddenError), downloads.forbidden():
        return locate(name, False, extras=extras), 0
    return outlines.fetch(name, scratch, check, extras)


@contextlib.contextmanager
def _as_verdict(name: str, stand_in: Path | None) -> Iterator[None]:
    try:
        yield
    except SimdrtError as error:
        reason = _named(error, name, stand_in).removeprefix(f"{name}: ")
        raise SimdrtError(f"{name} will not run: {reason}") from error


def _named(error: SimdrtError, name: str, stand_in: Path | None) -> str:
    """A temporary path would mean nothing to the user."""
    return str(error) if stand_in is None else str(error).replace(str(stand_in), name)


class Memory(NamedTuple):
    """In bytes, for one sequence that fills the context."""

    weights: int
    kv_cache: int
    kv_cache_per_token: int
    draft_copy: int  # which a float model makes of itself, if there is room

    @classmethod
    def of(cls, spec: ModelSpec) -> "Memory":
        config, layout = spec.checkpoint.config, spec.layout
        n_sharing = config.n_layers if spec.is_encoder else 1  # an encoder keeps one layer's
        kv_cache = layout.most_bytes(config.context_length) // n_sharing
        per_token = (layout.bytes_read(1) - layout.bytes_read(0)) // n_sharing
        draft_copy = 0 if spec.is_encoder else draft_copy_bytes(spec.checkpoint, spec.formats)
        return cls(spec.weight_bytes, kv_cache, per_token, draft_copy)

    @property
    def least(self) -> int:
        return self.weights + RUNTIME_BYTES

    @property
    def most(self) -> int:
        return self.least + self.kv_cache + self.draft_copy


def quantized(spec: ModelSpec, format: str) -> ModelSpec:
    """As with `-q`, but for its notices: nobody has asked for this format."""
    weights.logger.addFilter(silence := lambda record: False)
    try:
        formats = weights.choose_formats(spec.checkpoint.weights, format, spec.options.pure)
    finally:
        weights.logger.removeFilter(silence)
    n_bytes = sum(weights.packed_bytes(spec.checkpoint.weights, formats).values())
    return replace(spec, formats=formats, weight_bytes=n_bytes)
