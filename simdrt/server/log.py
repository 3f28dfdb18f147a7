"""A log that no request waits for, even where stderr is a pipe that nobody reads."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

MAX_WAITING_LINES = 10_000  # about a megabyte; further ones are counted and dropped
LAST_LINES_SECONDS = 1  # how long a server that is ending waits for stderr


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines, self._n_dropped = queue.SimpleQueue[str](), 0

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() >= MAX_WAITING_LINES:
            self._n_dropped += 1
            return
        if self._n_dropped:
            self.lines.put(f"{self._n_dropped:,} lines were dropped while stderr was blocked\n")
            self._n_dropped = 0
        self.lines.put(self.format(record) + "\n")


@contextlib.contextmanager
def unblocked_log(formatter: logging.Formatter) -> Iterator[None]:
    """Takes over simdrt's log, and the warnings of Uvicorn and asyncio."""
    handler, ours, root = _Handler(), logging.getLogger("simdrt"), logging.getLogger()
    handler.setFormatter(formatter)
    writer = threading.Thread(target=_write, args=[handler.lines], name="simdrt-log", daemon=True)
    writer.start()
    earlier, ours.handlers = ours.handlers, []
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        ours.handlers = earlier
        handler.lines.put("")
        writer.join(LAST_LINES_SECONDS)


def _write(lines: queue.SimpleQueue[str]) -> None:
    """Past `sys.stderr`'s buffer, whose lock Python needs in order to end."""
    while data := lines.get().encode("ascii", "backslashreplace"):
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(sys.stderr.fileno(), data) :]
