import json

import ml_dtypes
import numpy as np
import pytest

import simdrt
from simdrt.checkpoints.sources import open_model
from simdrt.codegen.targets import choose_target
from simdrt.engine import quantized_copy
from simdrt.errors import SimdrtError
from simdrt.files import HeaderOnly
from simdrt.formats.matrix import fill_from_ggml
from simdrt.kernels.embed import unpack_rows
from simdrt.model.loading import LoadOptions, resolve
from simdrt.model.preview import Memory
from simdrt.quantization.quantize import quantize
from tests.builders import TinyLlama
from tests.checkpoints.quantized_folders import F8, SCHEMES, mxfp4, quantize_folder, save
from tests.families.configs import CONFIGS, in_whole_blocks
from tests.families.random_models import random_tokens, random_weights, save_model
from tests.kernels.helpers import empty

DOWN = "model.layers.0.mlp.down_proj"


def folder_in(scheme, folder, **changes):
    tiny = TinyLlama(hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    quantize_folder(tiny.save_hugging_face(folder), scheme, tiny.weights, **changes)
    return tiny


def load(path, **options):
    return simdrt.load(path, progress=False, **options)


def assert_unpacks_to(expected, tensor):
    """By the format's definition, and by its kernel."""
    assert np.array_equal(tensor.as_float32(), expected)
    assert np.array_equal(tensor.as_float32(17, 40), expected[17:40])
    matrix = empty(tensor.format, expected.shape)
    assert fill_from_ggml(matrix, 0, tensor.read(0, len(expected)))
    order = slice(None) if tensor.order is None else tensor.order
    assert np.array_equal(
        unpack_rows(matrix, 0, len(expected), choose_target()), expected[:, order]
    )
    return matrix


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_keeps_its_weights_and_its_size(scheme, tmp_path):
    tiny = folder_in(scheme, tmp_path)
    tensor = open_model(tmp_path, False).checkpoint.weights["0.down"].stored
    assert tensor.format == SCHEMES[scheme][2]
    matrix = assert_unpacks_to(tiny.weights[f"{DOWN}.weight"], tensor)
    parts, _ = SCHEMES[scheme][1](tensor.shape, np.random.default_rng(0))
    assert matrix.panels.nbytes < 1.04 * sum(part.nbytes for part in parts.values())
    assert (
        open_model(HeaderOnly(tmp_path), False).checkpoint.tensors["0.down"].format == tensor.format
    )
    tokens = tiny.tokens(20)
    actual = load(tmp_path, quantize="f32").logits(tokens)
    np.testing.assert_allclose(actual, tiny.logits(tokens), atol=5e-5)


def test_no_memory_is_counted_for_a_draft_that_8_bit_floats_never_make(tmp_path, monkeypatch):
    monkeypatch.setattr(quantized_copy, "MIN_BYTES", 0)
    folder_in("fp8 by tensor", tmp_path)
    stored, widened = (resolve(LoadOptions(model=tmp_path, quantize=q)) for q in (None, "f32"))
    assert Memory.of(stored).draft_copy == 0 < Memory.of(widened).draft_copy


def test_a_folder_in_activation_order_runs_as_it_is_stored(tmp_path):
    tiny = folder_in("gptq, desc_act", tmp_path)
    model, tokens = load(tmp_path), tiny.tokens(30)
    logits = model.logits(tokens)
    assert np.sqrt(np.mean((logits - tiny.logits(tokens)) ** 2)) < 0.04  # from rounding inputs
    session = model.session()
    assert np.array_equal([session.feed([token]) for token in tokens], logits)
    operations = open_model(tmp_path, False).checkpoint.operations
    assert [getattr(each, "name", "") for each in operations].count("gather") == 4  # of 7 inputs
    with pytest.raises(SimdrtError, match="columns in another order"):
        quantize(tmp_path, tmp_path / "m.gguf", format="q8_0", progress=False)


def test_blocks_keep_their_format_when_columns_move(tmp_path):
    weights = folder_in("gptq, desc_act", tmp_path).weights[f"{DOWN}.weight"]
    stored = open_model(tmp_path, False).checkpoint.weights["0.down"].stored
    moved = stored.take_columns(order := np.random.default_rng(1).permutation(512))
    assert moved.is_in_blocks and np.array_equal(moved.as_float32(), weights[:, order])
    assert np.array_equal(moved.mapped(np.negative).as_float32(), -weights[:, order])
    with pytest.raises(SimdrtError, match="transposed"):
        stored.transposed()


def test_experts_are_stacked_in_blocks(tmp_path):
    config = CONFIGS["qwen3 moe"] | {"hidden_size": 256, "moe_intermediate_size": 128}
    config |= {"head_dim": 32, "num_attention_heads": 4, "num_experts": 4}
    weights, tokens = random_weights(config), random_tokens(20)
    folder = quantize_folder(save_model(tmp_path / "awq", config), "awq", weights)
    assert open_model(folder, False).checkpoint.tensors["0.up_exps"].format.startswith("int4")
    expected = load(save_model(tmp_path / "floats", config, weights)).logits(tokens)
    assert np.array_equal(load(folder, quantize="f32").logits(tokens), expected)
    with pytest.raises(SimdrtError, match="desc_act"):
        load(quantize_folder(folder, "gptq, desc_act", weights))


def test_stacks_of_experts_in_mxfp4(tmp_path):
    config, rng = in_whole_blocks(CONFIGS["gpt-oss"] | {"hidden_size": 0}), np.random.default_rng(0)
    weights, tokens, stored = random_weights(config), random_tokens(20), {}
    for name in [name for name in weights if name.endswith("_proj")]:
        parts, values = mxfp4(weights[name].swapaxes(1, 2).shape, rng)
        weights[name], scales = np.ascontiguousarray(values.swapaxes(1, 2)), parts["weight_scale"]
        stored[f"{name}_blocks"] = parts["weight_packed"].reshape(*scales.shape, 16)
        stored[f"{name}_scales"] = scales
    expected = load(save_model(tmp_path / "floats", config, weights)).logits(tokens)
    folder = save_model(
        tmp_path / "mxfp4", config | {"quantization_config": {"quant_method": "mxfp4"}}
    )
    plain = {name: values for name, values in weights.items() if not name.endswith("_proj")}
    save(folder / "model.safetensors", plain | stored)
    assert open_model(folder, False).checkpoint.tensors["0.up_exps"].format == "mxfp4"
    assert np.array_equal(load(folder, quantize="f32").logits(tokens), expected)


def test_nvfp4_in_gguf_is_multiplied_by_its_matrixs_scale(tmp_path):
    tiny = TinyLlama(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    scales = {"blk.0.ffn_down.scale": 0.375, "blk.0.ffn_down.input_scale": 9}
    path = tiny.save_gguf(
        tmp_path / "m.gguf",
        {"ffn_down": "nvfp4", "ffn_up": "nvfp4"},
        tensors={name: np.float32([value]) for name, value in scales.items()},
    )
    tensors = open_model(path, False).checkpoint.tensors
    assert_unpacks_to(tiny.weights[f"{DOWN}.weight"] * 0.375, tensors["0.down"])
    assert tensors["0.up"].format == "nvfp4"


MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {DOWN: {"quant_algo": "W4A16_NVFP4"}}}


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("modelopt", None),
        ("modelopt", MIXED | {"quant_method": "modelopt"}),
        ("fp8 by tensor", None),
        ("fp8 by tensor", {"quant_algo": "FP8"}),
    ],
)
def test_each_way_that_modelopt_describes_a_folder(scheme, settings, tmp_path):
    for_cache = {"model.layers.0.self_attn.kv_scale": np.ones((), np.float32)}
    tiny = folder_in(scheme, tmp_path, change=lambda tensors: tensors.update(for_cache))
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": settings}))
    tensor = open_model(tmp_path, False).checkpoint.weights["0.down"].stored
    assert np.array_equal(tensor.as_float32(), tiny.weights[f"{DOWN}.weight"])


