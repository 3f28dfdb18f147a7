"""The operations that kernels use, as `simd.load`, `simd.fma` and so on.

Numba looks a name up when it compiles the kernel, and only that imports `operations`.
"""

from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    from simdrt.codegen import operations

    return getattr(operations, name)
