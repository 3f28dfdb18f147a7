"""Every family, format and encoder gives the bits that are stored in `digests.json`.

After a change that is meant to alter them: python -m tests.test_digests
"""

import hashlib
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import simdrt
from tests.builders import TinyLlama
from tests.families.configs import CONFIGS, in_whole_blocks
from tests.families.random_models import random_tokens, save_adapter, save_model
from tests.model.tiny_encoders import ENCODERS, results_of, save_encoder, words

STORED = Path(__file__).with_name("digests.json")
TOKENS = random_tokens(90)
MADE = "f16", "bf16", "q8_0", "q8_r", "q4_0", "q4_k"
READ = "q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4".split()  # noqa: SIM905
READ += ["iq2_xxs"]  # the other code books and NVFP4 unpack exactly, and add no arithmetic
STEMS = "token_embd attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()  # noqa: SIM905
SUPERBLOCKS = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 16}


def logits(path, **options):
    """From the plans for a prompt, for a few rows and for one."""
    session = simdrt.load(path, threads=2, progress=False, **options).session()
    return np.array([session.feed(piece) for piece in np.split(TOKENS, [80, 85, 86])])


def family(name, format, kv_cache, adapter, folder):
    config = CONFIGS[name] if format == "f32" else in_whole_blocks(CONFIGS[name])
    save_model(folder, config)
    lora = adapter and save_adapter(folder / "adapter", config, adapter == "DoRA")
    return logits(folder, quantize=format, kv_cache=kv_cache, lora=lora)


def made(format, folder):
    return logits(TinyLlama(**SUPERBLOCKS).save_hugging_face(folder), quantize=format, pure=True)


def read(format, folder):
    return logits(
        TinyLlama(**SUPERBLOCKS).save_gguf(folder / "m.gguf", dict.fromkeys(STEMS, format))
    )


def encoder(name, format, folder):
    sizes = None if format == "f32" else {"hidden_size": 128, "intermediate_size": 96}
    model = simdrt.load_encoder(save_encoder(folder, name, sizes), quantize=format, progress=False)
    texts = [words(length) for length in (1, 13, 100)]
    return results_of(model, texts)


FAMILIES = [
    *((name, "f32", "f32", None) for name in CONFIGS),
    *((name, "q4_0", "i16", None) for name in ("granite moe", "gpt2", "qwen3.5", "lfm3")),
    ("gpt2", "q8_0", "f16", None),
    ("gemma 4", "q4_0", "q8_0", None),
    ("qwen3 moe", "q4_0", "i16", "LoRA"),
    ("qwen2 with windows and yarn", "f32", "f32", "DoRA"),
]
CASES = {
    **{", ".join(filter(None, case)): partial(family, *case) for case in FAMILIES},
    **{f"quantised to {format}": partial(made, format) for format in MADE},
    **{f"read as {format}": partial(read, format) for format in READ},
    **{f"{name}, f32": partial(encoder, name, "f32") for name in ENCODERS},
    "bert, q8_0": partial(encoder, "bert", "q8_0"),
    "mpnet, q4_0": partial(encoder, "mpnet", "q4_0"),
}


def digest(name, folder):
    values = np.asarray(CASES[name](folder), np.float32)
    assert np.isfinite(values).all() and values.std() > 0
    return hashlib.sha256(values.tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_those_stored(name, tmp_path):
    assert digest(name, tmp_path) == json.loads(STORED.read_text())[name]


if __name__ == "__main__":
    digests = {}
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            digests[name] = digest(name, Path(folder))
    STORED.write_text(json.dumps(digests, indent=2) + "\n")
