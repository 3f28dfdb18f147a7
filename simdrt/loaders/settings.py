"""Typed access to a file's settings, which may hold anything."""

from collections.abc import Mapping
from typing import Any

from simdrt.errors import SimdrtError


def positive(settings: Mapping[str, Any], key: str, default: float | None = None) -> Any:
    """A positive number. A whole one is an int, however it was typed."""
    value = settings.get(key, default)
    if value is None:
        raise SimdrtError(f"{key} is missing")
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise SimdrtError(f"{key} is {value!r:.60}, not a positive number")
    return int(value) if value == int(value) else value


def typed(settings: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """A value of that type, or the default if the key is missing."""
    value = settings.get(key)
    if value is not None and type(value) is not kind:
        raise SimdrtError(f"{key} is {value!r:.60}, not of type {kind.__name__}")
    return default if value is None else value


def require(settings: Mapping[str, Any], supported: Mapping[str, object]) -> None:
    """Refuses any other value of these keys: the model would run, wrongly."""
    for key, only in supported.items():
        value = settings.get(key, only)
        if isinstance(value, list) or value != only:
            raise SimdrtError(f"{key} {value!r:.60} is not supported")
