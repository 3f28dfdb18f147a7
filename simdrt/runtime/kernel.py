"""The name of a piece of native code."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Kernel(NamedTuple):
    """A module-level `factory` and the constants to call it with, in the compiling process.

    The factory returns a `@native` function. Its first parameter is annotated with a `Struct`,
    and the others are integers.
    """

    factory: Callable[..., Any]
    constants: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        return f"{self.factory.__name__}[{', '.join(map(str, self.constants))}]"
