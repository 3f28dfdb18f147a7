"""Adapters that PEFT makes, against PEFT."""

import pytest

import simdrt
from simdrt.lab.quantization.quantize import quantize
from tests.families.configs import CONFIGS
from tests.families.random_models import random_tokens
from tests.slow.references import largest_error, random_model, save, torch

peft = pytest.importorskip("peft", reason="needs the `reference` extra")

EVERY = {"target_modules": "all-linear"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, EVERY) for name in ("granite 4", "gpt2", "gemma 4", "phi 3", "qwen3.5", "lfm2")),
        (
            "smollm3",
            EVERY
            | {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 1}},
        ),
        ("smollm3", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("gpt2", {"target_modules": ["c_attn", "attn.c_proj", "lm_head"]}),
        ("ministral", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("gemma 3", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("smollm3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (
            "smollm3",
            {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}
            | {"ensure_weight_tying": True},
        ),
        ("smollm3", {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"]}),
        ("granite", {"target_modules": ["q_proj"], "bias": "all", "layers_to_transform": [1]}),
        *(
            ("ministral", {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": start})
            for start in ("mica", "nora", "orthogonal")
        ),
    ],
    ids=str,
)
def test_on_a_folder_and_on_a_gguf_file(name, options, tmp_path):
    folder, adapter = save(base := random_model(CONFIGS[name]), tmp_path / "m"), tmp_path / "a"
    quantize(folder, tmp_path / "m.gguf", format="f32", progress=False)
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options))
    tokens = random_tokens(80)
    torch.manual_seed(0)
    for weight in theirs.parameters():
        if weight.requires_grad:
            weight.data = weight.data / 2 + torch.randn_like(weight) / 10
    theirs.eval().save_pretrained(adapter)
    assert largest_error(simdrt.load(folder), theirs, tokens) > 0.05
    for model in folder, tmp_path / "m.gguf":
        assert largest_error(simdrt.load(model, lora=adapter), theirs, tokens) < 2e-3
