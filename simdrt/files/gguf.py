"""The GGUF container, versions 2 and 3: a header of settings, a list of tensors, their bytes.

The `gguf` package takes seconds to read a vocabulary, and trusts every length in the file.
"""

import functools
import io
import math
import re
import struct
from collections import UserList
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from xxhash import xxh3_128_hexdigest

from simdrt.errors import SimdrtError
from simdrt.files import read_start, reading
from simdrt.settings import positive

T = TypeVar("T")

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 100 * 10**6  # the largest vocabularies take about 15 MB
MAX_ENTRIES = 2**16  # settings, tensors or parts
MAX_ITEMS = 2**22  # in all the arrays together
MAX_DIMENSIONS = 4
READ_AHEAD_BYTES = 2**21  # holds the header of a vocabulary of 50,000
LONG_ARRAY = 8192  # items: only a vocabulary's lists have so many
SCAN_BYTES, N_WALKED = 2**16, 128  # long arrays of strings are passed over by these, in turns

NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # value type -> struct's code
STRING, ARRAY = 8, 9
LENGTH = struct.Struct("<Q")  # before a string
PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


class Stream(Protocol):
    def read(self, n_bytes: int, /) -> bytes: ...


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    ggml_type: int
    path: Path
    offset: int


class LongArray(UserList[Any]):
    """A list that is decoded when it is first used. Its `repr` is a hash, for the cache's keys."""

    def __init__(self, kind: int, length: int, stored: memoryview) -> None:
        self._kind, self._length, self._stored = kind, length, stored

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        reader = _Reader(io.BytesIO(self._stored), len(self._stored))
        return reader.items(self._kind, self._length)

    def __getitem__(self, place: Any) -> Any:
        return self.data[place]

    def __repr__(self) -> str:
        return f"[{self._length:,} items of type {self._kind}: {xxh3_128_hexdigest(self._stored)}]"


class GgufFile(NamedTuple):
    settings: dict[str, Any]  # an array is a list or a `LongArray`
    entries: dict[str, TensorInfo]
    paths: list[Path]  # of its parts, of which the first may hold no tensor


def read_gguf(path: Path) -> GgufFile:
    """The file or, if it is any part of a split model, all the parts."""
    first = _read_part(path)
    if first.settings.get("split.count", 0) in (0, 1):
        return first
    n_parts, match = positive(first.settings, "split.count"), PART_NAME.fullmatch(path.name)
    if not match or int(match[3]) != n_parts:
        raise SimdrtError(
            f"it is one of {n_parts} parts, whose names must end like -00001-of-{n_parts:05}.gguf"
        )
    return joined([_read_part(path.with_name(name)) for name in part_names(path.name)])


def joined(parts: list[GgufFile]) -> GgufFile:
    for number, part in enumerate(parts):
        if len(parts) > 1 and part.settings.get("split.no", number) != number:
            raise SimdrtError(f"{part.paths[0].name} is not the part that its name says")
    settings = parts[0].settings
    entries = _each_once("tensor", (item for part in parts for item in part.entries.items()))
    if settings.get("split.tensors.count", len(entries)) != len(entries):
        raise SimdrtError(
            f"its parts hold {len(entries)} tensors, not {settings['split.tensors.count']!r:.20}; "
            "they may be of different models"
        )
    return GgufFile(settings, entries, [path for part in parts for path in part.paths])


