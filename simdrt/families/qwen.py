"""Qwen2, with biases on Q, K and V; Qwen3, which normalises each query and key; and Qwen3-MoE."""

from functools import partial
from typing import Any

from simdrt.families.blocks.attention import attention
from simdrt.families.blocks.conversion import (
    USUAL_TENSORS,
    Source,
    Sources,
    half,
)
from simdrt.families.blocks.family import Family
from simdrt.families.blocks.mlp import MAX_EXPERTS, gated_mlp, hidden_dim, mixture_of_experts
from simdrt.families.blocks.translation import (
    FULL,
    SLIDING,
    layer_types,
    rope_settings,
    window_settings,
)
from simdrt.settings import Settings, count, positive, typed
from simdrt.transformer.graph import Graph
from simdrt.transformer.values import Value


def forward(g: Graph, is_qwen2: bool = False) -> Value:
    x = g.embed()
    for each in g.layers():
        normed = each.rms_norm(x, "attn_norm")
        x = g.add(x, attention(each, normed, has_bias=is_qwen2, has_head_norms=not is_qwen2))
        normed = each.rms_norm(x, "ffn_norm")
        if each.settings.get("expert_count"):
            width = hidden_dim(each, "expert_feed_forward_length")
            x = g.add(x, mixture_of_experts(each, normed, width))
        else:
            x = g.add(x, gated_mlp(each, normed))
    return g.classify(g.rms_norm(x, "output_norm"))


def settings(config: Settings, first_windowed: int | None = None) -> dict[str, Any]:
    if not typed(config, "use_sliding_window", bool):  # a window is listed all the same
        layer_types(config, [FULL])
        return rope_settings(config)
    first = (
        typed(config, "max_window_layers", int, 28) if first_windowed is None else first_windowed
    )
    kinds = layer_types(config, [FULL, SLIDING], lambda layer: SLIDING if layer >= first else FULL)
    return rope_settings(config) | window_settings(config, kinds)


def moe_settings(config: Settings) -> dict[str, Any]:
    n_experts = count(config, "num_local_experts", MAX_EXPERTS)
    period, dense = (
        positive(config, "decoder_sparse_step", 1),
        typed(config, "mlp_only_layers", list, []),
    )
    layers = range(config["num_hidden_layers"])
    counts = [0 if layer in dense or (layer + 1) % period else n_experts for layer in layers]
    return settings(config, first_windowed=0) | {
        "expert_count": n_experts if all(counts) else counts,
        "expert_used_count": count(config, "num_experts_per_tok", n_experts, 8),
        "expert_feed_forward_length": positive(config, "moe_intermediate_size", 768),
        "expert_weights_norm": typed(config, "norm_topk_prob", bool, False),
    }


def experts(name: str, together: Source) -> Sources:
    return [Source(f"mlp.experts.{{expert}}.{name}_proj.weight"), together]


WINDOW = {"sliding_window": 4096}
QWEN_2 = Family(
    "qwen2",
    ("qwen2", "qwen2_vl_text", "qwen2_5_vl_text"),
    partial(forward, is_qwen2=True),
    settings=settings,
    defaults=WINDOW,
    switches={},
)
QWEN_3 = Family(
    "qwen3",
    ("qwen3", "qwen3_vl_text"),
    forward,
    settings=settings,
    defaults=WINDOW | {"head_dim": 128},
)
QWEN_3_MOE = Family(
    "qwen3moe",
    ("qwen3_moe",),
    forward,
    settings=moe_settings,
    defaults=WINDOW,
    aliases={"num_local_experts": "num_experts"},
    tensors=USUAL_TENSORS
    | {
        "ffn_gate_inp": "mlp.gate",
        "ffn_gate_exps.weight": experts("gate", Source("mlp.experts.gate_up_proj", half(0))),
        "ffn_up_exps.weight": experts("up", Source("mlp.experts.gate_up_proj", half(1))),
        "ffn_down_exps.weight": experts("down", Source("mlp.experts.down_proj")),
    },
)
FAMILIES = QWEN_2, QWEN_3, QWEN_3_MOE
