"""Keeps text from being taken for commands by a terminal."""

# Tab and newline stay, a carriage return is dropped, and other control characters are spelled out.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES |= str.maketrans({"\t": "\t", "\n": "\n", "\r": ""})


def printable(text: str) -> str:
    return text.translate(_ESCAPES)
