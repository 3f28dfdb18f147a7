"""Reads files, and says what one is when it is not what was expected. It knows no model."""

import contextlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError

Versions = dict[Path, tuple[int, ...]]

MAX_JSON_BYTES = 100 * 10**6  # safetensors' own limit for a header

SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"<": "a web page, not the file itself; download it from the page's raw or download link",
    b"PK\x03\x04": "a zip archive or a PyTorch pickle, which simdrt does not read; use safetensors",
    b"\x1f\x8b": "a gzip archive; unpack it first",
}


class HeaderOnly(type(Path())):  # type: ignore[misc]  # `Path` takes subclasses from Python 3.12
    """A weights' file that has only its header, or a folder of such files.

    It is false, like the None of a tensor that is yet to be downloaded, so no values are read.
    """

    def __bool__(self) -> bool:
        return False


@contextlib.contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SimdrtError(
            f"cannot read {error.filename or path}: {error.strerror or error}"
        ) from error


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Starts each error's message with the file that it is about."""
    try:
        yield
    except SimdrtError as error:
        raise SimdrtError(f"{path}: {error}") from error


def read_start(path: Path, n_bytes: int) -> bytes:
    with reading(path):
        if path.exists() and not path.is_file():  # a pipe would block, and cannot be read twice
            raise SimdrtError(f"{path} is not a regular file")
        with path.open("rb") as file:
            return file.read(n_bytes)


def not_a(kind: str, path: Path, reason: str) -> SimdrtError:
    """The error for a file that is not a `kind`: what it is if that shows, else `reason`."""
    start = read_start(path, 64)
    if not start:
        return SimdrtError(f"{path} is empty")
    for signature, description in SIGNATURES.items():
        if start.lstrip().startswith(signature) and (len(signature) > 1 or b"\0" not in start):
            return SimdrtError(f"{path} is {description}")
    return SimdrtError(f"{path} is not a {kind}: {reason}")


def parse_json(text: bytes, path: Path, kind: str, wanted: type = dict) -> Any:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise not_a(kind, path, f"bad JSON ({error})") from error
    if not isinstance(parsed, wanted):
        raise not_a(kind, path, f"its JSON is not {'an object' if wanted is dict else 'a list'}")
    return parsed


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    return parse_json(read_whole(path), path, "settings file")


def read_text(path: Path, max_bytes: int = MAX_JSON_BYTES) -> str:
    return as_text(read_whole(path, max_bytes), path)


def as_text(data: bytes, path: Path) -> str:
    """UTF-8, with or without a byte-order mark, and with any line endings."""
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()):  # UTF-16
            return text
    raise SimdrtError(f"{path} is not UTF-8 text; save it as UTF-8")


def read_whole(path: Path, max_bytes: int = MAX_JSON_BYTES) -> bytes:
    with reading(path):
        if (size := path.stat().st_size) > max_bytes:
            raise SimdrtError(f"{path} is over the limit of {max_bytes:,} bytes")
    return read_start(path, size)


def read_array(path: Path, offset: int, dtype: np.dtype, count: int) -> np.ndarray:
    """A copy: unlike a mapping it holds no pages, and survives the file being cut short."""
    values = np.empty(count, dtype)
    with reading(path), path.open("rb") as file:
        file.seek(offset)
        if file.readinto(values.data) != values.nbytes:
            raise SimdrtError(f"{path} was cut short while it was being read")
    return values


def is_same_file(source: Path | int, other: Path) -> bool:
    """Whether both exist, and are one file. `source` may be a descriptor."""
    try:
        status, other_status = os.stat(source), other.stat()
        if status.st_ino:
            return os.path.samestat(status, other_status)
        # Some network and cloud drives give every file the inode 0.
        path = Path(f"/dev/fd/{source}") if isinstance(source, int) else source
        return path.resolve() == other.resolve()
    except OSError:
        return False


def versions_of(paths: Iterable[Path]) -> Versions:
    """Each changes with its file, for less than reading it. No program can set the ctime back."""

    def version(path: Path) -> tuple[int, ...]:
        try:
            status = path.stat()
        except OSError:
            return ()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

    return {path: version(path) for path in paths}


def spelled(what: str, name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{what} must be a name or a path, not a {type(name).__name__}")
    return os.fspath(name)
