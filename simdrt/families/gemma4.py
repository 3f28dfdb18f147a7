"""Gemma 4: Gemma 3 with wider heads in its full layers, an embedding for each layer, and late
layers that attend to earlier layers' keys and values. One size has experts beside its MLP.

Its assistant is a draft head in files of its own, all of whose layers attend to the model's.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from simdrt import SimdrtError
from simdrt.families import (
    BIAS_SWITCHES,
    FULL,
    LIMITS,
    SLIDING,
    USUAL_TENSORS,
    Attention,
    ConfigJson,
    Family,
    Settings,
    expert_tensors,
    gated_mlp,
    gemma3,
    mixture_of_experts,
    route,
)
from simdrt.graph import Epilogue, Graph, Value

PER_LAYER_WIDTH, MODELS_WIDTH = "embedding_length_per_layer_input", "embedding_length_out"
ROPES = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_theta": 1e4},
}


def attend(g: Graph, x: Value, caches: dict[int | None, Any], is_shared: bool) -> Value:
    """`caches` has the latest layer's for each window."""
    heads = Attention(g, has_head_norms=True)
    window, has_own_v = heads.config.sliding_window, g.has("attn_v") or g.has("attn_qkv")
    if is_shared:
        if window not in caches:
            raise SimdrtError("impossible model shape: a layer shares keys that no layer makes")
        g.skip("attn_k", "attn_v", "attn_k_norm")
        q = heads.project(x, g.matrix("attn_q", heads.q_dim, g.dim))
    elif not window and g.settings.get("attention.k_eq_v", not has_own_v):
        q = heads.project(x, g.matrix("attn_q", heads.q_dim, g.dim))
        k = heads.project(x, g.matrix("attn_k", heads.kv_dim, g.dim))
        caches[window] = heads.store(k, k, normalizes_v=True)
    else:
        *rotated, v = heads.matrices()
        q, k = (heads.project(x, each) for each in rotated)
        caches[window] = heads.store(k, g.project(x, v), normalizes_v=True)
    mixed = heads.attend(q, caches[window], scale=1.0, is_causal=not window)
    return g.linear(mixed, "attn_output", g.dim)


def with_experts(g: Graph, x: Value) -> Value:
    """The MLP, the router and the experts each have their own norm of x."""
    dense = gated_mlp(g, g.rms_norm(x, "ffn_norm"), Epilogue.GEGLU)
    gain = g.weight("ffn_gate_inp.scale", (g.dim,))
    gain = gain._replace(tensor=gain.tensor.mapped(lambda each: each * g.dim**-0.5))
    n_experts = g.settings.count("expert_count", LIMITS["n_experts"])
    # In GGUF's NVFP4, these are part of each expert's own scale.
    scales = g.vector("ffn_down_exps.scale", n_experts) if g.has("ffn_down_exps", "scale") else None
    choices = route(g, g.normalize(x, g.use("router_norm", gain)), scales=scales)
    normed, width = g.rms_norm(x, "pre_ffw_norm_2"), g.hidden_dim("expert_feed_forward_length")
    chosen = mixture_of_experts(g, normed, width, Epilogue.GEGLU, choices=choices)
    both = g.add(g.rms_norm(dense, "post_ffw_norm_1"), g.rms_norm(chosen, "post_ffw_norm_2"))
    return g.add(x, g.rms_norm(both, "post_ffw_norm"))


def block(g: Graph, x: Value, caches: dict[int | None, Any], is_shared: bool) -> Value:
    delta = attend(g, g.rms_norm(x, "attn_norm"), caches, is_shared)
    feed_forward = with_experts if g.settings.get("expert_count") else gemma3.feed_forward
    return feed_forward(g, g.add(x, g.rms_norm(delta, "post_attention_norm")))


def per_layer_inputs(g: Graph, x: Value, width: int) -> Iterator[Value]:
    """Each mixes a projection of the token's embedding with an embedding of the layer's own."""
    table = g.embed("per_layer_token_embd", "per_layer_embedding", g.n_layers * width)
    matrix = g.matrix("per_layer_model_proj", g.n_layers * width, g.dim)
    gain = g.vector("per_layer_proj_norm.weight", width)
    for index, layer in enumerate(g.layers()):
        part = np.arange(index * width, (index + 1) * width)
        projected = g.scale(layer.project(x, matrix.take(part, "layer_input")), g.dim**-0.5)
        both = g.add(g.normalize(projected, gain), g.gather(table, part), width**0.5)
        yield g.scale(both, 0.5**0.5)


