"""Checkpoints that are laid out in another way, or that must be refused."""

import json

import gguf
import numpy as np
import pytest

import simdrt
from simdrt import SimdrtError
from simdrt.checkpoints.gguf import entries_of
from simdrt.checkpoints.hugging_face import check_config, describe
from simdrt.families.blocks.family import Family
from simdrt.files.gguf import read_gguf
from simdrt.quantization.quantize import quantize
from tests.builders import TinyLlama
from tests.families.configs import CONFIGS, YARN
from tests.families.random_models import random_tokens, random_weights, save_model

TOKENS = random_tokens(20)


def logits(path, **options):
    return simdrt.load(path, progress=False, **options).logits(TOKENS)


def rewrite_gguf(path, change):
    """`change(settings, tensors)` edits a float32 file's contents."""
    file = read_gguf(path)
    settings = dict(file.settings)
    tensors = {
        n: e.tensor(e.shape).as_float32().reshape(e.shape) for n, e in entries_of(file).items()
    }
    change(settings, tensors)
    writer = gguf.GGUFWriter(path, settings.pop("general.architecture"))
    for key, value in settings.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_gguf(config, folder):
    quantize(save_model(folder, config), folder / "m.gguf", format="f32", progress=False)
    return folder / "m.gguf"


@pytest.mark.parametrize(
    ("name", "together", "apart"),
    [
        ("granite", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen2 with windows and yarn", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3.5", "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        ("qwen3.5", "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        ("granite moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ],
)
def test_matrices_that_a_gguf_file_has_as_one(name, together, apart, tmp_path):
    def fuse(settings, tensors):
        firsts = [key for key in tensors if f".{apart[0]}." in key]
        assert firsts
        for key in firsts:
            parts = [tensors.pop(key.replace(apart[0], stem)) for stem in apart]
            tensors[key.replace(apart[0], together)] = np.concatenate(parts, parts[0].ndim // 3)

    expected = logits(path := as_gguf(CONFIGS[name], tmp_path))
    assert np.array_equal(logits(rewrite_gguf(path, fuse)), expected)


def test_a_layer_with_only_part_of_a_draft_head_is_left_out(tmp_path):
    def add_one(settings, tensors):
        settings["qwen35.block_count"] += 1
        settings["qwen35.nextn_predict_layers"] = 1
        settings["qwen35.attention.recurrent_layers"].append(False)
        tensors["blk.5.nextn.enorm.weight"] = np.ones(40, np.float32)

    expected = logits(path := as_gguf(CONFIGS["qwen3.5"], tmp_path))
    assert np.array_equal(logits(rewrite_gguf(path, add_one)), expected)


def test_what_llama_cpp_has_built_in_may_be_left_out(tmp_path):
    def strip(settings, tensors):
        for key in "attention.sliding_window_pattern", "rope.freq_base_swa", "attention.scale":
            del settings[f"gemma3.{key}"]

    config = CONFIGS["gemma 3"] | {"rope_local_base_freq": 1e4, "sliding_window": 5}
    expected = logits(path := as_gguf(config, tmp_path))
    assert np.array_equal(logits(rewrite_gguf(path, strip)), expected)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_vision_tower_is_left_out(prefix, tmp_path):
    config = CONFIGS["gemma 3"]
    weights = {prefix + n.removeprefix("model."): w for n, w in random_weights(config).items()}
    weights["model.vision_tower.norm.weight"] = np.ones(7, np.float32)
    outer = {"model_type": "gemma3", "text_config": config, "vision_config": {"rope_theta": 1}}
    expected = logits(save_model(tmp_path / "text", config))
    assert np.array_equal(logits(save_model(tmp_path / "both", outer, weights)), expected)


def test_gemma_4s_experts_may_have_their_scales_folded_in(tmp_path):
    """As llama.cpp's converter does in NVFP4. A folder must have them."""
    path = as_gguf(config := CONFIGS["gemma 4 with experts"], tmp_path)
    expected = logits(path)

    def fold(settings, tensors):
        for name in [name for name in tensors if name.endswith("ffn_down_exps.scale")]:
            tensors[name.replace("scale", "weight")] *= tensors.pop(name)[:, None, None]

    np.testing.assert_allclose(logits(rewrite_gguf(path, fold)), expected, atol=1e-4)
    weights = {n: w for n, w in random_weights(config).items() if "per_expert_scale" not in n}
    with pytest.raises(SimdrtError, match=r"no tensor \S*per_expert_scale"):
        logits(save_model(tmp_path, config, weights))


@pytest.mark.parametrize("infinity", [np.inf, 1e308, None, "Infinity", {"__float__": "Infinity"}])
def test_each_way_to_write_no_limit_on_time_steps(infinity):
    config = CONFIGS["nemotron 3"]
    assert describe(config | {"time_step_limit": [0.0, infinity]}) == describe(config)


def test_qwen3_coder_names_the_norms_that_it_has_anyway():
    config = CONFIGS["qwen3 moe"]
    assert describe(config | {"use_qk_norm": True}) == describe(config)


def test_shared_layers_may_store_keys_that_they_do_not_use(tmp_path):
    weights = random_weights(config := CONFIGS["gemma 4"])
    expected = logits(save_model(tmp_path, config, weights))
    weights["model.layers.5.self_attn.k_proj.weight"] = np.ones((80, 40), np.float32)
    assert np.array_equal(logits(save_model(tmp_path, config, weights)), expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_missing_or_leftover_tensor_is_named(name, tmp_path):
    weights = random_weights(config := CONFIGS[name])
    for missing in list(weights)[:: len(weights) // 9]:
        others = {n: w for n, w in weights.items() if n != missing}
        with pytest.raises(SimdrtError, match=r"no tensor \S*" + missing.split(".")[-1]):
            logits(save_model(tmp_path, config, others))
    weights["model.layers.0.extra.weight"] = np.ones(3, np.float32)
    with pytest.raises(SimdrtError, match=r"model\.layers\.0\.extra\.weight, which"):
        logits(save_model(tmp_path, config, weights))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite", {"layer_types": ["attention", "mamba"] * 2}, "layer_types of 'mamba'"),
        ("granite 4 h", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("granite 4 h", {"mamba_n_groups": 3}, "4 value heads of 80 for 3"),
        ("nemotron 3", {"hybrid_override_pattern": "MX"}, "layers of type 'X'"),
        ("nemotron 3", {"hybrid_override_pattern": "E-"}, "no attention layer"),
        ("nemotron 3", {"n_group": 2}, "n_group 2"),
        ("olmo 3", {"rope_parameters": YARN}, "put its settings under full_attention"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha 1"),
        ("granite moe", {"num_experts_per_tok": 20}, "is 20, not 1 to 19"),
        ("gemma 3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50"),
        ("gemma 3", {"use_bidirectional_attention": True}, "it is an encoder"),
        ("gemma 3", {"hidden_activation": "relu"}, "hidden_activation 'relu'"),
        ("gemma 4", {"enable_moe_block": True}, "num_experts is missing"),
        ("gemma 4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ("gemma 4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma 4", {"num_kv_shared_layers": 6}, "shares keys that no layer makes"),
        ("gpt2", {"activation_function": "relu"}, "activation_function 'relu'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention True"),
        ("phi 4 mini", {"partial_rotary_factor": 0.5}, "must have 6 numbers"),
        ("qwen3.5", {"linear_num_value_heads": 5}, "5 value heads"),
        ("lfm2", {"layer_types": ["conv"]}, "layer_types lists 1 layers, not 4"),
        ("smollm3", {"no_rope_layers": [1]}, "lists 1 layers, not 5"),
    ],
)
def test_the_settings_alone_show_what_cannot_run(name, changes, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    with pytest.raises(SimdrtError, match=message):
        check_config(tmp_path, Family.trace)


@pytest.mark.parametrize("name", CONFIGS)
def test_any_value_of_any_setting_is_taken_or_refused(name, tmp_path):
    config, n_refused = CONFIGS[name], 0
    for key in config:
        for value in None, 0, -1, 1.5, 10**12, "x", True, [], [1], [[]], {}, {"x": {}}:
            (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
            try:
                check_config(tmp_path, Family.trace)
            except SimdrtError:
                n_refused += 1
    assert n_refused > 4 * len(config)


def test_yarn_stretches_the_context_that_may_be_asked_for(tmp_path):
    tiny = TinyLlama(max_position_embeddings=100, rope_scaling=YARN)
    assert simdrt.load(tiny.save_hugging_face(tmp_path)).config.context_length == 100
    assert simdrt.load(tmp_path, context=400).logits([1] * 400).shape == (400, 300)
    with pytest.raises(ValueError, match="the model has 400 positions"):
        simdrt.load(tmp_path, context=401)
