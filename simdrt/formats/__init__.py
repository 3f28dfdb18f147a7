"""How weights are stored for the kernels: one file a format, written on these names alone."""

import functools
import importlib
from collections.abc import Iterator

from simdrt.formats.format import Format
from simdrt.formats.search import (
    as_float16,
    best_scale,
    emphasis,
    nearest_level,
    packed_levels,
    quotient,
)
from simdrt.registry import Registry
from simdrt.spelling import did_you_mean

__all__ = [
    "Format",
    "as_float16",
    "best_scale",
    "emphasis",
    "nearest_level",
    "packed_levels",
    "quotient",
]

_FILES = (  # noqa: SIM905
    "floats q8_0 q4_0 q4_k q8_r q4_1 q5_0 q5_1 q2_k q3_k q5_k q6_k iq4_nl iq4_xs mxfp4 "
    "iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s tq2_0 nvfp4"
).split()

# Folders' formats come in too many sizes to list. A name such as int4-128-f16 is made on demand.
_WITH_VARIANTS = {"int4": "grouped", "int8": "grouped", "fp8": "fp8", "nvfp4": "nvfp4"}


class _Formats(Registry[Format]):
    def built_in(self, likely_name: str = "") -> Iterator[Format]:
        """The likeliest file goes first, so that a start need not import them all."""
        if variant := _variant(likely_name):
            yield variant
        for file in [likely_name] * (likely_name in _FILES) + _FILES:
            yield from _in_file(file)


@functools.cache
def _in_file(name: str) -> list[Format]:
    module = importlib.import_module(f"{__name__}.{name}")
    return [each for each in vars(module).values() if isinstance(each, Format)]


@functools.cache
def _variant(name: str) -> Format | None:
    kind, *options = name.split("-")
    if not (options and kind in _WITH_VARIANTS):
        return None
    module = importlib.import_module(f"{__name__}.{_WITH_VARIANTS[kind]}")
    return module.variant(name, *module.VARIANTS[name]) if name in module.VARIANTS else None


FORMATS = _Formats("format", Format)


def packable() -> list[str]:
    """The formats that simdrt can make. The others only come from files."""
    return [name for name, format in FORMATS.items() if format.pack]


def require_packable(name: str) -> None:
    if not (isinstance(name, str) and name in FORMATS and FORMATS[name].pack):
        advice = did_you_mean(str(name), known := packable())
        raise ValueError(f"unknown format {name!r}; choose from {', '.join(known)}{advice}")
