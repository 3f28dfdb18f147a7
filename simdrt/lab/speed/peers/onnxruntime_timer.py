"""Runs an encoder on ONNX Runtime for `worker.py`, in a Python that need not have simdrt."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import

import numpy as np
import onnxruntime
import tokenizers

VERSION = onnxruntime.__version__
ONNX_FLOAT = 1
# The inputs that a file may have, and what `tokenizers` calls them.
INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "MEAN": lambda rows: rows.mean(axis=0),
    "MAX": lambda rows: rows.max(axis=0),
    "CLS": lambda rows: rows[0],
    "LAST": lambda rows: rows[-1],
}


def encoder(
    path: Path, job: dict[str, Any], batch: str, optimizer: str, int8: str = ""
) -> Callable[[list[str]], np.ndarray]:
    if optimizer == "on":
        path = _optimized(path, Path(job["folder"]))
    session = _session(_quantized(path, Path(job["folder"]), int8) if int8 else path)
    names, output = [each.name for each in session.get_inputs()], session.get_outputs()[0].name
    recipe, size = job["recipe"], int(batch)
    tokenizer = _tokenizer(job["tokenizer"], job["limit"], recipe["keeps_end"])

    def spelled(text: str) -> str:
        return text.lower() if recipe["lowercases"] else text

    def run(encodings: list[Any]) -> np.ndarray:
        lengths = [len(each) for each in encodings]
        inputs = {name: np.zeros((len(lengths), max(lengths)), np.int64) for name in names}
        for name, padded in inputs.items():
            for row, each in zip(padded, encodings, strict=True):
                row[: len(each)] = getattr(each, INPUTS[name])
        (rows,) = session.run([output], inputs)
        if rows.ndim < 3:  # scores, or vectors that the file has pooled
            return rows
        pool = POOLINGS[job["pooling"]]
        return np.stack([pool(rows[i, job["n_unpooled"] : n]) for i, n in enumerate(lengths)])

    def encode(texts: list[str]) -> np.ndarray:
        prompt, query = job["prompt"], job["query"]
        encodings = tokenizer.encode_batch_fast(
            [(spelled(prompt + query), spelled(t)) if query else spelled(prompt + t) for t in texts]
        )
        order = np.argsort([-len(each) for each in encodings])  # so that a batch has little padding
        batches = (order[start : start + size] for start in range(0, len(texts), size))
        rows = np.concatenate([run([encodings[index] for index in each]) for each in batches])
        if recipe["normalizes"] and not query:
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return rows[np.argsort(order)]

    return encode


@functools.cache
def _tokenizer(file: str, limit: int, keeps_end: bool) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit, direction="left" if keeps_end else "right")
    return tokenizer


@functools.cache
def _optimized(path: Path, folder: Path) -> Path:
    """Fuses attention, GELU and the norms, of which a session finds only some."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(path), "bert").save_model_to_file(str(out := folder / "optimized.onnx"))
    return out


@functools.cache
def _quantized(path: Path, folder: Path, scales: str) -> Path:
    from onnxruntime.quantization import quantize_dynamic

    out = folder / f"{path.stem} {scales}.onnx"
    options = {"DefaultTensorType": ONNX_FLOAT}  # it cannot infer the types after fused operators
    quantize_dynamic(path, out, per_channel=scales == "per-channel", extra_options=options)
    return out


@functools.lru_cache(maxsize=1)  # each session has a copy of the weights
def _session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
