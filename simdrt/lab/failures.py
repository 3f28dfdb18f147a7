"""The error for a child process that failed, with the end of what it printed."""

from simdrt.errors import SimdrtError

N_LINES_SHOWN = 4


def failure(what: str, output: str) -> SimdrtError:
    return SimdrtError("\n  ".join([what, *output.strip().splitlines()[-N_LINES_SHOWN:]]))
