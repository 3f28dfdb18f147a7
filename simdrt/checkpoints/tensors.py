"""A file's tensors, as a family's pass asks for them: by GGUF's names, in GGUF's layouts."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import Family
from simdrt.families.blocks.translation import Source
from simdrt.files import read_array
from simdrt.formats import FORMATS
from simdrt.graph.tensors import LowRank, Shape, Tensor, Tensors
from simdrt.simd import BF16, F16, F32

T = TypeVar("T")

FLOATS = {element.name: element.dtype for element in (F32, F16, BF16)}
# What the parts of a quantised matrix may be besides, by safetensors' names.
FLOAT8 = "f8_e4m3"
_CODES = {"i32": "i4", "i8": "i1", "u8": "u1", FLOAT8: "u1"}
DTYPES = FLOATS | {name: np.dtype(code) for name, code in _CODES.items()}
CLASSIFIERS = "lm_head.", "classifier."
OTHER_TOWERS = r"vision|visual|audio|projector|connector"
# Where the text model may be, beside a vision tower or alone.
PREFIXES = (
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "model.",
    "transformer.",
    "backbone.",
    "bert.",
    "roberta.",
    "mpnet.",
    "distilbert.",
    "",
)


@dataclass(frozen=True)
class FileRows:
    """Reads a tensor's rows. A tensor that has this for its `read` is exactly as it is stored."""

    path: Path
    offset: int
    dtype: np.dtype
    row_shape: tuple[int, ...]

    def __call__(self, start: int, stop: int) -> np.ndarray:
        width = math.prod(self.row_shape)
        first_byte = self.offset + start * width * self.dtype.itemsize
        values = read_array(self.path, first_byte, self.dtype, (stop - start) * width)
        return values.reshape(-1, *self.row_shape)


class Entry(NamedTuple):
    """A row-major tensor as a header describes it. It is checked only if the model uses it."""

    name: str
    shape: Shape
    format: str
    path: Path | None  # None while it is yet to be downloaded. Its values then mean nothing
    offset: int = 0
    fault: str = ""  # why it cannot be read, as the end of a sentence

    def tensor(self, shape: Shape) -> Tensor:
        name = f"{self.name} in {self.path.name}" if self.path else self.name
        if self.fault:
            raise SimdrtError(f"{name} {self.fault}")
        # llama.cpp's tools write a matrix of one row as a vector.
        if shape not in (self.shape, (1, *self.shape)):
            raise SimdrtError(f"{name} has shape {self.shape}, but the settings call for {shape}")
        format = FORMATS[self.format]
        if self.format in FLOATS:
            dtype, row_shape = FLOATS[self.format], shape[1:][-1:]
        elif len(shape) > 1 and shape[-1] % format.columns == 0:
            dtype, row_shape = np.dtype(np.uint8), (format.row_bytes(shape[-1]),)
        else:
            raise SimdrtError(f"{name} of shape {shape} cannot be in {self.format.upper()}")
        return Tensor(name, shape, self.format, dtype, self._reader(shape, dtype, row_shape))

    def rows(self, shape: Shape, *formats: str) -> Callable[[int, int], np.ndarray]:
        """Reads a part of a quantised matrix, which must have that shape and one of those types."""
        if self.format not in formats:
            wanted = " or ".join(formats).upper()
            fault = f"is {self.format.upper():.20}, not {wanted}" if self.format else self.fault
            raise SimdrtError(f"{self.name} {fault}")
        if shape != self.shape:
            raise SimdrtError(f"{self.name} has shape {self.shape}, but the rest call for {shape}")
        return self._reader(shape or (1,), DTYPES[self.format], shape[1:][-1:])

    def _reader(
        self, shape: Shape, dtype: np.dtype, row_shape: Shape
    ) -> Callable[[int, int], np.ndarray]:
        if not self.path:
            return lambda start, stop: np.ones((stop - start, *row_shape), dtype)
        end = self.offset + math.prod([*(shape[:-1] or shape), *row_shape]) * dtype.itemsize
        if end > (size := self.path.stat().st_size):
            where = f"{self.name} ends at byte {end:,} of {size:,}"
            raise SimdrtError(f"{self.path.name} is truncated: {where}")
        return FileRows(self.path, self.offset, dtype, row_shape)


class AnyEntry(Protocol):
    """One that gives its tensor in another way, as an adapter's change does."""

    @property
    def name(self) -> str: ...

    def tensor(self, shape: Shape) -> Tensor: ...


class FileTensors:
    """By name, less a `prefix` that only messages show."""

    def __init__(self, entries: Mapping[str, AnyEntry], prefix: str = "") -> None:
        self._entries, self._unused, self._prefix = entries, set(entries), prefix

    def has(self, name: str) -> bool:
        return name in self._entries

    def get(self, name: str, shape: Shape) -> Tensor:
        if name not in self._entries:
            prefix = "" if name.startswith(CLASSIFIERS) else self._prefix
            raise SimdrtError(f"the weights have no tensor {prefix}{name}")
        self._unused.discard(name)
        return self._entries[name].tensor(shape)

    def skip(self, stem: str) -> None:
        self._unused -= {f"{stem}.weight", f"{stem}.bias"}

    def refuse_leftovers(self, harmless: str, owner: str = "the weights have") -> None:
        if left := [name for name in self._unused if not re.search(harmless, name)]:
            name = self._entries[min(left)].name
            raise SimdrtError(f"{owner} {name}, which the model's shape has no place for")


