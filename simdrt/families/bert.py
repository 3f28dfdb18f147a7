"""BERT and its kin: each row sees its whole text, and a LayerNorm follows each residual sum.

RoBERTa and XLM-RoBERTa skip their first positions. MPNet also biases attention by distance.
DistilBERT has no segments, and a ReLU in its classifier.
"""

from typing import Any

import numpy as np

from simdrt.families import (
    EXACT_GELUS,
    LIMITS,
    TANH_GELUS,
    Attention,
    ConfigJson,
    Family,
    Pooling,
    Source,
    gelu,
)
from simdrt.graph import Epilogue, Graph, Tensor, Value

N_BUCKETS = 32  # of MPNet's distances
MAX_SEGMENTS = 64


def layer(g: Graph, x: Value, distance_bias: str | None) -> Value:
    heads = Attention(g, has_rope=False, distance_bias=distance_bias)
    q, k, v = heads.matrices(has_bias=True)
    mixed = heads.heads(x, q, k, v)
    x = g.add(x, g.linear(mixed, "attn_output", g.dim, has_bias=True))
    x = g.layer_norm(x, "attn_output_norm")
    up = gelu(g, g.linear(x, "ffn_up", g.hidden_dim(), has_bias=True), EXACT_GELUS)
    x = g.add(x, g.linear(up, "ffn_down", g.dim, has_bias=True))
    return g.layer_norm(x, "layer_output_norm")


def forward(g: Graph) -> Value:
    x, n_positions = g.embed(), g.settings.count("context_length", LIMITS["context_length"])
    if n_segments := g.settings.count("token_type_count", MAX_SEGMENTS, 0):
        x = g.add(x, g.embed("token_types", "segments", by="segment", n_rows=n_segments))
    x = g.add(x, g.embed("position_embd", "positions", by="position", n_rows=n_positions))
    x = g.layer_norm(x, "token_embd_norm")
    bias = distance_table(g, n_positions) if g.settings.get("has_distance_bias") else None
    for each in g.layers():
        x = layer(each, x, bias)
    return x


def pooler(g: Graph, x: Value) -> Value:
    """In GGUF, only the lack of segments tells DistilBERT from BERT."""
    is_distilled = not (g.settings.get("token_type_count") or g.settings.get("has_distance_bias"))
    g.settings.require({"classifier.activation": "relu" if is_distilled else "tanh"})
    return g.combine(Epilogue.RELU if is_distilled else Epilogue.SOFTCAP, g.linear(x, "cls", g.dim))


def distance_table(g: Graph, n_positions: int) -> str:
    """Each head's bias for each distance from a query to a key, with 0 in the middle."""
    distances = Attention.distances(n_positions)
    # Eight distances have a bucket each. After them, one begins where the square doubles.
    starts = np.r_[np.arange(1, 8) ** 2, 64 * 2 ** np.arange(8)]
    buckets = np.searchsorted(starts, distances**2, "right") + (distances > 0) * (N_BUCKETS // 2)
    n_heads = g.settings.positive("attention.head_count")
    stored = g.weight("attn_rel_b.weight", (N_BUCKETS, n_heads))
    return g.use("distance_bias", stored._replace(tensor=stored.tensor.take(buckets).transposed()))


def bert_settings(config: ConfigJson) -> dict[str, Any]:
    config.require({"position_embedding_type": "absolute", "is_decoder": False})
    return {
        **config.gelu_settings("hidden_act", EXACT_GELUS),
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": float(config.positive("layer_norm_eps", 1e-12)),
        "token_type_count": config.count("type_vocab_size", MAX_SEGMENTS, 2),
    }


def roberta_settings(config: ConfigJson, padding_id: int | None = None) -> dict[str, Any]:
    """Positions count on from the padding token's id."""
    offset = 1 + (padding_id or config.count("pad_token_id", LIMITS["context_length"], 0))
    n_positions = config["max_position_embeddings"] - offset
    return bert_settings(config) | {"context_length": n_positions, "position_offset": offset}


def mpnet_settings(config: ConfigJson) -> dict[str, Any]:
    config.require({"relative_attention_num_buckets": N_BUCKETS})
    return roberta_settings(config, 1) | {"token_type_count": None, "has_distance_bias": True}


def distilbert_settings(config: ConfigJson) -> dict[str, Any]:
    return {
        **config.gelu_settings("activation", EXACT_GELUS),
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": 1e-12,
    }


def used_positions(fetch: Any, shape: tuple[int, ...], settings: Any) -> Tensor:
    offset = settings.get("position_offset", 0)
    return fetch((offset + shape[0], shape[1])).take(offset + np.arange(shape[0]))


TENSORS: dict[str, str | Source] = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": Source("embeddings.position_embeddings", used_positions),
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
BERT = Family(
    "bert",
    ("bert",),
    forward,
    gguf_defaults={"attention.causal": False, "classifier.pooling_type": Pooling.CLS},
    settings=bert_settings,
    defaults={"max_position_embeddings": 512, "pad_token_id": 1},
    activation=("hidden_act", *EXACT_GELUS, *TANH_GELUS),
    tensors=TENSORS | {"cls": "pooler.dense", "cls.output": "classifier"},
    switches={},
    layer_prefix="encoder.layer",
    unused=r"^embeddings\.(position|token_type)_ids$|^(pooler|cls|lm_head)\.",  # for training
    pooler=pooler,
)
ROBERTA = BERT._replace(
    model_types=("xlm-roberta", "roberta", "camembert"),
    settings=roberta_settings,
    tensors=TENSORS | {"cls": "classifier.dense", "cls.output": "classifier.out_proj"},
)
MPNET = ROBERTA._replace(
    model_types=("mpnet",),
    settings=mpnet_settings,
    tensors={
        **ROBERTA.tensors,
        **{f"attn_{name}": f"attention.attn.{name[0]}" for name in ("q", "k", "v", "output")},
        "attn_output_norm": "attention.LayerNorm",
        "attn_rel_b": "encoder.relative_attention_bias",
    },
)
DISTILBERT = BERT._replace(
    model_types=("distilbert",),
    settings=distilbert_settings,
    aliases={
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
    },
    activation=("activation", *EXACT_GELUS, *TANH_GELUS),
    tensors={
        **BERT.tensors,
        **{f"attn_{name}": f"attention.{name[:3]}_lin" for name in ("q", "k", "v", "output")},
        "attn_output_norm": "sa_layer_norm",
        "ffn_up": "ffn.lin1",
        "ffn_down": "ffn.lin2",
        "layer_output_norm": "output_layer_norm",
        "cls": "pre_classifier",
    },
    layer_prefix="transformer.layer",
    unused=r"^embeddings\.position_ids$|^(pre_classifier|vocab_\w+)\.",  # for training
)
FAMILIES = BERT, ROBERTA, MPNET, DISTILBERT
