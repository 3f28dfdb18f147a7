"""The cache on disk, of kernels, weights and tokenizers. It is disposable.

Each entry has a key, which is a hash of all that decides it. One that is stale or damaged, or that
another user could have written, counts as missing.
"""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import llvmlite
import llvmlite.binding as llvm
from xxhash import xxh3_128, xxh3_128_digest

from simdrt.codegen.fingerprint import KERNEL_PACKAGES, fingerprint
from simdrt.codegen.jit import Function
from simdrt.codegen.targets import Target
from simdrt.errors import SimdrtError
from simdrt.system.files import atomic_output, make_private, open_private

PACKAGE_FOLDER = str(Path(__file__).parents[1])
HASH_BYTES = xxh3_128().digest_size
DEFAULT_LIMIT_GB = 10

# A thread checks this much in one call. Between calls it must wait for the GIL.
PIECE_BYTES = 2**27


def limit_bytes(variable: str) -> float:
    """Of a cache's size, which that environment variable may give in gigabytes."""
    text = os.environ.get(variable) or DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 10**9
    raise ValueError(f"{variable} must be a number of gigabytes, or 0 for no cache, not {text!r}")


def cache_folder() -> Path:
    if chosen := os.environ.get("SIMDRT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()  # an entry may be written much later
    import platformdirs

    return platformdirs.user_cache_path("simdrt")


def prepare_entry(path: Path) -> None:
    """Call it before writing a file anywhere in the cache. It raises OSError if that is unsafe."""
    root = cache_folder()
    # A folder that the user chose may be shared on purpose, so only ours inside it are closed.
    own = [] if os.environ.get("SIMDRT_CACHE_DIR") else [root]
    inner = [folder for folder in reversed(path.parents) if root in folder.parents]
    for folder in own + inner:
        make_private(folder)
    if path.is_symlink():  # writing would follow it
        path.unlink()


def digest(*parts: object) -> str:
    """Of values that their `repr` says all about."""
    return xxh3_128(repr(parts).encode()).hexdigest()


def pieces_of(content: Any) -> list[memoryview]:
    view = memoryview(content)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(view), PIECE_BYTES)]


class Entry:
    """A file of some content, its checksum and its key. It is only ever replaced by renaming."""

    def __init__(self, path: Path, key: object = None) -> None:
        self.path, self._key = path, bytes.fromhex(digest(path.name, key))

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[BinaryIO, int, bytes]]:
        """The file, and its content's size and checksum. Raises OSError unless it has the key."""
        with open_private(self.path) as file:
            n_bytes = file.seek(-2 * HASH_BYTES, os.SEEK_END)
            checksum = file.read(HASH_BYTES)
            if file.read(HASH_BYTES) != self._key:
                raise FileNotFoundError(f"{self.path} is stale")
            file.seek(0)
            yield file, n_bytes, checksum

    def checksum(self, hashes_of_pieces: Iterable[bytes]) -> bytes:
        return xxh3_128_digest(b"".join([self._key, *hashes_of_pieces]))

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError), self.opened() as (file, n_bytes, checksum):
            content = file.read(n_bytes)
            if self.checksum(map(xxh3_128_digest, pieces_of(content))) == checksum:
                return content
        return None

    def write(self, content: Any) -> bool:
        """Says whether the folder allowed it."""
        try:
            prepare_entry(self.path)
            output = atomic_output(self.path, durable=False, private=True)  # it has a checksum
            with output as scratch, scratch.open("wb") as file:
                for piece in (pieces := pieces_of(content)):  # so that Ctrl-C gets its turn
                    file.write(piece)
                file.write(self.checksum(map(xxh3_128_digest, pieces)) + self._key)
        except (OSError, SimdrtError):
            return False
        return True


def entries_in(folder: Path, suffix: str) -> list[tuple[float, int, Path]]:
    """When each was last used, and its size. The newest is first."""
    found = []
    for path in folder.glob(f"*{suffix}*"):  # and what a killed writer left
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            status = path.stat()
            found.append((status.st_mtime, status.st_size, path))
    return sorted(found, reverse=True)


def shrink(folder: Path, suffix: str, room: float) -> None:
    """Keeps the newest entries that fit."""
    for _, size, path in entries_in(folder, suffix):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


def source_files(*names: str) -> Iterator[str]:
    """Of some of simdrt's packages and files. `pathlib` would take longer than reading them."""
    for name in sorted(names):
        if name.endswith(".py"):
            yield f"{PACKAGE_FOLDER}/{name}"
        elif "__pycache__" not in name and os.path.isdir(folder := f"{PACKAGE_FOLDER}/{name}"):
            yield from source_files(*(f"{name}/{each}" for each in os.listdir(folder)))


@functools.cache
def code_hash(*names: str) -> str:
    return _hash_of_files(source_files(*names))


def _hash_of_files(paths: Iterable[str]) -> str:
    hashed = xxh3_128()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            hashed.update(file.read())
    return hashed.hexdigest()


def _toolchain_hash() -> str:
    numba = importlib.util.find_spec("numba")  # its version, without the cost of importing it
    files = [str(Path(numba.origin).with_name("_version.py"))] if numba and numba.origin else []
    versions = sys.version_info[:2], llvmlite.__version__, llvm.get_process_triple()
    return digest(versions, _hash_of_files(files), code_hash(*KERNEL_PACKAGES))


TOOLCHAIN_HASH = _toolchain_hash()  # taken now, while the files are still what was imported


def symbol_of(kernel: Function, target: Target) -> str:
    """The kernel's name in its object file, and that file's name in the cache."""
    name = kernel.name if kernel.name.isidentifier() and kernel.name.isascii() else "kernel"
    return f"{name}_{digest(TOOLCHAIN_HASH, fingerprint(kernel), target.cpu, target.llvm_features)}"


def kernel_entry(symbol: str) -> Entry:
    return Entry(cache_folder() / "kernels" / f"{symbol}.o")
