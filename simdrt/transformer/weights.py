"""A model's weights: each matrix's format, its place in memory, and filling it."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats import FORMATS
from simdrt.formats.format import GROUP, Format, round_up
from simdrt.formats.matrix import Matrix
from simdrt.kernels.buffers import padded_vector
from simdrt.kernels.packing import pack_kernel, pack_rows
from simdrt.kernels.prepare import CACHE_LINE, Norm
from simdrt.progress import progress_bar
from simdrt.runtime import system
from simdrt.runtime.kernel import Kernel
from simdrt.transformer.tensors import Checkpoint, Tensor, layer_shapes
from simdrt.vector.structs import LANES
from simdrt.vector.targets import Target

logger = logging.getLogger(__name__)

SLAB_BYTES = 2**20  # a thread reads this much of a file at once, and packs it while it is in cache
PROGRESS_BYTES = 2**30  # packing less takes under a second, and shows no bar


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: np.ndarray | None = None


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    output: Linear
    ffn_norm: Norm
    gate: Linear
    up: Linear
    down: Linear


def choose_formats(checkpoint: Checkpoint, quantize: str | None, pure: bool) -> dict[str, Format]:
    """The format of every matrix."""
    formats, misfits = {}, set()
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 2:
            format = FORMATS[quantize or tensor.format]
            if quantize == "q4_0" and not pure and name in ("embedding", "classifier"):
                format = FORMATS["q8_0"]  # no other matrix loses as much in four bits
            if format.is_quantized and tensor.shape[1] % GROUP:
                misfits.add(tensor.shape[1])
                format = FORMATS["f16"]
            formats[name] = format
    for width in sorted(misfits):
        logger.warning("matrices of width %d do not fit blocks of %d, and use f16", width, GROUP)
    return formats


def packed_bytes(checkpoint: Checkpoint, formats: dict[str, Format]) -> dict[str, int]:
    return {
        name: round_up(format.matrix_bytes(*checkpoint.tensors[name].shape), CACHE_LINE)
        for name, format in formats.items()
    }


class Weights:
    """Matrices get their places at once, so that plans can be made, and their values in `fill`."""

    def __init__(self, checkpoint: Checkpoint, formats: dict[str, Format]) -> None:
        self._checkpoint, self._matrices = checkpoint, {}
        # One block in the order of use, so that a prefetch past one matrix starts on the next.
        sizes = packed_bytes(checkpoint, formats)
        self.n_bytes = sum(sizes.values())
        memory = system.allocate(self.n_bytes, huge_pages=True)
        for name, format in formats.items():
            self._matrices[name] = Matrix.inside(memory, format, *checkpoint.tensors[name].shape)
            memory = memory[sizes[name] :]

        self.embedding = self._matrices["embedding"]
        self.layers = [self._layer(index) for index in range(checkpoint.config.n_layers)]
        self.final_norm = self._norm("final_norm")
        self.classifier = Linear(self._matrices.get("classifier", self.embedding))

    def _layer(self, index: int) -> Layer:
        parts = {
            role: (self._linear if len(shape) == 2 else self._norm)(f"{index}.{role}")
            for role, shape in layer_shapes(self._checkpoint.config).items()
        }
        return Layer(**parts)  # type: ignore[arg-type]

    def _linear(self, name: str) -> Linear:
        has_bias = f"{name}.bias" in self._checkpoint.tensors
        return Linear(self._matrices[name], self._vector(f"{name}.bias") if has_bias else None)

    def _norm(self, name: str) -> Norm:
        return Norm(self._vector(name), self._checkpoint.config.norm_epsilon)

    def _vector(self, name: str) -> np.ndarray:
        tensor = self._checkpoint.tensors[name]
        values = tensor.as_float32()
        _check_range(tensor, float(np.abs(values).max()), FORMATS["f32"])
        return padded_vector(values)

    def kernels(self) -> Iterator[Kernel]:
        """Those that `fill` needs."""
        for name, matrix in self._matrices.items():
            yield pack_kernel(matrix.format, self._checkpoint.tensors[name].dtype)

    def fill(self, target: Target, n_threads: int, progress: bool) -> None:
        def pack(slab: tuple[Tensor, Matrix, int, int]) -> int:
            tensor, matrix, start, stop = slab
            rows = tensor.read(start, stop)
            _check_range(tensor, pack_rows(matrix, start, rows, target), matrix.format)
            return rows.nbytes

        slabs, total = [], 0
        for name, matrix in self._matrices.items():
            tensor = self._checkpoint.tensors[name]
            row_bytes = matrix.n_columns * tensor.dtype.itemsize
            height = round_up(SLAB_BYTES // row_bytes + 1, LANES)
            starts = range(0, matrix.n_rows, height)
            slabs += [
                (tensor, matrix, start, min(start + height, matrix.n_rows)) for start in starts
            ]
            total += matrix.n_rows * row_bytes

        pool = ThreadPoolExecutor(n_threads)
        try:
            shown = progress and total > PROGRESS_BYTES
            with progress_bar("Packing weights", total, shown=shown, in_bytes=True) as advance:
                for n_bytes in pool.map(pack, slabs):
                    advance(n_bytes)
        finally:
            pool.shutdown(cancel_futures=True)


def _check_range(tensor: Tensor, peak: float, format: Format) -> None:
    if not np.isfinite(peak):
        raise SimdrtError(f"the weights are damaged: {tensor.name} holds NaN or infinite values")
    if peak > format.largest:
        raise SimdrtError(f"{tensor.name} holds {peak:g}, too large for {format.name}; use f32")
