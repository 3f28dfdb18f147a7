"""Granite 4. In its H models, most layers have Mamba-2 in attention's place."""

from functools import partial
from typing import Any

from simdrt import families
from simdrt.families import (
    BIAS_SWITCHES,
    FULL,
    ConfigJson,
    Family,
    gated_mlp,
    granite,
    granite_moe,
    mamba2_tensors,
)
from simdrt.graph import Graph, Value

MAMBA = "mamba", "linear_attention"
MAMBA_SIZES = {"mamba_d_conv": 4, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_n_heads": 128}


def mixer(g: Graph, x: Value) -> Value:
    is_attention = g.settings.get("attention.head_count_kv")
    return granite.attend(g, x) if is_attention else families.mamba2(g, x)


def mlp(g: Graph, x: Value) -> Value:
    return granite_moe.mlp(g, x) if g.settings.get("expert_count") else gated_mlp(g, x)


def settings(config: ConfigJson) -> dict[str, Any]:
    kinds = config.layer_types([*MAMBA, FULL, "attention"])
    has_rope = config.get("position_embedding_type") == "rope"
    usual = granite_moe.settings(config, MAMBA) | {"rope.scaling.finetuned": has_rope}
    if not any(kind in MAMBA for kind in kinds):
        return {"architecture": granite_moe.GRANITE_MOE.architecture} | usual
    n_kv_heads = config.usual_settings()["attention.head_count_kv"]
    width = config.positive("mamba_expand", 2) * config["hidden_size"]
    return {
        **usual,
        **config.mamba2_settings([*MAMBA_SIZES], width),
        "architecture": None,
        "attention.head_count_kv": [0 if kind in MAMBA else n_kv_heads for kind in kinds],
    }


GRANITE_HYBRID = Family(
    "granitehybrid",
    ("granitemoehybrid",),
    partial(granite.forward, mlp=mlp, mixer=mixer),
    settings=settings,
    defaults={
        **granite_moe.GRANITE_MOE.defaults,
        **MAMBA_SIZES,
        "mamba_conv_bias": True,
        "shared_intermediate_size": 1024,
    },
    tensors={**granite_moe.GRANITE_MOE.tensors, **granite.SHARED_MLP, **mamba2_tensors("mamba")},
    switches={
        **BIAS_SWITCHES,
        "mamba_conv_bias": ("ssm_conv1d.bias",),
        "mamba_proj_bias": ("ssm_in.bias", "ssm_out.bias"),
    },
)
FAMILIES = (GRANITE_HYBRID,)
