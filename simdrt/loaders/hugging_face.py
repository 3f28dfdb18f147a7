"""A model as `transformers` saves it: `config.json` and safetensors."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.loaders import families, safetensors
from simdrt.loaders.families import FAMILIES, Family
from simdrt.loaders.files import blaming, read_json_object
from simdrt.loaders.settings import positive, require, typed
from simdrt.transformer.config import Config
from simdrt.transformer.tensors import Checkpoint, Tensor, plain_frequencies

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

REQUIRED_SETTINGS = {
    "hidden_act": "silu",
    "quantization_config": None,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}
BIASES = {"attention_bias": ("q", "k", "v", "output"), "mlp_bias": ("gate", "up", "down")}


def open_checkpoint(folder: Path, files: list[Path]) -> Checkpoint:
    settings, checkpoint = read_config(folder)
    entries: dict[str, safetensors.Entry] = {}
    for path in files:
        entries |= safetensors.read_entries(path)
    stored = [
        n for n in entries if n.startswith(("model.", "lm_head.")) and not n.endswith(".inv_freq")
    ]
    with blaming(folder):
        is_tied = typed(settings, "tie_word_embeddings", bool)
        required = [
            f"{role}.bias" for key in BIASES if typed(settings, key, bool) for role in BIASES[key]
        ]
        tensors = families.gather(
            checkpoint.config,
            FAMILIES[checkpoint.family],
            families.HUGGING_FACE,
            stored,
            lambda name, shape: entries[name].tensor(shape),
            required + ["classifier"] * (is_tied is False),
        )
    # Some tied models store a copy. As in `transformers`, one that differs is used.
    if (
        is_tied
        and "classifier" in tensors
        and _look_alike(tensors["classifier"], tensors["embedding"])
    ):
        del tensors["classifier"]
    return replace(checkpoint, tensors=tensors)


def read_config(folder: Path) -> tuple[dict[str, Any], Checkpoint]:
    """The settings, and the checkpoint that they describe, with no tensors yet."""
    path = folder / "config.json"
    if not path.exists():
        raise SimdrtError(
            f"{folder} has no config.json; name a model's folder, or a checkpoint file"
        )
    settings = read_json_object(path)
    with blaming(path):
        return settings, _describe(settings)


def _look_alike(a: Tensor, b: Tensor) -> bool:
    """By their first, middle and last rows: training a matrix moves every row."""
    rows = 0, a.shape[0] // 2, a.shape[0] - 1
    return all(np.array_equal(a.read(row, row + 1), b.read(row, row + 1)) for row in rows)


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists() or not (folder / SHARD_INDEX).exists():
        return [folder / WEIGHTS]
    shards = read_json_object(folder / SHARD_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_plain_file_name, shards.values())):
        raise SimdrtError(f"{folder / SHARD_INDEX} has no weight_map of file names in its folder")
    return [folder / name for name in sorted(set(shards.values()))]


def _is_plain_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _describe(settings: dict[str, Any]) -> Checkpoint:
    name = typed(settings, "model_type", str, "llama")
    if name not in FAMILIES:
        raise SimdrtError(
            f"model_type {name!r} is not supported; simdrt runs {', '.join(FAMILIES)}"
        )
    family = FAMILIES[name]
    window = _window(settings, family)
    rope = typed(settings, "rope_scaling", dict) or typed(settings, "rope_parameters", dict, {})
    settings = _without_nulls(settings) | _without_nulls(rope)
    require(settings, REQUIRED_SETTINGS)
    dim, n_heads = positive(settings, "hidden_size"), positive(settings, "num_attention_heads")
    config = Config(
        dim=dim,
        hidden_dim=positive(settings, "intermediate_size"),
        n_layers=positive(settings, "num_hidden_layers"),
        n_heads=n_heads,
        n_kv_heads=positive(settings, "num_key_value_heads", n_heads),
        head_dim=positive(settings, "head_dim", family.default_head_dim or dim // n_heads),
        vocab_size=positive(settings, "vocab_size"),
        context_length=positive(settings, "max_position_embeddings", 2048),
        norm_epsilon=float(positive(settings, "rms_norm_eps", 1e-6)),
        rope_theta=float(positive(settings, "rope_theta", 10000)),
        sliding_window=window,
    )
    return Checkpoint(config, {}, _rope_divisors(rope, config), name)


def _window(settings: dict[str, Any], family: Family) -> int | None:
    kinds = {str(kind) for kind in typed(settings, "layer_types", list, [])}
    if kinds - {"sliding_attention" if family.default_window else "full_attention"}:
        raise SimdrtError(f"layer_types of {' and '.join(sorted(kinds))} are not supported")
    if family.default_window is None:  # Qwen lists a window, but only uses it if told to
        require(_without_nulls(settings), {"use_sliding_window": False})
        return None
    if settings.get("sliding_window", family.default_window) is None:
        return None
    return int(positive(settings, "sliding_window", family.default_window))


def _rope_divisors(rope: dict[str, Any], config: Config) -> np.ndarray | float:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return 1.0
    if kind == "linear":
        return float(positive(rope, "factor"))
    if kind != "llama3":
        raise SimdrtError(f"RoPE scaling of type {kind!r} is not supported")
    # Frequencies that turn fewer than `low` times in the original context slow down by the whole
    # factor, those that turn more than `high` times not at all, and the rest in between.
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    turns = (
        positive(rope, "original_max_position_embeddings") * plain_frequencies(config) / math.tau
    )
    return 1 / np.interp(turns, [low, high], [1 / positive(rope, "factor"), 1])


def end_ids(folder: Path) -> frozenset[int]:
    """The tokens that end a text, which either of two files may list."""
    ids = []
    for name in "config.json", "generation_config.json":
        listed = read_json_object(folder / name, optional=True).get("eos_token_id")
        ids += listed if isinstance(listed, list) else [] if listed is None else [listed]
        if not all(type(token) is int for token in ids):
            raise SimdrtError(f"{folder / name}: eos_token_id is {listed!r}, not token ids")
    return frozenset(ids)
