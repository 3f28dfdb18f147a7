"""LoRA adapters, against the reference on weights that are merged here."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import simdrt
from simdrt import SimdrtError
from simdrt.cli.main import main
from simdrt.lab.quantization.quantize import quantize
from tests.builders import TinyLlama

RANK, ALPHA = 3, 5
TARGETS = {"q_proj": "attn_q", "k_proj": "attn_k", "o_proj": "attn_output", "down_proj": "ffn_down"}


def load(path, **options):
    return simdrt.load(path, progress=False, **options)


class Lora:
    def __init__(self, **changes):
        self.base = TinyLlama(**changes)
        self.merged = TinyLlama(**changes)
        rng = np.random.default_rng(1)
        self.factors = {
            name.removesuffix(".weight"): [
                rng.standard_normal(shape, np.float32) / 8
                for shape in ((RANK, w.shape[1]), (len(w), RANK))
            ]
            for name, w in self.base.weights.items()
            if name.split(".")[-2] in TARGETS and w.ndim == 2
        }
        for module, (a, b) in self.factors.items():
            self.merged.weights[f"{module}.weight"] += ALPHA / RANK * b @ a

    def save_peft(self, folder, tensors=None, **config):
        folder.mkdir(exist_ok=True)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "use_dora": False} | config
        (folder / "adapter_config.json").write_text(json.dumps(config))
        factors = {
            f"base_model.model.{module}.lora_{part}.weight": values
            for module, pair in self.factors.items()
            for part, values in zip("AB", pair, strict=True)
        }
        save_file(factors | (tensors or {}), folder / "adapter_model.safetensors")
        return folder

    def save_gguf(self, path):
        architecture, head_dim = self.base.settings["model_type"], self.base.head_dim
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", ALPHA)
        for module, (a, b) in self.factors.items():
            _, _, layer, _, target = module.split(".")
            if architecture == "llama" and target in ("q_proj", "k_proj"):
                b = b.reshape(-1, 2, head_dim // 2, RANK).swapaxes(1, 2).reshape(b.shape)
            writer.add_tensor(f"blk.{layer}.{TARGETS[target]}.weight.lora_a", a)
            writer.add_tensor(f"blk.{layer}.{TARGETS[target]}.weight.lora_b", b)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_either_kind_of_adapter_on_either_kind_of_model(family, tmp_path):
    lora = Lora(model_type=family, head_dim=8)
    tokens, results = lora.base.tokens(70), []
    expected = lora.merged.logits(tokens)
    assert np.abs(expected - lora.base.logits(tokens)).max() > 0.5
    for base in (
        lora.base.save_hugging_face(tmp_path / "m"),
        lora.base.save_gguf(tmp_path / "m.gguf"),
    ):
        for adapter in lora.save_peft(tmp_path / "a"), lora.save_gguf(tmp_path / "a.gguf"):
            results.append(load(base, lora=adapter).logits(tokens))
            np.testing.assert_allclose(results[-1], expected, atol=1e-4)
    assert all(np.array_equal(each, results[0]) for each in results)


def test_the_same_bits_on_every_target(target, tmp_path, monkeypatch):
    lora = Lora()
    base, adapter = lora.base.save_hugging_face(tmp_path / "m"), lora.save_peft(tmp_path / "a")
    expected = load(base, lora=adapter, threads=1).logits([1, 2, 3])
    monkeypatch.setenv("SIMDRT_TARGET", target.name)
    assert np.array_equal(load(base, lora=adapter, threads=3).logits([1, 2, 3]), expected)


def test_a_quantised_matrix_that_changes_gets_eight_bits(tmp_path):
    lora = Lora()
    base = lora.base.save_gguf(tmp_path / "m.gguf", {"attn_q": "q4_0", "attn_v": "q4_0"})
    matrices = load(base, lora=lora.save_peft(tmp_path / "a"))._engine.weights.matrices
    assert [matrices[name].format.name for name in ("0.q", "0.v")] == ["q8_0", "q4_0"]


def test_quantize_writes_the_merged_weights_and_a_batch_job_knows_its_adapter(tmp_path, capsys):
    lora, tokens = Lora(), [1, 2, 3]
    base, adapter = lora.base.save_hugging_face(tmp_path / "m"), lora.save_peft(tmp_path / "a")
    out, lines, answers = (str(tmp_path / name) for name in ("out.gguf", "in.jsonl", "out.jsonl"))
    assert main(["quantize", str(base), out, "-q", "f32", "--lora", str(adapter)]) == 0
    np.testing.assert_allclose(load(out).logits(tokens), lora.merged.logits(tokens), atol=1e-4)
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "max_tokens": 2}\n')
    assert main(["batch", str(base), lines, answers, "--lora", str(adapter)]) == 0
    assert main(["batch", str(base), lines, answers]) == 1
    assert "another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 32}, r"another model: \S*down_proj.lora_A"),
        ({"num_hidden_layers": 3}, r"another model: it has \S*layers\.2\."),
    ],
)
def test_an_adapter_for_another_model_is_refused(changes, message, tmp_path):
    base = TinyLlama().save_hugging_face(tmp_path / "m")
    with pytest.raises(SimdrtError, match=message):
        load(base, lora=Lora(**changes).save_peft(tmp_path / "a"))
    with pytest.raises(SimdrtError, match="another model: qwen2, not llama"):
        load(base, lora=Lora(model_type="qwen2").save_gguf(tmp_path / "a.gguf"))


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"kasa_config": {"beta": 1}},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 1]]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "lora_ga"},
        {"lora_alpha": "8"},
    ],
    ids=str,
)
def test_a_variant_that_cannot_be_merged_is_refused_by_name(config, tmp_path):
    with pytest.raises(SimdrtError, match=next(iter(config))):
        load(
            TinyLlama().save_hugging_face(tmp_path), lora=Lora().save_peft(tmp_path / "a", **config)
        )


def test_a_model_and_an_adapter_in_each_others_places(tmp_path):
    lora = Lora()
    models = lora.base.save_hugging_face(tmp_path / "m"), lora.base.save_gguf(tmp_path / "m.gguf")
    for model in models:
        with pytest.raises(SimdrtError, match="not a LoRA adapter"):
            load(model, lora=model)
    for adapter in lora.save_peft(tmp_path / "a"), lora.save_gguf(tmp_path / "a.gguf"):
        with pytest.raises(SimdrtError, match="--lora"):
            load(adapter)


def test_the_ways_to_name_a_folder_that_holds_its_own_adapter(tmp_path, caplog):
    lora, tokens = Lora(), [1, 2, 3]
    folder = lora.save_peft(lora.base.save_hugging_face(tmp_path / "m", n_shards=2))
    faint = lora.save_peft(tmp_path / "a", lora_alpha=1e-9)
    for path, adapter, expected, notice in [
        (folder, None, lora.merged, "applying"),
        (folder, folder, lora.merged, ""),  # once, not twice
        (folder, faint, lora.base, "leaving out"),
        (min(folder.glob("model-*")), None, lora.base, "leaving out"),
    ]:
        caplog.clear()
        logits = load(path, lora=adapter).logits(tokens)
        np.testing.assert_allclose(logits, expected.logits(tokens), atol=1e-4)
        assert "".join(caplog.messages).partition(" the LoRA")[0] == notice
    quantize(folder, out := tmp_path / "m.gguf", format="f32", progress=False)
    np.testing.assert_allclose(load(out).logits(tokens), lora.merged.logits(tokens), atol=1e-4)


def test_a_folders_own_adapter_that_cannot_be_applied(tmp_path):
    Lora().save_peft(TinyLlama().save_hugging_face(tmp_path), use_dora=True)
    with pytest.raises(SimdrtError, match=r"use_dora.*without it, name .*model\.safetensors"):
        load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(SimdrtError, match="goes after --lora"):
        load(tmp_path)


def test_an_adapters_own_chat_template_gets_a_notice(tmp_path, caplog):
    base, adapter = TinyLlama().save_hugging_face(tmp_path / "m"), Lora().save_peft(tmp_path / "a")
    (template := adapter / "chat_template.jinja").write_text("{{ messages }}")
    load(base, lora=adapter)
    assert f"--chat-template {template}" in caplog.text
    caplog.clear()
    load(base, lora=adapter, chat_template=template)
    (base / template.name).write_text("{{ messages }}")
    load(base, lora=adapter)
    assert not caplog.text
