"""OLMo 2, which normalises each block's output and not its input, and all of Q or K at once; and
OLMo 3, which adds windows."""

from typing import Any

from simdrt.families import FULL, SLIDING, USUAL_TENSORS, Attention, ConfigJson, Family, gated_mlp
from simdrt.graph import Graph, Value

PERIOD = 4  # of OLMo 3's full layers
THETA = 5e5


def attend(g: Graph, x: Value) -> Value:
    heads = Attention(g)
    q, k, v = heads.matrices()
    queries, keys = heads.project(x, q, "attn_q_norm"), heads.project(x, k, "attn_k_norm")
    return g.linear(heads.attend(queries, heads.store(keys, g.project(x, v))), "attn_output", g.dim)


def forward(g: Graph) -> Value:
    x = g.embed()
    for layer in g.layers():
        x = g.add(x, layer.rms_norm(attend(layer, x), "post_attention_norm"))
        x = g.add(x, layer.rms_norm(gated_mlp(layer, x), "post_ffw_norm"))
    return g.classify(g.rms_norm(x, "output_norm"))


def olmo_3_settings(config: ConfigJson) -> dict[str, Any]:
    kinds = config.layer_types([SLIDING, FULL], lambda i: SLIDING if (i + 1) % PERIOD else FULL)
    config.require({"rope_theta": THETA})  # `transformers` gives another only to the full layers
    ropes = {kind: {"rope_theta": THETA} for kind in (FULL, SLIDING)}
    pattern = {"attention.sliding_window_pattern": [kind == SLIDING for kind in kinds]}
    return config.two_rope_settings(ropes) | config.window_settings() | pattern


OLMO_2 = Family(
    "olmo2",
    ("olmo2",),
    forward,
    gguf_defaults={"attention.sliding_window_pattern": PERIOD, "rope.scaling.type_swa": "none"},
    settings=ConfigJson.rope_settings,
    defaults={"rms_norm_eps": 1e-5},
    tensors=USUAL_TENSORS
    | {
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
)
OLMO_3 = OLMO_2._replace(
    model_types=("olmo3",),
    settings=olmo_3_settings,
    defaults={**OLMO_2.defaults, "sliding_window": 4096},
)
FAMILIES = OLMO_2, OLMO_3
