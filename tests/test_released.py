"""Commit edf2eea made every file in `released/`. They must open, and give its bits, for good."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import simdrt
from simdrt.cli.main import main
from simdrt.codegen import targets
from simdrt.generation.loading import build, draw_up
from simdrt.system import cpus
from tests.builders import TinyLlama

RELEASED = Path(__file__).with_name("released")

# The cases

JOBS = {"folder": ["model"], "folder-q4_0": ["model", "-q", "q4_0"], "gguf": ["model.gguf"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_size": 72, "head_dim": 8},
    "mistral": {"model_type": "mistral", "sliding_window": 70},
    "qwen2": {"model_type": "qwen2", "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": False},
}
BLOCKS = "q4_1", "q5_0", "q5_1", "q5_k", "q6_k", "iq4_nl"
MODELS = [
    "model.gguf",
    *(f"{family} {format}" for family in FAMILIES for format in ("f32", "q4_0")),
    *(f"wide {format}" for format in ("f16", "bf16", "q8_0", "q4_k", *BLOCKS)),
]


def digest(name, folder, released):
    """Of the logits of a prompt, of a few rows and of one."""
    family, _, format = name.partition(" ")
    tiny = TinyLlama(**FAMILIES.get(family, {"hidden_size": 256, "intermediate_size": 256}))
    if format in BLOCKS:
        stems = "token_embd", "attn_q", "attn_v", "ffn_gate", "ffn_up", "ffn_down"
        path, format = tiny.save_gguf(folder / "m.gguf", dict.fromkeys(stems, format)), ""
    else:
        path = tiny.save_hugging_face(folder) if format else released / name
    blueprint = draw_up(path, quantize=format or None, progress=False).as_first_release()
    model, tokens = simdrt.Model(build(blueprint, None, (), progress=False)), [*range(150)]
    session = model.session()
    logits = [model.logits(tokens), *map(session.feed, np.split(tokens, [140, 149]))]
    return hashlib.sha256(np.vstack(logits).tobytes()).hexdigest()[:16]


# The tests


def test_a_program_prints_what_it_did(python, llama2c_data):
    done = python(RELEASED / "program.py", llama2c_data / "stories260K.bin")
    assert done.stdout == (RELEASED / "program.txt").read_text(), done.stderr


def test_what_tune_stored_still_applies(llama2c_data, monkeypatch):
    """On the machine that it was measured on."""
    monkeypatch.setenv("SIMDRT_TUNING_FILE", str(RELEASED / "tuning.json"))
    monkeypatch.setattr(cpus, "cpu_name", lambda _: "AMD EPYC (znver3)")
    monkeypatch.setattr(cpus, "cores", lambda: cpus.Cores(2, 2, 2, 2))
    monkeypatch.setattr(targets, "host_features", lambda: targets.X86_TARGETS[-1].features)
    tuning = draw_up(llama2c_data / "stories260K.bin").tuning
    assert (tuning.decode_threads, tuning.prefill_threads) == (2, 1)  # untuned, the second is 2


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_have_the_same_bits(name, tmp_path):
    assert (
        digest(name, tmp_path, RELEASED) == json.loads((RELEASED / "logits.json").read_text())[name]
    )


@pytest.mark.parametrize("name", JOBS)
def test_a_half_done_batch_job_resumes(name, tmp_path):
    (model, *flags), whole = JOBS[name], (RELEASED / f"{name}.jsonl").read_bytes()
    (output := tmp_path / "out.jsonl").write_bytes(whole[: len(whole) // 2])
    assert (
        main(["batch", str(RELEASED / model), str(RELEASED / "prompts.jsonl"), str(output), *flags])
        == 0
    )
    assert output.read_bytes() == whole and whole.count(b'"token_ids"') == 3


def with_an_adapter(folder):
    factors = {"A": np.ones((2, 32), np.float32), "B": np.ones((16, 2), np.float32)}
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    save_file({name.format(n): v for n, v in factors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')


def with_a_fetched_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")


def as_mistral_with_no_context(folder):
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "mistral"}
    del config["max_position_embeddings"]
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (with_an_adapter, "folder"),
        (with_a_fetched_template, "folder"),
        (as_mistral_with_no_context, "mistral"),
    ],
)
def test_a_job_resumes_on_a_folder_that_is_now_read_otherwise(change, name, tmp_path, capsys):
    change(folder := shutil.copytree(RELEASED / "model", tmp_path / "model"))
    lines = (RELEASED / f"{name}.jsonl").read_text().splitlines(keepends=True)
    (output := tmp_path / "out.jsonl").write_text(lines[0], newline="")
    assert main(["batch", str(folder), str(RELEASED / "prompts.jsonl"), str(output)]) == 0
    assert "an earlier release began" in capsys.readouterr().err
    assert output.read_text() == "".join(lines)


@pytest.mark.parametrize("name", JOBS)
def test_a_new_job_differs_in_its_stamp_by_the_models_checksum_alone(name, tmp_path):
    (model, *flags), output = JOBS[name], tmp_path / "out.jsonl"
    first_record = (RELEASED / f"{name}.jsonl").read_text().splitlines()[0]
    seed, checksum, *rest = json.loads(first_record)["job"].split(":")
    files = map(str, [RELEASED / model, RELEASED / "prompts.jsonl", output])
    assert main(["batch", *files, *flags, "-s", seed]) == 0
    assert ":".join(rest) in output.read_text() and checksum not in output.read_text()
