"""The instruction sets that kernels compile for, and which of them this CPU runs."""

import ctypes
import functools
import os
import sys
from collections.abc import Set
from dataclasses import dataclass

import llvmlite.binding as llvm

from simdrt.errors import SimdrtError


@dataclass(frozen=True)
class Target:
    name: str
    cpu: str  # LLVM's name of the processor to schedule for
    features: frozenset[str]  # LLVM's names of the extensions that the code may use
    n_accumulators: int  # 16-lane sums that fit in registers beside their operands
    register_bits: int = 128
    byte_dot: str = ""  # the instruction for `operations.byte_dot`, if there is a special one

    @property
    def has_wide_registers(self) -> bool:
        return self.n_accumulators >= 24

    @property
    def llvm_features(self) -> str:
        return ",".join(f"+{feature}" for feature in sorted(self.features))


_AVX2 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Best first. AVX-512 has 32 registers of 16 lanes and AVX2 16 of 8 lanes; a quarter of
# either is kept for operands.
X86_TARGETS = (
    Target("avx512vnni", "x86-64-v4", _AVX512 | {"avx512vnni"}, 24, 512, "vpdpbusd"),
    Target("avx512", "x86-64-v4", _AVX512, 24, 512, "vpmaddubsw"),
    Target("avxvnni", "x86-64-v3", _AVX2 | {"avxvnni"}, 6, 256, "vpdpbusd"),
    Target("avx2", "x86-64-v3", _AVX2, 6, 256, "vpmaddubsw"),
)
# NEON has 32 registers of 4 lanes.
NEON_DOT = Target("neon_dot", "generic", frozenset({"dotprod"}), 6, 128, "sdot")
VECTOR_TARGETS = (*X86_TARGETS, NEON_DOT)
TARGET_NAMES = (*(target.name for target in VECTOR_TARGETS), "portable")

NARROW = -4  # in place of a dot product's bits: see `dot`

WINDOWS_DOT_PRODUCT = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE


def is_x86() -> bool:
    return llvm.get_process_triple().startswith("x86_64")


@functools.cache
def host_features() -> frozenset[str]:
    """The extensions that this CPU has and its operating system has turned on."""
    if not is_x86():
        return NEON_DOT.features if _arm_has_dot_product() else frozenset()
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def _arm_has_dot_product() -> bool:
    """LLVM asks only some systems, and NumPy only Linux. All of Apple's chips have it."""
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(WINDOWS_DOT_PRODUCT))
    from numpy._core._multiarray_umath import __cpu_features__

    return sys.platform == "darwin" or __cpu_features__["ASIMDDP"]


def has_fma() -> bool:
    """Without it, as on an old x86 or under Rosetta before macOS 15, the bits are others."""
    return not is_x86() or "fma" in host_features()


def targets_within(features: Set[str]) -> list[Target]:
    """The targets that a CPU with these extensions runs, best first."""
    # Portable code names no instruction, but it needs a hardware FMA to give the same bits.
    basics = frozenset(features & {"avx", "fma"})
    portable = Target("portable", "x86-64" if is_x86() else "generic", basics, n_accumulators=6)
    return [*(target for target in VECTOR_TARGETS if target.features <= features), portable]


def host_targets() -> list[Target]:
    return targets_within(host_features())


def choose_target(name: str | None = None) -> Target:
    """The target of that name, else the one in SIMDRT_TARGET, else this CPU's best."""
    name = name or os.environ.get("SIMDRT_TARGET")
    available = {target.name: target for target in host_targets()}
    if not name:
        return next(iter(available.values()))
    if name not in TARGET_NAMES:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join(TARGET_NAMES)}")
    if name not in available:
        raise SimdrtError(f"this CPU cannot run the {name} target; it runs {', '.join(available)}")
    return available[name]
