"""What a loader hands over: named tensors that are read a few rows at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from simdrt.transformer.config import Config
from simdrt.vector.structs import BF16


@dataclass(frozen=True)
class Tensor:
    name: str  # as the user's file calls it, for messages
    shape: tuple[int, ...]
    format: str  # what it is stored as
    dtype: np.dtype  # of what `read` gives: float32, float16, or the bits of bfloat16
    read: Callable[[int, int], np.ndarray]  # the rows from start to stop

    def as_float32(self) -> np.ndarray:
        values = self.read(0, self.shape[0])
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
    and "0.q" and so on for `layer_shapes`; a matrix may have a bias, such as "0.q.bias".
    RoPE rotates adjacent rows of Q and K as pairs.
    """

    config: Config
    tensors: dict[str, Tensor]
    rope_divisors: np.ndarray | float = 1.0  # what a long-context model divides each frequency by

    def rope_frequencies(self) -> np.ndarray:
        return plain_frequencies(self.config) / self.rope_divisors


def plain_frequencies(config: Config) -> np.ndarray:
    return config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
