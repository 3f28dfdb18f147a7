"""Writes Q4_0 files of random weights in the shapes that `peers.py` and `heads.py` time."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from common import write_tokenizer
from safetensors.numpy import save_file

from simdrt.checkpoints.hugging_face import describe
from simdrt.checkpoints.tensors import ExpectedTensors
from simdrt.quantization.quantize import quantize

CONFIGS = {
    "Gemma-3-1B-shape": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
    },
    "Qwen3.5-0.8B-shape": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "rope_theta": 1e7,
        "mtp_num_hidden_layers": 1,
    },
    "Granite-4.0-H-1B-shape": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "shared_intermediate_size": 4096,
        "num_local_experts": 0,
        "num_hidden_layers": 40,
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
}


def shapes_of(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    describe(config).checkpoint(expected := ExpectedTensors())
    shapes = {f"model.{name}": shape for name, shape in expected.shapes.items()}
    if "mtp_num_hidden_layers" not in config:
        return shapes
    last, dim = f"model.layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
    head = {name.replace(last, "mtp.layers.0."): each for name, each in shapes.items()}
    norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    head |= {"mtp.fc.weight": (dim, 2 * dim)} | {f"mtp.{name}.weight": (dim,) for name in norms}
    return shapes | head


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, metavar="FILES")
    parser.add_argument("--only", choices=CONFIGS, help="one shape, and not all")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    for name in [args.only] if args.only else CONFIGS:
        out, config = args.files, CONFIGS[name]
        weights = {
            tensor: (rng.standard_normal(shape, np.float32) * 0.02).astype(np.float16)
            for tensor, shape in shapes_of(config).items()
        }
        with tempfile.TemporaryDirectory() as folder:
            save_file(weights, Path(folder, "model.safetensors"))
            Path(folder, "config.json").write_text(json.dumps(config))
            tokenizer = write_tokenizer(Path(folder), config["vocab_size"])
            quantize(
                folder, out / f"{name}-Q4_0.gguf", format="q4_0", pure=True, tokenizer=tokenizer
            )


if __name__ == "__main__":
    main()
