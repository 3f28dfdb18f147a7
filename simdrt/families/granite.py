"""Granite 3, and Granite 4 where all its layers are attention: a Llama with four multipliers."""

from typing import Any

from simdrt.families import (
    FULL,
    PAIRED_TENSORS,
    ConfigJson,
    Family,
    Source,
    attention,
    gated_mlp,
    half,
)
from simdrt.graph import Block, Graph, Value

MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def attend(g: Graph, x: Value) -> Value:
    has_rope = g.settings.typed("rope.scaling.finetuned", bool, True)  # llama.cpp's switch for it
    return attention(g, x, is_paired=True, has_rope=has_rope)


def forward(g: Graph, mlp: Block = gated_mlp, mixer: Block = attend) -> Value:
    residual = g.settings.positive("residual_scale", 1)
    x = g.scale(g.embed(), g.settings.positive("embedding_scale", 1))
    for layer in g.layers():
        x = g.add(x, mixer(layer, layer.rms_norm(x, "attn_norm")), residual)
        x = g.add(x, mlp(layer, layer.rms_norm(x, "ffn_norm")), residual)
    logits = g.classify(g.rms_norm(x, "output_norm"))
    return g.scale(logits, 1 / g.settings.positive("logit_scale", 1))


def settings(config: ConfigJson, other_layers: tuple[str, ...] = ()) -> dict[str, Any]:
    config.layer_types([FULL, "attention", *other_layers])
    multipliers = {key: float(config.positive(theirs, 1)) for key, theirs in MULTIPLIERS.items()}
    return config.rope_settings() | multipliers


# Granite 4 stores its MLP so, with or without experts beside it.
SHARED_MLP = {
    "ffn_gate": Source("shared_mlp.input_linear", half(0)),
    "ffn_up": Source("shared_mlp.input_linear", half(1)),
    "ffn_down": Source("shared_mlp.output_linear"),
}
MLP = {name: [Source(f"mlp.{name[4:]}_proj"), shared] for name, shared in SHARED_MLP.items()}
FAMILIES = (
    Family("granite", ("granite",), forward, settings=settings, tensors={**PAIRED_TENSORS, **MLP}),
)
