"""Encoders as other tools leave them: llama.cpp's, above all."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import simdrt
from simdrt.checkpoints.sources import open_model
from simdrt.tokenizer.vocabulary import SPACE_MARK, Kind
from tests.model.tiny_encoders import MARKERS, PIECES, results_of, save_encoder, words

TEXTS = ["", "Café, W200!", "\N{LLAMA} a", words(400)]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_gguf(folder, path, pooling, labels=None):
    checkpoint = open_model(folder, progress=False, encodes=True).checkpoint
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(3)
    writer.add_context_length(checkpoint.tensors["positions"].n_rows)
    writer.add_embedding_length(40)
    writer.add_feed_forward_length(50)
    writer.add_head_count(4)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    if pooling:
        writer.add_pooling_type(pooling)
    if labels:
        writer.add_classifier_output_labels(labels)
    writer.add_token_type_count(checkpoint.settings.get("token_type_count", 1))
    writer.add_tokenizer_model("bert")
    rest = [p[2:] if p.startswith("##") else SPACE_MARK + p for p in PIECES[len(MARKERS) :]]
    writer.add_token_list(MARKERS + rest)
    writer.add_token_types([int(Kind.CONTROL)] * len(MARKERS) + [int(Kind.NORMAL)] * len(rest))
    writer.add_bos_token_id(0)
    writer.add_sep_token_id(2)
    writer.add_unk_token_id(3)
    for weight in checkpoint.weights.values():  # a matrix of one row loses a dimension
        writer.add_tensor(weight.stored_name, np.atleast_1d(weight.stored.as_float32().squeeze()))
    finish(writer)
    return path


def test_bert_has_the_same_bits_as_from_its_folder(tmp_path):
    path = save_gguf(save_encoder(tmp_path), tmp_path / "m.gguf", gguf.PoolingType.MEAN)
    ours, expected = (simdrt.load_encoder(p, context=290, progress=False) for p in (path, tmp_path))
    assert np.array_equal(ours.embed(TEXTS), expected.embed(TEXTS))
    with pytest.raises(simdrt.SimdrtError, match="it is an encoder"):
        simdrt.load(path)
    with pytest.raises(simdrt.SimdrtError, match="no pooling"):
        simdrt.load_encoder(save_gguf(tmp_path, tmp_path / "bare.gguf", None))


def test_a_reranker_with_matrices_of_one_row(tmp_path):
    path = save_gguf(save_encoder(tmp_path, "xlm-roberta reranker"), tmp_path / "m.gguf", None)
    options = {"context": 290, "tokenizer": tmp_path, "progress": False}
    ours, expected = (simdrt.load_encoder(each, **options) for each in (path, tmp_path))
    assert np.array_equal(ours.rerank("a", TEXTS), expected.rerank("a", TEXTS))


def test_a_distilbert_classifier_is_known_by_its_lack_of_segments(tmp_path):
    folder = save_encoder(tmp_path, "distilbert classifier")

    def load(labels):
        path = save_gguf(folder, tmp_path / f"{len(labels)}.gguf", None, labels)
        return simdrt.load_encoder(path, context=290, progress=False)

    expected = simdrt.load_encoder(folder, progress=False)
    assert load(expected.labels).classify(TEXTS) == expected.classify(TEXTS)
    assert (unnamed := load([])).labels == ["LABEL_0", "LABEL_1", "LABEL_2"]
    assert np.array_equal(results_of(unnamed, TEXTS), results_of(expected, TEXTS))
    with pytest.raises(simdrt.SimdrtError, match="3 different texts"):
        load(["no", "yes"])


def test_an_unknown_token_that_only_its_type_names(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "v.gguf", "bert")
    writer.add_tokenizer_model("t5")
    writer.add_token_list(["<s>", "<pad>", "</s>", "<unk>", SPACE_MARK, "a"])
    writer.add_token_types([*map(int, [*[Kind.CONTROL] * 3, Kind.UNKNOWN, *[Kind.NORMAL] * 2])])
    finish(writer)
    assert simdrt.load_tokenizer(path).encode("a?") == [4, 5, 3]


def test_layer_norms_with_tensorflows_names(tmp_path):
    expected = simdrt.load_encoder(save_encoder(tmp_path), progress=False).embed(TEXTS)
    weights = load_file(path := tmp_path / "model.safetensors")
    for name in [name for name in weights if "LayerNorm" in name]:
        weights[name.replace("weight", "gamma").replace("bias", "beta")] = weights.pop(name)
    save_file(weights, path)
    assert np.array_equal(simdrt.load_encoder(tmp_path, progress=False).embed(TEXTS), expected)


def test_robertas_byte_level_vocabulary(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "v.gguf", "bert")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("roberta-bpe")
    writer.add_token_list(["<s>", "</s>", "1", "2", "12", "a", "a1"])
    writer.add_token_types([*map(int, [*[Kind.CONTROL] * 2, *[Kind.NORMAL] * 5])])
    writer.add_token_merges(["a 1", "1 2"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    finish(writer)
    tokenizer = simdrt.load_tokenizer(path)
    assert tokenizer.encode("a12") == [0, 5, 4]  # digits stay together, and apart from letters
    assert tokenizer.wrapping(2).around([[5], [6]])[0] == [0, 5, 1, 1, 6, 1]
