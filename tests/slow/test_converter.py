"""GGUF files from llama.cpp's own converter. SIMDRT_LLAMA_CPP is a folder with its source."""

import json
import os
from functools import partial

import pytest

import simdrt
from tests.families.configs import CONFIGS, VARIANTS
from tests.families.random_models import random_tokens
from tests.slow.references import largest_error, random_model, save, with_mxfp4_experts

LLAMA_CPP = os.environ.get("SIMDRT_LLAMA_CPP", "")
pytestmark = pytest.mark.skipif(not LLAMA_CPP, reason="needs SIMDRT_LLAMA_CPP")

# The converter knows only published tokenizers, so it is told to write none.
CONVERT = """
import runpy, sys
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import conversion.base
made = conversion.base.ModelBase.__init__
def without_vocabulary(self, *args, **options):
    made(self, *args, **options)
    self.set_vocab = lambda: None
conversion.base.ModelBase.__init__ = without_vocabulary
sys.argv[:2] = [sys.argv[1] + "/convert_hf_to_gguf.py"]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# Left out are the configs with a setting that the converter drops, or a family that it lacks.
NAMES = [
    *("granite", "granite 4", "granite moe", "smollm3", "gpt2", "gemma 3", "gemma 4"),
    *("gemma 4 with keys as values", "phi 3", "phi 4 mini", "qwen3 moe", "qwen3.5"),
    *("lfm2", "lfm3", "ministral 3"),
    *("granite 4 h", "granite 4 h, dense", "nemotron-h", "nemotron 3 nano", "qwen3.5 moe"),
    *("gemma 4 with experts", "lfm2 moe", "olmo 2", "olmo 3", "gpt-oss"),
]


@pytest.mark.parametrize("name", NAMES)
def test_its_files_give_the_same_logits(name, tmp_path, python):
    given = (CONFIGS | VARIANTS)[name]
    changes = {"conv_bias": False} if name == "lfm2" else {}  # the converter fails on one
    changes |= {"swiglu_limit": 7.0} if name == "gpt-oss" else {}  # and drops any other
    theirs, path = random_model(given | changes), tmp_path / "m.gguf"
    folder = save(theirs, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    if "granite" in name or "nemotron" in name:  # as the published files spell it
        config |= given
        if "nemotron" in name:  # read by `transformers`, a dense one would gain experts' settings
            for key in {"layers_block_type", "num_experts_per_tok", "n_routed_experts"} - {*given}:
                del config[key]
            del config["model_type"]
        (folder / "config.json").write_text(json.dumps(config))
    flags = "--outtype", "f32", "--outfile", path, *["--no-mtp"] * ("qwen3.5" in name)
    done = python("-c", CONVERT, LLAMA_CPP, folder, *flags)
    assert done.returncode == 0, done.stderr[-1000:]
    error = largest_error(simdrt.load(path, tokenizer=folder), theirs, random_tokens(330))
    print(f"{name}: {error:.1e}")
    assert error < 2e-3


def test_experts_in_mxfp4(tmp_path, python):
    theirs, path = with_mxfp4_experts(tmp_path / "model"), tmp_path / "m.gguf"
    done = python(
        "-c", CONVERT, LLAMA_CPP, tmp_path / "model", "--outtype", "f32", "--outfile", path
    )
    assert done.returncode == 0, done.stderr[-1000:]
    ours, tokens = partial(simdrt.load, tokenizer=tmp_path / "model"), random_tokens(100)
    assert largest_error(ours(path, quantize="f32"), theirs, tokens) < 1e-4
    errors = ours(path).logits(tokens) - ours(tmp_path / "model").logits(tokens)
    assert abs(errors).mean() < 0.01  # a file rounds its settings to float32
