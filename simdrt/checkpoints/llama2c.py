"""llama2.c's checkpoints: legacy, version 1 and version 2."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simdrt.checkpoints.tensors import AnyEntry, Entry, FileTensors
from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import ARCHITECTURES, Tracer
from simdrt.files import not_a, read_array, read_start
from simdrt.graph.builder import Checkpoint
from simdrt.graph.tensors import Shape, Tensor
from simdrt.graph.values import Config
from simdrt.tokenizer.scored import TOKEN_HEADER

MAGIC = b"24ka"
FIELDS = struct.Struct("<7i")
KEYS = {  # those fields in `Config`, and in GGUF
    "dim": "embedding_length",
    "hidden_dim": "feed_forward_length",
    "n_layers": "block_count",
    "n_heads": "attention.head_count",
    "n_kv_heads": "attention.head_count_kv",
    "vocab_size": "vocab_size",  # negative in a legacy file that has a classifier of its own
    "context_length": "context_length",
}
VERSIONED_HEADER = struct.Struct("<4si28s?i215x")  # magic, version, fields, tied, group size

MATRICES = "attn_q attn_k attn_v attn_output", "ffn_gate ffn_down ffn_up"
LEGACY_ORDER = "token_embd attn_norm {} ffn_norm {} output_norm unused output".format(*MATRICES)
VERSIONED_ORDER = "attn_norm ffn_norm output_norm token_embd {} {} output".format(*MATRICES)


class GroupedEntry(NamedTuple):
    """All its int8 values, then a float32 scale a group. Groups run on from row to row."""

    name: str
    path: Path
    offset: int
    group_size: int

    def tensor(self, shape: Shape) -> Tensor:
        """The header decides every shape, so there is none to check."""
        (name, path, offset, size), (n_rows, width) = self, shape

        def read(start: int, stop: int) -> np.ndarray:
            first, last = start * width // size, -(-stop * width // size)
            int8, float32, count = np.dtype(np.int8), np.dtype(np.float32), last - first
            values = read_array(path, offset + first * size, int8, count * size)
            scales = read_array(path, offset + n_rows * width + first * 4, float32, count)
            with np.errstate(all="ignore"):  # a damaged scale is reported when the rows are packed
                floats = (values.reshape(-1, size) * scales[:, np.newaxis]).ravel()
            skipped = start * width - first * size
            return floats[skipped:][: (stop - start) * width].reshape(-1, width)

        return Tensor(f"{name} in {path.name}", shape, "q8_0", np.dtype(np.float32), read)


def open_checkpoint(path: Path, trace: Tracer) -> Checkpoint:
    header = read_start(path, VERSIONED_HEADER.size)
    is_legacy, group_size = not header.startswith(MAGIC), 0
    offset = FIELDS.size if is_legacy else VERSIONED_HEADER.size
    if len(header) < offset:
        raise not_a("model", path, f"it has only {len(header)} bytes")
    if is_legacy:
        fields = FIELDS.unpack_from(header)
        is_tied = fields[5] > 0
    else:
        _, version, packed_fields, is_tied, stored_group_size = VERSIONED_HEADER.unpack(header)
        fields = FIELDS.unpack(packed_fields)
        if version not in (1, 2):
            raise SimdrtError(
                f"{path} is a llama2.c checkpoint of version {version}; simdrt reads 1 and 2"
            )
        if version == 2 and (group_size := stored_group_size) < 1:
            raise SimdrtError(f"{path} has an impossible header: its group size is {group_size}")
    try:
        config = _config(fields)
    except SimdrtError as error:
        reason = str(error)
        if header.startswith(b"<unk>", 4 + TOKEN_HEADER.size):
            reason = "it is a tokenizer, which goes after -z"
        elif header.lstrip().startswith(b"{"):
            reason = "it is JSON; name the model's folder"
        raise not_a(
            "llama2.c checkpoint, a GGUF file or a safetensors file", path, reason
        ) from error

    entries = dict[str, AnyEntry]()
    order = LEGACY_ORDER if is_legacy else VERSIONED_ORDER
    for name, shape in _stored_shapes(config, order, is_tied):
        size = math.prod(shape)
        if group_size and len(shape) == 2:
            if size % group_size:
                raise SimdrtError(
                    f"{path} has an impossible header: groups of {group_size} do not fit {name}"
                )
            entries[f"{name}.weight"] = GroupedEntry(name, path, offset, group_size)
            offset += size + size // group_size * 4
        else:
            entries[f"{name}.weight"] = Entry(name, shape, "f32", path, offset)
            offset += size * 4
    # A legacy file has no magic number, so its exact size is the check that it is one.
    if (actual := path.stat().st_size) != offset:
        problem = "truncated" if actual < offset else "too long"
        raise SimdrtError(
            f"{path} is {problem}: its header calls for {offset:,} bytes, and it has {actual:,}"
        )
    settings = {key: getattr(config, name) for name, key in KEYS.items()}
    settings["attention.layer_norm_rms_epsilon"] = config.norm_epsilon
    return trace(ARCHITECTURES.find("llama"), settings, FileTensors(entries))


def _config(fields: tuple[int, ...]) -> Config:
    sizes: Any = dict(zip(KEYS, fields, strict=True))
    dim, n_heads, sizes["vocab_size"] = sizes["dim"], sizes["n_heads"], abs(sizes["vocab_size"])
    for name in "n_heads", "hidden_dim":  # which only other families may lack
        if not sizes[name]:
            raise SimdrtError(f"impossible model shape: {name} is 0")
    config = Config(**sizes, head_dim=dim // max(n_heads, 1))
    if dim % n_heads:
        raise SimdrtError(f"impossible model shape: dim {dim} does not divide into {n_heads} heads")
    return config


def _stored_shapes(config: Config, order: str, is_tied: bool) -> list[tuple[str, tuple[int, ...]]]:
    """Every tensor in file order: one kind for all the layers, then the next kind."""
    dim, hidden_dim, kv_dim = config.dim, config.hidden_dim, config.n_kv_heads * config.head_dim
    per_layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (dim,)),
        **dict.fromkeys(["attn_q", "attn_output"], (dim, dim)),
        **dict.fromkeys(["attn_k", "attn_v"], (kv_dim, dim)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (hidden_dim, dim)),
        "ffn_down": (dim, hidden_dim),
    }
    once = {
        **dict.fromkeys(["token_embd", "output"], (config.vocab_size, dim)),
        "output_norm": (dim,),
        "unused": (config.context_length * config.head_dim,),  # old RoPE tables
    }
    shapes: list[tuple[str, tuple[int, ...]]] = []
    for kind in order.split():
        if kind in per_layer:
            shapes += [(f"blk.{layer}.{kind}", per_layer[kind]) for layer in range(config.n_layers)]
        elif kind != "output" or not is_tied:
            shapes.append((kind, once[kind]))
    return shapes
