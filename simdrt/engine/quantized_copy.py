"""A float model's own draft: the same pass, with its matrices quantised.

It shares the model's vectors, tables and adapter, and runs on the model's KV cache.
"""

import copy
from dataclasses import replace

import numpy as np

from simdrt.engine.engine import Engine, bytes_per_token
from simdrt.errors import NotEnoughMemory
from simdrt.formats import FORMATS
from simdrt.formats.format import Format
from simdrt.graph.builder import Checkpoint
from simdrt.graph.operations import INPUT_SCALES, Node, Normalize, Project
from simdrt.graph.tensors import Role
from simdrt.graph.values import Value
from simdrt.graph.weights import Weights, packed_bytes
from simdrt.kernels.buffers import FEW_ROWS, padded_vector
from simdrt.kernels.requantize import fill_from
from simdrt.system import memory

# The first that is small enough. Five bits are right about 90% of the time, and four 85%. Eight
# are right 97%, and no faster for it.
CHOICES = "q5_0", "q4_0"
MAX_SHARE = 0.3  # of the bytes of the matrices that it stands for

MIN_BYTES = 16 * 10**6  # a smaller model's time does not go in reading its weights
MAX_COST = 1 / 3  # in bytes a token, with what it does not replace
MAX_MEMORY_SHARE = 1 / 3  # of what is available
LEAST_SIZE = 0.3  # of an input, beside the median: a bias may make up for a small gain

MARK = " (copy)"  # after a matrix's name, so that a tied embedding stays as it is for looking up


class QuantizedCopy:
    """What the copy would be, from a model's headers. It costs nothing until `make`."""

    def __init__(self, checkpoint: Checkpoint, formats: dict[str, Format]) -> None:
        weights = checkpoint.weights
        products = [each for each in checkpoint.operations if isinstance(each, Project)]
        self._inputs = {
            name: each.x
            for each in products
            for name, *_ in each.outputs
            if weights[name].role in (Role.MATRIX, Role.VOCABULARY)
            and not formats[name].is_quantized
        }
        self._weights = {name + MARK: weights[name] for name in self._inputs}
        n_replaced = sum(packed_bytes(weights, {n: formats[n] for n in self._inputs}).values())
        n_read = bytes_per_token(checkpoint, formats)
        for format in CHOICES:
            self.format, self._formats = format, dict.fromkeys(self._weights, FORMATS[format])
            self.n_bytes = sum(packed_bytes(self._weights, self._formats).values())
            if self.n_bytes <= MAX_SHARE * n_replaced:
                break
        self.bytes_per_token = n_read - n_replaced + self.n_bytes
        self.could_pay = (
            n_read >= MIN_BYTES
            and self.bytes_per_token <= MAX_COST * n_read
            # Rows that choose different experts are not cheap to check.
            and not any(each.choices for each in products)
        )

    def make(self, real: Engine) -> Engine:
        if self.n_bytes > MAX_MEMORY_SHARE * memory.available_memory():
            raise NotEnoughMemory("memory is not ample")
        own, (sizes, factors) = Weights(self._weights, self._formats), _input_sizes(real)
        engine = self._engine_on(real, own, factors)
        for name, x in self._inputs.items():
            source, out = real.weights.matrices[name], own.matrices[name + MARK]
            ones = np.ones(x.width, np.float32)
            size, factor = sizes.get(x, ones), factors.get(x, ones)
            fill_from(source, out, factor, np.square(size / factor), real.target)
        return engine

    def _engine_on(self, real: Engine, own: Weights, factors: dict[Value, np.ndarray]) -> Engine:
        other, weights = copy.copy(real), copy.copy(real.weights)
        weights.matrices = weights.matrices | own.matrices
        weights.formats = weights.formats | own.formats
        weights.vectors = weights.vectors | {
            name + MARK + INPUT_SCALES: padded_vector(1 / factors[x])
            for name, x in self._inputs.items()
            if x in factors
        }
        other.checkpoint = replace(real.checkpoint, weights=real.checkpoint.weights | self._weights)
        other.weights, other.bytes_per_token = weights, self.bytes_per_token
        other.plan_sizes = 1, FEW_ROWS
        other = other.with_pass(list(map(self._on_copies, real.checkpoint.operations)))
        other.team, other.rows_team = real.team, real.rows_team
        return other

    def _on_copies(self, operation: Node) -> Node:
        if not isinstance(operation, Project):
            return operation
        outputs = [
            each._replace(matrix=each.matrix + MARK) if each.matrix in self._inputs else each
            for each in operation.outputs
        ]
        return operation._replace(outputs=tuple(outputs))


def _input_sizes(real: Engine) -> tuple[dict[Value, np.ndarray], dict[Value, np.ndarray]]:
    """Of each norm's columns, by its gains; and the part of that which the weights take over.

    They take half of a LayerNorm's, as in SmoothQuant. It may have a few huge columns.
    """
    sizes, factors = {}, {}
    for norm in real.checkpoint.operations:
        if isinstance(norm, Normalize):
            gains = np.abs(real.weights.vectors[norm.gain][: norm.out.width])
            sizes[norm.out] = np.hypot(gains / (np.median(gains) or 1), LEAST_SIZE)
            if norm.bias:
                factors[norm.out] = np.sqrt(sizes[norm.out])
    return sizes, factors


def draft_copy_bytes(checkpoint: Checkpoint, formats: dict[str, Format]) -> int:
    quantized = QuantizedCopy(checkpoint, formats)
    return quantized.n_bytes if quantized.could_pay else 0
