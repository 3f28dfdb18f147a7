"""Work that is begun before it is needed."""

import contextlib
import threading
from collections.abc import Callable

from simdrt.errors import SimdrtError


def ahead_of_need(work: Callable[[], object]) -> None:
    """Starts it in a thread. It may fail in silence: whoever needs it will do it, and report."""

    def run() -> None:
        # A thread or a pool that cannot start, as when Python is ending, raises RuntimeError.
        with contextlib.suppress(SimdrtError, OSError, RuntimeError, ValueError):
            work()

    # Not a daemon, which could still be inside LLVM while the process takes that apart.
    threading.Thread(target=run, name="simdrt-ahead").start()
