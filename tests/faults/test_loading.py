"""Faults of the first release in loading and writing models. These use only what it had too."""

import json
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import simdrt
from tests.builders import TinyLlama
from tests.loaders.test_downloads import hub, publish  # noqa: F401 (a fixture)

TOKENS = list(range(99))
QUERY = "model.layers.0.self_attn.q_proj"


def logits(path, **options):
    return simdrt.load(path, progress=False, **options).logits(TOKENS)


def test_a_tensor_in_two_shards_is_the_indexed_copy(tmp_path):
    tiny = TinyLlama()
    first, second = sorted(tiny.save_hugging_face(tmp_path, n_shards=2).glob("*.safetensors"))
    for home, other in (first, second), (second, first):
        name = min(load_file(home).keys() - load_file(other).keys())
        save_file(load_file(other) | {name: -tiny.weights[name]}, other)
        np.testing.assert_allclose(logits(tmp_path), tiny.logits(TOKENS), atol=1e-4)


def test_key_biases_of_600_cost_under_5_percent_or_give_a_notice(tmp_path, caplog):
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny = TinyLlama(model_type="qwen2", **shape)
    for name in "qk":
        tiny.weights[f"model.layers.0.self_attn.{name}_proj.bias"][31::32] = 600
    found, expected = logits(tiny.save_hugging_face(tmp_path), quantize="q8_0"), tiny.logits(TOKENS)
    assert np.std(found - expected) < 0.05 * expected.std() or "--kv-cache f32" in caplog.text


CHAT = """
import simdrt
tokenizer = simdrt.load("owner/tiny", progress=False).tokenizer
print(tokenizer.decode(tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])))
"""


def test_a_hub_model_that_is_cached_without_its_template(hub, tmp_path, python):  # noqa: F811
    folder = TinyLlama().save_hugging_face(tmp_path / "source")
    names = [path.name for path in folder.iterdir()]
    (folder / "chat_template.jinja").write_text("Own:{{ messages[0].content }}")
    publish(hub, folder)
    fetch = "import huggingface_hub as h; [h.hf_hub_download('owner/tiny', n) for n in {}]"
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    result = python("-c", fetch.format(names) + CHAT, env=env)
    assert result.stdout == "Own:hi\n", result.stderr


def test_a_model_that_is_not_causal_is_refused(tmp_path):
    with pytest.raises(simdrt.SimdrtError, match="is_causal"):
        logits(TinyLlama(is_causal=False).save_hugging_face(tmp_path))


def test_an_adapter_beside_its_base_is_applied(tmp_path, caplog):
    tiny, rng = TinyLlama(), np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, np.float32) / 4 for shape in ((2, 64), (64, 2)))
    factors = {f"base_model.model.{QUERY}.lora_{n}.weight": v for n, v in (("A", a), ("B", b))}
    save_file(factors, tiny.save_hugging_face(tmp_path) / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["q_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    tiny.weights[f"{QUERY}.weight"] += 3 * b @ a
    np.testing.assert_allclose(logits(tmp_path), tiny.logits(TOKENS), atol=1e-4)
    assert "applying the LoRA adapter" in caplog.text


@pytest.mark.skipif(
    sys.getfilesystemencoding() != "utf-8", reason="needs to spell the file's name itself"
)
def test_quantize_to_a_name_that_the_locale_cannot_spell(tiny_path, tmp_path, python):
    out, locale = tmp_path / "modèle.gguf", {"LC_ALL": "C", "PYTHONUTF8": "0"}
    locale["PYTHONCOERCECLOCALE"] = "0"
    result = python("-m", "simdrt", "quantize", tiny_path, out, "-q", "f32", env=locale)
    assert result.returncode == 0, result.stderr
    assert gguf.GGUFReader(out).fields["general.name"].contents() == "modèle"
    np.testing.assert_allclose(logits(out), TinyLlama().logits(TOKENS), atol=1e-4)
