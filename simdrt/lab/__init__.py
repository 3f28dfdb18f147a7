"""Measuring models and kernels, as the commands do. Results print as tables, and have `plot()`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simdrt.lab.experiments import bench, fusion, perplexity, profile

__all__ = ["bench", "fusion", "perplexity", "profile"]


def __getattr__(name: str) -> object:
    """Imported on first use, since the commands that only convert a model come through here too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("simdrt.lab.experiments"), name)


def __dir__() -> list[str]:
    return __all__
