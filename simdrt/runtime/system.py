"""All that depends on the operating system, for Linux, macOS and Windows."""

import contextlib
import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from simdrt.errors import NotEnoughMemory, SimdrtError

# --- Memory

NEGLIGIBLE_BYTES = 4 * 10**6  # importing psutil to ask about it would take as much


def allocate(n_bytes: int, *, huge_pages: bool = False) -> np.ndarray:
    """Zeroed, page-aligned bytes, which cost nothing until used and go straight back when freed."""
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, max(n_bytes, 1))
        else:  # private, so that a forked child gets a copy
            mapping = mmap.mmap(-1, max(n_bytes, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise SimdrtError(f"not enough memory for {n_bytes / 1e6:,.0f} MB more") from error
    if huge_pages and sys.platform == "linux":
        with contextlib.suppress(OSError):  # only a hint, which some kernels lack
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8, n_bytes)


def available_memory() -> int:
    """The bytes that can still be used without swapping or passing a container's limit."""
    import psutil

    room = [psutil.virtual_memory().available]
    for controller, limit_file, used_key in CGROUP_MEMORY:
        for group in _cgroups(controller):
            if (limit := _setting(group / limit_file)).isdigit():
                # Only the processes' own memory counts: cached files give way.
                words = _setting(group / "memory.stat").split()
                used = dict(zip(words[::2], words[1::2], strict=True)).get(used_key, 0)
                room.append(max(0, int(limit) - int(used)))
    return min(room)


def require_memory(n_bytes: int, purpose: str, advice: str) -> None:
    """Refuses now what the system would otherwise kill the process for later."""
    if n_bytes > NEGLIGIBLE_BYTES and n_bytes > (available := available_memory()):
        raise NotEnoughMemory(
            f"not enough memory: {purpose} needs {n_bytes / 1e6:,.0f} MB and "
            f"{available / 1e6:,.0f} MB is available; {advice}"
        )


# --- Processors


def cpu_name() -> str:
    """With LLVM's name for its design, since a virtual machine may show no more than a brand."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({llvm.get_host_cpu_name()})"
    return f"{platform.processor() or platform.machine()} ({llvm.get_host_cpu_name()})"


CPU_DEVICES = Path("/sys/devices")

# The fast cores of one chip differ by under a fifth in rating, and its slow ones by more.
PERFORMANCE_SHARE = 0.8


@dataclass(frozen=True)
class Cores:
    n_logical: int
    n_physical: int
    n_performance: int  # all of them, unless the chip is a hybrid


def cores() -> Cores:
    """Those that this process may run on."""
    if sys.platform == "linux":
        return _linux_cores()
    import psutil

    n_logical, n_physical = os.cpu_count() or 1, psutil.cpu_count(logical=False) or 1
    if sys.platform == "darwin":
        count, size = ctypes.c_int32(n_physical), ctypes.c_size_t(4)
        name = b"hw.perflevel0.physicalcpu"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, None)
        return Cores(n_logical, n_physical, count.value)
    n_logical = len(psutil.Process().cpu_affinity())
    return Cores(n_logical, min(n_physical, n_logical), min(n_physical, n_logical))


def _linux_cores() -> Cores:
    def of_cpu(cpu: int, name: str) -> str:
        return _setting(CPU_DEVICES / "system" / "cpu" / f"cpu{cpu}" / name)

    cpus = os.sched_getaffinity(0)
    one_a_core = {of_cpu(cpu, "topology/thread_siblings_list") or cpu: cpu for cpu in cpus}.values()
    # Intel lists its efficiency cores. Other hybrids show in the scheduler's rating or the clock.
    efficient = _cpu_list(_setting(CPU_DEVICES / "cpu_atom" / "cpus"))
    fast = (set(one_a_core) - efficient) or set(one_a_core)
    for name in "cpu_capacity", "cpufreq/cpuinfo_max_freq":
        ratings = {cpu: int(text) if (text := of_cpu(cpu, name)).isdigit() else 0 for cpu in fast}
        fast = {cpu for cpu in fast if ratings[cpu] >= PERFORMANCE_SHARE * max(ratings.values())}
    return Cores(len(cpus), len(one_a_core), len(fast))


def _cpu_list(text: str) -> set[int]:
    """Of a text such as "0-3,8"."""
    ranges = [part.split("-") for part in text.split(",") if part]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def cache_sizes() -> dict[str, int]:
    """The bytes in each level of the first core's data cache. Only Linux is asked."""
    return {
        f"L{_setting(folder / 'level')}": int(size.removesuffix("K")) * 1024
        for folder in sorted((CPU_DEVICES / "system" / "cpu" / "cpu0" / "cache").glob("index*"))
        if _setting(folder / "type") != "Instruction" and (size := _setting(folder / "size"))
    }


def cpu_quota() -> int | None:
    """A container's share of CPU time, in whole CPUs."""
    quotas = [_setting(group / "cpu.max").partition(" ")[::2] for group in _cgroups("")]
    for group in _cgroups("cpu"):
        quotas.append((_setting(group / "cpu.cfs_quota_us"), _setting(group / "cpu.cfs_period_us")))
    shares = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min(shares)) if shares else None


