"""Converts a model to a GGUF file."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats.ggml import to_ggml
from simdrt.formats.matrix import Matrix
from simdrt.generation.loading import Blueprint, PathLike, draw_up, load_model
from simdrt.lab.quantization.calibration import importances
from simdrt.loaders.gguf_writer import write_gguf
from simdrt.loaders.sources import tokenizer_for
from simdrt.progress import progress_bar
from simdrt.runtime import linker
from simdrt.runtime.threads import machine_threads
from simdrt.system.files import atomic_output
from simdrt.system.memory import allocate
from simdrt.tokenizer.export import vocabulary_of
from simdrt.tokenizer.vocabulary import Vocabulary
from simdrt.transformer import weight_loading
from simdrt.transformer.importance import guess_importances


def quantize(
    model: PathLike,
    out: Path,
    *,
    format: str,
    pure: bool = False,
    calibration_text: str | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    lora: PathLike | None = None,
    progress: bool = True,
) -> float:
    """Writes `out` whole or not at all, and returns its matrices' bits a weight."""
    plan = draw_up(model, quantize=format, pure=pure, threads=threads, lora=lora, progress=progress)
    if out.exists() and (
        not out.is_file()
        or any(map(out.samefile, [*plan.source.files, *plan.source.adapter_files]))
    ):
        raise SimdrtError(f"{out} is one of the model's own files, or not a file at all")
    vocabulary = vocabulary_of(tokenizer_for(plan.source, tokenizer, progress))
    with atomic_output(out) as path:  # first, so that a bad name fails before the long work
        measured = {}
        if calibration_text is not None:
            unquantized = load_model(
                model, threads=threads, tokenizer=tokenizer, lora=lora, progress=progress
            )
            measured = importances(unquantized, calibration_text, progress)
            del unquantized
        n_threads = threads or machine_threads().count
        write_model(path, out.stem, plan, vocabulary, measured, n_threads, progress)
    return plan.bits_per_weight


def write_model(
    path: Path,
    name: str,
    plan: Blueprint,
    vocabulary: Vocabulary,
    importance: dict[str, np.ndarray],
    n_threads: int,
    progress: bool,
) -> None:
    """A matrix with no measured `importance` is packed as it would be at load."""
    end_ids = dict.fromkeys([*vocabulary.end_ids, *sorted(plan.source.end_ids)])
    vocabulary = dataclasses.replace(vocabulary, end_ids=tuple(end_ids))
    matrices = [(plan.checkpoint.tensors[key], chosen) for key, chosen in plan.formats.items()]
    kernels = [kernel for matrix in matrices for kernel in weight_loading.kernels_for(*matrix)]
    linker.load_kernels(kernels, plan.target, progress=progress)
    importance = guess_importances(plan.checkpoint, plan.formats, n_threads) | importance
    with progress_bar("Quantising", plan.n_weights, shown=progress) as advance:
        encode = partial(_encode, plan, importance, n_threads, advance)
        write_gguf(path, plan.checkpoint, vocabulary, plan.formats, encode, name, plan.main_format)


def _encode(
    plan: Blueprint,
    measured: dict[str, np.ndarray],
    n_threads: int,
    advance: Callable[[int], object],
    name: str,
) -> np.ndarray:
    """One matrix as GGML's rows."""
    weight = plan.checkpoint.weights[name]
    tensor, format, importance = weight.tensor, plan.formats[name], measured.get(name)
    matrix = Matrix.inside(allocate(format.matrix_bytes(*tensor.shape)), format, *tensor.shape)
    weight_loading.fill(
        [weight_loading.Job(tensor, matrix, importance)], plan.target, n_threads, advance
    )
    return np.ascontiguousarray(to_ggml(matrix))