def forward(g: Graph) -> Value:
    n_own = g.n_layers - g.settings.count("attention.shared_kv_layers", g.n_layers, 0)
    width = g.settings.count(PER_LAYER_WIDTH, LIMITS["dim"] // g.n_layers, 0)
    x, caches = g.scale(g.embed(), g.dim**0.5), dict[int | None, Any]()
    inputs = per_layer_inputs(g, x, width)
    for index, layer in enumerate(g.layers()):
        x = block(layer, x, caches, is_shared=index >= n_own)
        if width:
            gated = g.combine(Epilogue.GEGLU, next(inputs), layer.linear(x, "inp_gate", width))
            x = g.add(x, layer.rms_norm(layer.linear(gated, "proj", g.dim), "post_norm"))
        x = g.scale(x, layer.vector("layer_output_scale.weight", 1))
    return gemma3.logits(g, g.keep(g.rms_norm(x, "output_norm")))


def assistant(g: Graph) -> Value:
    """From a token and the hidden state before it, a few narrow layers guess the next of both."""
    width = g.settings.count(MODELS_WIDTH, LIMITS["dim"])
    token, hidden = g.head_inputs(width)
    x = g.linear(g.join(g.scale(token, width**0.5), hidden), "nextn.pre_projection", g.dim)
    for layer in g.layers():
        heads = Attention(layer, has_head_norms=True)
        caches = {heads.config.sliding_window: heads.borrow()}
        x = block(layer, x, caches, is_shared=True)
        x = g.scale(x, layer.vector("layer_output_scale.weight", 1))
    x = g.rms_norm(x, "output_norm")
    g.keep(g.linear(x, "nextn.post_projection", width))
    return g.classify(x)


def full_layers(config: ConfigJson, kinds: list[str]) -> tuple[int, int]:
    """Their head_dim and KV heads, which `transformers` has written in two ways."""
    own = {"head_dim": config.get("global_head_dim", 512)}
    if n_kv_heads := config.get("num_global_key_value_heads"):
        own |= {"num_key_value_heads": n_kv_heads} if config.get("attention_k_eq_v") else {}
    if (listed := config.typed("per_layer_config", dict)) is not None:
        own = Settings(listed).typed(next(iter(listed), ""), dict, {})
        expected = {str(i): own for i, kind in enumerate(kinds) if kind == FULL and own}
        is_uniform = {key.lstrip("0") or "0": each for key, each in listed.items()} == expected
        if not is_uniform or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise SimdrtError("per_layer_config is supported only for the full layers' heads")
    heads = Settings(own)
    head_dim = heads.count("head_dim", LIMITS["head_dim"], config["head_dim"])
    return head_dim, heads.positive("num_key_value_heads", config["num_key_value_heads"])


def expert_settings(config: ConfigJson) -> dict[str, Any]:
    if not config.typed("enable_moe_block", bool):
        return {}
    n_experts = config.count("num_experts", LIMITS["n_experts"])
    width = config.positive("moe_intermediate_size", config.get("expert_intermediate_size"))
    return {
        "expert_count": n_experts,
        "expert_used_count": config.count("top_k_experts", n_experts),
        "expert_feed_forward_length": width,
    }


def settings(config: ConfigJson) -> dict[str, Any]:
    if config.get("use_bidirectional_attention") != "vision":  # among an image's own tokens
        config.require({"use_bidirectional_attention": False})
    kinds = config.layer_types(
        [SLIDING, FULL], lambda i: SLIDING if (i + 1) % gemma3.PERIOD else FULL
    )
    kinds = [*kinds[:-1], FULL]
    head_dim, n_kv_heads = full_layers(config, kinds)
    n_shared = config.count("num_kv_shared_layers", len(kinds), 0)
    width = config["intermediate_size"]
    late_width = width * (2 if config.typed("use_double_wide_mlp", bool) else 1)
    return {
        **gemma3.layer_settings(config, kinds),
        **expert_settings(config),
        **config.two_rope_settings(ROPES, head_dim),
        **{f"attention.{part}_length": head_dim for part in ("key", "value")},
        **{f"attention.{part}_length_swa": config["head_dim"] for part in ("key", "value")},
        "attention.head_count_kv": [
            n_kv_heads if kind == FULL else config["num_key_value_heads"] for kind in kinds
        ],
        "attention.k_eq_v": config.typed("attention_k_eq_v", bool, False),
        "attention.shared_kv_layers": n_shared,
        "feed_forward_length": [width] * (len(kinds) - n_shared) + [late_width] * n_shared,
        PER_LAYER_WIDTH: config.count("hidden_size_per_layer_input", LIMITS["dim"], 0),
    }


def assistant_settings(config: ConfigJson) -> dict[str, Any]:
    n_layers = config["num_hidden_layers"]
    return settings(config) | {
        MODELS_WIDTH: config.count("backbone_hidden_size", LIMITS["dim"]),
        "attention.shared_kv_layers": n_layers,
        "nextn_predict_layers": n_layers,
        PER_LAYER_WIDTH: 0,
    }


def assistant_of(family: Family, model_type: str) -> Family:
    """Some have clusters of tokens, to skip most of the classifier. Drafts do that another way."""
    projections = {f"nextn.{name}": name for name in ("pre_projection", "post_projection")}
    return family._replace(
        architecture="gemma4-assistant",
        model_types=(model_type,),
        forward=assistant,
        settings=assistant_settings,
        tensors={**family.tensors, **projections},
        unused=rf"{family.unused}|^masked_emb|^(token_embd|embed_tokens)\.",
        is_head=True,
    )


GEMMA_4 = gemma3.GEMMA_3._replace(
    architecture="gemma4",
    model_types=("gemma4_text",),
    forward=forward,
    settings=settings,
    defaults={
        **gemma3.GEMMA_3.defaults,
        "vocab_size": 262144,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
    },
    tensors={
        **USUAL_TENSORS,
        **gemma3.NORMS,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
        **expert_tensors("experts"),
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    switches={**BIAS_SWITCHES, "enable_moe_block": ("ffn_down_exps.scale",)},
    unused=r"\.inv_freq$|^vocab_size_per_layer_input$|experts$|_intermediate_size$",
)
UNIFIED = GEMMA_4._replace(  # as the 12B model is, which has no embedding for each layer
    model_types=("gemma4_unified_text",),
    defaults={
        **GEMMA_4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
)
FAMILIES = (
    GEMMA_4,
    UNIFIED,
    assistant_of(GEMMA_4, "gemma4_assistant"),
    assistant_of(UNIFIED, "gemma4_unified_assistant"),
)
