"""A model in GGUF, by llama.cpp's conventions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.loaders import families
from simdrt.loaders.families import FAMILIES
from simdrt.loaders.gguf_file import GgufFile
from simdrt.loaders.settings import positive, require, typed
from simdrt.transformer.config import Config
from simdrt.transformer.tensors import Checkpoint

# Config's fields, by their keys after the architecture's name.
KEYS = {
    "dim": "embedding_length",
    "hidden_dim": "feed_forward_length",
    "n_layers": "block_count",
    "n_heads": "attention.head_count",
    "n_kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "vocab_size": "vocab_size",
    "context_length": "context_length",
    "norm_epsilon": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "sliding_window": "attention.sliding_window",
}
REQUIRED_SETTINGS = {
    "expert_count": 0,
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "attention.sliding_window_pattern": None,
    "rope.scaling.attn_factor": 1,
}
ROPE_DIVISORS = "rope_freqs.weight"


def open_checkpoint(file: GgufFile) -> Checkpoint:
    architecture = typed(file.settings, "general.architecture", str)
    known = [name for name, family in FAMILIES.items() if family.architecture == name]
    if architecture not in known:
        raise SimdrtError(
            f"the architecture {architecture!r} is not supported; simdrt runs {', '.join(known)}"
        )
    if "token_embd.weight" not in file.entries:
        raise SimdrtError("it has no token_embd.weight: it may be a vocabulary or an adapter")
    settings = _under(file.settings, architecture)
    config = _config(settings, math.prod(file.entries["token_embd.weight"].shape[:1]))
    tensors = families.gather(
        config,
        FAMILIES[architecture],
        families.GGUF,
        file.entries.keys() - {ROPE_DIVISORS},
        lambda name, shape: file.entries[name].tensor(shape),
    )
    return Checkpoint(config, tensors, _rope_divisors(file, settings, config), architecture)


def _under(settings: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {
        key[len(group) + 1 :]: value
        for key, value in settings.items()
        if key.startswith(f"{group}.")
    }


def _config(settings: dict[str, Any], n_embedding_rows: int) -> Config:
    dim, n_heads = positive(settings, KEYS["dim"]), positive(settings, KEYS["n_heads"])
    defaults = {"n_kv_heads": n_heads, "head_dim": dim // n_heads, "rope_theta": 10000}
    settings = settings | {KEYS["vocab_size"]: n_embedding_rows}
    fields = [field for field in KEYS if field != "sliding_window" or settings.get(KEYS[field])]
    config = Config(
        **{field: positive(settings, KEYS[field], defaults.get(field)) for field in fields}
    )
    whole_heads = dict.fromkeys(["rope.dimension_count", "attention.value_length"], config.head_dim)
    require(settings, REQUIRED_SETTINGS | whole_heads)
    return config


def _rope_divisors(file: GgufFile, settings: dict[str, Any], config: Config) -> np.ndarray | float:
    kind, divisors = typed(settings, "rope.scaling.type", str, "linear"), 1.0
    if kind not in ("none", "linear"):
        raise SimdrtError(f"RoPE scaling of type {kind!r} is not supported")
    for key in "rope.scale_linear", "rope.scaling.factor":
        if kind == "linear" and settings.get(key):
            divisors = positive(settings, key)
    if ROPE_DIVISORS not in file.entries:
        return divisors
    each = file.entries[ROPE_DIVISORS].tensor((config.head_dim // 2,)).as_float32()
    if not (np.isfinite(each) & (each > 0)).all():
        raise SimdrtError(f"{ROPE_DIVISORS} is not all positive numbers")
    return each.astype(float) * divisors
