"""The processors that this process may use."""

import contextlib
import functools
import os
import platform
import sys
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from simdrt.system import macos, windows
from simdrt.system.linux import cgroups, read_list, read_setting


def cpu_name(brand: str = "") -> str:
    """With LLVM's name for its design, since a virtual machine may show no more than a brand."""
    return f"{brand or _brand() or platform.machine()} ({llvm.get_host_cpu_name()})"


def _brand() -> str:
    if sys.platform == "darwin":
        return macos.text("machdep.cpu.brand_string")
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            return windows.cpu_brand()
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return ""


@functools.cache
def zen_generation() -> int:
    """0 for any other design."""
    name = llvm.get_host_cpu_name()
    return int(name.removeprefix("znver")) if name.startswith("znver") else 0


CPU_DEVICES = Path("/sys/devices")

# The fast cores of one chip differ by under a fifth in rating, and its slow ones by more.
PERFORMANCE_SHARE = 0.8

# A slower core adds little, and a step waits for its last chunk: see bench/replay.py --cores.
USEFUL_SHARE = 0.4


class Cores(NamedTuple):
    n_logical: int
    n_physical: int
    n_performance: int  # all of them, unless the chip is a hybrid
    n_useful: int  # those, and the efficiency cores that make a team faster


def cores() -> Cores:
    """Those that this process may run on."""
    ask = {"darwin": _macos_cores, "win32": _windows_cores}.get(sys.platform, _linux_cores)
    return ask()


def _macos_cores() -> Cores:
    """It gives no ratings, and an efficiency core has about a third of the others' speed."""
    kinds = macos.cores_by_kind()
    fastest, *others = kinds
    n_useful = kinds[fastest] + sum(kinds[kind] for kind in others if kind == "Performance")
    return Cores(macos.number("hw.logicalcpu"), sum(kinds.values()), kinds[fastest], n_useful)


def _windows_cores() -> Cores:
    """It ranks cores but does not rate them. As on Linux, slow ones outside the L3 are left out."""
    import psutil

    allowed = sum(1 << cpu for cpu in psutil.Process().cpu_affinity())
    physical = [core for core in windows.cores() if core.cpus & allowed]
    if not physical:
        return Cores(*[allowed.bit_count() or 1] * 4)
    best = max(core.efficiency_class for core in physical)
    fast = {core for core in physical if core.efficiency_class == best}
    shared = [cache.cpus for cache in windows.data_caches() if cache.level == 3]
    near = {core for core in physical if any(core.cpus & cpus for cpus in shared)}
    return Cores(allowed.bit_count(), len(physical), len(fast), len(fast | near))


def _linux_cores() -> Cores:
    cpus = os.sched_getaffinity(0)
    physical = {
        *{_of_cpu(cpu, "topology/thread_siblings_list") or cpu: cpu for cpu in cpus}.values()
    }
    # Intel lists its efficiency cores. Other hybrids show only in their ratings.
    listed_fast = physical - read_list(CPU_DEVICES / "cpu_atom" / "cpus")
    fast = _rated(listed_fast or physical, PERFORMANCE_SHARE)
    # Low-power cores sit outside the L3 cache, so all that they share with a team travels far.
    near = {cpu for cpu in physical if _of_cpu(cpu, "cache/index3/level")}
    useful = fast | _rated(near or physical, USEFUL_SHARE)
    return Cores(len(cpus), len(physical), len(fast), len(useful))


def _rated(cpus: set[int], share: float) -> set[int]:
    """Those with that share of the best one's rating by the scheduler, and of its clock."""
    for name in "cpu_capacity", "cpufreq/cpuinfo_max_freq":
        ratings = {cpu: int(text) if (text := _of_cpu(cpu, name)).isdigit() else 0 for cpu in cpus}
        cpus = {cpu for cpu in cpus if ratings[cpu] >= share * max(ratings.values())}
    return cpus


def _of_cpu(cpu: int, name: str) -> str:
    return read_setting(CPU_DEVICES / "system" / "cpu" / f"cpu{cpu}" / name)


def cache_sizes() -> dict[str, int]:
    """The bytes in each level of the first core's data cache. macOS is not asked."""
    if sys.platform == "win32":
        return {f"L{each.level}": each.n_bytes for each in windows.data_caches() if each.cpus & 1}
    return {
        f"L{read_setting(folder / 'level')}": int(size.removesuffix("K")) * 1024
        for folder in sorted((CPU_DEVICES / "system" / "cpu" / "cpu0" / "cache").glob("index*"))
        if read_setting(folder / "type") != "Instruction"
        and (size := read_setting(folder / "size"))
    }


def cpu_quota() -> int | None:
    """A container's share of CPU time, in whole CPUs."""
    quotas = [read_setting(group / "cpu.max").partition(" ")[::2] for group in cgroups("")]
    for group in cgroups("cpu"):
        quotas.append(
            (read_setting(group / "cpu.cfs_quota_us"), read_setting(group / "cpu.cfs_period_us"))
        )
    shares = [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, min(shares)) if shares else None


class ThreadTimes(NamedTuple):
    """In seconds."""

    ran: float
    waited: float  # ready, but with no CPU


def thread_times(thread_id: int) -> ThreadTimes:
    """Of one of this process's threads so far. Only Linux says."""
    ran, waited, *_ = read_setting(f"/proc/self/task/{thread_id}/schedstat").split() or (0, 0)
    return ThreadTimes(int(ran) / 1e9, int(waited) / 1e9)


class Vacancy(NamedTuple):
    """Of the CPUs that this thread may use."""

    idle_seconds: float  # so far, in all, to a hundredth
    n_free: int  # at this moment, at the least; its own counts as free


def vacancy() -> Vacancy:
    """Only on Linux."""
    lines = map(str.split, read_setting("/proc/stat").splitlines())
    counts = {name: numbers for name, *numbers in lines}
    allowed = [counts[name] for cpu in os.sched_getaffinity(0) if (name := f"cpu{cpu}") in counts]
    idle = sum(int(each[3]) + int(each[4]) for each in allowed)  # the second is waiting for a disk
    n_others = int(counts.get("procs_running", [1])[0]) - 1  # on any of the machine's CPUs
    return Vacancy(idle / os.sysconf("SC_CLK_TCK"), len(allowed) - n_others)
