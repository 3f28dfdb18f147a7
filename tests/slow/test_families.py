"""Each family against Hugging Face's own implementation, on random weights."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import simdrt
from simdrt import registry
from simdrt.quantization.quantize import quantize
from tests.families.configs import BASE, CONFIGS, FULL, VARIANTS
from tests.families.random_models import random_tokens
from tests.slow.references import (
    largest_error,
    logits_of,
    random_model,
    save,
    scramble,
    transformers,
    with_mxfp4_experts,
)

TOKENS = random_tokens(330)  # past every window, and into a second pass
TOLERANCE = 2e-3


def load(path, **options):
    return simdrt.load(path, progress=False, **options)


@pytest.mark.parametrize("name", CONFIGS | VARIANTS)
def test_logits_from_a_folder_and_from_our_gguf(name, tmp_path):
    theirs = random_model(config := (CONFIGS | VARIANTS)[name])
    quantize(save(theirs, tmp_path), tmp_path / "m.gguf", format="f32", progress=False)
    errors = [largest_error(load(path), theirs, TOKENS) for path in (tmp_path, tmp_path / "m.gguf")]
    (tmp_path / "config.json").write_text(json.dumps(config))  # with defaults left out
    errors.append(largest_error(load(tmp_path), theirs, TOKENS))
    print(f"{name}: {max(errors):.1e}")
    assert max(errors) < TOLERANCE


@pytest.mark.parametrize(
    "name", ["granite moe", "qwen3 moe", "qwen3.5 moe", "lfm2 moe", "nemotron 3"]
)
def test_experts_in_the_layout_that_transformers_uses_inside(name, tmp_path):
    theirs = random_model(CONFIGS[name])
    folder = save(theirs, tmp_path, save_original_format=False)
    assert b"experts.down_proj" in (folder / "model.safetensors").read_bytes()
    assert largest_error(load(folder), theirs, TOKENS) < TOLERANCE


@pytest.mark.parametrize("name", ["granite 4", "gpt2", "gemma 3", "lfm2"])
def test_a_tied_model_that_stores_only_its_classifier(name, tmp_path):
    folder = save(theirs := random_model(CONFIGS[name]), tmp_path)
    pytest.importorskip("safetensors.torch").save_model(
        theirs, folder / "model.safetensors", {"format": "pt"}
    )
    stored = load_file(folder / "model.safetensors")
    assert "lm_head.weight" in stored and not any(re.search("embed_tokens|wte", n) for n in stored)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert largest_error(load(folder), reloaded, TOKENS) < TOLERANCE


@pytest.mark.parametrize("has_towers", [False, True])
def test_gemma_4s_unified_kind(has_towers, tmp_path):
    text = {key: value for key, value in CONFIGS["gemma 4"].items() if "per_layer" not in key}
    text |= {"model_type": "gemma4_unified_text", "attention_k_eq_v": True}
    del text["sliding_window"]
    if has_towers:
        config = transformers.AutoConfig.for_model(
            "gemma4_unified", text_config=text, audio_config={}
        )
        folder = save(
            theirs := scramble(transformers.AutoModelForImageTextToText.from_config(config)),
            tmp_path,
        )
    else:
        folder = save(theirs := random_model(text), tmp_path)
        (folder / "config.json").write_text(json.dumps(text))  # with defaults left out
    quantize(folder, folder / "m.gguf", format="f32", progress=False)
    for ours in map(load, [folder, folder / "m.gguf"]):
        assert ours.config.sliding_window == theirs.config.get_text_config().sliding_window
        assert largest_error(ours, theirs, TOKENS) < TOLERANCE


def test_experts_in_mxfp4_run_as_they_are_stored(tmp_path):
    theirs, ours = with_mxfp4_experts(tmp_path), load(tmp_path)
    assert largest_error(load(tmp_path, quantize="f32"), theirs, TOKENS) < 1e-4
    assert {each.name for name, each in ours.spec.formats.items() if "exps" in name} == {"mxfp4"}
    # Inputs are rounded, which now and then changes a row's choice of experts.
    assert np.median(abs(ours.logits(TOKENS) - logits_of(theirs, TOKENS))) < 0.03


def test_a_longer_context_takes_longropes_long_factors(tmp_path):
    theirs, tokens = random_model(CONFIGS["phi 4 mini"]), random_tokens(450)
    assert load(save(theirs, tmp_path)).config.context_length == 400
    assert largest_error(load(tmp_path, context=401 + 49), theirs, tokens) < TOLERANCE


@pytest.mark.parametrize(
    "changes",
    [
        {"scale_attn_by_inverse_layer_idx": True, "n_inner": 33},
        {"activation_function": "gelu"},
        {"scale_attn_weights": False, "tie_word_embeddings": False},
    ],
)
def test_gpt2s_rarer_settings(changes, tmp_path):
    theirs = random_model(CONFIGS["gpt2"] | changes)
    assert largest_error(load(save(theirs, tmp_path)), theirs, TOKENS) < TOLERANCE


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


@pytest.mark.parametrize(
    ("model_type", "name", "tower"),
    [
        ("gemma3", "gemma 3", TOWER),
        ("gemma4", "gemma 4", TOWER | {"num_key_value_heads": 1}),
        ("mistral3", "ministral 3", TOWER | {"model_type": "pixtral"}),
        ("lfm2_vl", "lfm2", TOWER),
        (
            "qwen3_5_moe",
            "qwen3.5 moe",
            {"depth": 1, "hidden_size": 16, "num_heads": 1, "out_hidden_size": 40},
        ),
        (
            "qwen3_5",
            "qwen3.5",
            {"depth": 1, "hidden_size": 16, "num_heads": 1, "out_hidden_size": 40},
        ),
    ],
)
def test_a_model_with_a_vision_tower_loads_as_its_text_model(model_type, name, tower, tmp_path):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=json.loads(json.dumps(CONFIGS[name])), vision_config=tower
    )
    kind = transformers.AutoModelForImageTextToText
    theirs = scramble(kind.from_config(config, experts_implementation="eager"))
    assert largest_error(load(save(theirs, tmp_path)), theirs, TOKENS) < TOLERANCE


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "exaone4", "sliding_window": 70},
        {"model_type": "exaone4", "sliding_window": 70, "layer_types": [FULL] * 4},
        {"model_type": "exaone4", "sliding_window": None, "layer_types": [FULL] * 4},
        {"model_type": "arcee"},
    ],
)
def test_the_examples(changes, tmp_path, no_plugins):
    for name in "exaone4.py", "relu2.py", "norm_add.py":
        registry.load_file(Path(__file__).parents[2] / "examples" / name)
    theirs = random_model(BASE | changes)
    quantize(save(theirs, tmp_path), tmp_path / "m.gguf", format="f32", progress=False)
    (tmp_path / "config.json").write_text(json.dumps(BASE | changes))  # with defaults left out
    for path in tmp_path, tmp_path / "m.gguf":
        assert largest_error(load(path), theirs, TOKENS) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "vocabulary"),
    [
        *((name, "gemma-4") for name in ("gemma 3", "gemma 4")),
        *((name, "qwen35") for name in ("qwen3 moe", "qwen3.5")),
        *((name, "llama-bpe") for name in ("lfm2", "lfm3", "phi 4 mini")),
        ("phi 3", "phi-3"),
        ("ministral", "llama-spm"),
    ],
)
def test_text_through_a_real_vocabulary(name, vocabulary, gguf_vocabularies, tmp_path):
    path, out = gguf_vocabularies / f"ggml-vocab-{vocabulary}.gguf", tmp_path / "m.gguf"
    tokenizer, text = simdrt.load_tokenizer(path), "Hello, wörld! 12345 \N{LLAMA}\n\n  done " * 12
    sizes = dict.fromkeys(
        [key for key in CONFIGS[name] if "vocab_size" in key], tokenizer.vocab_size
    )
    (theirs := random_model(CONFIGS[name] | sizes)).save_pretrained(tmp_path)
    quantize(tmp_path, out, format="f32", tokenizer=path, progress=False)
    ours = load(out)
    assert (tokens := ours.tokenizer.encode(text)) == tokenizer.encode(text)
    assert largest_error(ours, theirs, tokens) < TOLERANCE
