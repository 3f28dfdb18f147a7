"""Granite with experts, a shared MLP, or both. Granite 4 is stored so, even with no experts."""

from functools import partial
from typing import Any

from simdrt.families import (
    LIMITS,
    PAIRED_TENSORS,
    ConfigJson,
    Family,
    Source,
    gated_mlp,
    granite,
    half,
    mixture_of_experts,
)
from simdrt.graph import Graph, Value

SHARED_WIDTH = "expert_shared_feed_forward_length"


def mlp(g: Graph, x: Value) -> Value:
    chosen = mixture_of_experts(g, x, g.hidden_dim())
    if not g.settings.get(SHARED_WIDTH):
        return chosen
    return g.add(chosen, gated_mlp(g, x, width=g.hidden_dim(SHARED_WIDTH), suffix="_shexp"))


def settings(config: ConfigJson, other_layers: tuple[str, ...] = ()) -> dict[str, Any]:
    usual = granite.settings(config, other_layers)
    n_experts = config.count("num_local_experts", LIMITS["n_experts"], 0)
    shared = config.count("shared_intermediate_size", LIMITS["hidden_dim"], 0)
    n_chosen = config.count("num_experts_per_tok", LIMITS["n_experts"], 0)
    if not n_experts:
        return usual | {"architecture": "granite", "feed_forward_length": shared}
    experts = {"expert_count": n_experts, "expert_used_count": n_chosen, SHARED_WIDTH: shared}
    return usual | experts


def experts(older: str, newer: str, *convert: Any) -> list[Source]:
    return [Source(f"block_sparse_moe.{name}", *convert) for name in (older, newer)]


GRANITE_MOE = Family(
    "granitemoe",
    ("granitemoe", "granitemoeshared"),
    partial(granite.forward, mlp=mlp),
    settings=settings,
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    tensors={
        **PAIRED_TENSORS,
        **{f"{name}_shexp": source for name, source in granite.SHARED_MLP.items()},
        "ffn_gate_inp.weight": experts("router.layer.weight", "router.weight"),
        "ffn_gate_exps.weight": experts("input_linear.weight", "experts.gate_up_proj", half(0)),
        "ffn_up_exps.weight": experts("input_linear.weight", "experts.gate_up_proj", half(1)),
        "ffn_down_exps.weight": experts("output_linear.weight", "experts.down_proj"),
    },
)
FAMILIES = (GRANITE_MOE,)
