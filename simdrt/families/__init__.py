"""The model families, and the blocks that they share. The names here are public.

A family's pass uses GGUF's names for settings and tensors. A Hugging Face model is translated to
those as it is read, so one pass serves both, and `quantize` only has to write down what it used.
"""

from typing import TYPE_CHECKING, Any

from simdrt.families.blocks.attention import Attention, attention
from simdrt.families.blocks.family import Family
from simdrt.families.blocks.mlp import (
    EXACT_GELUS,
    SIGMOID,
    TANH_GELUS,
    gated_mlp,
    gelu,
    mixture_of_experts,
    route,
)
from simdrt.families.blocks.translation import (
    BIAS_SWITCHES,
    FULL,
    PAIRED_TENSORS,
    SLIDING,
    USUAL_TENSORS,
    ConfigJson,
    Source,
    decay_rates,
    expert_tensors,
    half,
    mamba2_tensors,
    plus_one,
    squeezed,
    transposed,
)
from simdrt.graph.values import LIMITS, Pooling
from simdrt.settings import Settings

if TYPE_CHECKING:
    from simdrt.families.blocks.recurrent import convolution, delta_rule, mamba2, memory_heads

__all__ = [  # noqa: RUF022 (by subject)
    "Family", "Settings", "LIMITS", "Pooling",
    "attention", "Attention", "gated_mlp", "mixture_of_experts", "route", "SIGMOID",
    "convolution", "delta_rule", "mamba2", "memory_heads",
    "gelu", "EXACT_GELUS", "TANH_GELUS",
    "ConfigJson", "FULL", "SLIDING", "USUAL_TENSORS", "PAIRED_TENSORS", "BIAS_SWITCHES",
    "Source", "half", "plus_one", "squeezed", "transposed", "decay_rates",
    "expert_tensors", "mamba2_tensors",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Most models have no recurrent layer, and start without those kernels."""
    if name not in ("convolution", "delta_rule", "mamba2", "memory_heads"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from simdrt.families.blocks import recurrent

    return getattr(recurrent, name)
