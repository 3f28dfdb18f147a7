"""What fusion makes of each kind of layer, and the commands that look inside a pass."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import simdrt
from simdrt import lab
from simdrt.checkpoints.sources import open_model
from simdrt.cli.main import main
from simdrt.families import ConfigJson
from simdrt.families.blocks.attention import Attention
from simdrt.families.blocks.family import MODEL_TYPES, Family
from simdrt.families.blocks.mlp import gated_mlp
from simdrt.lab.peers.numpy_model import NumpyModel
from simdrt.quantization.quantize import quantize
from tests.builders import TinyLlama
from tests.families.configs import CONFIGS, in_whole_blocks
from tests.families.random_models import random_tokens, save_model
from tests.model.tiny_encoders import ENCODERS

LAYERS = {
    "granite moe": "output + residual | norm + router | route "
    "| norm + gate_exps + up_exps + swiglu | down_exps | mix | residual",
    "gemma 3": "rope + attention | output | norm | residual | norm + gate + up + geglu | down "
    "| norm | residual",
    "gpt2": "norm + q + k + v | rope + attention | output + residual | norm + up + gelu",
    "qwen3.5": "norm + qkv + z + beta + alpha | convolution | silu | delta rule | swiglu",
    "granite 4 h": "norm + z + xbc + dt | convolution | silu | selective scan "
    "| norm + output + residual",
    "gpt-oss": "route | experts' biases | experts' biases "
    "| norm + gate_exps + up_exps + clamped_swiglu",
    "olmo 3": "q + k + v | norm | norm | rope + attention",
    "lfm3": "norm + q + k + v + head_gate | rope + attention | gather | glu",
    "gemma 4": "norm + q | attention | output",
}


@pytest.mark.parametrize("name", LAYERS)
def test_info_prints_the_steps_that_run(name, tmp_path, capsys):
    folder = str(save_model(tmp_path, CONFIGS[name]))
    assert main(["info", folder, "--plan", "--json"]) == 0
    printed = [step["step"] for step in json.loads(capsys.readouterr().out)["plan"]]
    assert printed == [step.name for step in simdrt.load(folder).engine.plans[1].steps]
    assert LAYERS[name] in " | ".join(printed)
    assert main(["info", folder, "--plan", "--no-fuse", "all"]) == 0
    unfused = re.findall(r"^ +\d+  ", capsys.readouterr().out, re.MULTILINE)
    assert len(unfused) > len(printed)


def test_layers_that_only_read_keys_skip_a_prompts_other_rows(tmp_path):
    engine = simdrt.load(save_model(tmp_path, CONFIGS["gemma 4"])).engine
    steps = [step for step in engine.plans[288].steps if step.name == "down"]
    is_short = [s.tasks[0].args.referents["spans"] is engine._many.hidden_rows for s in steps]
    assert is_short == [False] * 3 + [True] * 3


@pytest.mark.parametrize("name", ["granite moe", "gemma 4", "qwen3.5"])
def test_profiling_and_calibrating(name, tmp_path):
    folder = save_model(tmp_path, in_whole_blocks(CONFIGS[name]))
    profile = lab.profile(folder, prompt_tokens=20, max_tokens=2, progress=False)
    assert all(row.gbps > 0 for row in profile.rows)
    plain, calibrated = tmp_path / "plain.gguf", tmp_path / "calibrated.gguf"
    quantize(folder, plain, format="q4_0", progress=False)
    text = "The quick brown fox jumps over the lazy dog, and 5 wizards box. " * 3
    quantize(folder, calibrated, format="q4_0", calibration_text=text, progress=False)
    errors = [
        np.abs(simdrt.load(path).logits(text) - simdrt.load(folder).logits(text))
        for path in (calibrated, plain)
    ]
    # Random weights have few large inputs to favour, so it need only change them and do no harm.
    assert errors[1].mean() != errors[0].mean() < 1.15 * errors[1].mean()


@pytest.mark.parametrize("name", ["gpt2", "gemma 3 with yarn", "ministral 3", "phi 4 mini"])
def test_the_numpy_baseline_runs_the_same_pass(name, tmp_path):
    folder, tokens = save_model(tmp_path, CONFIGS[name]), random_tokens(150)
    baseline = NumpyModel(open_model(folder, False).checkpoint, 150)
    baseline.forward(tokens[:100], 0)
    expected = simdrt.load(folder).logits(tokens)[-1]
    np.testing.assert_allclose(baseline.forward(tokens[100:], 100), expected, atol=1e-3)


def test_the_numpy_baseline_refuses_what_it_lacks(tmp_path):
    with pytest.raises(simdrt.SimdrtError, match="no route step"):
        NumpyModel(open_model(save_model(tmp_path, CONFIGS["granite moe"]), False).checkpoint, 9)


def test_every_family_has_a_config_here():
    tested = {config["model_type"] for config in CONFIGS.values()} | {"llama", "qwen3"}
    tested |= {config["model_type"] for config, _ in ENCODERS.values()}
    tested |= {"qwen2_vl", "qwen3_vl_text"}  # other defaults alone: see tests/slow/test_settings.py
    tested |= {"gemma4_unified_text", "olmo2"}  # likewise, in tests/slow
    tested |= {"gemma4_assistant", "gemma4_unified_assistant"}  # in tests/slow/test_heads.py
    named = [family.model_types for family in MODEL_TYPES.built_in() if family.model_types]
    assert all(tested & {*model_types} for model_types in named)


def test_only_its_own_file_names_a_family():
    package = Path(simdrt.__file__).parent
    names = re.compile(
        r"gemma|granite|qwen|mistral|ministral|lfm|\bphi|smollm3|gpt-?2|nemotron|olmo", re.I
    )
    # The last is for old stamps' quirks.
    allowed = re.compile(r"families/(towers/)?\w+\.py|tokenizer|vocabulary|model_files")
    files = [path.relative_to(package).as_posix() for path in package.rglob("*.py")]
    assert not [
        file
        for file in files
        if not allowed.search(file) and names.search((package / file).read_text("utf-8"))
    ]


@pytest.mark.parametrize("head_projection", [True, False], ids=["in RoPE's order", "as stored"])
def test_a_norm_of_all_the_queries_follows_their_order(head_projection, tmp_path, no_plugins):
    """As OLMo 2 has one."""

    def forward(g):
        x = g.embed()
        for layer in g.layers():
            heads, normed = Attention(layer), layer.rms_norm(x, "attn_norm")
            q, k, v = heads.matrices()
            project = heads.project if head_projection else layer.project
            queries = layer.rms_norm(project(normed, q), "attn_q_norm")
            mixed = heads.attend(queries, heads.store(project(normed, k), layer.project(normed, v)))
            x = g.add(x, layer.linear(mixed, "attn_output", g.dim))
            x = g.add(x, gated_mlp(layer, layer.rms_norm(x, "ffn_norm")))
        return g.classify(g.rms_norm(x, "output_norm"))

    family = Family("llama", ("llama",), forward, settings=ConfigJson.rope_settings)
    simdrt.register(family)
    tiny, rng = TinyLlama(has_whole_q_norm=True), np.random.default_rng(0)
    for layer in range(2):
        gain = rng.uniform(0.5, 1.5, 64).astype(np.float32)
        tiny.weights[f"model.layers.{layer}.self_attn.q_norm.weight"] = gain
    found = simdrt.load(tiny.save_hugging_face(tmp_path)).logits(tokens := tiny.tokens(70))
    np.testing.assert_allclose(found, tiny.logits(tokens), atol=1e-4)
