"""A model's weights, by name, and their place in memory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from simdrt.codegen.targets import Target
from simdrt.formats.format import Format, round_up
from simdrt.formats.matrix import Matrix
from simdrt.kernels.buffers import padded_vector
from simdrt.kernels.prepare import CACHE_LINE, Norm
from simdrt.progress import progress_bar
from simdrt.runtime.kernel import Kernel
from simdrt.system.memory import allocate
from simdrt.transformer import weight_loading
from simdrt.transformer.tensors import HEAD_NORMS, Checkpoint, layer_shapes

PROGRESS_WEIGHTS = 3 * 10**8  # packing fewer takes about a second, and shows no bar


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
    head_norms: tuple[Norm, Norm] | None  # of each query and each key


def packed_bytes(checkpoint: Checkpoint, formats: dict[str, Format]) -> dict[str, int]:
    return {
        name: round_up(format.matrix_bytes(*checkpoint.tensors[name].shape), CACHE_LINE)
        for name, format in formats.items()
    }


class Weights:
    """Matrices get their places at once, so that plans can be made, and their values in `fill`."""

    def __init__(self, checkpoint: Checkpoint, formats: dict[str, Format]) -> None:
        self._checkpoint, self.matrices = checkpoint, {}
        # One block in the order of use, so that a prefetch past one matrix starts on the next.
        sizes = packed_bytes(checkpoint, formats)
        self.n_bytes = sum(sizes.values())
        self.memory = memory = allocate(self.n_bytes, huge_pages=True)
        for name, format in formats.items():
            self.matrices[name] = Matrix.inside(memory, format, *checkpoint.tensors[name].shape)
            memory = memory[sizes[name] :]

        self.embedding = self.matrices["embedding"]
        self.layers = [self._layer(index) for index in range(checkpoint.config.n_layers)]
        self.final_norm = self._norm("final_norm")
        self.classifier = Linear(self.matrices.get("classifier", self.embedding))

    def _layer(self, index: int) -> Layer:
        parts = {
            role: (self._linear if len(shape) == 2 else self._norm)(f"{index}.{role}")
            for role, shape in layer_shapes(self._checkpoint.config).items()
        }
        q_norm, k_norm = (f"{index}.{role}" for role in HEAD_NORMS)
        has_norms = q_norm in self._checkpoint.tensors
        head_norms = (self._norm(q_norm), self._norm(k_norm)) if has_norms else None
        return Layer(**parts, head_norms=head_norms)  # type: ignore[arg-type]

    def _linear(self, name: str) -> Linear:
        has_bias = f"{name}.bias" in self._checkpoint.tensors
        return Linear(self.matrices[name], self._vector(f"{name}.bias") if has_bias else None)

    def _norm(self, name: str) -> Norm:
        return Norm(self._vector(name), self._checkpoint.config.norm_epsilon)

    def _vector(self, name: str) -> np.ndarray:
        return padded_vector(weight_loading.checked_vector(self._checkpoint.tensors[name]))

    def kernels(self) -> Iterator[Kernel]:
        """Those that `fill` needs."""
        for name, matrix in self.matrices.items():
            yield from weight_loading.kernels_for(self._checkpoint.tensors[name], matrix.format)

    def fill(self, target: Target, n_threads: int, progress: bool) -> None:
        tensors = [self._checkpoint.tensors[name] for name in self.matrices]
        matrices = self.matrices.values()
        with ThreadPoolExecutor(n_threads) as pool:
            guesses = pool.map(
                weight_loading.guess_importance, tensors, [m.format for m in matrices]
            )
            jobs = list(map(weight_loading.Job, tensors, matrices, guesses))
        total = sum(matrix.n_rows * matrix.n_columns for matrix in matrices)
        with progress_bar(
            "Packing weights", total, shown=progress and total > PROGRESS_WEIGHTS
        ) as advance:
            weight_loading.fill(jobs, target, n_threads, advance)
