"""ModernBERT: an encoder built as decoders are, with RoPE, a gate and a norm before each block.

Every third layer, from the first, sees the whole text. The others see a window around each row.
"""

from typing import Any

import numpy as np

from simdrt.families import (
    EXACT_GELUS,
    FULL,
    LIMITS,
    SLIDING,
    TANH_GELUS,
    ConfigJson,
    Family,
    Pooling,
    attention,
)
from simdrt.graph import Epilogue, Graph, Value

PERIOD = 3  # of the full layers
POOLINGS = {"cls": Pooling.CLS, "mean": Pooling.MEAN}
# By Hugging Face's names: the function alone, and as a gate.
ACTIVATIONS = {
    **dict.fromkeys(EXACT_GELUS, (Epilogue.EXACT_GELU, Epilogue.EXACT_GEGLU)),
    **dict.fromkeys(TANH_GELUS, (Epilogue.GELU, Epilogue.GEGLU)),
    **dict.fromkeys(["silu", "swish"], (Epilogue.SILU, Epilogue.SWIGLU)),
}


def activation(g: Graph, key: str) -> tuple[Epilogue, Epilogue]:
    if (name := g.settings.typed(key, str, "gelu")) not in ACTIVATIONS:
        g.settings.require({key: "gelu"})
    return ACTIVATIONS[name]


def norm(g: Graph, x: Value, stem: str) -> Value:
    """A LayerNorm, which in most of these models has no bias."""
    if g.has(stem, "bias"):
        return g.layer_norm(x, stem)
    gain = g.weight(f"{stem}.weight", (x.width,))
    zeros = gain._replace(tensor=gain.tensor.mapped(np.zeros_like))
    return g.normalize(x, g.use(stem, gain), g.use(f"{stem}.bias", zeros))


def layer(g: Graph, x: Value) -> Value:
    normed = norm(g, x, "attn_norm") if g.settings.layer else x  # the embedding's has just run
    x = g.add(x, attention(g, normed, is_fused=True))
    normed, width = norm(g, x, "ffn_norm"), g.hidden_dim()
    both = g.matrix("ffn_up", 2 * width, g.dim).split(gate=width, up=width)
    gates, ups = (g.project(normed, each) for each in both)
    gated = g.combine(activation(g, "hidden_activation")[1], ups, gates)
    return g.add(x, g.linear(gated, "ffn_down", g.dim))


def forward(g: Graph) -> Value:
    x = norm(g, g.embed(), "token_embd_norm")
    for each in g.layers():
        x = layer(each, x)
    return norm(g, x, "output_norm")


def pooler(g: Graph, x: Value) -> Value:
    x = g.combine(activation(g, "classifier.activation")[0], g.linear(x, "cls", g.dim))
    return norm(g, x, "cls.norm")


def settings(config: ConfigJson) -> dict[str, Any]:
    if (pooling := config.typed("classifier_pooling", str, "cls")) not in POOLINGS:
        config.require({"classifier_pooling": "cls"})
    config.require({"rope_scaling": None})  # which would be for both kinds of layer
    period = config.count("global_attn_every_n_layers", LIMITS["n_layers"], PERIOD)
    kinds = config.layer_types([SLIDING, FULL], lambda i: SLIDING if i % period else FULL)
    each_way = config.count("sliding_window", LIMITS["context_length"], 0)
    window = 2 * each_way or config.count("local_attention", LIMITS["context_length"], 128)
    theta = config.get("global_rope_theta", 160000)
    thetas = {FULL: theta, SLIDING: config.get("local_rope_theta", 10000) or theta}
    return {
        **config.two_rope_settings({kind: {"rope_theta": each} for kind, each in thetas.items()}),
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": float(config.positive("norm_eps", 1e-5)),
        "hidden_activation": config.get("hidden_activation"),
        "classifier.activation": config.get("classifier_activation"),
        "classifier.pooling_type": POOLINGS[pooling],
    }


NORMS = {
    "token_embd_norm": "embeddings.norm",
    "attn_norm": "attn_norm",
    "ffn_norm": "mlp_norm",
    "output_norm": "final_norm",
    "cls.norm": "head.norm",
}
FAMILIES = (
    Family(
        "modern-bert",
        ("modernbert",),
        forward,
        gguf_defaults={
            "attention.causal": False,
            "attention.sliding_window_pattern": PERIOD,
            "starts_with_full_layer": True,
            "rope.freq_base_swa": 1e4,
            "classifier.pooling_type": Pooling.MEAN,
        },
        settings=settings,
        defaults={"max_position_embeddings": 8192},
        nullable=("local_rope_theta",),
        activation=("hidden_activation", *ACTIVATIONS),
        tensors={
            **NORMS,
            "token_embd": "embeddings.tok_embeddings",
            "attn_qkv": "attn.Wqkv",
            "attn_output": "attn.Wo",
            "ffn_up": "mlp.Wi",
            "ffn_down": "mlp.Wo",
            "cls": "head.dense",
            "cls.output": "classifier",
        },
        switches={
            "attention_bias": ("attn_qkv.bias", "attn_output.bias"),
            "mlp_bias": ("ffn_up.bias", "ffn_down.bias"),
            "norm_bias": tuple(f"{stem}.bias" for stem in NORMS),
            "classifier_bias": ("cls.bias",),
        },
        unused=r"^(head|decoder|cls)\.",  # for training
        pooler=pooler,
    ),
)