def _each_once(what: str, items: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for name, value in items:
        if name in found:
            raise SimdrtError(f"it has the {what} {name!r:.200} twice")
        found[name] = value
    return found


def part_names(name: str) -> list[str]:
    """Of the model to which a file of this name belongs."""
    if match := PART_NAME.fullmatch(name):
        return [f"{match[1]}-{n + 1:05}-of-{match[3]}.gguf" for n in range(int(match[3]))]
    return [name]


def _read_part(path: Path) -> GgufFile:
    with reading(path), path.open("rb") as file:
        return read_header(file, path.stat().st_size, path)


def read_header(file: Stream, size: int, path: Path) -> GgufFile:
    reader = _Reader(file, size)
    if reader.take(len(MAGIC)) != MAGIC:
        raise SimdrtError(f"{path.name} is not a GGUF file")
    if (version := reader.number("I")) not in (2, 3):
        kind = "big-endian" if version and version % 2**24 == 0 else f"version {version}"
        raise SimdrtError(f"it is {kind} GGUF; simdrt reads little-endian versions 2 and 3")
    n_tensors, n_settings = (
        reader.count("Q", MAX_ENTRIES, what) for what in ("tensors", "settings")
    )
    pairs = ((reader.string(), reader.value(reader.number("I"))) for _ in range(n_settings))
    settings = _each_once("setting", pairs)
    described = [reader.tensor_description() for _ in range(n_tensors)]
    alignment = math.ceil(positive(settings, "general.alignment", 32))
    data_start = reader.position + -reader.position % alignment
    entries = (
        (name, TensorInfo(shape, kind, path, data_start + offset))
        for name, shape, kind, offset in described
    )
    return GgufFile(settings, _each_once("tensor", entries), [path])


class _Reader:
    """Checks every length against what is left before it reads."""

    def __init__(self, file: Stream, size: int) -> None:
        self._file, self._size, self._items_left = file, size, MAX_ITEMS
        self._data, self.position = b"", 0

    def take(self, n_bytes: int) -> bytes:
        self.skip(n_bytes)
        return self._data[self.position - n_bytes : self.position]

    def skip(self, n_bytes: int) -> None:
        self.position += n_bytes
        if self.position > len(self._data):
            self._read_to(self.position)

    def _read_to(self, end: int) -> bytes:
        """It reads ahead by more each time, so that the copying adds up to little."""
        if end <= (most := min(self._size, MAX_HEADER_BYTES)):
            wanted = min(end + end // 2 + READ_AHEAD_BYTES, most)
            self._data += self._file.read(wanted - len(self._data))
        if end <= len(self._data):
            return self._data
        if self._size > MAX_HEADER_BYTES:
            raise SimdrtError(
                f"its header is damaged, or over the limit of {MAX_HEADER_BYTES:,} bytes"
            )
        raise SimdrtError("it is truncated or damaged: its header runs past the end")

    def number(self, code: str) -> Any:
        return self.numbers(code)[0]

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(layout := f"<{codes}", self.take(struct.calcsize(layout)))

    def count(self, code: str, limit: int, what: str) -> int:
        if (count := self.number(code)) > limit:
            raise SimdrtError(f"its header claims {count:,} {what}, over the limit of {limit:,}")
        return int(count)

    def string(self) -> str:
        return self.strings(1)[0]

    def strings(self, count: int) -> list[str]:
        """Bytes that are not UTF-8 survive as surrogates: some vocabularies have them."""
        # A vocabulary has 100,000 or more, and going through `take` would double their time.
        data, end, length_at, found = self._data, self.position, LENGTH.unpack_from, []
        for _ in range(count):
            if (start := end + 8) > len(data):
                data = self._read_to(start)
            if (end := start + length_at(data, end)[0]) > len(data):
                data = self._read_to(end)
            found.append(data[start:end].decode("utf-8", "surrogateescape"))
        self.position = end
        return found

    def value(self, kind: int) -> Any:
        if kind in NUMBERS:
            return self.number(NUMBERS[kind])
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            raise SimdrtError(f"its header has a setting of unknown type {kind}")
        kind, length = self.number("I"), self.count("Q", self._items_left, "more items in arrays")
        self._items_left -= length
        if kind != STRING and kind not in NUMBERS:
            raise SimdrtError(f"its header has a nested array, or one of unknown type {kind}")
        if length < LONG_ARRAY:
            return self.items(kind, length)
        start = self.position
        if kind == STRING:
            self._pass_over_strings(length)
        else:
            self.skip(length * struct.calcsize(f"<{NUMBERS[kind]}"))
        return LongArray(kind, length, memoryview(self._data)[start : self.position])

    def items(self, kind: int, length: int) -> list[Any]:
        if kind == STRING:
            return self.strings(length)
        dtype = np.dtype(f"<{NUMBERS[kind]}")
        return np.frombuffer(self.take(length * dtype.itemsize), dtype).tolist()

    def _pass_over_strings(self, count: int) -> None:
        """A short string's length is a byte and seven zeros, so NumPy can guess where many start.

        The guesses count for as long as each string ends where the next starts.
        """
        n_bytes = SCAN_BYTES
        while count:
            data = np.frombuffer(self._data, np.uint8)[self.position :][:n_bytes]
            is_zero = data == 0
            starts = np.flatnonzero(~is_zero[:-7] & is_zero[1:-6] & is_zero[7:])[:count]
            lengths = np.ndarray(len(data[7:]), "<u8", data, strides=1)[starts]
            bounds = np.concatenate([[0], starts + LENGTH.size + data[starts]])
            is_right = (bounds[:-1] == starts) & (lengths == data[starts])
            n_right = int(np.append(is_right, False).argmin())
            self.skip(n_passed := int(bounds[n_right]))
            n_bytes = min(2 * n_passed + N_WALKED * LENGTH.size, SCAN_BYTES)
            count -= n_right + len(self.strings(min(count - n_right, N_WALKED)))

    def tensor_description(self) -> tuple[str, tuple[int, ...], int, int]:
        name, n_dimensions = self.string(), self.count("I", MAX_DIMENSIONS, "dimensions")
        *fastest_first, kind, offset = self.numbers("Q" * n_dimensions + "IQ")
        return name, tuple(reversed(fastest_first)), kind, offset


def under(settings: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {
        key[len(group) + 1 :]: value
        for key, value in settings.items()
        if key.startswith(f"{group}.")
    }


def is_gguf(path: Path) -> bool:
    return read_start(path, len(MAGIC)) == MAGIC
