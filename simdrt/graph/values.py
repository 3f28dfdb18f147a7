"""A model's shape, and the values that flow between its pass's steps."""

import functools
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.formats.format import GROUP
from simdrt.kernels.rope import Rope
from simdrt.kernels.rows import MAX_HEAD_DIM

# Far above any real model, and low enough that a damaged header cannot ask for endless work.
LIMITS = {
    "dim": 2**17,
    "hidden_dim": 2**19,
    "n_layers": 2**10,
    "n_heads": 2**10,
    "n_kv_heads": 2**10,
    "head_dim": MAX_HEAD_DIM,
    "vocab_size": 2**22,
    "context_length": 2**24,
    "n_experts": 2**10,
    "n_taps": 2**6,  # of a convolution
}


class Pooling(IntEnum):
    """How an encoder sums up a text's rows, by GGUF's numbers."""

    MEAN = 1
    CLS = 2  # takes the first
    LAST = 3
    RANK = 4  # in a file, stands for a classifier, which has a pooling of its own
    MAX = -1  # which GGUF lacks

    @property
    def takes_every_row(self) -> bool:
        return self in (Pooling.MEAN, Pooling.MAX)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Where layers differ, each has one of these. A model's is its first attention layer's.

    The heads' sizes are 0 in a model without attention, and `hidden_dim` in a layer without an MLP.
    """

    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    norm_epsilon: float = 1e-5
    rope_theta: float = 10000.0
    sliding_window: int | None = None  # the last positions that attention sees

    def __post_init__(self) -> None:
        limits = {name: limit for name, limit in LIMITS.items() if hasattr(self, name)}
        absent = ["hidden_dim"] + ["n_heads", "n_kv_heads", "head_dim"] * (self.n_heads == 0)
        limits = {n: limit for n, limit in limits.items() if n not in absent or getattr(self, n)}
        if self.sliding_window is not None:
            limits["sliding_window"] = LIMITS["context_length"]
        for name, limit in limits.items():
            size = getattr(self, name)
            if type(size) is not int or not 1 <= size <= limit:
                raise SimdrtError(f"impossible model shape: {name} is {size!r}, not 1 to {limit:,}")
        if self.n_heads and self.n_heads % self.n_kv_heads:
            raise SimdrtError(
                f"impossible model shape: {self.n_heads} heads "
                f"cannot share {self.n_kv_heads} KV heads"
            )
        if self.head_dim % 2:
            raise SimdrtError(
                f"impossible model shape: RoPE needs an even head_dim, not {self.head_dim}"
            )


class Value:
    """A row of floats for each input row or, with `choices`, for each of its chosen experts.

    It is written once, and equals only itself.
    """

    order: np.ndarray | None = None  # which of the model's columns each holds, if not its own

    def __init__(self, name: str, width: int, choices: "Choices | None" = None) -> None:
        self.name, self.width, self.choices = name, width, choices
        self.is_padded = width % GROUP != 0

    @functools.cached_property
    def unbiased(self) -> "Value":
        """A matmul's result, where a later step adds the bias."""
        return Value(self.name, self.width, self.choices)


class Choices(Value):
    """The experts that each row has chosen, `width` of them, and their weights."""

    def __init__(self, n_chosen: int, n_experts: int) -> None:
        super().__init__("choices", n_chosen)
        self.n_experts = n_experts


class Cached(Value):
    """A layer's keys and values in the KV cache. Later layers may read them too."""

    def __init__(self, config: Config, rope: Rope) -> None:
        super().__init__("cache", 0)
        self.config, self.rope = config, rope


class Borrowed(Cached):
    """In a draft head: the keys and values of its model's last layer that has a window, or none."""


class Hidden(Value):
    """What a pass gives besides its logits: it goes to each row's own vector."""


class Pooled(Value):
    """A row for each sequence, made from all its rows."""


class State(Value):
    """What a recurrent layer carries from one position to the next: `width` floats a sequence."""


class Bulk(State):
    """A large state, which a drafted row does not store: it notes in another what has changed."""


def check_widths(what: str, width: int, *values: Value) -> None:
    """Kernels trust the widths that they are given, and a user's pass may have them wrong."""
    for value in values:
        if value.width != width:
            raise ValueError(f"{what} must be {width} wide, and `{value.name}` is {value.width}")
