"""The formats' own libraries read the tensors that `tests/checkpoints/test_quantized.py` loads."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.quantized_folders import BF16, F8, SCHEMES

torch = pytest.importorskip("torch")

SHAPE = 64, 512


def written(scheme):
    """With scales widened, so that the libraries do not round their products."""

    def tensor(values):
        if values.dtype == F8:
            return torch.from_numpy(values.view(np.uint8).copy()).view(torch.float8_e4m3fn)
        is_half = values.dtype in (np.float16, BF16)
        return torch.from_numpy(values.astype(np.float32 if is_half else values.dtype, order="C"))

    parts, weights = SCHEMES[scheme][1](SHAPE, np.random.default_rng(0))
    return {name: tensor(values) for name, values in parts.items()}, weights


def module_of(package, file):
    """Without the package's `__init__`, which needs an old `transformers`."""
    if not (found := importlib.util.find_spec(package)):
        pytest.skip(f"needs {package}: pip install --no-deps")
    spec = importlib.util.spec_from_file_location(file, Path(found.origin).parent / file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


COMPRESSED = [name for name, (config, *_) in SCHEMES.items() if "config_groups" in config]


# Its releases no longer read activation order.
@pytest.mark.parametrize("scheme", [name for name in COMPRESSED if "actorder" not in name])
def test_compressed_tensors(scheme):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    (parts, weights), config = written(scheme), SCHEMES[scheme][0]
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    theirs = compressor.decompress(parts, QuantizationScheme(**config["config_groups"]["group_0"]))
    # It rounds the four-bit floats' products to bfloat16.
    assert torch.equal(theirs["weight"], torch.from_numpy(weights).to(theirs["weight"].dtype))


def test_awq():
    parts, weights = written("awq")
    dequantize = module_of("awq", "utils/packing_utils.py").dequantize_gemm
    assert np.array_equal(dequantize(**parts, bits=4, group_size=128).T, weights)


@pytest.mark.parametrize("scheme", ["gptq", "gptq, desc_act", "gptq, 8 bits"])
def test_gptq(scheme, monkeypatch):
    (parts, weights), config = written(scheme), SCHEMES[scheme][0]
    for name in "autogptq_cuda_256", "autogptq_cuda_64":
        monkeypatch.setitem(sys.modules, name, None)
    linear = module_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear
    layer = linear(config["bits"], config["group_size"], *SHAPE[::-1], True).float()
    layer.load_state_dict(parts)
    assert np.array_equal(layer(torch.eye(SHAPE[1])).T, weights)


def test_fp8_in_blocks():
    parts, weights = written("fp8 by block")
    scales = parts["weight_scale_inv"].repeat_interleave(128, 1)
    assert np.array_equal(parts["weight"].float() * scales, weights)
