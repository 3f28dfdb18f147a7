"""gpt-oss: attention with sinks and, in every other layer, a short window; and experts that have
biases and a clamped gate."""

from dataclasses import replace
from typing import Any

import numpy as np

from simdrt import simd
from simdrt.families import (
    FULL,
    LIMITS,
    SLIDING,
    USUAL_TENSORS,
    Attention,
    ConfigJson,
    Family,
    Source,
    mixture_of_experts,
    transposed,
)
from simdrt.graph import Epilogue, Graph, Tensor, Value
from simdrt.simd import Tile

ALPHA, LIMIT = 1.702, 7.0  # with this steepness, x * sigmoid(ALPHA * x) is close to GELU
YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}


@simd.inline
def clamped_swiglu(new: Tile, other: Tile, constant: float) -> Tile:
    gate = simd.minimum(constant, other)
    up = simd.minimum(constant, simd.maximum(-constant, new))
    return (up + 1.0) * gate / (1.0 + simd.exp(gate * -ALPHA))


def definition(new: np.ndarray, other: np.ndarray, limit: float) -> np.ndarray:
    gate = np.minimum(other, limit)
    return (np.clip(new, -limit, limit) + 1) * gate / (1 + np.exp(-ALPHA * gate))


GATE = Epilogue(clamped_swiglu, definition)


def attend(g: Graph, x: Value) -> Value:
    heads = Attention(g, has_sinks=True)
    q, k, v = heads.matrices()
    return g.linear(heads.heads(x, q, k, v), "attn_output", g.dim)


def forward(g: Graph) -> Value:
    x, limit = g.embed(), float(g.settings.positive("swiglu_limit", LIMIT))
    for layer in g.layers():
        x = g.add(x, attend(layer, layer.rms_norm(x, "attn_norm")))
        normed = layer.rms_norm(x, "post_attention_norm")
        width = layer.hidden_dim("expert_feed_forward_length")
        x = g.add(x, mixture_of_experts(layer, normed, width, GATE, limit, has_bias=True))
    return g.classify(g.rms_norm(x, "output_norm"))


def settings(config: ConfigJson) -> dict[str, Any]:
    config.require({"swiglu_alpha": ALPHA})
    kinds = config.layer_types([SLIDING, FULL], lambda layer: FULL if layer % 2 else SLIDING)
    n_experts = config.count("num_local_experts", LIMITS["n_experts"], 128)
    return {
        **config.rope_settings(),
        **config.window_settings(),
        "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
        "expert_count": n_experts,
        "expert_used_count": config.count("num_experts_per_tok", n_experts, 4),
        "expert_feed_forward_length": config["intermediate_size"],
        "swiglu_limit": float(config.positive("swiglu_limit", LIMIT)),
    }


def every_other(first: int, convert: Any = None) -> Any:
    """Each expert's gate and up are stored as one, and their outputs take turns."""

    def part(fetch: Any, shape: tuple[int, ...], settings: object) -> Tensor:
        doubled = shape[0], 2 * shape[1], *shape[2:]
        both = convert(fetch, doubled, settings) if convert else fetch(doubled)
        if len(shape) == 2:  # biases
            return replace(both.mapped(lambda rows: rows[:, first::2]), shape=shape)
        return replace(both.take(np.arange(first, both.n_rows, 2)), shape=shape)

    return part


def inner(first: int) -> list[Source]:
    """Floats are stored as (inputs, outputs), and MXFP4's blocks the usual way."""
    return [
        Source("mlp.experts.gate_up_proj", every_other(first, transposed)),
        Source("mlp.experts.gate_up_proj_blocks", every_other(first)),
    ]


GPT_OSS = Family(
    "gpt-oss",
    ("gpt_oss",),
    forward,
    gguf_defaults={"attention.sliding_window_pattern": 2, "rope.scaling.yarn_truncate": False},
    settings=settings,
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "rope_theta": 150000,
        "rope_parameters": YARN | {"truncate": False},
    },
    aliases={"num_local_experts": "num_experts"},
    tensors={
        **USUAL_TENSORS,
        "attn_sinks.weight": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_exps.weight": inner(0),
        "ffn_up_exps.weight": inner(1),
        "ffn_gate_exps.bias": Source("mlp.experts.gate_up_proj_bias", every_other(0)),
        "ffn_up_exps.bias": Source("mlp.experts.gate_up_proj_bias", every_other(1)),
        "ffn_down_exps.weight": [
            Source("mlp.experts.down_proj", transposed),
            Source("mlp.experts.down_proj_blocks"),
        ],
        "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    },
    unused=r"\.inv_freq$|^experts_per_token$",  # which repeats num_experts_per_tok
)
FAMILIES = (GPT_OSS,)
