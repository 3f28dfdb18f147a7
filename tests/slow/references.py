"""Models that `transformers` builds and runs."""

import copy
import json

import numpy as np
import pytest

from tests.builders import write_tokenizer_json
from tests.families.configs import CONFIGS, in_whole_blocks

torch = pytest.importorskip("torch", reason="needs the `reference` extra")
transformers = pytest.importorskip("transformers", reason="needs the `reference` extra")


def scramble(model):
    """Every weight counts: no norm stays at 1, and no bias at 0."""
    generator = torch.Generator().manual_seed(0)
    scalars = [(n, b) for n, b in model.named_buffers() if n.endswith(("_scalar", "_bias"))]
    for name, weight in [*model.named_parameters(), *scalars]:
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.data = noise / weight.shape[-1] ** 0.5
        else:
            weight.data = noise * 0.3 + (0 if name.endswith("A_log") else weight.data)
        if "gemma4" in model.config.model_type and name.endswith("q_norm.weight"):
            weight.data *= 0.2  # it leaves scaling the scores to this gain
    return model.eval()


def random_model(config):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # for ragged widths
    return scramble(transformers.AutoModelForCausalLM.from_config(config, **options))


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    write_tokenizer_json(folder / "tokenizer.json", model.config.get_text_config().vocab_size)
    return folder


def with_mxfp4_experts(folder):
    """Saves a gpt-oss as it is published, and gives what `transformers` unpacks that to."""
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = random_model(in_whole_blocks(CONFIGS["gpt-oss"]) | {"swiglu_limit": 7.0})
    config = json.loads((save(model, folder) / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    stored, options = {}, {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    for name, weight in model.named_parameters():
        if not name.endswith("_proj"):
            stored[name] = weight.data
            continue
        shape = weight.shape[0], weight.shape[2], weight.shape[1] // 32
        stored[f"{name}_blocks"] = blocks = torch.randint(256, (*shape, 16), **options)
        stored[f"{name}_scales"] = scales = torch.randint(121, 124, shape, **options)
        weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return model


def logits_of(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def largest_error(ours, theirs, tokens):
    expected = logits_of(theirs, tokens)
    assert expected.std() > 0.3  # or a small error would prove nothing
    return float(np.abs(ours.logits(tokens) - expected).max())
