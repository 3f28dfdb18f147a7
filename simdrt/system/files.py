"""Writing a file whole or not at all, and files that no other user can have written."""

import contextlib
import errno
import os
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from simdrt.errors import SimdrtError

OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def sync(descriptor: int) -> None:
    """Waits until what was written would outlast a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where that goes only as far as the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):  # some file systems cannot
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextlib.contextmanager
def atomic_output(path: Path, *, durable: bool = True, private: bool = False) -> Iterator[Path]:
    """Gives a path to write to. Its content replaces `path` only if the block ends well.

    On Linux the file has no name until then, so even a killed process leaves nothing behind.
    A `durable` file waits for the disk, so it is whole even after a power cut. A `private` one is
    its owner's alone; any other keeps the permissions of the file that it replaces.
    """
    path = path.resolve()
    writer = f"{os.getpid()}-{threading.get_native_id()}"
    partial, nameless = path.with_name(f".{path.name}.{writer}.part"), None
    try:
        kept_mode = path.stat().st_mode & 0o777 if path.is_file() and not private else None
        mode = 0o600 if private or kept_mode is not None else 0o666
        if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
            with contextlib.suppress(OSError):  # some file systems cannot
                nameless = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, mode)
        if nameless is None:
            partial.unlink(missing_ok=True)
            partial.touch(mode, exist_ok=False)
        scratch = partial if nameless is None else Path(f"/proc/self/fd/{nameless}")
        with scratch.open("wb") as file:
            yield scratch
            if durable:
                sync(file.fileno())
        if kept_mode is not None:
            with contextlib.suppress(PermissionError):  # FAT has no permissions to set
                scratch.chmod(kept_mode)
        if nameless is not None:
            os.link(scratch, partial, src_dir_fd=nameless)  # given a descriptor, it follows links
        partial.replace(path)
    except OSError as error:
        raise SimdrtError(
            f"cannot write {path}: {error.strerror or 'the disk may be full'}"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
        if nameless is not None:
            os.close(nameless)


def make_folders(folder: Path) -> None:
    """Those that are missing are made their owner's alone. `mkdir` does so only for the last."""
    for each in reversed([folder, *folder.parents]):
        if not each.is_dir():
            each.mkdir(0o700, exist_ok=True)


def make_private(folder: Path) -> None:
    """Makes a folder of simdrt's own, or closes one that was left open. Raises OSError if not."""
    make_folders(folder)
    if folder.stat().st_mode & OTHERS_WRITE:
        folder.chmod(0o700)
    _require_private(folder.stat(), folder)


def open_private(path: Path) -> BinaryIO:
    """For what we run or trust. Raises OSError if another user could have written it.

    A checksum cannot tell, since they could write that too. It is the open file that is checked, so
    nothing can take its place meanwhile.
    """
    _require_private(path.parent.stat(), path.parent)
    # Somebody may have left a link, or a pipe that never opens, while the folder was open.
    more = 0 if sys.platform == "win32" else os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.ExitStack() as unless_private:
        file = unless_private.enter_context(
            open(path, "rb", opener=lambda name, flags: os.open(name, flags | more))
        )
        _require_private(os.fstat(file.fileno()), path)
        unless_private.pop_all()
    return file


def _require_private(status: os.stat_result, path: Path) -> None:
    if sys.platform == "win32":  # which has access lists, inherited from the user's own folder
        return
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & OTHERS_WRITE:
        raise PermissionError(errno.EACCES, "other users can write to it", str(path))
