"""The standard streams: keeps text from being taken for commands, and says what stdin is."""

import logging
import os
import stat
import sys

END_KEYS = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"

# Tab and newline stay, a carriage return is dropped, and other control characters are spelled out.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES |= str.maketrans({"\t": "\t", "\n": "\n", "\r": ""})


def printable(text: str) -> str:
    return text.translate(_ESCAPES)


class PrintableFormatter(logging.Formatter):
    """A notice may quote a file's name, or what a model's file says."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def show(text: str) -> None:
    """On stdout, at once. A pipe or a file gets the text as it is."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def is_stdin_fed() -> bool:
    """Whether it is a pipe, or a file with something in it. This reads nothing."""
    try:
        status = os.fstat(0)
    except OSError:
        return False
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) or status.st_size > 0
