"""The model families, and each file type's names for their tensors."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.transformer.config import Config
from simdrt.transformer.tensors import HEAD_NORMS, Tensor, layer_shapes


@dataclass(frozen=True)
class Family:
    """How one differs from Llama."""

    architecture: str  # GGUF's name
    biases: tuple[str, ...] = ()  # the matrices that always have one
    has_head_norms: bool = False
    default_window: int | None = None
    default_head_dim: int | None = None

    @property
    def gguf_has_pairs_adjacent(self) -> bool:
        """llama.cpp reorders a Llama's Q and K as we do, and leaves the others' as they come."""
        return self.architecture == "llama"


# By Hugging Face's `model_type`. TinyLlama and SmolLM2 are Llamas.
FAMILIES = {
    "llama": Family("llama"),
    "mistral": Family("llama", default_window=4096),
    "qwen2": Family("qwen2", biases=("q", "k", "v")),
    "qwen3": Family("qwen3", has_head_norms=True, default_head_dim=128),
}

HUGGING_FACE, GGUF = 0, 1
_LAYER_PREFIXES = "model.layers", "blk"
_STEMS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "attention_norm": ("input_layernorm", "attn_norm"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "output": ("self_attn.o_proj", "attn_output"),
    "ffn_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "final_norm": ("model.norm", "output_norm"),
    "classifier": ("lm_head", "output"),
}
_ROTATED = "q", "k", *HEAD_NORMS


def stored_name(name: str, file_type: int) -> str:
    """What a file calls one of a checkpoint's tensors, such as "3.q.bias"."""
    layer, _, role = name.removesuffix(".bias").rpartition(".")
    prefix = f"{_LAYER_PREFIXES[file_type]}.{layer}." if layer else ""
    return prefix + _STEMS[role][file_type] + (".bias" if name.endswith(".bias") else ".weight")


def gather(
    config: Config,
    family: Family,
    file_type: int,
    stored: Collection[str],
    take: Callable[[str, tuple[int, ...]], Tensor],
    required: Collection[str] = (),
) -> dict[str, Tensor]:
    """A checkpoint's tensors from a file's. One that is missing or left over is an error.

    `required` lists what is otherwise optional: "classifier", or a bias such as "q.bias".
    """
    roles = layer_shapes(config)
    if family.has_head_norms:
        roles |= dict.fromkeys(HEAD_NORMS, (config.head_dim,))
    roles |= {f"{role}.bias": shape[:1] for role, shape in roles.items() if len(shape) == 2}
    shapes: dict[str, tuple[int, ...]] = {"embedding": (config.vocab_size, config.dim)}
    shapes |= {
        f"{i}.{role}": shape for i in range(config.n_layers) for role, shape in roles.items()
    }
    shapes |= {"final_norm": (config.dim,), "classifier": shapes["embedding"]}
    required = {*required, *(f"{role}.bias" for role in family.biases)}

    tensors, unused = {}, set(stored)
    for name, shape in shapes.items():
        theirs, role = stored_name(name, file_type), name.split(".", 1)[-1]
        if theirs in unused:
            tensors[name] = take(theirs, shape)
            unused.remove(theirs)
        elif role in required or not role.endswith((".bias", "classifier")):
            raise SimdrtError(f"the weights have no tensor {theirs}")
    if unused:
        raise SimdrtError(
            f"the weights have {min(unused)}, which the model's shape has no place for"
        )
    if file_type == GGUF and family.gguf_has_pairs_adjacent:
        return tensors
    return reorder_rotated(tensors, (2, config.head_dim // 2))


def reorder_rotated(tensors: dict[str, Tensor], head: tuple[int, int]) -> dict[str, Tensor]:
    """Transposes the rows of each head that RoPE rotates, seen as a grid of shape `head`.

    `transformers` rotates row i of a head with row i + head_dim / 2, and our kernel neighbours:
    (2, head_dim / 2) goes from theirs to ours, and (head_dim / 2, 2) back.
    """
    head_dim = head[0] * head[1]

    def reordered(tensor: Tensor) -> Tensor:
        def read(start: int, stop: int) -> np.ndarray:
            first, last = start - start % head_dim, stop + -stop % head_dim
            rows = tensor.read(first, last)
            grids = rows.reshape(-1, *head, *rows.shape[1:])
            return grids.swapaxes(1, 2).reshape(rows.shape)[start - first : stop - first]

        return replace(tensor, read=read)

    return {
        name: reordered(tensor)
        if name.removesuffix(".bias").rpartition(".")[2] in _ROTATED
        else tensor
        for name, tensor in tensors.items()
    }
