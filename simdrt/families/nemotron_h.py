"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention without RoPE, an MLP
and a mixture of experts. An MLP has no gate, and squares its ReLU."""

from typing import Any

import numpy as np

from simdrt import SimdrtError, families, simd
from simdrt.families import (
    FULL,
    LIMITS,
    SIGMOID,
    ConfigJson,
    Family,
    Source,
    attention,
    mamba2_tensors,
    mixture_of_experts,
    route,
)
from simdrt.graph import Epilogue, Graph, Value
from simdrt.simd import Tile

LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", FULL: "*"}
LETTERS |= {"mlp": "-", "moe": "E"}
MAMBA_SIZES = {"conv_kernel": 4, "n_groups": 8, "ssm_state_size": 128, "mamba_num_heads": 128}
SHARED_WIDTH = "expert_shared_feed_forward_length"


@simd.inline
def relu2(new: Tile, other: Tile, constant: float) -> Tile:
    positive = simd.maximum(0.0, new)
    return positive * positive


RELU2 = Epilogue(relu2, lambda new, other, constant: np.maximum(new, 0) ** 2)


def mlp(g: Graph, x: Value, width: int, suffix: str = "") -> Value:
    ups = g.linear(x, f"ffn_up{suffix}", width)
    return g.linear(g.combine(RELU2, ups), f"ffn_down{suffix}", g.dim)


def experts(g: Graph, x: Value) -> Value:
    """The chosen ones may work in a narrower space."""
    shared = mlp(g, x, g.hidden_dim(SHARED_WIDTH), "_shexp")
    choices = route(g, x, has_favors=True, epsilon=1e-20)
    latent_dim = g.settings.count("moe_latent_size", LIMITS["dim"], 0)
    x = g.linear(x, "ffn_latent_down", latent_dim) if latent_dim else x
    width = g.hidden_dim("expert_feed_forward_length")
    x = mixture_of_experts(g, x, width, RELU2, is_gated=False, choices=choices)
    return g.add(shared, g.linear(x, "ffn_latent_up", g.dim) if latent_dim else x)


def block(g: Graph, x: Value) -> Value:
    if g.settings.get("feed_forward_length"):
        return experts(g, x) if g.settings.get("expert_count") else mlp(g, x, g.hidden_dim())
    if g.settings.get("attention.head_count_kv"):
        return attention(g, x, has_rope=False)
    return families.mamba2(g, x)


def forward(g: Graph) -> Value:
    x = g.embed()
    for layer in g.layers():
        x = g.add(x, block(layer, layer.rms_norm(x, "attn_norm")))
    return g.classify(g.rms_norm(x, "output_norm"))


def pattern_of(config: ConfigJson) -> str:
    """A letter for each layer."""
    listed = config.typed("layers_block_type", list) or config.typed("layer_types", list)
    kinds = listed or config.typed("hybrid_override_pattern", str, "ME*-")
    letters = [LETTERS.get(str(kind), kind) for kind in kinds]
    if unknown := [each for each in letters if each not in [*LETTERS.values()]]:
        raise SimdrtError(f"layers of type {unknown[0]!r:.60} are not supported")
    return "".join(letters)


def expert_settings(config: ConfigJson, pattern: str) -> dict[str, Any]:
    config.require({"n_group": 1, "n_shared_experts": 1})
    n_experts = config.count("n_routed_experts", LIMITS["n_experts"], 8)
    counts = [n_experts * (letter == "E") for letter in pattern]
    return {
        "architecture": WITH_EXPERTS.architecture,
        "expert_count": counts if "-" in pattern else n_experts,
        "expert_used_count": config.count("num_experts_per_tok", n_experts, 2),
        "expert_feed_forward_length": config.positive("moe_intermediate_size", 7688),
        SHARED_WIDTH: config.positive("moe_shared_expert_intermediate_size", 7688),
        "expert_weights_norm": config.typed("norm_topk_prob", bool, True),
        "expert_weights_scale": float(config.positive("routed_scaling_factor", 1)),
        "moe_latent_size": config.positive_if_set("moe_latent_size"),
    }


def settings(config: ConfigJson) -> dict[str, Any]:
    config.require({"mamba_hidden_act": "silu", "sliding_window": None, "attention_bias": False})
    pattern, epsilon = pattern_of(config), float(config.positive("layer_norm_epsilon", 1e-5))
    own = expert_settings(config, pattern) if "E" in pattern else {}
    widths = {"-": config["intermediate_size"], "E": own.get("expert_feed_forward_length")}
    n_kv_heads = config.usual_settings()["attention.head_count_kv"]
    width = config.positive("mamba_num_heads") * config.positive("mamba_head_dim", 64)
    return {
        **own,
        **config.mamba2_settings([*MAMBA_SIZES], width),
        "block_count": len(pattern),
        "feed_forward_length": [widths.get(letter, 0) for letter in pattern],
        "attention.head_count_kv": [n_kv_heads * (letter == "*") for letter in pattern],
        "attention.layer_norm_epsilon": epsilon,
        "attention.layer_norm_rms_epsilon": epsilon,
    }


def stacked(name: str) -> list[Source]:
    return [Source(f"mixer.experts.{{expert}}.{name}.weight"), Source(f"mixer.experts.{name}")]


MLPS = "ffn_up", "ffn_down", "ffn_up_shexp", "ffn_down_shexp", "ffn_latent_down", "ffn_latent_up"
NEMOTRON_H = Family(
    "nemotron_h",
    ("nemotron_h",),
    forward,
    settings=settings,
    defaults={
        **MAMBA_SIZES,
        "num_hidden_layers": 1,  # the pattern's length counts
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 21504,
        "max_position_embeddings": 4096,
        "use_conv_bias": True,
        "tie_word_embeddings": False,
    },
    aliases={
        "conv_kernel": "mamba_d_conv",
        "n_groups": "mamba_n_groups",
        "use_conv_bias": "mamba_conv_bias",
        "time_step_limit": "mamba_dt_limit",
    },
    activation=("mlp_hidden_act", "relu2"),
    tensors={
        **mamba2_tensors("mixer"),
        **{f"attn_{name}": f"mixer.{name}_proj" for name in "qkv"},
        "token_embd": "embeddings",
        "attn_norm": "norm",
        "attn_output": "mixer.o_proj",
        "ffn_up": "mixer.up_proj",
        "ffn_down": "mixer.down_proj",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_up_exps.weight": stacked("up_proj"),
        "ffn_down_exps.weight": stacked("down_proj"),
        "ffn_up_shexp": "mixer.shared_experts.up_proj",
        "ffn_down_shexp": "mixer.shared_experts.down_proj",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        "output_norm": "norm_f",
        "output": "lm_head",
    },
    switches={
        "use_conv_bias": ("ssm_conv1d.bias",),
        "use_bias": ("ssm_in.bias", "ssm_out.bias"),
        "mlp_bias": tuple(f"{stem}.bias" for stem in MLPS),
    },
    # A model without experts lists their settings too, and none has a use for RoPE's.
    unused=r"^mtp\.|^moe_|^n_\w+_experts$|^rope_|^partial_rotary",
)
WITH_EXPERTS = NEMOTRON_H._replace(
    architecture="nemotron_h_moe",
    model_types=(),
    gguf_defaults={"expert_gating_func": SIGMOID, "expert_weights_norm": False},
)
FAMILIES = NEMOTRON_H, WITH_EXPERTS
