"""The sampling that a model's makers recommend, under the names of simdrt's options."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simdrt.loaders.files import read_json_object

if TYPE_CHECKING:
    from gguf import GGUFWriter

logger = logging.getLogger(__name__)

GGUF_GROUP = "general.sampling"

# option -> its key in generation_config.json, its key in GGUF, and its range
KEYS = {
    "temperature": ("temperature", "temp", 0, 100),
    "top_p": ("top_p", "top_p", 0, 1),
    "top_k": ("top_k", "top_k", 0, 2**31 - 1),
    "min_p": ("min_p", "min_p", 0, 1),
    "repeat_penalty": ("repetition_penalty", "penalty_repeat", 0.01, 100),
}


def of_folder(folder: Path) -> dict[str, float]:
    settings = read_json_object(folder / "generation_config.json", optional=True)
    if settings.get("do_sample") is False:
        settings["temperature"] = 0
    return _checked({name: settings.get(key) for name, (key, *_) in KEYS.items()})


def of_gguf(settings: Mapping[str, Any]) -> dict[str, float]:
    return _checked({name: settings.get(key) for name, (_, key, *_) in KEYS.items()})


def add_to_gguf(writer: "GGUFWriter", sampling: Mapping[str, float]) -> None:
    for name, value in sampling.items():
        add = writer.add_int32 if name == "top_k" else writer.add_float32
        add(f"{GGUF_GROUP}.{KEYS[name][1]}", value)  # type: ignore[arg-type]


def _checked(found: dict[str, Any]) -> dict[str, float]:
    sampling: dict[str, float] = {}
    for name, value in found.items():
        *_, low, high = KEYS[name]
        if type(value) in (int, float) and low <= value <= high:
            # Float32 has 0.6 as 0.60000002.
            sampling[name] = int(value) if name == "top_k" else float(f"{value:.6g}")
        elif value is not None:
            logger.warning("the model recommends a %s of %r, which cannot be used", name, value)
    return sampling
