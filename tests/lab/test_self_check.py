import json

import gguf
import numpy as np
import pytest

import simdrt
from simdrt.cli.main import main
from simdrt.codegen import targets
from simdrt.kernels import rope
from simdrt.lab import self_check
from tests import reference


def as_hugging_face(path):
    """The file's weights, by the `gguf` package, with the reference's names and row order."""
    stems = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    stems |= {f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")}
    stems |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    stems |= {"token_embd": "embed_tokens", "output_norm": "norm"}
    weights = {}
    for tensor in gguf.GGUFReader(path).tensors:
        *layer, stem, _ = tensor.name.replace("blk", "layers").split(".")
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if stem in ("attn_q", "attn_k"):
            values = values.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(values.shape)
        weights[".".join(["model", *layer, stems[stem], "weight"])] = values
    return weights


def test_the_known_bits_are_a_right_answer(tmp_path):
    path = self_check.write_model(tmp_path / "m.gguf")
    settings = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4}
    settings |= {"num_hidden_layers": 2, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
    expected = reference.logits(settings, as_hugging_face(path), self_check.PROMPT)
    error = simdrt.load(path, progress=False).logits(self_check.PROMPT) - expected
    assert error.std() < 0.04 * expected.std()  # inputs are rounded to bytes


def test_the_check_passes(capsys):
    assert main(["info", "--check"]) == 0
    assert "check      passed: the known bits\n" in capsys.readouterr().out


@pytest.mark.other_target
@pytest.mark.skipif(not targets.is_x86(), reason="every Arm has FMA")
def test_a_cpu_without_fma_has_known_bits_of_its_own(monkeypatch, capsys):
    monkeypatch.setattr(targets, "host_features", frozenset)
    assert main(["info", "--check"]) == 0
    assert "passed: the known bits of a CPU with no FMA" in capsys.readouterr().out


def test_a_slightly_wrong_table_fails_the_check(monkeypatch, capsys):
    monkeypatch.setattr(rope.np, "cos", lambda x, cos=np.cos: cos(x) * 1.0001)
    assert main(["info", "--check", "--json"]) == 1
    out, errors = capsys.readouterr()
    assert json.loads(out)["check"]["prompt"] is False and "SIMDRT_TARGET=portable" in errors


def test_the_check_takes_no_model(tiny_path, capsys):
    assert main(["info", str(tiny_path), "--check"]) == 2
    assert "takes no model" in capsys.readouterr().err
