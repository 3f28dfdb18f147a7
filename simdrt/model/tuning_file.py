"""The file in which `simdrt tune` keeps what it measured.

{"version": 1, "entries": [{"workload": {a Workload's fields}, "tuning": {a Tuning's}}, ...]}
"""

import json
import logging
import os
import platform
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from simdrt.checks import integer
from simdrt.codegen.targets import Target
from simdrt.errors import SimdrtError
from simdrt.files import blaming, read_json_object
from simdrt.kernels.buffers import MAX_TILE_ROWS, Tuning
from simdrt.runtime.threads import MAX_THREADS, machine_threads, usable_cpus
from simdrt.system import cpus
from simdrt.system.files import atomic_output, make_folders

logger = logging.getLogger(__name__)

VERSION = 1
LARGE_MEGABYTES = 1024  # from half of this, every step is a long stream from memory
MAX_PANELS, MAX_PREFETCH_BYTES = 8, 2**16


class Workload(NamedTuple):
    """What a measurement holds for."""

    cpu: str
    n_cores: int
    target: str
    format: str  # of most of the weights
    megabytes: int  # of the weights, rounded up to a power of two, and LARGE_MEGABYTES at most

    @classmethod
    def here(cls, target: Target, format: str, weight_bytes: int) -> Self:
        megabytes = min(2 ** (weight_bytes // 10**6).bit_length(), LARGE_MEGABYTES)
        # Outside Linux, version 1 has Python's name for the processor.
        brand = "" if sys.platform == "linux" else platform.processor() or platform.machine()
        return cls(cpus.cpu_name(brand), machine_threads().count, target.name, format, megabytes)


def tuning_path() -> Path:
    if chosen := os.environ.get("SIMDRT_TUNING_FILE"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_config_path("simdrt") / "tuning.json"


def stored_tuning(workload: Workload) -> Tuning | None:
    """A file that cannot be used costs some speed, and stops no model from running."""
    try:
        tuning = read_entries().get(workload)
    except SimdrtError as error:
        logger.warning("running untuned: %s", error)
        return None
    if tuning is None:
        return None
    most = usable_cpus()  # it may have been measured with more
    decode, prefill = min(tuning.decode_threads, most), min(tuning.prefill_threads, most)
    return replace(tuning, decode_threads=decode, prefill_threads=prefill)


def read_entries() -> dict[Workload, Tuning]:
    path = tuning_path()
    if not os.path.exists(path):
        return {}
    stored = read_json_object(path)
    with blaming(path):
        if (version := stored.get("version")) != VERSION:
            raise SimdrtError(f"its version is {version!r}, and this simdrt reads {VERSION}")
        try:
            return {Workload(**e["workload"]): _checked(e["tuning"]) for e in stored["entries"]}
        except (KeyError, TypeError, ValueError) as error:
            raise SimdrtError(
                f"an entry is damaged ({error}); mend it or delete the file"
            ) from None


def _checked(fields: dict[str, Any]) -> Tuning:
    """Kernels trust these numbers."""
    tuning = Tuning(**fields)
    for name in "decode_threads", "prefill_threads":
        integer(name, fields[name], 1, MAX_THREADS)
    if tuning.streams is not None:
        integer("streams", tuning.streams, 1, MAX_PANELS)
    if tuning.prefetch_bytes is not None:
        integer("prefetch_bytes", tuning.prefetch_bytes, 0, MAX_PREFETCH_BYTES)
    if tuning.tile is not None:
        n, t = tuning.tile
        tile = integer("tile[0]", n, 1, MAX_PANELS), integer("tile[1]", t, 1, MAX_TILE_ROWS)
        return replace(tuning, tile=tile)
    return tuning


def store(workload: Workload, tuning: Tuning | None) -> None:
    """Replaces one entry, or with None removes it. A file that cannot be read is left as it is."""
    entries = read_entries() | {workload: tuning}
    listed = [{"workload": w._asdict(), "tuning": asdict(t)} for w, t in entries.items() if t]
    make_folders(tuning_path().parent)
    with atomic_output(tuning_path(), private=True) as path:
        path.write_text(json.dumps({"version": VERSION, "entries": listed}, indent=2) + "\n")
