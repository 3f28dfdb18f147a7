"""Encoders of random weights, as sentence-transformers saves them, and BERT in plain NumPy."""

import json
import math
import string

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from simdrt.checkpoints.hugging_face import read_config
from simdrt.checkpoints.tensors import ExpectedTensors
from tests.families.random_models import random_values

BASE = {
    "hidden_size": 40,
    "intermediate_size": 50,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": 301,
    "max_position_embeddings": 300,
}
DECODER = BASE | {"num_key_value_heads": 2, "head_dim": 24}
ONE_SCORE = {"id2label": {"0": "LABEL_0"}}
LABELS = {"id2label": {"0": "no", "1": "maybe", "2": "yes"}}
DISTILBERT = {
    "model_type": "distilbert",
    "vocab_size": 301,
    "max_position_embeddings": 300,
    "dim": 40,
    "hidden_dim": 50,
    "n_layers": 3,
    "n_heads": 4,
}
MODERNBERT = {
    **BASE,
    "model_type": "modernbert",
    "num_hidden_layers": 4,
    "local_attention": 70,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "cls_token_id": 0,
    "eos_token_id": 2,
    "sep_token_id": 2,
    "global_rope_theta": 80000.0,
    "local_rope_theta": 500.0,
}


def classifier(config, architecture):
    architectures = [f"{architecture}ForSequenceClassification"]
    return LABELS | config | {"architectures": architectures}, {"pooling": None}


# A config, and the options of `save_encoder`.
ENCODERS = {
    "bert": (BASE | {"model_type": "bert"}, {}),
    "bert by its first token": (BASE | {"model_type": "bert"}, {"pooling": "cls", "dense": [24]}),
    "xlm-roberta": (
        BASE | {"model_type": "xlm-roberta", "type_vocab_size": 1, "pad_token_id": 1},
        {"pooling": "max"},
    ),
    "mpnet": (BASE | {"model_type": "mpnet"}, {}),
    "qwen3 embedding": (DECODER | {"model_type": "qwen3"}, {"pooling": "lasttoken"}),
    "embedding gemma": (
        DECODER
        | {"model_type": "gemma3_text", "use_bidirectional_attention": True, "sliding_window": 70}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        {"dense": [64, 40]},
    ),
    "bert reranker": (
        BASE
        | {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
        | ONE_SCORE,
        {"pooling": None},
    ),
    "xlm-roberta reranker": (
        BASE
        | {"model_type": "xlm-roberta", "architectures": ["XLMRobertaForSequenceClassification"]}
        | {"type_vocab_size": 1, "pad_token_id": 1, **ONE_SCORE},
        {"pooling": None},
    ),
    "distilbert classifier": classifier(DISTILBERT, "DistilBert"),
    "modernbert": (MODERNBERT, {"pooling": "cls"}),
    "modernbert classifier": classifier(MODERNBERT | {"classifier_pooling": "mean"}, "ModernBert"),
    "qwen3 classifier": classifier(DECODER | {"model_type": "qwen3", "pad_token_id": 2}, "Qwen3"),
}
MARKERS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
LETTERS = [*string.ascii_lowercase, *string.digits]
PIECES = [*MARKERS, *LETTERS, *(f"##{letter}" for letter in LETTERS), *string.punctuation]
PIECES += [f"w{token}" for token in range(len(PIECES), BASE["vocab_size"])]


def words(count, seed=0):
    """A text of so many tokens."""
    return " ".join(np.random.default_rng([seed, count]).choice(PIECES[110:], count))


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_wordpiece(folder, has_segments=True):
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    second = "$B:1 [SEP]:1" if has_segments else "[SEP] $B [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", f"[CLS] $A [SEP] {second}", [("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_segments]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
    settings |= {"model_input_names": inputs, "model_max_length": 290}
    write_json(folder / "tokenizer_config.json", settings)


def write_modules(folder, width, pooling="mean", dense=(), normalizes=True, prompts=None):
    """With no pooling it is a cross-encoder, which needs none."""
    if pooling is None:
        return
    rng, kinds = np.random.default_rng(1), ["Transformer", "Pooling"]
    write_json(
        folder / "1_Pooling/config.json", {"embedding_dimension": width, "pooling_mode": pooling}
    )
    for n_out in dense:
        place, is_last = folder / f"{len(kinds)}_Dense", n_out == dense[-1]
        function = f"torch.nn.modules.{'activation.Tanh' if is_last else 'linear.Identity'}"
        sizes = {"in_features": width, "out_features": n_out}
        write_json(
            place / "config.json", sizes | {"bias": is_last, "activation_function": function}
        )
        shapes = {"linear.weight": (n_out, width)} | ({"linear.bias": (n_out,)} if is_last else {})
        weights = {name: random_values(name, shape, rng) for name, shape in shapes.items()}
        save_file(weights, place / "model.safetensors")
        kinds, width = [*kinds, "Dense"], n_out
    modules = [
        {"name": str(n), "path": f"{n}_{kind}" if n else ""}
        | {"idx": n, "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds + ["Normalize"] * normalizes)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts or {}})


def save_encoder(folder, name="bert", changes=None, **options):
    """`changes` are to the config, and `options` are `write_modules`'."""
    config, own_options = ENCODERS[name]
    write_json(folder / "config.json", config := config | (changes or {}))
    write_wordpiece(folder, has_segments=config["model_type"] == "bert")
    write_modules(folder, config.get("hidden_size"), **own_options | options)
    rng, expected = np.random.default_rng(0), ExpectedTensors()
    read_config(folder, encodes=True).checkpoint(expected)
    shapes = {n: shape for n, shape in expected.shapes.items() if not n.startswith("dense_")}
    weights = {name: random_values(name, shape, rng) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def results_of(encoder, texts):
    """As an array, whatever its task."""
    if encoder.task == "classify":
        return np.float32([[*map(row.get, encoder.labels)] for row in encoder.classify(texts)])
    return encoder.rerank("w200 w201", texts) if encoder.is_reranker else encoder.embed(texts)


def bert_rows(folder, text, second=None):
    """The last layer's rows, or a classifier's scores, in float64. `tokenizers` cuts the text."""
    weights = {n: w.astype(np.float64) for n, w in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(290)
    tokens = tokenizer.encode(text, second)

    def linear(x, stem):
        return x @ weights[f"{stem}.weight"].T + weights[f"{stem}.bias"]

    def norm(x, stem):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-12)
        return x * weights[f"{stem}.LayerNorm.weight"] + weights[f"{stem}.LayerNorm.bias"]

    places = {"word": tokens.ids, "token_type": tokens.type_ids, "position": range(len(tokens))}
    x = sum(weights[f"embeddings.{kind}_embeddings.weight"][at] for kind, at in places.items())
    x = norm(x, "embeddings")
    for layer in (f"encoder.layer.{n}" for n in range(config["num_hidden_layers"])):
        q, k, v = (
            np.stack(np.hsplit(linear(x, f"{layer}.attention.self.{name}"), 4))
            for name in ("query", "key", "value")
        )
        scores = np.exp(q @ k.swapaxes(1, 2) / q.shape[2] ** 0.5)
        mixed = np.hstack(scores / scores.sum(2, keepdims=True) @ v)
        x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
        up = linear(x, f"{layer}.intermediate.dense")
        up *= (1 + np.vectorize(math.erf)(up / 2**0.5)) / 2
        x = norm(x + linear(up, f"{layer}.output.dense"), f"{layer}.output")
    if "classifier.weight" not in weights:
        return x
    return linear(np.tanh(linear(x[0], "pooler.dense")), "classifier").squeeze()
