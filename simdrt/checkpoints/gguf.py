"""A model in GGUF, by llama.cpp's conventions."""

import itertools
import math
from typing import Any

import numpy as np

from simdrt.checkpoints.encoders import checked_labels, is_wanted_as_encoder, no_pooling
from simdrt.checkpoints.heads import is_by_layer, with_head
from simdrt.checkpoints.tensors import Entry, FileTensors
from simdrt.errors import SimdrtError
from simdrt.families.blocks.attention import DIVISORS
from simdrt.families.blocks.family import (
    ARCHITECTURES,
    HEAD_LAYERS_KEY,
    POOLING_KEY,
    Family,
    Tracer,
)
from simdrt.files.gguf import GgufFile, under
from simdrt.formats import FORMATS
from simdrt.graph.builder import LABELS_KEY, Checkpoint
from simdrt.graph.values import LIMITS, Pooling
from simdrt.settings import count, require, typed


def open_checkpoint(
    file: GgufFile, trace: Tracer, encodes: bool | None = False, is_here: bool = True
) -> Checkpoint:
    """Unless it `is_here`, only its header has been downloaded."""
    architecture = typed(file.settings, "general.architecture", str, "")
    if architecture == "clip":
        raise SimdrtError("it is a vision tower, which goes after --mmproj; name its model's file")
    family, entries = ARCHITECTURES.find(architecture), entries_of(file, is_here)
    table = "output" if family.is_head and "output.weight" in entries else "token_embd"
    if f"{table}.weight" not in entries:
        raise SimdrtError(
            "it has no token_embd.weight: it may be a vocabulary, or an adapter for --lora"
        )
    require(file.settings, {"prism.hadamard.version": None})  # weights for rotated inputs
    settings = under(file.settings, architecture)
    settings["vocab_size"] = math.prod(entries[f"{table}.weight"].shape[:1])
    pooling = typed(settings, POOLING_KEY, int, 0)
    settings.pop(POOLING_KEY, None)
    names = settings.pop(LABELS_KEY, None)
    if is_wanted_as_encoder(family, encodes):
        if pooling == Pooling.RANK or "cls.output.weight" in entries:
            pooling, settings[LABELS_KEY] = Pooling.RANK, _labels(family, entries, names)
        elif pooling not in range(Pooling.MEAN, Pooling.RANK):
            raise no_pooling(family)
        settings[POOLING_KEY] = Pooling(pooling)
        if "token_types.weight" in entries:  # the converter counts one where there are none
            settings["token_type_count"] = file.settings.get("tokenizer.ggml.token_type_count")
    for name in DIVISORS:
        settings.pop(name, None)
        if stored := entries.pop(f"{name}.weight", None):
            settings[name] = _divisors(stored)
    if family.head and settings.get(HEAD_LAYERS_KEY) and "blk.0.attn_norm.weight" not in entries:
        return trace(family.head, settings, _tensors(entries))  # in a file of its own
    heads = {} if family.is_head else _take_head_layers(settings, entries)
    tensors = _tensors(entries)
    checkpoint = trace(family, settings, tensors)
    tensors.refuse_leftovers(family.unused)
    return with_head(checkpoint, family.head, _tensors(heads))


def _tensors(entries: dict[str, Entry]) -> FileTensors:
    if all(each.format != "nvfp4" for each in entries.values()):
        return FileTensors(entries)
    from simdrt.checkpoints.quantized import Scheme

    return FileTensors(Scheme("gguf").joined(entries))  # a matrix may have a scale beside it


def entries_of(file: GgufFile, is_here: bool = True) -> dict[str, Entry]:
    kinds = {kind: _format_of(kind) for kind in {info.ggml_type for info in file.entries.values()}}
    entries = {}
    for name, (shape, kind, path, offset) in file.entries.items():
        format, fault = kinds[kind]
        entries[name] = Entry(name, shape, format, path if is_here else None, offset, fault)
    return entries


def _labels(family: Family, entries: dict[str, Entry], names: object) -> tuple[str, ...]:
    if family.is_causal:  # whose texts would have to go in a template
        raise SimdrtError("a reranker that is a decoder is not supported; use a cross-encoder")
    if missing := {"cls.weight", "cls.output.weight"} - entries.keys():
        raise SimdrtError(
            f"its scores need a dense layer, {min(missing)}, that it lacks. llama.cpp's converter "
            "drops one from BERT classifiers, so name the Hugging Face model instead"
        )
    return checked_labels(names, math.prod(entries["cls.output.weight"].shape[:-1]))


def _format_of(ggml_type: int) -> tuple[str, str]:
    """Its name, or else why there is none."""
    # The built-in names come first, one at a time, so that a start need not import them all.
    for name in itertools.chain((each.name for each in FORMATS.built_in()), FORMATS):
        if FORMATS[name].ggml_type == ggml_type:
            return name, ""
    from gguf import GGMLQuantizationType

    kind = {t.value: t.name for t in GGMLQuantizationType}.get(ggml_type, ggml_type)
    known = ", ".join(name for name, each in FORMATS.items() if each.ggml_type is not None)
    return "", f"has type {kind}; simdrt reads {known.upper()}"


def _divisors(entry: Entry) -> np.ndarray:
    each = entry.tensor((max(1, math.prod(entry.shape)),)).as_float32()
    if not (np.isfinite(each) & (each > 0)).all():
        raise SimdrtError(f"{entry.name} is not all positive numbers")
    return each.astype(float)


def _take_head_layers(settings: dict[str, Any], entries: dict[str, Entry]) -> dict[str, Entry]:
    """Some files end with a draft head's. They leave the settings and the entries."""
    n_stored = count(settings, "block_count", LIMITS["n_layers"])
    if n_extra := count(settings, HEAD_LAYERS_KEY, n_stored - 1, 0):
        settings |= {k: v[:-n_extra] for k, v in settings.items() if is_by_layer(k, v, n_stored)}
        settings |= {"block_count": n_stored - n_extra, HEAD_LAYERS_KEY: 0}
    extra = tuple(f"blk.{layer}." for layer in range(n_stored - n_extra, n_stored))
    return {name: entries.pop(name) for name in list(entries) if name.startswith(extra)}
