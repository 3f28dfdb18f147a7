"""Mojo's `vectorize` and `unroll`."""

from collections.abc import Callable
from typing import Any

from numba.core import errors, types
from numba.extending import overload

from simdrt.codegen.structs import LANES
from simdrt.simd.native_only import native_only, python_stub

MAX_UNROLLED = 64


@native_only
def vectorize(size: int) -> range:
    """The first index of each vector in `size` elements.

    `load` and `store` stop at an array's end, not at `size`: for fewer elements, give `a[:size]`.
    """
    return range(0, size, LANES)


@python_stub
def unroll(body: Callable[..., Any], count: int, *args: Any) -> Any:
    """The tuple `(body(0, *args), ..., body(count - 1, *args))`, written out at compile time.

    `count` is a constant, or a tuple that stands for its length.
    """


@overload(unroll, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _unroll(body: types.Type, count: types.Type, *args: types.Type) -> Callable[..., Any]:
    n = len(count) if isinstance(count, types.BaseTuple) else getattr(count, "literal_value", None)
    if not (isinstance(n, int) and 0 <= n <= MAX_UNROLLED):
        raise errors.TypingError(
            f"unroll needs a constant up to {MAX_UNROLLED} or a tuple, not {count}"
        )
    # With no starred call in it, each index stays a constant, and may pick from a mixed tuple.
    n_args = (
        len(args[0])
        if len(args) == 1 and isinstance(args[0], types.StarArgTuple | types.StarArgUniTuple)
        else len(args)
    )
    passed = "".join(f", args[{j}]" for j in range(n_args))
    calls = "".join(f"body({k}{passed}), " for k in range(n))
    return eval(f"lambda body, count, *args: ({calls})")
