"""The two ways to mark a function as native code. Neither imports Numba until a kernel compiles."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

F = TypeVar("F", bound=Callable[..., Any])


class Native:
    """A function that Numba compiles, with no runtime, no Python wrappers and no fast-math."""

    def __init__(self, function: Callable[..., Any], forceinline: bool) -> None:
        self.function, self.forceinline = function, forceinline

    @functools.cached_property
    def dispatcher(self) -> Any:
        import numba

        # LLVM does the inlining: Numba's own inline="always" miscompiles SIMD operators.
        return numba.njit(
            self.function,
            forceinline=self.forceinline,
            error_model="numpy",
            fastmath=False,  # or it would be the first caller's
            _nrt=False,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
        )

    @property
    def _numba_type_(self) -> Any:
        """What Numba asks of an object that it meets in a kernel."""
        return self.dispatcher._numba_type_


def inline(function: F) -> F:
    """Native code that is copied into each caller, so that tiles stay in registers."""
    return cast(F, Native(function, forceinline=True))


def native(function: F) -> F:
    """Native code that LLVM may leave as a call."""
    return cast(F, Native(function, forceinline=False))


def unrolled(step: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`for i in range(count): state = step(state, i, context)`, with each i a constant."""
    index, earlier = np.int64(count - 1), unrolled(step, count - 1) if count > 1 else _unchanged

    @inline
    def steps(state: Any, context: Any) -> Any:
        return step(earlier(state, context), index, context)

    return steps


@inline
def _unchanged(state: Any, context: Any) -> Any:
    return state