class ExpectedTensors(FileTensors):
    """Stands in for weights that are yet to be downloaded. It has whatever a pass must have."""

    def __init__(self, format: str = "f32") -> None:
        super().__init__({})
        self._format, self.shapes = format, dict[str, Shape]()

    def get(self, name: str, shape: Shape) -> Tensor:
        self.shapes[name] = shape
        return Entry(name, shape, self._format, None).tensor(shape)


def text_model(entries: Mapping[str, T]) -> tuple[dict[str, T], str]:
    """The entries under the likeliest prefix, less that, and the classifier's. Also the prefix."""
    names = [name for name in entries if not name.startswith("transformer.layer.")]  # DistilBERT's
    prefix = next(p for p in PREFIXES if not p or any(name.startswith(p) for name in names))
    found = {n.removeprefix(prefix): each for n, each in entries.items() if n.startswith(prefix)}
    for name, entry in entries.items():
        if (short := name.removeprefix("language_model.")).startswith(CLASSIFIERS):
            found[short] = entry
    return found, prefix


def outside(entries: Mapping[str, T], inside: Mapping[str, T]) -> dict[str, T]:
    """The entries that `text_model` left out."""
    taken = set(map(id, inside.values()))
    return {name: each for name, each in entries.items() if id(each) not in taken}


class HuggingFaceTensors:
    """Tensors with Hugging Face's names and layouts, seen with GGUF's.

    `switched` says of some tensors, by their names within a layer, whether there must be one.
    """

    def __init__(
        self,
        stored: Tensors,
        family: Family,
        settings: Mapping[str, Any],
        switched: Mapping[str, bool] | None = None,
    ) -> None:
        self._stored, self._family, self._settings = stored, family, settings
        self._switched = switched or {}

    def has(self, name: str) -> bool:
        switch = self._switched.get(_parts(name)[1])
        return any(map(self._is_stored, self._sources(name))) if switch is None else switch

    def get(self, name: str, shape: Shape) -> Tensor:
        if not (sources := self._sources(name)):
            raise SimdrtError(f"the family's `tensors` does not say what Hugging Face calls {name}")
        theirs, convert = next(filter(self._is_stored, sources), sources[0])
        if "{expert}" not in theirs:
            return convert(partial(self._stored.get, theirs), shape, self._settings)
        return _stacked(
            [self._stored.get(theirs.format(expert=n), shape[1:]) for n in range(shape[0])]
        )

    def skip(self, stem: str) -> None:
        for source in self._sources(f"{stem}.weight"):
            self._stored.skip(source.name.removesuffix(".weight"))

    def _is_stored(self, source: Source) -> bool:
        return self._stored.has(source.name.format(expert=0))

    def _sources(self, name: str) -> list[Source]:
        (layer, within), table = _parts(name), self._family.tensors
        stem, _, part = within.rpartition(".")
        listed, suffix = (
            (table[within], "") if within in table else (table.get(stem, []), f".{part}")
        )
        prefix = (
            f"{self._family.layer_prefix}.{layer}." if layer and self._family.layer_prefix else ""
        )
        sources = [Source(listed)] if isinstance(listed, str) else listed
        return [
            Source(prefix + theirs + suffix, convert)
            for theirs, convert in (sources if isinstance(sources, list) else [sources])
        ]


def _parts(name: str) -> tuple[str, str]:
    """Its layer's number, if it has one, and the rest."""
    if not name.startswith("blk."):
        return "", name
    _, layer, rest = name.split(".", 2)
    return layer, rest


def _stacked(matrices: list[Tensor]) -> Tensor:
    if shuffled := [each.name for each in matrices if each.order is not None]:
        raise SimdrtError(
            f"{shuffled[0]} is in activation order (desc_act), which no expert can be"
        )
    if len({(each.dtype, each.format) for each in matrices}) > 1:
        matrices = [replace(each.mapped(np.asarray), format="f32") for each in matrices]
    first, height = matrices[0], matrices[0].n_rows

    def read(start: int, stop: int) -> np.ndarray:
        return np.concatenate(
            [
                matrices[n].read(max(start - n * height, 0), min(stop - n * height, height))
                for n in range(start // height, (stop - 1) // height + 1)
            ]
        )

    name = f"{first.name} or another expert's"
    shape, change = (len(matrices), *first.shape), _stacked_change(matrices)
    return replace(first, name=name, shape=shape, read=read, change=change)


def _stacked_change(matrices: list[Tensor]) -> LowRank | None:
    if not (changes := [each.change for each in matrices if each.change]):
        return None
    if len({(each.a.shape, each.scale) for each in changes}) > 1 or changes[0].gains:
        raise SimdrtError("a layer's experts need one rank and one alpha, and cannot have DoRA")
    a, b = _stacked([each.a for each in changes]), _stacked([each.b for each in changes])
    return changes[0]._replace(a=a.as_one_matrix(), b=b.as_one_matrix())
