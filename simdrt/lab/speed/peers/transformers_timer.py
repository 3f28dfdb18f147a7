"""Times `transformers` for `worker.py`, in a Python that need not have simdrt."""

import functools
import time
from pathlib import Path
from typing import Any

import torch
import transformers

VERSION = f"{transformers.__version__}, torch {torch.__version__}"


def rates(
    path: Path,
    setting: str,
    vocab_size: int,
    depth: int,
    n_tokens: int,
    one_by_one: bool,
    n_runs: int,
) -> list[float]:
    dtype, attention = setting.split()
    model = _load(path, dtype)
    model.set_attn_implementation(attention)
    tokens = torch.randint(vocab_size, (1, depth + n_tokens))
    return [_rate(model, tokens, depth, one_by_one) for _ in range(n_runs)]


@functools.cache
def _load(path: Path, dtype: str) -> Any:
    folder, file = (path, {}) if path.is_dir() else (path.parent, {"gguf_file": path.name})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **file)
    return model.to(getattr(torch, dtype))


@torch.inference_mode()
def _rate(model: Any, tokens: Any, depth: int, one_by_one: bool) -> float:
    n_tokens = tokens.shape[1] - depth
    cache = transformers.DynamicCache(config=model.config)
    if depth:
        model(tokens[:, :depth], past_key_values=cache, logits_to_keep=1)
    start = time.perf_counter()
    for piece in tokens[:, depth:].split(1 if one_by_one else n_tokens, dim=1):
        model(piece, past_key_values=cache, logits_to_keep=1)
    return n_tokens / (time.perf_counter() - start)
