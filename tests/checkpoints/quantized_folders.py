"""Writes quantised folders from each format's description, with no code of the loader's.

A writer takes a shape, and gives a matrix's tensors by the ends of their names, and its weights.
`tests/slow/test_quantized_folders.py` has the formats' own libraries read the same tensors.
"""

import json
import struct
from functools import partial

import ml_dtypes
import numpy as np

F8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
NAMES = {F8: "F8_E4M3", BF16: "BF16", np.float16: "F16", np.float32: "F32", np.int32: "I32"}
NAMES |= {np.int8: "I8", np.uint8: "U8", np.int64: "I64", ml_dtypes.float8_e5m2: "F8_E5M2"}


def save(path, tensors):
    header, data = {}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": NAMES[values.dtype.type], "shape": values.shape}
        header[name]["data_offsets"], data = offsets, data + values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def packed(levels, bits, dtype=np.int32):
    """Along the last axis, lowest bits first."""
    count = np.dtype(dtype).itemsize * 8 // bits
    levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % count)])
    runs = levels.astype(np.int64).reshape(*levels.shape[:-1], -1, count)
    return (runs << bits * np.arange(count)).sum(-1).astype(dtype)


def grid_of(shape, tile, rng, size, dtype):
    """Scales, and how to spread the like of them over the matrix."""
    tile = [side or whole for side, whole in zip(tile, shape, strict=True)]
    at = np.ix_(*(np.arange(whole) // side for side, whole in zip(tile, shape, strict=True)))
    sizes = rng.uniform(0.5, 1.5, [index.max() + 1 for index in at]) * size / shape[1] ** 0.5
    return sizes.astype(dtype), at


def integers(shape, rng, bits, tile, is_symmetric, dtype=np.float16, is_shuffled=False):
    scales, (rows, groups) = grid_of(shape, tile, rng, 3 / 2**bits, dtype)
    if is_shuffled:  # alike for matrices of one width, as for those that share an input
        groups = np.random.default_rng(shape[1]).permutation(groups, axis=1)
    levels, middle = rng.integers(2**bits, size=shape), 2 ** (bits - 1)
    zeros = np.full(scales.shape, middle) + rng.integers(-3, 4, scales.shape) * (not is_symmetric)
    weights = scales[rows, groups].astype("f") * (levels - zeros[rows, groups]).astype("f")
    return levels, scales, zeros, groups[0].astype(np.int32), weights


def gptq(shape, rng, bits=4, group=128, sym=False, desc_act=False, lack=1):
    levels, scales, zeros, g_idx, weights = integers(
        shape, rng, bits, (1, group), sym, is_shuffled=desc_act
    )
    parts = {"qweight": packed(levels, bits).T, "qzeros": packed(zeros.T - lack, bits)}
    return parts | {"scales": scales.T, "g_idx": g_idx, "bias": np.zeros(shape[0], "e")}, weights


def awq(shape, rng):
    levels, scales, zeros, _, weights = integers(shape, rng, 4, (1, 128), False)
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    parts = {"qweight": packed(levels[order].T, 4), "qzeros": packed(zeros[order].T, 4)}
    return parts | {"scales": scales.T}, weights


def pack_quantized(shape, rng, bits, tile, sym, dtype, actorder=False):
    levels, scales, zeros, g_idx, weights = integers(shape, rng, bits, tile, sym, dtype, actorder)
    parts = {"weight_packed": packed(levels, bits), "weight_scale": scales}
    parts |= {} if sym else {"weight_zero_point": packed(zeros.T, bits).T}
    parts |= {"weight_g_idx": g_idx} if actorder else {}
    return parts | {"weight_shape": np.array(shape, np.int64)}, weights


def int_quantized(shape, rng, tile, sym):
    levels, scales, zeros, _, weights = integers(shape, rng, 8, tile, sym, BF16)
    parts = {"weight": (levels - 128).astype(np.int8), "weight_scale": scales}
    parts |= {} if sym else {"weight_zero_point": (zeros - 128).astype(np.int8)}
    return parts | {"input_scale": np.ones(1, BF16)}, weights


def fp8(shape, rng, tile, name="weight_scale", dtype=np.float32):
    values = (rng.integers(0x7F, size=shape) | rng.integers(2, size=shape) << 7).astype(np.uint8)
    scales, at = grid_of(shape, tile, rng, 0.01, dtype)
    weights = values.view(F8).astype("f") * scales[at].astype("f")
    return {"weight": values.view(F8), name: scales if any(tile) else scales.reshape(())}, weights


def float4(shape, rng):
    codes = rng.integers(16, size=shape).astype(np.uint8)
    return packed(codes, 4, np.uint8), codes.view(ml_dtypes.float4_e2m1fn).astype("f")


def nvfp4(shape, rng, is_modelopt=False):
    pairs, values = float4(shape, rng)
    scales, at = grid_of(shape, (1, 16), rng, 100, F8)
    whole = rng.uniform(250, 350, 1).astype("f")
    if is_modelopt:
        parts = {"weight": pairs, "weight_scale": scales, "weight_scale_2": (1 / whole).reshape(())}
        return parts, values * (scales[at].astype("f") * (1 / whole))
    parts = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": whole}
    return parts | {"input_global_scale": whole}, values * (scales[at].astype("f") / whole)


def mxfp4(shape, rng):
    pairs, values = float4(shape, rng)
    exponents = rng.integers(120, 123, (*shape[:-1], shape[-1] // 32))
    weights = np.ldexp(values, exponents.repeat(32, -1) - 127)
    return {"weight_packed": pairs, "weight_scale": exponents.astype(np.uint8)}, weights


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def in_groups(bits, size, **more):
    return compressed("pack-quantized", num_bits=bits, strategy="group", group_size=size, **more)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False}
FLOAT = {"type": "float", "num_bits": 8}
FLOAT4 = {"type": "float", "num_bits": 4}

# name -> quantization_config, its writer, and the format that it then runs in
SCHEMES = {
    "gptq": (GPTQ, gptq, "int4-128-f16-zeros"),
    "gptq, desc_act": (
        GPTQ | {"desc_act": True},
        partial(gptq, desc_act=True),
        "int4-128-f16-zeros",
    ),
    "gptq v2, whole rows": (
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(gptq, group=0, lack=0),
        "int4-128-f16-zeros",
    ),
    "gptq, 8 bits": (
        GPTQ | {"bits": 8, "group_size": 32, "sym": True},
        partial(gptq, bits=8, group=32, sym=True),
        "int8-32-f16",
    ),
    "awq": (GPTQ | {"quant_method": "awq", "version": "GEMM"}, awq, "int4-128-f16-zeros"),
    "fp8 by tensor": ({"quant_method": "fp8"}, partial(fp8, tile=(0, 0)), "fp8-128"),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(fp8, tile=(128, 128), name="weight_scale_inv", dtype=BF16),
        "fp8-128",
    ),
    "float-quantized": (
        compressed("float-quantized", strategy="channel", **FLOAT),
        partial(fp8, tile=(1, 0), dtype=BF16),
        "fp8-128",
    ),
    "pack-quantized": (
        in_groups(4, 32),
        partial(pack_quantized, bits=4, tile=(1, 32), sym=True, dtype=BF16),
        "int4-32-bf16",
    ),
    "pack-quantized, zeros": (
        in_groups(4, 128, symmetric=False),
        partial(pack_quantized, bits=4, tile=(1, 128), sym=False, dtype=np.float16),
        "int4-128-f16-zeros",
    ),
    "pack-quantized, actorder": (
        in_groups(8, 32),
        partial(pack_quantized, bits=8, tile=(1, 32), sym=True, dtype=np.float16, actorder=True),
        "int8-32-f16",
    ),
    "int-quantized, zeros": (
        compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
        partial(int_quantized, tile=(1, 0), sym=False),
        "int8-128-bf16-zeros",
    ),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", strategy="tensor_group", group_size=16, **FLOAT4),
        nvfp4,
        "nvfp4-256-over",
    ),
    "mxfp4": (
        compressed("mxfp4-pack-quantized", strategy="group", group_size=32, **FLOAT4),
        mxfp4,
        "mxfp4",
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        partial(nvfp4, is_modelopt=True),
        "nvfp4-256-times",
    ),
}


def quantize_folder(folder, scheme, weights, change=lambda tensors: None, **settings):
    """Replaces the layers' matrices, in the folder and in `weights`."""
    (config, write, _), rng, tensors = SCHEMES[scheme], np.random.default_rng(0), {}
    for name, values in weights.items():
        if name.endswith("_proj.weight"):
            parts, weights[name] = write(values.shape, rng)
            tensors |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
        else:
            tensors[name] = values
    change(tensors)
    save(folder / "model.safetensors", tensors)
    path = folder / "config.json"
    given = json.loads(path.read_text()) | {"quantization_config": config | settings}
    path.write_text(json.dumps(given))
    return folder
