"""What Windows says of the processor. Only its first group, of up to 64 logical CPUs, is read."""

import ctypes
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

# Of the records of GetLogicalProcessorInformationEx. Each starts with its kind and its size.
CORE, CACHE, ALL_KINDS = 0, 2, 0xFFFF
CORE_RECORD = struct.Struct("<9x B 22x Q H")  # efficiency class, CPUs, group
CACHE_RECORD = struct.Struct("<8x B 3x I I 20x Q H")  # level, bytes, type, CPUs, group
INSTRUCTION_CACHE = 1


class Core(NamedTuple):
    cpus: int  # a bit for each logical CPU
    efficiency_class: int  # the highest is the fastest


class Cache(NamedTuple):
    cpus: int
    level: int
    n_bytes: int


def cores() -> list[Core]:
    fields = map(CORE_RECORD.unpack_from, _records(CORE))
    return [Core(cpus, rank) for rank, cpus, group in fields if group == 0]


def data_caches() -> list[Cache]:
    return [
        Cache(cpus, level, n_bytes)
        for level, n_bytes, kind, cpus, group in map(CACHE_RECORD.unpack_from, _records(CACHE))
        if group == 0 and kind != INSTRUCTION_CACHE
    ]


def _records(wanted: int) -> Iterator[bytes]:
    rest = processor_information()
    while rest:
        kind, size = struct.unpack_from("<II", rest)
        if kind == wanted:
            yield rest[:size]
        rest = rest[size:]


def processor_information() -> bytes:
    if sys.platform != "win32":
        return b""
    ask, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_uint32()
    ask(ALL_KINDS, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(ALL_KINDS, records, ctypes.byref(size)) else b""


def cpu_brand() -> str:
    if sys.platform != "win32":
        return ""
    import winreg

    first_cpu = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, first_cpu) as key:
        return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
