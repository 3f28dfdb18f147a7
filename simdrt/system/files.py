"""Writing a file whole or not at all."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from simdrt.errors import SimdrtError


def sync(descriptor: int) -> None:
    """Waits until what was written would outlast a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where that goes only as far as the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):  # some file systems cannot
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextlib.contextmanager
def atomic_output(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Gives a path to write to. Its content replaces `path` only if the block ends well.

    On Linux the file has no name until then, so even a killed process leaves nothing behind.
    A `durable` file waits for the disk, so it is whole even after a power cut.
    """
    path = path.resolve()
    writer = f"{os.getpid()}-{threading.get_native_id()}"
    partial, nameless = path.with_name(f".{path.name}.{writer}.part"), None
    try:
        if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
            with contextlib.suppress(OSError):  # some file systems cannot
                nameless = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        scratch = partial if nameless is None else Path(f"/proc/self/fd/{nameless}")
        with scratch.open("wb") as file:
            yield scratch
            if durable:
                sync(file.fileno())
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
