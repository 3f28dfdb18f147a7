"""The model families. Each file here lists its own in `FAMILIES`, and nothing else need know of it.

A family's pass uses GGUF's names for settings and tensors. A Hugging Face model is translated to
those as it is read, so one pass serves both, and `quantize` only has to write down what it used.
"""

import functools
import importlib
import pkgutil

from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import Family

_NAMES = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]


@functools.cache
def _in_file(name: str) -> tuple[Family, ...]:
    return importlib.import_module(f"{__name__}.{name}").FAMILIES


def every_family() -> list[Family]:
    return [family for name in _NAMES for family in _in_file(name)]


def find(what: str, name: str) -> Family:
    """By Hugging Face's "model_type", or by GGUF's "architecture"."""

    def names(family: Family) -> tuple[str, ...]:
        return family.model_types if what == "model_type" else (family.architecture,)

    # The likeliest file goes first, so that a start need not import them all.
    for file in sorted(_NAMES, key=lambda file: not name.startswith(file)):
        for family in _in_file(file):
            if name in names(family):
                return family
    known = ", ".join(sorted({each for family in every_family() for each in names(family)}))
    raise SimdrtError(f"{what} {name!r} is not supported; simdrt runs {known}")
