"""The processors that this process may use."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from simdrt.system.linux import cgroups, read_list, read_setting


def cpu_name() -> str:
    """With LLVM's name for its design, since a virtual machine may show no more than a brand."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return f"{line.partition(':')[2].strip()} ({llvm.get_host_cpu_name()})"
    return f"{platform.processor() or platform.machine()} ({llvm.get_host_cpu_name()})"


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


@dataclass(frozen=True)
class Cores:
    n_logical: int
    n_physical: int
    n_performance: int  # all of them, unless the chip is a hybrid
    n_useful: int  # those, and the efficiency cores that make a team faster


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
        return Cores(n_logical, n_physical, count.value, count.value)  # it rates no cores
    n_logical = len(psutil.Process().cpu_affinity())
    n_physical = min(n_physical, n_logical)
    return Cores(n_logical, n_physical, n_physical, n_physical)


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
    """The bytes in each level of the first core's data cache. Only Linux is asked."""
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


def seconds_without_a_core(thread_id: int) -> float:
    """How long one of this process's threads has been ready but not running. Only Linux says."""
    counts = read_setting(Path(f"/proc/self/task/{thread_id}/schedstat")).split()
    return int(counts[1]) / 1e9 if counts else 0.0
