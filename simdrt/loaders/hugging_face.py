"""A Llama model as `transformers` saves it: `config.json`, safetensors and `tokenizer.json`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.loaders import safetensors
from simdrt.loaders.files import not_a, read_json_object
from simdrt.tokenizer.base import Tokenizer
from simdrt.transformer.config import Config
from simdrt.transformer.tensors import Checkpoint, Tensor, layer_shapes, plain_frequencies

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}

# Any other value of these would run, wrongly.
REQUIRED_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "quantization_config": None,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
}


def open_checkpoint(folder: Path, weights: Path | None = None) -> Checkpoint:
    """`weights` is a safetensors file to take, unless it is one of the folder's shards."""
    settings, config, rope_divisors = read_config(folder)
    files = weight_files(folder)
    entries: dict[str, safetensors.Entry] = {}
    for path in files if weights is None or weights in files else [weights]:
        entries |= safetensors.read_entries(path)

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in entries:
            raise SimdrtError(f"the weights in {folder} have no tensor {name}")
        return entries.pop(name).tensor(shape)

    tensors = {"embedding": take("model.embed_tokens.weight", (config.vocab_size, config.dim))}
    for layer in range(config.n_layers):
        for role, shape in layer_shapes(config).items():
            stem = f"model.layers.{layer}.{LAYER_NAMES[role]}"
            found = {f"{layer}.{role}": take(f"{stem}.weight", shape)}
            is_promised = settings.get("mlp_bias" if ".mlp." in stem else "attention_bias") is True
            if len(shape) == 2 and (is_promised or f"{stem}.bias" in entries):
                found[f"{layer}.{role}.bias"] = take(f"{stem}.bias", shape[:1])
            for name, tensor in found.items():
                tensors[name] = (
                    _with_pairs_adjacent(tensor, config.head_dim) if role in ("q", "k") else tensor
                )
    tensors["final_norm"] = take("model.norm.weight", (config.dim,))
    if settings.get("tie_word_embeddings") is False or "lm_head.weight" in entries:
        classifier = take("lm_head.weight", (config.vocab_size, config.dim))
        # Some tied models store a copy. As in `transformers`, one that differs is used.
        if not (
            settings.get("tie_word_embeddings") and _look_alike(classifier, tensors["embedding"])
        ):
            tensors["classifier"] = classifier
    for name in entries:
        if name.startswith("model.") and not name.endswith(".inv_freq"):
            raise SimdrtError(
                f"the weights in {folder} have {name}, which config.json has no place for"
            )
    return Checkpoint(config, tensors, rope_divisors)


def read_config(folder: Path) -> tuple[dict[str, Any], Config, np.ndarray | float]:
    """The settings, the shape that they give, and what RoPE's frequencies are divided by."""
    path = folder / "config.json"
    if not path.exists():
        raise SimdrtError(
            f"{folder} has no config.json; name a model's folder, or a checkpoint file"
        )
    settings = _without_nulls(read_json_object(path))
    try:
        for key in "tie_word_embeddings", "attention_bias", "mlp_bias":
            if not isinstance(settings.get(key, False), bool):
                raise SimdrtError(f"{key} is {settings[key]!r}, not true or false")
        return settings, *_shape(settings)
    except SimdrtError as error:
        raise SimdrtError(f"{path}: {error}") from error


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


def _setting(settings: dict[str, Any], key: str, default: float | None = None) -> Any:
    """A positive number. A whole one is an int, however it was typed."""
    value = settings.get(key, default)
    if value is None:
        raise SimdrtError(f"{key} is missing")
    if type(value) not in (int, float) or not 0 < value < 1e30:
        raise SimdrtError(f"{key} is {value!r}, not a positive number")
    return int(value) if value == int(value) else value


def _shape(settings: dict[str, Any]) -> tuple[Config, np.ndarray | float]:
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise SimdrtError(f"the RoPE settings are {rope!r}, not an object")
    settings = settings | _without_nulls(rope)
    for key, supported in REQUIRED_SETTINGS.items():
        if settings.get(key, supported) != supported:
            raise SimdrtError(
                f"{key} {settings[key]!r} is not supported; simdrt runs plain Llama models"
            )
    dim, n_heads = _setting(settings, "hidden_size"), _setting(settings, "num_attention_heads")
    config = Config(
        dim=dim,
        hidden_dim=_setting(settings, "intermediate_size"),
        n_layers=_setting(settings, "num_hidden_layers"),
        n_heads=n_heads,
        n_kv_heads=_setting(settings, "num_key_value_heads", n_heads),
        head_dim=_setting(settings, "head_dim", dim // n_heads),
        vocab_size=_setting(settings, "vocab_size"),
        context_length=_setting(settings, "max_position_embeddings", 2048),
        norm_epsilon=float(_setting(settings, "rms_norm_eps", 1e-6)),
        rope_theta=float(_setting(settings, "rope_theta", 10000)),
    )
    return config, _rope_divisors(rope, config)


def _rope_divisors(rope: dict[str, Any], config: Config) -> np.ndarray | float:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return 1.0
    if kind == "linear":
        return float(_setting(rope, "factor"))
    if kind != "llama3":
        raise SimdrtError(f"RoPE scaling of type {kind!r} is not supported")
    # Frequencies that turn fewer than `low` times in the original context slow down by the whole
    # factor, those that turn more than `high` times not at all, and the rest in between.
    low, high = _setting(rope, "low_freq_factor"), _setting(rope, "high_freq_factor")
    turns = (
        _setting(rope, "original_max_position_embeddings") * plain_frequencies(config) / math.tau
    )
    return 1 / np.interp(turns, [low, high], [1 / _setting(rope, "factor"), 1])


def _with_pairs_adjacent(tensor: Tensor, head_dim: int) -> Tensor:
    """`transformers` rotates row i of a head with row i + head_dim / 2; our kernel, neighbours."""

    def read(start: int, stop: int) -> np.ndarray:
        first, last = start - start % head_dim, stop + -stop % head_dim
        rows = tensor.read(first, last)
        halves = rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)[start - first : stop - first]

    return replace(tensor, read=read)


def end_ids(folder: Path) -> frozenset[int]:
    """The tokens that end a text, which either of two files may list."""
    ids = []
    for name in "config.json", "generation_config.json":
        listed = read_json_object(folder / name, optional=True).get("eos_token_id")
        ids += listed if isinstance(listed, list) else [] if listed is None else [listed]
        if not all(type(token) is int for token in ids):
            raise SimdrtError(f"{folder / name}: eos_token_id is {listed!r}, not token ids")
    return frozenset(ids)


def open_tokenizer(path: Path) -> Tokenizer:
    from simdrt.tokenizer.hugging_face import HuggingFaceTokenizer  # imports `tokenizers`

    settings_path = path.with_name("tokenizer_config.json")
    settings = read_json_object(settings_path, optional=True)

    def marker(key: str) -> str | None:
        match settings.get(key):
            case str(content) | {"content": str(content)}:
                return content
        return None

    if (adds_bos := settings.get("add_bos_token")) not in (True, False, None):
        raise SimdrtError(f"{settings_path}: add_bos_token is {adds_bos!r}, not true or false")
    try:
        return HuggingFaceTokenizer(path, marker("bos_token"), marker("eos_token"), adds_bos)
    except Exception as error:  # `tokenizers` raises no narrower type
        raise not_a("usable tokenizer.json", path, str(error)) from error
