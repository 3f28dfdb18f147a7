"""Qwen3.5: three layers of gated DeltaNet to each one of gated attention, and a draft head."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from simdrt.families import (
    FULL,
    LIMITS,
    USUAL_TENSORS,
    Attention,
    ConfigJson,
    Family,
    Settings,
    Source,
    convolution,
    decay_rates,
    delta_rule,
    gated_mlp,
    memory_heads,
    plus_one,
    squeezed,
)
from simdrt.graph import Block, Epilogue, Graph, Linear, Tensor, Value


def matrices(g: Graph, together: str, **apart: tuple[str, int]) -> list[Linear]:
    """Two that a file may have as one."""
    if g.has(together):
        heights = {label: height for label, (_, height) in apart.items()}
        return g.matrix(together, sum(heights.values()), g.dim).split(**heights)
    return [g.matrix(*each, g.dim)._replace(label=label) for label, each in apart.items()]


def delta_net(g: Graph, x: Value) -> Value:
    heads = n_keys, n_values, key_dim, value_dim = memory_heads(g.settings)
    width = n_values * value_dim
    large = matrices(
        g, "attn_qkv_gate", qkv=("attn_qkv", 2 * n_keys * key_dim + width), z=("attn_gate", width)
    )
    b, a = matrices(g, "ssm_beta_alpha", beta=("ssm_beta", n_values), alpha=("ssm_alpha", n_values))
    a = a._replace(bias=g.weight("ssm_dt.bias", (n_values,)))
    qkv, z, beta, alpha = (g.project(x, each) for each in (*large, b, a))
    qkv = convolution(g, qkv, "ssm_conv1d", g.settings.count("ssm.conv_kernel", LIMITS["n_taps"]))
    rates, gain = g.vector("ssm_a", n_values), g.vector("ssm_norm.weight", value_dim)
    recalled = delta_rule(g, heads, g.combine(Epilogue.SILU, qkv), beta, alpha, rates, gain)
    out = g.matrix("ssm_out", g.dim, width)._replace(label="output")
    return g.project(g.combine(Epilogue.SWIGLU, recalled, z), out)


def gated_attention(g: Graph, x: Value) -> Value:
    heads = Attention(g, has_head_norms=True)
    both, k, v = heads.matrices(q_dim=2 * heads.q_dim)  # each head's query, then its gate
    rows = np.arange(2 * heads.q_dim).reshape(-1, 2, heads.config.head_dim)
    mixed = heads.heads(x, both.take(rows[:, 0].ravel()), k, v)
    gates = g.project(x, both.take(rows[:, 1].ravel(), "head_gate"))
    return g.linear(g.combine(Epilogue.GLU, mixed, gates), "attn_output", g.dim)


def block(g: Graph, x: Value, mixer: Block, mlp: Block) -> Value:
    x = g.add(x, mixer(g, g.rms_norm(x, "attn_norm")))
    return g.add(x, mlp(g, g.rms_norm(x, "post_attention_norm")))


def forward(g: Graph, mlp: Block = gated_mlp) -> Value:
    x, period = g.embed(), g.settings.positive("full_attention_interval", 4)
    for index, layer in enumerate(g.layers(), start=1):
        is_recurrent = layer.settings.get("attention.recurrent_layers", index % period)
        x = block(layer, x, delta_net if is_recurrent else gated_attention, mlp)
    return g.classify(g.keep(g.rms_norm(x, "output_norm")))


def head(g: Graph, mlp: Block = gated_mlp) -> Value:
    """From a token and the hidden state before it, one more layer guesses the next of both."""
    (*_, layer), (token, hidden) = g.layers(), g.head_inputs(g.dim)
    both = g.join(layer.rms_norm(token, "nextn.enorm"), layer.rms_norm(hidden, "nextn.hnorm"))
    x = block(layer, layer.linear(both, "nextn.eh_proj", g.dim), gated_attention, mlp)
    return g.classify(g.keep(layer.rms_norm(x, "nextn.shared_head_norm")))


def settings(config: ConfigJson) -> dict[str, Any]:
    config.require({"attn_output_gate": True})
    period, linear = config.positive("full_attention_interval", 4), "linear_attention"
    kinds = config.layer_types([linear, FULL], lambda i: linear if (i + 1) % period else FULL)
    n_values = config.positive("linear_num_value_heads", 32)
    rope = Settings(config.typed("rope_parameters", dict) or config.typed("rope_scaling", dict, {}))
    sections = rope.typed("mrope_section", list, [11, 11, 10])
    return config.rope_settings(may_be_partial=True) | {
        "rope.dimension_sections": [*sections, 0],  # only a picture's tokens tell them apart
        "full_attention_interval": period,
        "attention.recurrent_layers": [kind == linear for kind in kinds],
        "ssm.conv_kernel": config.positive("linear_conv_kernel_dim", 4),
        "ssm.group_count": config.positive("linear_num_key_heads", 16),
        "ssm.time_step_rank": n_values,
        "ssm.state_size": config.positive("linear_key_head_dim", 128),
        "ssm.inner_size": n_values * config.positive("linear_value_head_dim", 128),
    }


def dealt(convert: Any = None, *, columns: bool = False) -> Callable[..., Tensor]:
    """Hugging Face has a key head's value heads together, and GGUF deals them out in turn."""

    def reordered(fetch: Any, shape: tuple[int, ...], settings: Mapping[str, Any]) -> Tensor:
        tensor, size = convert(fetch, shape, settings) if convert else fetch(shape), shape[columns]
        n_keys, n_values, _, value_dim = memory_heads(Settings(settings))
        if n_keys == n_values:
            return tensor
        order, n_moved = np.arange(size), min(size, n_values * value_dim)  # values come last
        order[-n_moved:] = (
            order[-n_moved:].reshape(n_keys, n_values // n_keys, -1).swapaxes(0, 1).ravel()
        )
        return tensor.take_columns(order) if columns else tensor.take(order)

    return reordered


NORMS = "attn_norm", "attn_q_norm", "attn_k_norm", "output_norm"
TENSORS = {
    **{ours: Source(str(theirs)) for ours, theirs in USUAL_TENSORS.items()},
    **{name: Source(str(USUAL_TENSORS[name]), plus_one) for name in NORMS},
    "post_attention_norm": Source("post_attention_layernorm", plus_one),
    "attn_qkv": Source("linear_attn.in_proj_qkv", dealt()),
    "attn_gate": Source("linear_attn.in_proj_z", dealt()),
    "ssm_beta": Source("linear_attn.in_proj_b", dealt()),
    "ssm_alpha": Source("linear_attn.in_proj_a", dealt()),
    "ssm_dt.bias": Source("linear_attn.dt_bias", dealt()),
    "ssm_a": Source("linear_attn.A_log", dealt(decay_rates)),
    "ssm_conv1d": Source("linear_attn.conv1d", dealt(squeezed)),
    "ssm_norm": Source("linear_attn.norm"),
    "ssm_out": Source("linear_attn.out_proj", dealt(columns=True)),
}
HEAD = Family(
    "qwen35",
    (),
    head,
    gguf_defaults={"attention.recurrent_layers": False},
    tensors={
        **{ours: Source(f"mtp.layers.0.{name}", how) for ours, (name, how) in TENSORS.items()},
        "nextn.enorm": Source("mtp.pre_fc_norm_embedding", plus_one),
        "nextn.hnorm": Source("mtp.pre_fc_norm_hidden", plus_one),
        "nextn.eh_proj": "mtp.fc",
        "nextn.shared_head_norm": Source("mtp.norm", plus_one),
    },
    layer_prefix="",
    is_head=True,
)
QWEN_35 = Family(
    "qwen35",
    ("qwen3_5_text",),
    forward,
    settings=settings,
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768},
    tensors=TENSORS,
    unused=r"\.inv_freq$|(^|\.)mtp[._]",  # the head's, which is read apart
    head=HEAD,
)
FAMILIES = (QWEN_35,)
