"""Runs single kernels, and gives each format's values as GGML's own package computes them."""

import functools
import itertools
import os
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest

from simdrt.codegen.targets import host_targets
from simdrt.engine.kv_cache import KVCache, Layout
from simdrt.formats import FORMATS
from simdrt.formats.matrix import Matrix, fill_from_ggml, to_ggml
from simdrt.formats.rotation import SIGNS
from simdrt.graph.values import Cached, Config
from simdrt.kernels.buffers import Activations, Span
from simdrt.kernels.packing import pack_rows
from simdrt.runtime.plan import Plan, Step
from simdrt.runtime.team import Team
from simdrt.system.memory import allocate

GGML_FORMATS = [name for name, format in FORMATS.items() if format.ggml_type is not None]
STORABLE = [name for name in GGML_FORMATS if FORMATS[name].pack]  # that `quantize` can write
RAGGED = [1, 15, 16, 17, 31, 33, 64, 172, 1376]
SCALE_PLACES = dict.fromkeys(["q4_1", "q5_1", "q4_k", "q5_k"], slice(2))
SCALE_PLACES |= {"q2_k": slice(-2, None), "q3_k": slice(-1, None), "q6_k": slice(-1, None)}
SCALE_SIZES = {"q4_0": 0.3, "q4_1": 0.2, "q5_0": 0.2, "q5_1": 0.1, "q8_0": 0.02, "iq4_nl": 0.02}
SCALE_SIZES |= {"q2_k": 0.1, "q3_k": 0.04, "q4_k": 0.005, "q5_k": 0.003, "q6_k": 0.001}
SCALE_SIZES |= {"iq4_xs": 0.001, "mxfp4": 0.3, "nvfp4": 0.3, "tq2_0": 2, "iq3_s": 0.01}
SCALE_SIZES |= dict.fromkeys(["iq2_xxs", "iq2_xs", "iq2_s"], 0.03) | {"iq3_xxs": 0.01}
SCALE_PLACES |= {"tq2_0": slice(-1, None)}
# Each multiplies as another format does, and every kernel takes seconds to compile. So `make test`
# only unpacks these, and SIMDRT_EVERY_KERNEL=1 multiplies them too.
ONLY_UNPACKED = ["iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "tq2_0", "nvfp4"]


def run(launch, *steps):
    steps = [step if isinstance(step, Step) else Step("test", [step]) for step in steps]
    Team(launch.n_threads, launch.target).run(Plan(steps, launch.target))


def activations(values):
    out = Activations(*values.shape)
    out.array[:] = values
    return out


def one_cache(heads, rope, n_layers):
    """A cache for so many like layers, and its layout."""
    shape = {"n_heads": heads.n_heads, "n_kv_heads": heads.n_kv_heads, "head_dim": heads.head_dim}
    rest = dict.fromkeys(["dim", "hidden_dim", "n_layers", "vocab_size", "context_length"], 1)
    config = Config(**shape, **rest, sliding_window=heads.window)
    layers = [Cached(config, rope) for _ in range(n_layers)]
    layout = Layout(layers, heads.cache, heads.context_length)
    return KVCache(layout), layout


def all_rows(launch):
    return Span(start=0, stop=launch.max_rows)


def empty(format_name, shape):
    format = FORMATS[format_name]
    return Matrix.inside(allocate(format.matrix_bytes(*shape)), format, *shape)


def packed(values, format_name, target, importance=None):
    matrix = empty(format_name, values.shape)
    pack_rows(matrix, 0, values, target, importance)
    return matrix


def random_blocks(format_name, shape, rng, size=1.0):
    """Rows of GGML's bytes: random bits, but for scales that give weights of about `size`."""
    kind = gguf.GGMLQuantizationType[format_name.upper()]
    columns, n_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(shape[0], shape[1] // columns, n_bytes), dtype=np.uint8)
    largest = SCALE_SIZES[format_name] * size
    if format_name == "mxfp4":  # its first byte e is a scale of 2**(e - 128)
        blocks[..., 0] = 128 + round(np.log2(largest)) - rng.integers(4, size=blocks.shape[:2])
    elif format_name == "nvfp4":  # its first four are twice the scales, as E4M3 floats
        scales = rng.uniform(0.5, 2, (*blocks.shape[:2], 4)) * largest
        blocks[..., :4] = scales.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    else:
        scales = blocks.view(np.float16)[..., SCALE_PLACES.get(format_name, slice(1))]
        scales[:] = rng.uniform(-1, 1, scales.shape) * largest
    return blocks.reshape(shape[0], -1)


def dequantized(rows, format_name):
    return gguf.dequantize(
        np.ascontiguousarray(rows), gguf.GGMLQuantizationType[format_name.upper()]
    )


def random_matrix(format_name, shape, rng, target):
    """A packed matrix, and its values by the `gguf` package."""
    if FORMATS[format_name].pack:
        matrix = packed(rng.standard_normal(shape, np.float32), format_name, target)
        return matrix, values_of(matrix)
    matrix, rows = empty(format_name, shape), random_blocks(format_name, shape, rng)
    assert fill_from_ggml(matrix, 0, rows)
    return matrix, dequantized(rows, format_name)


def rotation():
    """Of 64 values in a row vector, from its definition."""
    signs = np.array([1 - 2 * (SIGNS >> bit & 1) for bit in range(64)])
    return signs[:, np.newaxis] * functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 6) / 8


def values_of(matrix):
    if matrix.format.is_by_row:
        blocks = to_ggml(matrix).reshape(matrix.n_rows, -1, 2 + 64)
        rotated = blocks[..., :2].copy().view(np.float16) * (blocks[..., 2:] - 128.0)
        return (rotated @ rotation().T).reshape(matrix.n_rows, -1)
    whole_blocks = replace(matrix, n_columns=matrix.n_blocks * matrix.format.columns)
    return dequantized(to_ggml(whole_blocks), matrix.format.name)[:, : matrix.n_columns]


def widths(format_name):
    format = FORMATS[format_name]
    return (
        RAGGED if format.pack and format.n_parts == 1 else [n * format.columns for n in (1, 2, 5)]
    )


def rounded_inputs(values, format_name):
    if not FORMATS[format_name].is_quantized:
        return values
    blocks = _whole_blocks(values).reshape(len(values), -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    if format_name in ("q4_0", "q4_k", "iq3_s", "tq2_0"):
        scale = 2 ** np.ceil(np.log2(np.maximum(peak, 1e-30) / np.float64(120)))
        rounded = (np.rint(blocks / scale) * scale).astype(np.float32)
        return rounded.reshape(len(values), -1)[:, : values.shape[1]]
    most = np.float32(95 if FORMATS[format_name].is_narrow else 127)
    levels = np.rint(blocks * (most / np.maximum(peak, np.float32(1e-30))))
    return (levels * (peak / most)).reshape(len(values), -1)[:, : values.shape[1]]


def _whole_blocks(values):
    return np.pad(values, ((0, 0), (0, -values.shape[1] % 32)))


def on_each_target(formats, multiplies=True):
    """On `portable`, `make test` takes one format for each kind of arithmetic."""
    best, *_, portable = host_targets() * 2
    quick = {(portable, name) for name in ("f16", "q4_0", "q8_0", "q8_r", "q2_k", "iq4_nl")}
    cases = []
    for target, name in itertools.product(host_targets(), formats):
        is_spared = name in ONLY_UNPACKED and (multiplies or target != best)
        if is_spared and not os.environ.get("SIMDRT_EVERY_KERNEL"):
            continue
        marks = () if target == best or (target, name) in quick else pytest.mark.other_target
        cases.append(pytest.param(name, target, id=f"{target.name}-{name}", marks=marks))
    return pytest.mark.parametrize(("format", "target"), cases)
