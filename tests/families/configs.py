"""A tiny config.json for each family: ragged shapes, short windows, and few settings at default."""

BASE = {
    "hidden_size": 40,
    "intermediate_size": 50,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 301,
    "max_position_embeddings": 1000,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "rope_theta": 500.0,
}
EXPERTS = {"num_local_experts": 19, "num_experts_per_tok": 3}
GEMMA = {"head_dim": 24, "sliding_window": 70, "layer_types": [SLIDING, FULL, SLIDING, FULL]}
PHI_4 = {
    "model_type": "phi3",
    "hidden_size": 96,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 400,
    "tie_word_embeddings": True,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1 + pair / 10 for pair in range(9)],
        "long_factor": [1.0 + pair for pair in range(9)],
    },
}
GRANITE_H = {
    "model_type": "granitemoehybrid",
    "position_embedding_type": "nope",
    "shared_intermediate_size": 33,
    "mamba_n_heads": 4,
    "mamba_d_state": 19,
    "mamba_chunk_size": 32,
    **GRANITE,
}
NEMOTRON = {
    "model_type": "nemotron_h",
    "head_dim": 24,
    "mamba_num_heads": 6,
    "mamba_head_dim": 36,
    "ssm_state_size": 20,
    "n_groups": 2,
    "chunk_size": 32,
}
NEMOTRON_EXPERTS = {
    "n_routed_experts": 19,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "moe_shared_expert_intermediate_size": 33,
    "routed_scaling_factor": 2.5,
}
DELTA_NET = {
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 20,
    "rope_parameters": {"rope_theta": 500.0, "mrope_section": [1, 1, 1], **YARN},
}
CHANGES = {
    "granite": {"model_type": "granite", "attention_bias": True, **GRANITE},
    "granite 4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 4,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 50,
        "mamba_n_heads": 1,
        "tie_word_embeddings": True,
        **GRANITE,
    },
    "granite 4 with experts and no rope": {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 4,
        "position_embedding_type": "nope",
        "shared_intermediate_size": 33,
        "mamba_n_heads": 1,
        **GRANITE,
        **EXPERTS,
    },
    "granite moe": {"model_type": "granitemoe", **GRANITE, **EXPERTS},
    "granite 4 h": {
        **GRANITE_H,
        **EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
    },
    "granite 4 h with no attention": {
        **GRANITE_H,
        "num_hidden_layers": 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_proj_bias": True,
    },
    "nemotron 3": {**NEMOTRON, **NEMOTRON_EXPERTS, "hybrid_override_pattern": "ME*-"},
    "olmo 3": {
        "model_type": "olmo3",
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "sliding_window": 70,
        "rope_scaling": YARN | {"attention_factor": 1.2},
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 2,
        "head_dim": 24,
        "sliding_window": 70,
        "swiglu_limit": 1.5,
        "rope_scaling": YARN | {"truncate": False},
        **EXPERTS,
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5},
    "smollm3 with a window": {
        "model_type": "smollm3",
        "no_rope_layers": [1, 0, 1, 0],
        "use_sliding_window": True,
        "sliding_window": 20,
    },
    "gpt2": {
        "model_type": "gpt2",
        **dict.fromkeys(["hidden_size", "num_hidden_layers", "num_attention_heads"]),
        **dict.fromkeys(["intermediate_size", "num_key_value_heads", "max_position_embeddings"]),
        "n_embd": 40,
        "n_layer": 3,
        "n_head": 4,
        "n_positions": 1000,
        "n_ctx": 1000,
    },
    "gemma 3": {
        "model_type": "gemma3_text",
        "head_dim": 24,
        "num_hidden_layers": 7,
        "sliding_window": 70,
        "query_pre_attn_scalar": 24,
        "rope_local_base_freq": 300.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma 3 with yarn": {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 11,
        "final_logit_softcapping": 2.0,
        "rope_scaling": YARN,
        **GEMMA,
    },
    "gemma 4": {
        "model_type": "gemma4_text",
        **GEMMA,
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL] * 3,
        "global_head_dim": 40,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": 301,
        "final_logit_softcapping": 3.0,
    },
    "gemma 4 with keys as values": {
        "model_type": "gemma4_text",
        "global_head_dim": 40,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        **GEMMA,
    },
    "gemma 4 with experts": {
        "model_type": "gemma4_text",
        **GEMMA,
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "global_head_dim": 40,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 21,
    },
    "phi 3": {"model_type": "phi3", "sliding_window": 70},
    "phi 4 mini": PHI_4,
    "qwen2 with windows and yarn": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 70,
        "max_window_layers": 2,
        "rope_scaling": YARN | {"beta_fast": 8, "attention_factor": 1.3, "truncate": False},
    },
    "qwen3 moe": {
        "model_type": "qwen3_moe",
        "head_dim": 24,
        "num_experts": 19,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 21,
        "norm_topk_prob": True,
    },
    "qwen3 moe with a dense layer": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [1],
    },
    "qwen3.5": {"model_type": "qwen3_5_text", "num_hidden_layers": 5, **DELTA_NET},
    "qwen3.5 moe": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "intermediate_size": None,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 21,
        "shared_expert_intermediate_size": 33,
        **DELTA_NET,
    },
    "lfm2": {
        "model_type": "lfm2",
        "layer_types": ["conv", FULL, "conv", "conv"],
        "block_multiple_of": 7,
        "conv_bias": True,
    },
    "lfm2 moe": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, "conv"],
        "num_dense_layers": 1,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 21,
    },
    "lfm3": {"model_type": "lfm3", "head_dim": 24, "num_hidden_layers": 6, "sliding_window": 70},
    "ministral": {"model_type": "ministral", **GEMMA},
    "ministral 3": {
        "model_type": "ministral3",
        "head_dim": 24,
        "rope_parameters": YARN
        | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
}
CONFIGS = {
    name: {key: value for key, value in (BASE | changes).items() if value is not None}
    for name, changes in CHANGES.items()
}
# These have no step of their own, so only `tests/slow` has them, against `transformers`.
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 50}
EVEN = {"mamba_head_dim": 32}  # llama.cpp's converter wants a multiple of 64 in all
VARIANTS = {
    "granite 4 h, dense": CONFIGS["granite 4 h"] | DENSE,
    "nemotron-h": BASE | NEMOTRON | EVEN | {"hybrid_override_pattern": "M-*M", "mlp_bias": True},
    "nemotron 3 nano": CONFIGS["nemotron 3"] | EVEN | {"hybrid_override_pattern": "ME*E"},
    "nemotron 3, latent": CONFIGS["nemotron 3"] | {"moe_latent_size": 24, "norm_topk_prob": False},
    "olmo 2": BASE | {"model_type": "olmo2", "rope_theta": 500.0},
}


def in_whole_blocks(config):
    """With the widths that four-bit formats need."""
    widths = "hidden_size", "n_embd", "intermediate_size", "moe_intermediate_size"
    wider = dict.fromkeys([*widths, "shared_intermediate_size"], 96) | {"block_multiple_of": 32}
    wider |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    return {key: wider.get(key, value) for key, value in config.items()}
