"""Qwen3-MoE: Qwen3, with a mixture of experts in some layers or in all."""

from functools import partial
from typing import Any

from simdrt.families import (
    LIMITS,
    USUAL_TENSORS,
    ConfigJson,
    Family,
    expert_tensors,
    gated_mlp,
    mixture_of_experts,
    qwen,
)
from simdrt.graph import Graph, Value


def mlp(g: Graph, x: Value) -> Value:
    if g.settings.get("expert_count"):
        return mixture_of_experts(g, x, g.hidden_dim("expert_feed_forward_length"))
    return gated_mlp(g, x)


def settings(config: ConfigJson) -> dict[str, Any]:
    n_experts = config.count("num_local_experts", LIMITS["n_experts"])
    period = config.positive("decoder_sparse_step", 1)
    dense, layers = config.typed("mlp_only_layers", list, []), range(config["num_hidden_layers"])
    counts = [0 if layer in dense or (layer + 1) % period else n_experts for layer in layers]
    return qwen.settings(config, first_windowed=0) | {
        "expert_count": n_experts if all(counts) else counts,
        "expert_used_count": config.count("num_experts_per_tok", n_experts, 8),
        "expert_feed_forward_length": config.positive("moe_intermediate_size", 768),
        "expert_weights_norm": config.typed("norm_topk_prob", bool, False),
    }


TENSORS = USUAL_TENSORS | expert_tensors("mlp.experts") | {"ffn_gate_inp": "mlp.gate"}
QWEN_3_MOE = Family(
    "qwen3moe",
    ("qwen3_moe",),
    partial(qwen.forward, mlp=mlp),
    settings=settings,
    defaults=qwen.DEFAULTS,
    aliases={"num_local_experts": "num_experts"},
    tensors=TENSORS,
    unused=r"\.inv_freq$|^use_qk_norm$",  # Qwen3-Coder says so, of norms that every model has
)
FAMILIES = (QWEN_3_MOE,)
