"""LFM2, in which most layers mix positions with a short gated convolution; and LFM3, which adds
windows, a gate on each attention head, and a norm after each block."""

import math
from functools import partial
from typing import Any

import numpy as np

from simdrt.families import (
    BIAS_SWITCHES,
    FULL,
    LIMITS,
    SLIDING,
    USUAL_TENSORS,
    Attention,
    ConfigJson,
    Family,
    Source,
    convolution,
    gated_mlp,
    squeezed,
)
from simdrt.graph import Block, Epilogue, Graph, Value


def short_convolution(g: Graph, x: Value) -> Value:
    parts = g.matrix("shortconv.in_proj", 3 * g.dim, g.dim).split(b=g.dim, c=g.dim, x=g.dim)
    b, c, x = (g.project(x, part) for part in parts)
    n_taps = g.settings.count("shortconv.l_cache", LIMITS["n_taps"])
    mixed = convolution(g, g.combine(Epilogue.MULTIPLY, x, b), "shortconv.conv", n_taps)
    out = g.matrix("shortconv.out_proj", g.dim, g.dim)._replace(label="output")
    return g.project(g.combine(Epilogue.MULTIPLY, mixed, c), out)


def attend(g: Graph, x: Value) -> Value:
    heads = Attention(g, has_head_norms=True)
    q, k, v = heads.matrices()
    mixed, n_heads = heads.heads(x, q, k, v), heads.config.n_heads
    if g.has("attn_gate"):
        gates = g.project(x, g.matrix("attn_gate", n_heads, g.dim)._replace(label="head_gate"))
        gates = g.gather(gates, np.repeat(np.arange(n_heads), heads.config.head_dim))
        mixed = g.combine(Epilogue.GLU, mixed, gates)
    return g.linear(mixed, "attn_output", g.dim)


def layer(g: Graph, x: Value, mlp: Block) -> Value:
    has_post_norms = g.has("post_attention_norm") or g.has("post_ffw_norm")
    mixer = attend if g.settings.get("attention.head_count_kv") else short_convolution
    delta = mixer(g, g.rms_norm(x, "attn_norm"))
    x = g.add(x, g.rms_norm(delta, "post_attention_norm") if has_post_norms else delta)
    delta = mlp(g, g.rms_norm(x, "ffn_norm"))
    return g.add(x, g.rms_norm(delta, "post_ffw_norm") if has_post_norms else delta)


def forward(g: Graph, last_norm: str = "output_norm", mlp: Block = gated_mlp) -> Value:
    x = g.embed()
    for each in g.layers():
        x = layer(each, x, mlp)
    return g.classify(g.rms_norm(x, last_norm))


def mixers(config: ConfigJson, kinds: list[str]) -> dict[str, Any]:
    n_kv_heads = config["num_key_value_heads"]
    return {
        "attention.head_count_kv": [0 if kind == "conv" else n_kv_heads for kind in kinds],
        "shortconv.l_cache": config.count("conv_L_cache", LIMITS["n_taps"]),
    }


def lfm2_settings(config: ConfigJson) -> dict[str, Any]:
    full, width = config.typed("full_attn_idxs", list), config["intermediate_size"]
    kinds = config.layer_types(
        [FULL, "conv"], lambda i: FULL if full is None or i in full else "conv"
    )
    multiplier = config.positive("block_ffn_dim_multiplier", 1)
    step = config.positive("block_multiple_of", 256)
    if config.typed("block_auto_adjust_ff_dim", bool, True):
        width = 2 * width // 3
        if config.get("block_ffn_dim_multiplier"):
            width = math.ceil(int(multiplier * width) / step) * step
    return {
        **config.rope_settings(),
        **mixers(config, kinds),
        "feed_forward_length": width,
        # Unlike LFM3's, its norms never read rms_norm_eps.
        "attention.layer_norm_rms_epsilon": float(config.positive("norm_eps", 1e-5)),
    }


def lfm3_settings(config: ConfigJson) -> dict[str, Any]:
    usual = SLIDING, "conv", FULL, "conv"
    kinds = config.layer_types(usual, lambda layer: usual[layer % 4] if layer else "conv")
    ropes = {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
        SLIDING: {"rope_theta": 1e4},
    }
    return config.two_rope_settings(ropes) | config.window_settings(kinds) | mixers(config, kinds)


TENSORS: dict[str, str | Source | list[Source]] = {
    **USUAL_TENSORS,
    "attn_norm": "operator_norm",
    "attn_gate": [Source("self_attn.gate_proj"), Source("self_attn.g_proj")],
    "post_attention_norm": "post_operator_norm",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": Source("conv.conv", squeezed),
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "post_ffw_norm": "post_ffn_norm",
    "output_norm": "embedding_norm",
}
DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 128000, "tie_word_embeddings": True}
CONV_BIAS = {
    "conv_bias": tuple(f"shortconv.{name}.bias" for name in ("in_proj", "conv", "out_proj"))
}
LFM_2 = Family(
    "lfm2",
    ("lfm2",),
    partial(forward, last_norm="token_embd_norm"),
    settings=lfm2_settings,
    defaults=DEFAULTS
    | {
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_ffn_dim_multiplier": 1,
    },
    nullable=("block_ffn_dim_multiplier",),
    aliases={
        "intermediate_size": "block_ff_dim",
        "tie_word_embeddings": "tie_embedding",
    },
    tensors=TENSORS
    | {
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "token_embd_norm": "embedding_norm",
    },
    switches=CONV_BIAS,
)
LFM_3 = Family(
    "lfm3",
    ("lfm3",),
    forward,
    settings=lfm3_settings,
    defaults=DEFAULTS
    | {"num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256}
    | {"use_sandwich_norm": True, "use_attention_gate": True},
    aliases={"rms_norm_eps": "norm_eps"},
    tensors=TENSORS,
    switches={
        **BIAS_SWITCHES,
        **CONV_BIAS,
        "use_sandwich_norm": ("post_attention_norm.weight", "post_ffw_norm.weight"),
        "use_attention_gate": ("attn_gate.weight",),
    },
)
FAMILIES = LFM_2, LFM_3
