"""Allocating memory, and asking how much there is."""

import contextlib
import ctypes
import mmap
import re
import sys
from pathlib import Path

import numpy as np

from simdrt.errors import NotEnoughMemory
from simdrt.system import numa
from simdrt.system.linux import cgroups, read_setting
from simdrt.system.mapping import mapped_bytes

MEMORY_INFO = Path("/proc/meminfo")
# A controller, its limit, and what counts against that. Past "high", a process all but stops.
CGROUP_MEMORY = (
    ("", "memory.max", "anon"),
    ("", "memory.high", "anon"),
    ("memory", "memory.limit_in_bytes", "total_rss"),
)

NEGLIGIBLE_BYTES = 4 * 10**6  # importing psutil to ask about it would take as much


def allocate(n_bytes: int, *, huge_pages: bool = False) -> np.ndarray:
    """Zeroed, page-aligned bytes, which cost nothing until used and go straight back when freed."""
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, max(n_bytes, 1))
        else:  # private, so that a forked child gets a copy
            mapping = mmap.mmap(-1, max(n_bytes, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise NotEnoughMemory(f"not enough memory for {n_bytes / 1e6:,.0f} MB more") from error
    if huge_pages and sys.platform == "linux":
        with contextlib.suppress(OSError):  # only a hint, which some kernels lack
            mapping.madvise(mmap.MADV_HUGEPAGE)
        numa.interleave(mapping)
    return np.frombuffer(mapping, np.uint8, n_bytes)


def release_freed() -> None:
    """glibc keeps freed memory for itself, such as the many small pieces of a tokenizer."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _available_on_machine() -> int:
    if found := re.search(r"MemAvailable: +(\d+) kB", read_setting(MEMORY_INFO)):
        return int(found[1]) * 1024
    import psutil  # which takes a twentieth of a start

    return psutil.virtual_memory().available


def available_memory() -> int:
    """The bytes that can still be used without swapping or passing a container's limit."""
    room = [_available_on_machine()]
    for controller, limit_file, used_key in CGROUP_MEMORY:
        for group in cgroups(controller):
            if (limit := read_setting(group / limit_file)).isdigit():
                # Only the processes' own memory counts: cached files give way.
                words = read_setting(group / "memory.stat").split()
                used = dict(zip(words[::2], words[1::2], strict=True)).get(used_key, 0)
                room.append(int(limit) - int(used))
    return max(0, min(room) - mapped_bytes())


def _most_memory() -> int:
    """macOS compresses other programs' pages to make room, and does not call those available."""
    if sys.platform != "darwin":
        return available_memory()
    import psutil

    counts = psutil.virtual_memory()
    return counts.total - counts.wired


def require_memory(n_bytes: int, purpose: str, advice: str) -> None:
    """Refuses now what the system would otherwise kill the process for later."""
    if n_bytes > NEGLIGIBLE_BYTES and n_bytes > (available := _most_memory()):
        raise NotEnoughMemory(
            f"not enough memory: {purpose} needs {n_bytes / 1e6:,.0f} MB and "
            f"{available / 1e6:,.0f} MB is available; {advice}"
        )
