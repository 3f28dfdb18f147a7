"""Gives a public name a body that exists only inside compiled code."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba.extending import overload

F = TypeVar("F", bound=Callable[..., Any])


def python_stub(function: F) -> F:
    """Has the function's name, signature and docstring, and refuses to run."""

    @functools.wraps(function)
    def stub(*args: object, **options: object) -> None:
        raise TypeError(f"simd.{function.__name__} works only inside a @numba.njit function")

    return cast(F, stub)


def native_only(function: F) -> F:
    """The body is compiled into each caller."""
    stub = python_stub(function)
    options = {"forceinline": True, "error_model": "numpy", "fastmath": False}
    overload(stub, jit_options=options, strict=False, prefer_literal=False)(
        lambda *args, **named: function
    )
    return stub
