"""LFM2 with a mixture of experts in all but its first few layers."""

from functools import partial
from typing import Any

from simdrt.families import (
    FULL,
    LIMITS,
    SIGMOID,
    ConfigJson,
    expert_tensors,
    gated_mlp,
    lfm,
    mixture_of_experts,
    route,
)
from simdrt.graph import Graph, Value


def mlp(g: Graph, x: Value) -> Value:
    if g.settings.layer < g.settings.count("leading_dense_block_count", g.n_layers - 1, 0):
        return gated_mlp(g, x)
    choices = route(g, x, has_favors=g.has("exp_probs_b", "bias"), epsilon=1e-6)
    return mixture_of_experts(g, x, g.hidden_dim("expert_feed_forward_length"), choices=choices)


def settings(config: ConfigJson) -> dict[str, Any]:
    n_experts = config.count("num_experts", LIMITS["n_experts"], 32)
    return {
        **config.rope_settings(),
        **lfm.mixers(config, config.layer_types([FULL, "conv"])),
        "attention.layer_norm_rms_epsilon": float(config.positive("norm_eps", 1e-5)),
        "leading_dense_block_count": config.count("num_dense_layers", LIMITS["n_layers"], 0),
        "expert_count": n_experts,
        "expert_used_count": config.count("num_experts_per_tok", n_experts, 4),
        "expert_feed_forward_length": config.positive("moe_intermediate_size", 1792),
        "expert_gating_func": SIGMOID,
        "expert_weights_norm": config.typed("norm_topk_prob", bool, True),
        "expert_weights_scale": float(config.positive("routed_scaling_factor", 1)),
    }


LFM_2_MOE = lfm.LFM_2._replace(
    architecture="lfm2moe",
    model_types=("lfm2_moe",),
    forward=partial(lfm.forward, last_norm="token_embd_norm", mlp=mlp),
    settings=settings,
    defaults={**lfm.LFM_2.defaults, "num_dense_layers": 2, "use_expert_bias": True},
    aliases={"tie_word_embeddings": "tie_embedding"},
    tensors={
        **lfm.LFM_2.tensors,
        **expert_tensors("feed_forward.experts", gate="w1", up="w3", down="w2"),
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    },
    switches={**lfm.CONV_BIAS, "use_expert_bias": ("exp_probs_b.bias",)},
)
FAMILIES = (LFM_2_MOE,)
