"""Models that `transformers` builds and runs."""

import copy

import numpy as np
import pytest

from tests.builders import write_tokenizer_json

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


def logits_of(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def largest_error(ours, theirs, tokens):
    expected = logits_of(theirs, tokens)
    assert expected.std() > 0.3  # or a small error would prove nothing
    return float(np.abs(ours.logits(tokens) - expected).max())
