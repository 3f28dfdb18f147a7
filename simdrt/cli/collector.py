"""Keeps Python's garbage collector out of a start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """For work that makes many objects and few cycles, where looking for them only takes time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
