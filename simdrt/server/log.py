"""A log that holds no client's text, and that no request waits for, even if nobody reads it."""

import contextlib
import logging
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator

MAX_WAITING_LINES = 10_000  # about a megabyte; further ones are counted and dropped
WRITE_SECONDS = 0.05  # between writes, since each takes the GIL from the worker twice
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
        self.lines.put(self.format(_without_values(record)) + "\n")


def _without_values(record: logging.LogRecord) -> logging.LogRecord:
    """Any exception may quote a prompt, and so may a library's message. Where they arose cannot."""
    if record.name.partition(".")[0] == "simdrt":
        if not record.exc_info:
            return record
        message = record.getMessage()
    elif record.name == "uvicorn.error":  # whose values are all in the arguments
        message = str(record.msg).strip()
    else:
        message = f"{record.name}: {record.levelname.lower()} in {record.funcName}"
    lines = _traceback(record.exc_info[1], set()) if record.exc_info else []
    return logging.makeLogRecord({"msg": "\n".join([message, *lines])})


def _traceback(error: BaseException | None, seen: set[int]) -> list[str]:
    """After those of the errors that led to it."""
    if error is None or id(error) in seen:
        return []
    seen.add(id(error))
    earlier = [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
    kind = type(error).__name__
    if isinstance(error, OSError) and isinstance(error.errno, int):
        kind += f": {os.strerror(error.errno)}"
    return [
        *(line for each in earlier for line in _traceback(each, seen)),
        "Traceback (most recent call last):",
        "".join(traceback.format_tb(error.__traceback__)) + kind,
    ]


@contextlib.contextmanager
def unblocked_log(formatter: logging.Formatter) -> Iterator[None]:
    """Takes over simdrt's log, Python's warnings, and those of Uvicorn and asyncio."""
    handler, ours, root = _Handler(), logging.getLogger("simdrt"), logging.getLogger()
    handler.setFormatter(formatter)
    writer = threading.Thread(target=_write, args=[handler.lines], name="simdrt-log", daemon=True)
    writer.start()
    earlier, ours.handlers = ours.handlers, []
    root.addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        root.removeHandler(handler)
        ours.handlers = earlier
        handler.lines.put("")
        writer.join(LAST_LINES_SECONDS)


def _write(lines: queue.SimpleQueue[str]) -> None:
    """Past `sys.stderr`'s buffer, whose lock Python needs in order to end."""
    while True:
        waiting = [lines.get() for _ in range(max(1, lines.qsize()))]
        data = "".join(waiting).encode("ascii", "backslashreplace")
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(sys.stderr.fileno(), data) :]
        if "" in waiting:
            return
        time.sleep(WRITE_SECONDS)
