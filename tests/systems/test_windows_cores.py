"""Made-up answers of Windows, laid out by ctypes as winnt.h declares them."""

import ctypes
import sys
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64

import psutil
import pytest

from simdrt.system import cpus, windows


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Affinity = structure(mask=c_uint64, group=c_uint16, reserved=c_uint16 * 3)
Processor = structure(
    flags=c_uint8, rank=c_uint8, reserved=c_uint8 * 20, n_groups=c_uint16, affinity=Affinity
)
Cache = structure(
    level=c_uint8,
    ways=c_uint8,
    line=c_uint16,
    size=c_uint32,
    type=c_uint32,
    reserved=c_uint8 * 18,
    n_groups=c_uint16,
    affinity=Affinity,
)


def record(kind, body):
    whole = structure(kind=c_uint32, size=c_uint32, body=type(body))
    return bytes(whole(kind, ctypes.sizeof(whole), body))


def core(mask, rank, group=0):
    return record(0, Processor(rank=rank, affinity=Affinity(mask, group)))


def cache(mask, level, size, type=0):
    return record(2, Cache(level=level, size=size, type=type, affinity=Affinity(mask)))


PACKAGE = record(3, Processor(affinity=Affinity(0x3FFF)))
FAST = [core(0b11, 1), core(0b1100, 1), cache(0b11, 1, 48 << 10, 2), cache(0b11, 1, 64 << 10, 1)]
HYBRID = [PACKAGE, *FAST, *(core(1 << cpu, 0) for cpu in range(4, 14))]
INTEL_2_10, INTEL_2_8_2 = ([*HYBRID, cache(mask, 3, 12 << 20)] for mask in (0x3FFF, 0xFFF))
TWO_GROUPS = [core(3 << cpu, 0, group) for cpu in range(0, 64, 2) for group in (0, 1)]


@pytest.mark.parametrize(
    ("records", "allowed", "expected"),
    [
        (INTEL_2_10, range(14), (14, 12, 2, 12)),
        (INTEL_2_8_2, range(14), (14, 12, 2, 10)),
        (INTEL_2_8_2, [12, 13], (2, 2, 2, 2)),
        (INTEL_2_8_2, [0, 1, 4], (3, 2, 1, 2)),
        (TWO_GROUPS, range(64), (64, 32, 32, 32)),
        ([], range(4), (4, 4, 4, 4)),
    ],
)
def test_all_cores_but_the_low_power_ones_are_useful(records, allowed, expected, monkeypatch):
    monkeypatch.setattr(windows, "processor_information", lambda: b"".join(records))
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: allowed, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        found, sizes = cpus.cores(), cpus.cache_sizes()
    assert found == cpus.Cores(*expected)
    assert sizes == ({"L1": 48 << 10, "L3": 12 << 20} if PACKAGE in records else {})
