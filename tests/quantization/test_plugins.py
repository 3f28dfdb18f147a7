"""A user's format or family goes through files as a built-in one does."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import simdrt
from simdrt.checkpoints.sources import open_model
from simdrt.families.llama import LLAMA
from simdrt.formats import FORMATS
from simdrt.quantization import calibration
from simdrt.quantization.quantize import quantize
from tests.builders import TinyLlama

pytestmark = pytest.mark.usefixtures("no_plugins")
PROMPT = [1, 5, 9]


def mine(ggml_type):
    """Q4_0 by another name, with a definition of its own."""

    def dequantize(records):
        rows = records.view(np.uint8).reshape(len(records), -1)
        return gguf.dequantize(rows, gguf.GGMLQuantizationType.Q4_0)

    format = replace(FORMATS["q4_0"], name="mine", ggml_type=ggml_type, dequantize=dequantize)
    simdrt.register(format)


def logits(path):
    return simdrt.load(path, progress=False).logits(PROMPT)


def test_a_format_with_no_type_is_refused_before_the_model_is_opened(tmp_path):
    mine(None)
    with pytest.raises(simdrt.SimdrtError, match="GGUF cannot hold the format mine"):
        quantize(tmp_path / "missing", tmp_path / "out.gguf", format="mine")


@pytest.mark.parametrize("claimed", ["IQ4_NL", "Q8_0"])  # with blocks as large as its own, and not
def test_a_format_that_claims_anothers_type_is_refused(claimed, tiny_path, tmp_path):
    kind = int(gguf.GGMLQuantizationType[claimed])
    mine(kind)
    with pytest.raises(simdrt.SimdrtError, match=f"mine has ggml_type {kind}, .* not {claimed}'s"):
        quantize(tiny_path, tmp_path / "out.gguf", format="mine")
    assert not list(tmp_path.iterdir())


def test_a_copy_of_a_format_is_calibrated_to_the_same_file(tiny_path, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "FEWEST_WINDOWS", 0)
    mine(2)
    files = []
    for format in "q4_0", "mine":
        out = tmp_path / "out.gguf"
        quantize(tiny_path, out, format=format, pure=True, calibrate=True, progress=False)
        files.append(out.read_bytes())
    assert files[0] == files[1]


def test_a_new_type_is_written_and_read_back(tiny_path, tmp_path):
    mine(200)
    quantize(tiny_path, out := tmp_path / "out.gguf", format="mine", pure=True, progress=False)
    quantize(tiny_path, usual := tmp_path / "q4_0.gguf", format="q4_0", pure=True, progress=False)
    ours, theirs = (open_model(path, False).checkpoint.tensors["1.down"] for path in (out, usual))
    assert ours.format == "mine" and np.array_equal(ours.read(0, 64), theirs.read(0, 64))
    mine(None)
    with pytest.raises(simdrt.SimdrtError, match=r"has type 200; simdrt reads F32, .*MXFP4"):
        open_model(out, False)


def test_a_family_is_found_by_both_of_its_names(tmp_path):
    simdrt.register(LLAMA._replace(architecture="mine", model_types=("my_type",)))
    folder = TinyLlama(model_type="my_type").save_hugging_face(tmp_path / "model")
    quantize(folder, out := tmp_path / "out.gguf", format="f32", progress=False)
    assert gguf.GGUFReader(out).fields["general.architecture"].contents() == "mine"
    assert np.array_equal(logits(out), logits(TinyLlama().save_hugging_face(tmp_path / "llama")))