# --- Linux's control groups. Version 1 has a tree for each controller, and version 2 one for all.

CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CGROUP_MEMORY = ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")


def seconds_without_a_core(thread_id: int) -> float:
    """How long one of this process's threads has been ready but not running. Only Linux says."""
    counts = _setting(Path(f"/proc/self/task/{thread_id}/schedstat")).split()
    return int(counts[1]) / 1e9 if counts else 0.0


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's group and each one above it."""
    for line in _setting(OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (CGROUP_ROOT / controller / folder for folder in (group, *group.parents))


def _setting(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


# --- Files


@contextlib.contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """Gives a path to write to. Its content replaces `path` only if the block ends well.

    On Linux the file has no name until then, so even a killed process leaves nothing behind.
    """
    path = path.resolve()
    partial, nameless = path.with_name(f".{path.name}.{os.getpid()}.part"), None
    try:
        if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
            with contextlib.suppress(OSError):  # some file systems cannot
                nameless = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
        scratch = partial if nameless is None else Path(f"/proc/self/fd/{nameless}")
        with scratch.open("wb") as file:
            yield scratch
            os.fsync(file.fileno())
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


# --- Forks


def after_fork(in_child: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


# --- C functions that native code calls


# LLVM calls these of its own accord. Each has the library that holds it on Windows.
COMPILER_CALLS = dict.fromkeys(["memcpy", "memmove", "memset"], "msvcrt")
if sys.platform == "win32":
    COMPILER_CALLS["__chkstk"] = "ntdll"  # for a stack frame larger than a page
elif sys.platform == "darwin":
    COMPILER_CALLS["__bzero" if platform.machine() == "x86_64" else "bzero"] = ""


def c_function(name: str, windows_library: str) -> int:
    """The address of a function of the C library."""
    library = ctypes.CDLL(windows_library if sys.platform == "win32" else None)
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@dataclass(frozen=True)
class SystemCall:
    """A C function, and a plain function that lays out its arguments; the team compiles that."""

    name: str
    arguments: Callable[..., tuple[int, ...]]
    windows_library: str = ""

    @property
    def address(self) -> int:
        return c_function(self.name, self.windows_library)


# SLEEP(word, value, copy) blocks while the 32 bits at `word` hold `value`; `copy` is the address
# of a copy of that value. WAKE(word) wakes all who sleep there. CLOCK(out) writes two int64s,
# which `clock_ticks` turns into a count that grows by `ticks_per_second()`.
if sys.platform == "win32":
    _SYNCH, _FOREVER = "api-ms-win-core-synch-l1-2-0", 0xFFFFFFFF
    SLEEP = SystemCall("WaitOnAddress", lambda word, value, copy: (word, copy, 4, _FOREVER), _SYNCH)
    WAKE = SystemCall("WakeByAddressAll", lambda word: (word,), _SYNCH)
    CLOCK = SystemCall("QueryPerformanceCounter", lambda out: (out,), "kernel32")

    def clock_ticks(first: int, second: int) -> int:
        return first

    def ticks_per_second() -> int:
        frequency = ctypes.c_int64()
        ctypes.windll.kernel32.QueryPerformanceFrequency(ctypes.byref(frequency))
        return frequency.value

else:
    if sys.platform == "darwin":
        _COMPARE, _WAKE_ALL, _MONOTONIC = 1, 0x101, 8  # the last is CLOCK_UPTIME_RAW
        SLEEP = SystemCall("__ulock_wait", lambda word, value, copy: (_COMPARE, word, value, 0))
        WAKE = SystemCall("__ulock_wake", lambda word: (_WAKE_ALL, word, 0))
    else:
        _FUTEX = 202 if platform.machine() == "x86_64" else 98
        _WAIT, _WAKE, _EVERYONE, _MONOTONIC = 128, 129, 2**31 - 1, 1
        SLEEP = SystemCall("syscall", lambda word, value, copy: (_FUTEX, word, _WAIT, value, 0))
        WAKE = SystemCall("syscall", lambda word: (_FUTEX, word, _WAKE, _EVERYONE))
    CLOCK = SystemCall("clock_gettime", lambda out: (_MONOTONIC, out))

    def clock_ticks(first: int, second: int) -> int:
        return first * 1_000_000_000 + second

    def ticks_per_second() -> int:
        return 1_000_000_000
