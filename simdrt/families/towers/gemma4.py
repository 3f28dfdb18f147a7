"""Gemma 4's tower: Gemma's own layer on one tile of the picture's shape, with clamped matrices."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from simdrt.families import ConfigJson, Settings, Source
from simdrt.families.gemma4 import PER_LAYER_WIDTH
from simdrt.families.towers import BICUBIC, MAX_MERGE, AxialAttention, Grid, Tower, TowerGraph
from simdrt.families.towers.siglip import require_tanh_gelu
from simdrt.graph import Epilogue, Tensor, Value

if TYPE_CHECKING:
    from PIL.Image import Image

BUDGETS, USUAL_BUDGET = (70, 140, 280, 560, 1120), 280  # of tokens, which it was trained on
MATRICES = {
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def by_colour(fetch: Any, shape: tuple[int, ...], settings: object) -> Tensor:
    """Hugging Face has each pixel's colours together."""
    dim, _, size, _ = shape
    stored = fetch((dim, 3 * size**2))

    def moved() -> np.ndarray:
        return np.moveaxis(stored.as_float32().reshape(dim, size, size, 3), 3, 1).reshape(-1, size)

    return Tensor.computed(stored.name, shape, moved)


def linear(g: TowerGraph, x: Value, stem: str, width: int, project: Any = None) -> Value:
    product = (project or g.project)(g.clamped(x, f"{stem}.input"), g.matrix(stem, width, x.width))
    return g.clamped(product, f"{stem}.output")


def layer(g: TowerGraph, x: Value, theta: float) -> Value:
    heads = AxialAttention(g, theta, in_halves=True, has_head_norms=True)
    normed = g.rms_norm(x, "ln1")
    q = linear(g, normed, "attn_q", heads.q_dim, heads.project)
    k = linear(g, normed, "attn_k", heads.kv_dim, heads.project)
    cached = heads.store(k, linear(g, normed, "attn_v", heads.kv_dim), normalizes_v=True)
    delta = linear(g, heads.attend(q, cached, scale=1.0), "attn_out", g.dim)
    x = g.add(x, g.rms_norm(delta, "attn_post_norm"))
    normed = g.rms_norm(x, "ln2")
    gate, up = (linear(g, normed, stem, g.hidden_dim()) for stem in ("ffn_gate", "ffn_up"))
    delta = linear(g, g.combine(Epilogue.GEGLU, up, gate), "ffn_down", g.dim)
    return g.add(x, g.rms_norm(delta, "ffn_post_norm"))


class Gemma4(Tower):
    projector, model_types, layer_prefix = "gemma4v", ("gemma4",), "encoder.layers"
    marker = token = "<|image|>"
    usual_filter = BICUBIC
    tensors = {
        **MATRICES,
        **{f"{ours}.weight": f"{theirs}.linear.weight" for ours, theirs in MATRICES.items()},
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        "std_bias": "std_bias",
        "std_scale": "std_scale",
        "patch_embd.weight": Source("patch_embedder.input_proj.weight", by_colour),
        "position_embd.weight": "patch_embedder.position_embedding_table",
        "mm.input_projection": "embedding_projection",
    }
    defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "head_dim": 64,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "patch_size": 16,
    }

    def __init__(self, settings: Settings, text: Settings, token_limit: int | None) -> None:
        super().__init__(settings, text, token_limit)
        self.merge = settings.count("projector.scale_factor", MAX_MERGE, 3)
        self.n_places = settings.count("position_count", 2**16, 10240)
        self.require_tokens(BUDGETS[0], token_limit)
        limit = token_limit or settings.count("token_budget", BUDGETS[-1], USUAL_BUDGET)
        self.most_tokens = max([n for n in BUDGETS if n <= limit] or [limit])
        self.scale = text["embedding_length"] ** 0.5
        # GGUF does not say. The models with an embedding for each layer are the causal ones.
        self.sees_ahead = settings.get("sees_ahead", not text.get(PER_LAYER_WIDTH))

    @staticmethod
    def translate(vision: ConfigJson, whole: ConfigJson, processor: ConfigJson) -> dict[str, Any]:
        require_tanh_gelu(vision, "hidden_activation")
        text = whole.typed("text_config", dict, {})
        levels = {} if processor.get("do_normalize") else {"image_mean": [0], "image_std": [1]}
        return levels | {
            "attention.head_count_kv": vision["num_key_value_heads"],
            "attention.key_length": vision["head_dim"],
            "rope.freq_base": vision.typed("rope_parameters", dict, {}).get("rope_theta"),
            "projector.scale_factor": vision.get("pooling_kernel_size"),
            "position_count": vision.get("position_embedding_size"),
            "token_budget": processor.get("max_soft_tokens"),
            "sees_ahead": text.get("use_bidirectional_attention") == "vision",
        }

    def levels(self) -> np.ndarray:
        return 2 * (super().levels() - np.float32(0.5))

    def cut(self, picture: "Image") -> "list[str | Image]":
        step, most = self.patch * self.merge, self.most_tokens
        factor = math.sqrt(most * step**2 / math.prod(picture.size))
        sides = [math.floor(factor * side / step) for side in picture.size]
        if 0 in sides:
            long = min(max(picture.size) // min(picture.size), most)
            sides = [long if side else 1 for side in sides]
        width, height = (min(side, self.n_places // self.merge) * step for side in sides)
        return ["<|image>", self.resized(picture, width, height), "<image|>"]

    def position_embeddings(self, table: np.ndarray, grid: Grid) -> np.ndarray:
        return table[grid.x] + table[self.n_places + grid.y]

    def rope_places(self, grid: Grid) -> np.ndarray:
        return np.stack([grid.x, grid.y], axis=1)

    def forward(self, g: TowerGraph) -> Value:
        x = g.patches(
            g.patch_matrix("patch_embd.weight", has_bias=False), (2, self.n_places, g.dim)
        )
        for each in g.layers():
            x = layer(each, x, g.settings.positive("rope.freq_base", 100))
        x = g.scale(g.averaged(x), g.dim**0.5)
        x = g.unit_norm(g.standardized(x, "std_bias", "std_scale"))
        return g.linear(x, "mm.input_projection", g.vocab_size)


TOWERS = (Gemma4,)
