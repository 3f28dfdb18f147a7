"""Times OpenVINO GenAI for `worker.py`, in a Python that need not have simdrt."""

import functools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

# Importing OpenVINO sends telemetry and writes to the user's home. This is the switch for that,
# and with the package hidden too, OpenVINO falls back on a stub that does nothing.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai  # noqa: E402

VERSION = openvino_genai.__version__


def rates(
    path: Path,
    setting: str,
    vocab_size: int,
    depth: int,
    n_tokens: int,
    one_by_one: bool,
    n_runs: int,
) -> list[float]:
    pipeline = _load(path, setting)

    def rate() -> float:
        # New tokens each time, or its prefix cache would skip the prompt.
        tokens = np.random.default_rng().integers(vocab_size, size=depth + n_tokens)
        if one_by_one:  # the first token comes of reading the context, and is not in this mean
            return 1000 / _generate(pipeline, tokens[: depth or 1], 1 + n_tokens).get_tpot().mean
        return 1000 * n_tokens / _read(pipeline, tokens, depth, is_paged="=PA" in setting)

    rate()  # the first run of each shape is much slower
    return [rate() for _ in range(n_runs)]


@functools.lru_cache(maxsize=1)  # each pipeline has a copy of the weights
def _load(path: Path, setting: str) -> Any:
    properties = dict(pair.split("=") for pair in setting.split()) | {
        "INFERENCE_NUM_THREADS": os.environ["OMP_NUM_THREADS"],
        "ENABLE_HYPER_THREADING": "YES",  # or it may stop at one thread a core
    }
    # It gets tokens, so it needs no tokenizer: its own is slow to build, and of few kinds.
    with tempfile.TemporaryDirectory() as nothing:
        tokenizer = openvino_genai.Tokenizer(nothing)
    try:
        return openvino_genai.LLMPipeline(path, tokenizer, "CPU", **properties)
    except Exception as error:
        reason = str(error).strip().rpartition("\n")[2]  # the lines before it name C++ files
        sys.exit(f"it cannot open {path.name}: {reason}")


def _read(pipeline: Any, tokens: np.ndarray, depth: int, is_paged: bool) -> float:
    """Milliseconds to read the tokens that follow the first `depth`."""
    if is_chat := depth and not is_paged:  # only there does a stateful pipeline remember
        pipeline.start_chat()
    if depth:
        _generate(pipeline, tokens[:depth], 1)
    # A chat reads its own reply as the next token. Pages find the context in the prefix cache.
    metrics = _generate(pipeline, tokens[depth + 1 :] if is_chat else tokens, 1)
    if is_chat:
        pipeline.finish_chat()
    return metrics.get_ttft().mean


def _generate(pipeline: Any, prompt: np.ndarray, n_tokens: int) -> Any:
    # With no tokenizer it must be told an end token, even one to ignore.
    config = openvino_genai.GenerationConfig(
        max_new_tokens=n_tokens, ignore_eos=True, eos_token_id=0
    )
    return pipeline.generate(openvino.Tensor(prompt[None]), config).perf_metrics
