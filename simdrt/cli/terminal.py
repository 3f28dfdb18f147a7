"""Keeps text from being taken for commands by a terminal."""

import sys

# Tab and newline stay, a carriage return is dropped, and other control characters are spelled out.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES |= str.maketrans({"\t": "\t", "\n": "\n", "\r": ""})


def printable(text: str) -> str:
    return text.translate(_ESCAPES)


def show(text: str) -> None:
    """On stdout, at once. A pipe or a file gets the text as it is."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()
