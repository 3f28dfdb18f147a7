"""What macOS says of the processor."""

import ctypes


def sysctl(name: str) -> bytes:
    """Empty where this version has no such setting."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    has_failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if has_failed else value.raw[: size.value]


def number(name: str) -> int:
    return int.from_bytes(sysctl(name), "little")


def text(name: str) -> str:
    return sysctl(name).rstrip(b"\0").decode()


def cores_by_kind() -> dict[str, int]:
    """The fastest kind first. Before macOS 12, there are no kinds."""
    levels = [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))]
    counts = {text(f"{level}.name") or level: number(f"{level}.physicalcpu") for level in levels}
    return counts or {"": number("hw.physicalcpu")}
