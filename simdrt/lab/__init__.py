"""Measuring models and kernels, your own too. Results print as tables, and most have `plot()`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from simdrt.lab.experiments import bench, fusion, perplexity, profile
    from simdrt.lab.workbench.inner_loop import hot_loop
    from simdrt.lab.workbench.recording import steps
    from simdrt.lab.workbench.replacing import replace
    from simdrt.lab.workbench.side_by_side import compare

__all__ = ["bench", "compare", "fusion", "hot_loop", "perplexity", "profile", "replace", "steps"]

_WORKBENCH = {
    "compare": "side_by_side",
    "hot_loop": "inner_loop",
    "replace": "replacing",
    "steps": "recording",
}


def __getattr__(name: str) -> object:
    """Imported on first use, since the commands that only convert a model come through here too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"workbench.{_WORKBENCH[name]}" if name in _WORKBENCH else "experiments"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return __all__
