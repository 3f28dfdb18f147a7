"""Runs single kernels, and gives each format's values as GGML's own package computes them."""

import gguf
import ml_dtypes
import numpy as np

from simdrt.formats import FORMATS
from simdrt.formats.matrix import Matrix
from simdrt.kernels.buffers import Activations, Span
from simdrt.kernels.packing import pack_rows
from simdrt.runtime import system
from simdrt.runtime.plan import Plan, Step
from simdrt.runtime.team import Team

RAGGED = [1, 15, 16, 17, 31, 33, 64, 172, 1376]


def run(launch, *steps):
    steps = [step if isinstance(step, Step) else Step("test", [step]) for step in steps]
    Team(launch.n_threads, launch.target).run(Plan(steps, launch.target))


def activations(values):
    out = Activations(*values.shape)
    out.array[:] = values
    return out


def all_rows(launch):
    return Span(start=0, stop=launch.max_rows)


def packed(values, format_name, target):
    format = FORMATS[format_name]
    matrix = Matrix.inside(
        system.allocate(format.matrix_bytes(*values.shape)), format, *values.shape
    )
    pack_rows(matrix, 0, values, target)
    return matrix


def rounded_weights(values, format_name):
    floats = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
    if format_name in floats:
        return values.astype(floats[format_name]).astype(np.float32)
    kind, padded = gguf.GGMLQuantizationType[format_name.upper()], _whole_blocks(values)
    return gguf.dequantize(gguf.quantize(padded, kind), kind)[:, : values.shape[1]]


def rounded_inputs(values, format_name):
    if not FORMATS[format_name].is_quantized:
        return values
    blocks = _whole_blocks(values).reshape(len(values), -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    levels = np.rint(blocks * (np.float32(127) / np.maximum(peak, np.float32(1e-30))))
    return (levels * (peak / np.float32(127))).reshape(len(values), -1)[:, : values.shape[1]]


def _whole_blocks(values):
    return np.pad(values, ((0, 0), (0, -values.shape[1] % 32)))
