"""Qwen3.5 with a mixture of experts, and a shared expert that has a gate of its own."""

from functools import partial
from typing import Any

import numpy as np

from simdrt.families import (
    LIMITS,
    ConfigJson,
    Family,
    expert_tensors,
    gated_mlp,
    mixture_of_experts,
    qwen35,
)
from simdrt.graph import Epilogue, Graph, Role, Value

WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"


def mlp(g: Graph, x: Value) -> Value:
    gate = g.matrix("ffn_gate_inp_shexp", 1, g.dim, role=Role.EXACT)._replace(label="shared_gate")
    gates = g.gather(g.project(x, gate), np.zeros(g.dim, int))
    shared = gated_mlp(g, x, width=g.hidden_dim(SHARED_WIDTH), suffix="_shexp")
    shared = g.combine(Epilogue.GLU, shared, gates)
    return g.add(shared, mixture_of_experts(g, x, g.hidden_dim(WIDTH)))


def settings(config: ConfigJson) -> dict[str, Any]:
    config.require({"norm_topk_prob": True})
    n_experts = config.count("num_experts", LIMITS["n_experts"], 256)
    return qwen35.settings(config) | {
        "expert_count": n_experts,
        "expert_used_count": config.count("num_experts_per_tok", n_experts, 8),
        WIDTH: config["intermediate_size"],
        SHARED_WIDTH: config.positive("shared_expert_intermediate_size", 512),
    }


def with_experts(family: Family, module: str, **changes: Any) -> Family:
    tensors = {
        **family.tensors,
        **expert_tensors(f"{module}.experts"),
        **{f"ffn_{n}_shexp": f"{module}.shared_expert.{n}_proj" for n in ("gate", "up", "down")},
        "ffn_gate_inp": f"{module}.gate",
        "ffn_gate_inp_shexp": f"{module}.shared_expert_gate",
    }
    forward = partial(family.forward, mlp=mlp)  # type: ignore[call-arg]
    return family._replace(architecture="qwen35moe", forward=forward, tensors=tensors, **changes)


QWEN_35_MOE = with_experts(
    qwen35.QWEN_35,
    "mlp",
    model_types=("qwen3_5_moe_text",),
    settings=settings,
    defaults={**qwen35.QWEN_35.defaults, "intermediate_size": 512, "num_key_value_heads": 2},
    aliases={"intermediate_size": "moe_intermediate_size"},
    head=with_experts(qwen35.HEAD, "mtp.layers.0.mlp"),
)
FAMILIES = (QWEN_35_MOE,)