def test_symmetric_zeros_show_which_of_gptqs_formats_a_folder_has(tmp_path):
    def centre(tensors):  # 8, less 1 in the first format
        tensors[f"{DOWN}.qzeros"] = np.full_like(tensors[f"{DOWN}.qzeros"], 0x77777777)

    def read(format):
        folder_in("gptq", tmp_path, change=centre, sym=True, checkpoint_format=format)
        return open_model(tmp_path, False).checkpoint.weights["0.down"].stored.as_float32()

    read("gptq")
    with pytest.raises(SimdrtError, match="checkpoint_format may be wrong"):
        read("gptq_v2")


def damaged(part, change):
    def apply(tensors):
        if (new := change(tensors.pop(f"{DOWN}.{part}"))) is not None:
            tensors[f"{DOWN}.{part}"] = new

    return {"change": apply}


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("gptq", {"bits": 3}, "quantization_config, bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ("gptq", {"group_size": "128"}, "group_size cannot be"),
        ("gptq", {"group_size": 64}, "does not account for"),
        ("gptq", damaged("g_idx", lambda x: x + 1), "g_idx names no group"),
        ("gptq", damaged("g_idx", lambda x: np.roll(x, 1).clip(x, 9)), "groups of 1 columns"),
        ("gptq", damaged("qzeros", lambda x: None), "has no qzeros"),
        ("gptq", damaged("qweight", lambda x: x[1:]), "not 512 columns"),
        ("gptq", damaged("scales", lambda x: x[:, 1:]), "scales has shape"),
        ("gptq", damaged("scales", lambda x: x * np.inf), "NaN or infinite"),
        ("gptq, 8 bits", damaged("qzeros", lambda x: x - 1), "has other zeros"),
        ("gptq, desc_act", damaged("g_idx", lambda x: None), "has no g_idx"),
        ("gptq v2, whole rows", {"quant_method": "fp8"}, "GPTQ's or AWQ's, but quant_method"),
        ("pack-quantized, zeros", damaged("weight_zero_point", lambda x: None), "no weight_zero"),
        ("modelopt", MIXED | {"quantized_layers": {DOWN: {"quant_algo": "W4A8_AWQ"}}}, "w4a8_awq"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("fp8 by tensor", {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ("fp8 by tensor", damaged("weight", lambda x: x.view(ml_dtypes.float8_e5m2)), "F8_E5M2"),
        ("fp8 by tensor", damaged("weight", lambda x: np.full(x.shape, np.nan, F8)), "NaN"),
        ("fp8 by tensor", damaged("weight_scale", lambda x: None), "is F8_E4M3"),
        ("pack-quantized", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("pack-quantized", {"transform_config": {"config_groups": {"u": 1}}}, "rotations"),
        ("pack-quantized", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("nvfp4", damaged("weight_global_scale", lambda x: x * 0), "NaN or infinite"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scheme, changes, message, tmp_path):
    folder_in(scheme, tmp_path, **changes)
    with pytest.raises(SimdrtError, match=message):
        load(tmp_path, quantize="f32")
