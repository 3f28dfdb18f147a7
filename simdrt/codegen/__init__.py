"""What turns the kernel language into LLVM IR. `simdrt.simd` has its public names.

`targets`, `structs`, `jit` and `fingerprint` import no Numba, so neither does a module that only
defines kernels. An operation, such as `codegen.load`, is looked up when a kernel compiles.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

OPERATIONS = {
    "arithmetic": "as_float as_int exp fma from_float8 maximum minimum round_to_int select sqrt "
    "to_float to_int",
    "lanes": "lane_ids lane_mask lowest_bit part reduce_add reduce_max splat swap_pairs transpose "
    "zeros",
    "pointers": "address along_n along_t cast",
    "memory": "load load_some look_up prefetch stack store store_some touch",
    "dot": "add_bytes byte_dot dot_add dot_begin dot_end look_up_bytes short_dot",
    "loops": "unroll vectorize",
    "atomics": "at atomic_add atomic_load atomic_swap call compare_and_swap pause",
}
_HOMES = {name: module for module, names in OPERATIONS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(teach_numba(f"{__name__}.{_HOMES[name]}"), name)


@functools.cache
def teach_numba(module: str) -> ModuleType:
    """Imports a module that extends Numba, which may be in the middle of a compilation."""
    from numba.core.registry import cpu_target

    for each in *OPERATIONS, "constants", "mistakes":  # any name brings the operators with it
        importlib.import_module(f"{__name__}.{each}")
    imported = importlib.import_module(module)
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return imported
