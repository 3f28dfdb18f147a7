"""Converts a model to a GGUF file."""

import dataclasses
from pathlib import Path

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats.ggml import to_ggml
from simdrt.formats.matrix import Matrix
from simdrt.generation.loading import PathLike, draw_up, load
from simdrt.lab.calibration import importances
from simdrt.loaders.gguf_writer import write_gguf
from simdrt.loaders.sources import tokenizer_for
from simdrt.progress import progress_bar
from simdrt.runtime import linker, system
from simdrt.runtime.threads import machine_threads
from simdrt.tokenizer.export import vocabulary_of
from simdrt.transformer import filling
from simdrt.transformer.tensors import Tensor


def quantize(
    model: PathLike,
    out: Path,
    *,
    format: str,
    pure: bool = False,
    calibration_text: str | None = None,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> float:
    """Writes `out` whole or not at all, and returns its matrices' bits a weight."""
    plan = draw_up(
        model,
        quantize=format,
        pure=pure,
        threads=threads,
        context=None,
        target=None,
        progress=progress,
    )
    tensors, n_threads = plan.checkpoint.tensors, threads or machine_threads().count
    if out.exists() and (not out.is_file() or any(map(out.samefile, plan.source.files))):
        raise SimdrtError(
            f"{out} is one of the model's own files, or not a file; choose another name"
        )
    vocabulary = vocabulary_of(tokenizer_for(plan.source, tokenizer, progress))
    end_ids = tuple(dict.fromkeys([*vocabulary.end_ids, *sorted(plan.source.end_ids)]))
    vocabulary = dataclasses.replace(vocabulary, end_ids=end_ids)
    shapes = {name: tensors[name].shape for name in plan.formats}
    n_weights = sum(rows * columns for rows, columns in shapes.values())

    with system.atomic_output(out) as scratch_path:
        importance = {n: filling.guess_importance(tensors[n], f) for n, f in plan.formats.items()}
        if calibration_text is not None:
            original = load(
                model, threads=threads, tokenizer=tokenizer, no_fuse="all", progress=progress
            )
            importance |= importances(original, calibration_text, progress)
            del original
        kernels = [
            k for name, f in plan.formats.items() for k in filling.kernels_for(tensors[name], f)
        ]
        linker.load_kernels(kernels, plan.target, progress=progress)
        with progress_bar("Quantising", n_weights, shown=progress) as advance:

            def encode(name: str, tensor: Tensor) -> np.ndarray:
                n_bytes = plan.formats[name].matrix_bytes(*tensor.shape)
                matrix = Matrix.inside(system.allocate(n_bytes), plan.formats[name], *tensor.shape)
                filling.fill(
                    [filling.Job(tensor, matrix, importance[name])],
                    plan.target,
                    n_threads,
                    advance,
                )
                return np.ascontiguousarray(to_ggml(matrix))

            write_gguf(
                scratch_path,
                plan.checkpoint,
                vocabulary,
                plan.formats,
                encode,
                name=out.stem,
                main_format=format,
            )
    n_bytes = sum(
        rows * plan.formats[name].row_bytes(columns) for name, (rows, columns) in shapes.items()
    )
    return 8 * n_bytes / n_weights
