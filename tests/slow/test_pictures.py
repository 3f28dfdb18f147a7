"""Pictures against `transformers`: its processors and its models, on random and real weights."""

import json

import numpy as np
import pytest
import torch
import transformers

import simdrt
from simdrt.hub.names import locate
from tests.pictures.builders import SEEING, ids_and_logits, noise, save_seeing, showing
from tests.slow.test_converter import CONVERT, LLAMA_CPP

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSORS = {"smolvlm": "Idefics3", "gemma 3": "Gemma3", "gemma 4": "Gemma4", "qwen3.5": "Qwen2VL"}
PICTURES = noise(90, 60), noise(37, 150, seed=1)
MESSAGES = showing("Here: ", PICTURES[0], " and ", PICTURES[1], "Which is wider? " * 5)


def their_logits(folder, name, ids):
    kind = transformers.AutoModelForImageTextToText
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    processor = getattr(transformers, f"{PROCESSORS[name[:7]]}ImageProcessorPil")(**SEEING[name][1])
    inputs = processor(
        [list(PICTURES)] if name == "smolvlm" else list(PICTURES), return_tensors="pt"
    )
    inputs = {k: v for k, v in inputs.items() if not k.startswith("num_")}
    ids = torch.tensor([ids])
    if name != "smolvlm":
        key = "token_type_ids" if name == "gemma 3" else "mm_token_type_ids"
        inputs[key] = (ids == model.config.image_token_id).long()
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].numpy()


@pytest.mark.parametrize("name", SEEING)
def test_random_weights(name, tmp_path):
    folder = save_seeing(tmp_path / "model", name)
    ids, ours = ids_and_logits(simdrt.load(folder, progress=False), MESSAGES)
    print(f"{name}: {(error := np.abs(ours - their_logits(folder, name, ids)).max()):.1e}")
    assert error < 1e-4


@pytest.mark.skipif(not LLAMA_CPP, reason="needs SIMDRT_LLAMA_CPP")
@pytest.mark.parametrize("name", SEEING)
def test_the_converters_files(name, tmp_path, python):
    folder = save_seeing(tmp_path / "model", name)
    config, processor = (
        json.loads((folder / f"{n}config.json").read_text()) for n in ("", "preprocessor_")
    )
    whole = transformers.AutoConfig.from_pretrained(folder).to_dict()
    kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[
        transformers.CONFIG_MAPPING[config["model_type"]]
    ]
    if name == "smolvlm":  # as the published file has it
        whole["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    (folder / "config.json").write_text(json.dumps(whole | {"architectures": [kind.__name__]}))
    plain = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(plain | processor))
    for file, flags in ("m", ["--no-mtp"] * (name == "qwen3.5")), ("mmproj-m", ["--mmproj"]):
        done = python(
            "-c",
            CONVERT,
            LLAMA_CPP,
            folder,
            "--outtype",
            "f32",
            "--outfile",
            tmp_path / f"{file}.gguf",
            *flags,
        )
        assert done.returncode == 0, done.stderr[-1000:]
    # GGUF has no place for their budgets, nor for Qwen's least, which these pictures are over.
    limit = {"gemma 4": 70, "qwen3.5": 140}.get(name)
    model = simdrt.load(tmp_path / "m.gguf", tokenizer=folder, image_tokens=limit, progress=False)
    messages = showing("Here: ", noise(900, 600), " and ", noise(370, 1500, 1), "Which is wider?")
    ids, ours = ids_and_logits(model, messages)
    expected = ids_and_logits(simdrt.load(folder, image_tokens=limit, progress=False), messages)
    print(f"{name}: {(error := np.abs(ours - expected[1]).max()):.1e}")
    assert ids == expected[0] and error < 1e-4


def test_smolvlm():
    """With a quarter of its usual tiles. `bench/pictures.py` tries those, on ten pictures."""
    ours = simdrt.load(SMOLVLM, quantize="f32", image_tokens=5 * 64, progress=False)
    picture, question = noise(900, 400), "What colours are there?"
    ids, logits = ids_and_logits(ours, messages := showing(picture, question))
    folder = locate(SMOLVLM, progress=False)
    processor = transformers.AutoProcessor.from_pretrained(folder, size={"longest_edge": 1024})
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == ids
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(**inputs).logits[0].log_softmax(-1)
    divergence = (expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))).sum(-1)
    assert divergence.max() < 1e-3
