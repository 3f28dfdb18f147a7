"""What a loader hands over: named tensors that are read a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from simdrt.codegen.structs import BF16
from simdrt.transformer.config import Config

HEAD_NORMS = "q_norm", "k_norm"


@dataclass(frozen=True)
class Tensor:
    name: str  # as the user's file calls it, for messages
    shape: tuple[int, ...]
    format: str  # what it is stored as
    dtype: np.dtype  # of `read`: float32, float16, bfloat16's bits, or GGML's blocks as bytes
    read: Callable[[int, int], np.ndarray]  # the rows from start to stop

    @property
    def is_in_blocks(self) -> bool:
        return self.dtype == np.uint8

    def read_floats(self, start: int, stop: int) -> np.ndarray:
        rows = self.read(start, stop)
        if not self.is_in_blocks:
            return rows
        import gguf  # only for changing one quantised format into another

        with np.errstate(all="ignore"):  # a damaged scale is reported when the rows are packed
            return gguf.dequantize(rows, gguf.GGMLQuantizationType[self.format.upper()])

    def as_float32(self, n_rows: int | None = None) -> np.ndarray:
        values = self.read_floats(0, n_rows or self.shape[0])
        if values.dtype == BF16.dtype:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """A layer's tensors, in the order of use. A matrix is (outputs, inputs)."""
    q_dim, kv_dim = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
    return {
        "attention_norm": (config.dim,),
        "q": (q_dim, config.dim),
        "k": (kv_dim, config.dim),
        "v": (kv_dim, config.dim),
        "output": (config.dim, q_dim),
        "ffn_norm": (config.dim,),
        "gate": (config.hidden_dim, config.dim),
        "up": (config.hidden_dim, config.dim),
        "down": (config.dim, config.hidden_dim),
    }


@dataclass(frozen=True)
class Checkpoint:
    """A model that has been opened and checked, but not yet read.

    The tensors are "embedding", "final_norm", "classifier" unless it is tied to the embedding,
    and "0.q" and so on for `layer_shapes`; a matrix may have a bias, such as "0.q.bias", and a
    layer may have HEAD_NORMS. RoPE rotates adjacent rows of Q and K as pairs.
    """

    config: Config
    tensors: dict[str, Tensor]
    rope_divisors: np.ndarray | float = 1.0  # what a long-context model divides each frequency by
    family: str = "llama"

    def rope_frequencies(self) -> np.ndarray:
        return plain_frequencies(self.config) / self.rope_divisors


def plain_frequencies(config: Config) -> np.ndarray:
    return config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
