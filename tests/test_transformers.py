"""Against Hugging Face's own implementation. Optional: install the `reference` extra."""

import numpy as np
import pytest

import simdrt
from tests.builders import TinyLlama
from tests.transformer.test_forward import TEXT, VARIANTS

torch = pytest.importorskip("torch", reason="optional: needs the `reference` extra")
transformers = pytest.importorskip("transformers", reason="optional: needs the `reference` extra")


def largest_error(folder, tokens):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([tokens])).logits[0].numpy()
    return np.abs(
        simdrt.load(folder, quantize="f32", progress=False).logits(tokens) - expected
    ).max()


def test_smollm2(smollm2_folder):
    tokens = transformers.AutoTokenizer.from_pretrained(smollm2_folder)(TEXT).input_ids[:200]
    error = largest_error(smollm2_folder, tokens)
    print(f"largest difference over {len(tokens)} positions: {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "ragged"])
def test_tiny_models(name, tmp_path):
    tiny = TinyLlama(**VARIANTS[name])
    assert largest_error(tiny.save_hugging_face(tmp_path), tiny.tokens(250)) < 1e-3
