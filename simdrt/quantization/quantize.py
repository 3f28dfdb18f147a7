"""Converts a model to a GGUF file."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simdrt import ops
from simdrt.checkpoints.tensors import FileTensors
from simdrt.checkpoints.towers import has_tower
from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import ARCHITECTURES
from simdrt.files import is_same_file
from simdrt.formats import FORMATS
from simdrt.formats.matrix import to_ggml
from simdrt.graph.low_rank import merged
from simdrt.graph.tensors import Shape, Tensor
from simdrt.graph.weights import checked_vector
from simdrt.model.head import own_head
from simdrt.model.loading import LoadOptions, ModelSpec, PathLike, resolve
from simdrt.model.model import Model
from simdrt.quantization.calibration import calibrated_matrices, calibration_windows
from simdrt.quantization.writer import Encode, packing, require_storable, write_gguf
from simdrt.runtime.threads import machine_threads
from simdrt.system.files import atomic_output
from simdrt.tokenizer.export import vocabulary_of

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 128  # of each matrix; in a real model they give the share within about 1%
LEAST_SHARE = 0.95


def quantize(
    model: PathLike,
    out: Path,
    *,
    format: str,
    calibrate: bool = False,
    calibration_text: str | None = None,
    **options: Any,
) -> float:
    """Writes `out` whole or not at all, and returns its matrices' bits a weight.

    A `calibration_text` implies `calibrate`, which alone uses text that the model writes. The
    `options` are those of `LoadOptions`.
    """
    wanted = LoadOptions(model, quantize=format, **options)
    require_storable(FORMATS[format])  # before any download
    spec, progress = resolve(wanted), wanted.progress
    for chosen in {*spec.formats.values()}:
        require_storable(chosen)
    if has_tower(spec.source):
        logger.warning("leaving out the vision tower: GGUF keeps that apart, in an mmproj file")
    own_files = *spec.source.versions, spec.tokenizer.path
    if out.exists() and (not out.is_file() or any(is_same_file(own, out) for own in own_files)):
        raise SimdrtError(f"{out} is one of the model's own files, or not a file at all")
    vocabulary = vocabulary_of(spec.tokenizer)
    if spec.source.has_pooling:
        raise SimdrtError(
            "the file would lose this model's pooling, and could not embed; "
            "`simdrt embed -q` quantises an encoder as it loads"
        )
    if moved := [w.stored for w in spec.checkpoint.weights.values() if w.stored.order is not None]:
        raise SimdrtError(
            f"{moved[0].name} runs with its columns in another order, which GGUF cannot say; "
            "run the folder as it is, or quantise the model that it was made from"
        )
    require_lasting_change(spec)
    spec = with_adapter_merged(spec)
    n_threads = wanted.threads or machine_threads().count

    def write(path: Path, encode: Encode) -> None:
        whole, encode = with_head(spec, encode, n_threads)
        write_gguf(path, out.stem, whole, vocabulary, encode)

    with atomic_output(out) as path:  # first, so that a bad name fails before the long work
        if calibrate or calibration_text is not None:
            loaded = Model(replace(spec.with_threads(n_threads), changes_weights=True))
            windows = calibration_windows(loaded, calibration_text, progress)
            packed = calibrated_matrices(spec, loaded.engine, windows, progress)
            write(path, lambda name: to_ggml(packed[name]))
        else:
            with packing(spec, n_threads) as encode:
                write(path, encode)
    return spec.bits_per_weight


def with_head(spec: ModelSpec, encode: Encode, n_threads: int) -> tuple[ModelSpec, Encode]:
    """What to write, if the model has a draft head. That goes first, in case it is damaged."""
    if not spec.checkpoint.open_head:
        return spec, encode
    try:
        _, head = own_head(spec)
        for name in head.checkpoint.weights.keys() - head.formats.keys():
            checked_vector(head.checkpoint.tensors[name])
        with packing(head, n_threads) as encode_head:
            encoded = {name: encode_head(name) for name in head.formats}
    except SimdrtError as error:
        logger.warning("leaving out the draft head: %s", error)
        return spec, encode
    weights = spec.checkpoint.weights | head.checkpoint.weights
    both = replace(spec.checkpoint, settings=head.checkpoint.settings, weights=weights)
    spec = replace(spec, checkpoint=both, formats=spec.formats | head.formats)
    return spec, lambda name: encoded[name] if name in encoded else encode(name)


class _Merged(NamedTuple):
    """The entry that a file would have."""

    name: str
    stored: Tensor

    def tensor(self, shape: Shape) -> Tensor:
        return merged(self.stored)


def with_adapter_merged(spec: ModelSpec) -> ModelSpec:
    """A model's GGUF file has no place to keep an adapter apart."""
    old = spec.checkpoint
    if not any(tensor.change for tensor in old.tensors.values()):
        return spec
    entries = {w.stored_name: _Merged(w.stored_name, w.stored) for w in old.weights.values()}
    new = ARCHITECTURES.find(old.architecture).trace(old.settings, FileTensors(entries))
    formats = {name: format for name, format in spec.formats.items() if name in new.weights}
    new = replace(new, config=old.config, open_head=old.open_head)
    source = replace(spec.source, checkpoint=new)
    return replace(spec, source=source, checkpoint=new, formats=formats)


def require_lasting_change(spec: ModelSpec) -> None:
    """Rounding keeps a small change on average, unless the base already lies on the format's grid.
    Then each weight falls back to where it was."""
    kept = whole = 0.0
    for name, format in spec.formats.items():
        if (tensor := spec.checkpoint.tensors[name]).change and format.pack:
            # The last rows, where an embedding has its new tokens.
            rows = max(0, tensor.n_rows - SAMPLED_ROWS), tensor.n_rows
            before, after = tensor.as_float32(*rows), merged(tensor).as_float32(*rows)
            moved = ops.pack(after, format.name).unpack() - ops.pack(before, format.name).unpack()
            kept += np.sum(moved * (after - before), dtype=float)
            whole += np.sum(np.square(after - before), dtype=float)
    if kept < LEAST_SHARE * whole:
        raise SimdrtError(
            f"in {spec.main_format}, these weights would keep only {max(0, kept / whole):.0%} of "
            "the adapter's change; quantise the model alone and give --lora when you run it, "
            "or use -q f32"
        )
