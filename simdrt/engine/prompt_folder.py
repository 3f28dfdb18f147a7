"""The prompt cache's folder: its owner's alone, within a size limit, and perhaps not all ours."""

import contextlib
import errno
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from simdrt.errors import SimdrtError
from simdrt.runtime import cache
from simdrt.system.files import atomic_output, make_folders, open_private

LIMIT_VARIABLE = "SIMDRT_PROMPT_CACHE_GB"

SUFFIX = ".simdrt-prompt"
ENTRY = re.compile(rf"[0-9a-f]{{32}}{re.escape(SUFFIX)}")
UNFINISHED = re.compile(rf"\.{ENTRY.pattern}\.\d+-\d+\.part")  # as `atomic_output` names one
ABANDONED_SECONDS = 600  # by then its writer has been killed


def checked_folder(name: str) -> Path:
    """Makes it if it is missing. The limit is checked too, so that a mistake waits for no model."""
    if not name:
        raise ValueError("prompt_cache must name a folder")
    cache.limit_bytes(LIMIT_VARIABLE)
    folder = Path(os.path.expanduser(name)).absolute()
    try:
        claim(folder)
    except OSError as error:
        raise SimdrtError(f"cannot keep prompts in {folder}: {error.strerror}") from error
    return folder


def claim(folder: Path) -> None:
    """Raises OSError unless it is the user's alone. Only an empty one is ours to close."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "it is not a folder")
    make_folders(folder)
    if sys.platform == "win32":  # which has access lists, inherited from the folder above
        return
    if folder.stat().st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "it is another user's")
    if folder.stat().st_mode & 0o077 and not any(folder.iterdir()):
        folder.chmod(0o700)
    if folder.stat().st_mode & 0o077:
        advice = "name a new folder, or use chmod 700"
        raise PermissionError(errno.EACCES, f"it is open to other users; {advice}")


def make_room(folder: Path, limit: float, n_bytes: int = 0) -> None:
    """For so many more. The entries that were used longest ago leave, and killed writers' files."""
    entries, abandoned = [], time.time() - ABANDONED_SECONDS
    for used, size, path in cache.entries_in(folder, SUFFIX):
        if ENTRY.fullmatch(path.name):
            entries.append((size, path))
        elif UNFINISHED.fullmatch(path.name) and used < abandoned:
            _remove(path)
    room = limit - n_bytes
    for size, path in entries:
        if (room := room - size) < 0:
            _remove(path)
    if shutil.disk_usage(folder).free < 2 * n_bytes:  # the last of a disk is not a cache's
        raise OSError(errno.ENOSPC, "the disk is nearly full")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):  # another process has, or on Windows is reading it
        path.unlink()


class _Changed(Exception):
    pass


class PageEntry:
    """A file of a key, a checksum and one page of a KV cache, which is read straight into place.

    One that is found to be stale or damaged, or that another user could have written, is deleted.
    """

    def __init__(self, folder: Path, name: object, version: object, n_bytes: int) -> None:
        self.path = folder / (cache.digest(name) + SUFFIX)
        self.file_bytes = 2 * cache.HASH_BYTES + n_bytes
        self._key = bytes.fromhex(cache.digest(name, version))

    def is_there(self) -> bool:
        if not os.path.lexists(self.path):
            return False
        with contextlib.suppress(OSError), open_private(self.path) as file:
            key, size = file.read(cache.HASH_BYTES), file.seek(0, os.SEEK_END)
            if (key, size) == (self._key, self.file_bytes):
                return True
        _remove(self.path)
        return False

    def read_into(self, memory: np.ndarray) -> bool:
        """If it fails, the memory holds anything."""
        with contextlib.suppress(OSError), open_private(self.path) as file:
            header = file.read(2 * cache.HASH_BYTES)
            file.readinto(memory)  # type: ignore[attr-defined]
            if header == self._header(memory):
                return True
        _remove(self.path)
        return False

    def write_from(self, memory: np.ndarray, is_unchanged: Callable[[], bool]) -> None:
        """Another thread may change the memory meanwhile, and then there is no entry."""
        output = atomic_output(self.path, durable=False, private=True)  # it has a checksum
        with contextlib.suppress(_Changed), output as scratch, scratch.open("wb") as file:
            file.write(self._header(memory))
            file.write(memory.data)
            if not is_unchanged():
                raise _Changed

    def touch(self, seconds: float) -> None:
        """Says when it was used."""
        with contextlib.suppress(OSError):
            os.utime(self.path, (seconds, seconds))

    def _header(self, memory: np.ndarray) -> bytes:
        return self._key + xxh3_128_digest(memory.data)
