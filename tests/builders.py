"""Tiny random models, written in each file type by code that shares nothing with the loaders."""

import json
import struct

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests import reference
from tests.kernels.helpers import dequantized, random_blocks

ATTENTION, MLP = ("q", "k", "v", "o"), ("gate", "down", "up")


class TinyLlama:
    """Keyword arguments change the Hugging Face config."""

    def __init__(self, seed=0, **changes):
        self.settings = s = {
            "model_type": "llama",
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "vocab_size": 300,
            "max_position_embeddings": 400,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000.0,
            "tie_word_embeddings": True,
        } | changes
        rng, self.weights = np.random.default_rng(seed), {}
        dim, hidden = s["hidden_size"], s["intermediate_size"]
        self.head_dim = s.get("head_dim", dim // s["num_attention_heads"])
        q_dim, kv_dim = (
            s[f"num_{kind}_heads"] * self.head_dim for kind in ("attention", "key_value")
        )

        def matrix(name, rows, columns, has_bias=False):
            self.weights[f"{name}.weight"] = (
                rng.standard_normal((rows, columns), np.float32) / columns**0.5
            )
            if has_bias:
                self.weights[f"{name}.bias"] = rng.standard_normal(rows, np.float32) / 2

        def norm(name, size=dim):
            self.weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, size).astype(np.float32)

        matrix("model.embed_tokens", s["vocab_size"], dim)
        for index in range(s["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            for name, shape in zip(
                ATTENTION, [(q_dim, dim), (kv_dim, dim), (kv_dim, dim), (dim, q_dim)], strict=True
            ):
                has_bias = s.get("attention_bias") or (s["model_type"] == "qwen2" and name != "o")
                matrix(f"{layer}.self_attn.{name}_proj", *shape, has_bias)
                if s["model_type"] == "qwen3" and name in "qk":
                    norm(f"{layer}.self_attn.{name}_norm", self.head_dim)
            for name, shape in zip(MLP, [(hidden, dim), (dim, hidden), (hidden, dim)], strict=True):
                matrix(f"{layer}.mlp.{name}_proj", *shape, s.get("mlp_bias"))
            norm(f"{layer}.input_layernorm")
            norm(f"{layer}.post_attention_layernorm")
        norm("model.norm")
        if not s["tie_word_embeddings"]:
            matrix("lm_head", s["vocab_size"], dim)

    def tokens(self, count):
        return (
            np.random.default_rng(count).integers(self.settings["vocab_size"], size=count).tolist()
        )

    def logits(self, tokens):
        return reference.logits(self.settings, self.weights, tokens)

    def save_hugging_face(self, folder, n_shards=1, settings=None):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(settings or self.settings))
        write_tokenizer_json(folder / "tokenizer.json", self.settings["vocab_size"])
        files = [f"model-{n + 1:05}-of-{n_shards:05}.safetensors" for n in range(n_shards)]
        files = files if n_shards > 1 else ["model.safetensors"]
        homes = {name: files[index % n_shards] for index, name in enumerate(self.weights)}
        for file in files:
            save_file({n: w for n, w in self.weights.items() if homes[n] == file}, folder / file)
        if n_shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
        return folder

    def save_llama2c(self, path, version=0, group_size=32):
        """Version 2 rounds this model's own weights too, so that it stays the reference."""
        s, is_tied = self.settings, self.settings["tie_word_embeddings"]

        def of_layers(*kinds):
            return [
                f"model.layers.{i}.{kind}" for kind in kinds for i in range(s["num_hidden_layers"])
            ]

        def stored(name):
            values = self.weights[f"{name}.weight"]
            order = np.arange(len(values))
            if name.endswith(("q_proj", "k_proj")):
                order = order.reshape(-1, 2, self.head_dim // 2).transpose(0, 2, 1).ravel()
            if version < 2 or values.ndim == 1:
                return values[order].tobytes()
            groups = values[order].reshape(-1, group_size)
            scales = np.abs(groups).max(1, keepdims=True) / 127
            levels = np.round(groups / scales).astype(np.int8)
            values[order] = (levels * scales).reshape(values.shape)
            return levels.tobytes() + scales.tobytes()

        attention = of_layers(*(f"self_attn.{name}_proj" for name in ATTENTION))
        mlp = of_layers(*(f"mlp.{name}_proj" for name in MLP))
        norms = of_layers("input_layernorm"), of_layers("post_attention_layernorm")
        keys = (
            "hidden_size",
            "intermediate_size",
            "num_hidden_layers",
            "num_attention_heads",
            "num_key_value_heads",
        )
        fields = [*(s[key] for key in keys), s["vocab_size"], s["max_position_embeddings"]]
        if version:
            header = struct.pack("<4s8i?i", b"24ka", version, *fields, is_tied, group_size).ljust(
                256, b"\0"
            )
            names = [*norms[0], *norms[1], "model.norm", "model.embed_tokens", *attention, *mlp]
            unused = b""
        else:
            fields[5] *= 1 if is_tied else -1
            header = struct.pack("<7i", *fields)
            names = ["model.embed_tokens", *norms[0], *attention, *norms[1], *mlp, "model.norm"]
            unused = bytes(4 * s["max_position_embeddings"] * self.head_dim)
        path.write_bytes(
            b"".join([header, *map(stored, names), unused, b"" if is_tied else stored("lm_head")])
        )
        write_tokenizer_bin(path.with_name("tokenizer.bin"), s["vocab_size"])
        return path

    def save_gguf(self, path, formats=None, settings=None, tensors=None, **split):
        """As llama.cpp's converter would. `formats` gives tensors random blocks, by their stems."""
        s, rng = self.settings, np.random.default_rng(0)
        architecture = s["model_type"].replace("mistral", "llama")
        writer = gguf.GGUFWriter(path, architecture, **split)
        writer.add_embedding_length(s["hidden_size"])
        writer.add_feed_forward_length(s["intermediate_size"])
        writer.add_block_count(s["num_hidden_layers"])
        writer.add_head_count(s["num_attention_heads"])
        writer.add_head_count_kv(s["num_key_value_heads"])
        writer.add_key_length(self.head_dim)
        writer.add_context_length(s["max_position_embeddings"])
        writer.add_layer_norm_rms_eps(s["rms_norm_eps"])
        writer.add_rope_freq_base(s["rope_theta"])
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        kinds = [2, 3, 3, *[6] * 256] + [1] * (s["vocab_size"] - len(pieces))
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces + [f"w{token}" for token in range(len(pieces), len(kinds))])
        writer.add_token_types(kinds)
        for key, value in (settings or {}).items():
            writer.kv_data[0].pop(key, None)
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

        arch = next(arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        names = gguf.get_tensor_name_map(arch, s["num_hidden_layers"])
        for name, values in self.weights.items():
            theirs, order = names.get_name(name, (".weight", ".bias")), np.arange(len(values))
            if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
                order = order.reshape(-1, 2, self.head_dim // 2).transpose(0, 2, 1).ravel()
            if format := (formats or {}).get(theirs.split(".")[-2]):
                rows = random_blocks(format, values.shape, rng, size=values.shape[1] ** -0.5)
                values[order] = dequantized(rows, format)
                writer.add_tensor(theirs, rows, raw_dtype=gguf.GGMLQuantizationType[format.upper()])
            else:
                writer.add_tensor(theirs, values[order])
        for name, values in (tensors or {}).items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def write_tokenizer_bin(path, vocab_size, stem="w"):
    pieces = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256)), " "]
    pieces += [f" {stem}{token}" for token in range(len(pieces), vocab_size)]
    entries = (
        struct.pack("<fI", -rank, len(piece)) + piece.encode() for rank, piece in enumerate(pieces)
    )
    path.write_bytes(struct.pack("<I", 16) + b"".join(entries))
    return path


def write_tokenizer_json(path, vocab_size):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = ["<pad>", "<bos>", "<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [
        f"\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}w{token}"
        for token in range(len(pieces), vocab_size)
    ]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(path))
    path.with_name("tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>"}))
