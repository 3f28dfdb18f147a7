"""`load_encoder` on tiny models: its answers, how it cuts texts, and what it refuses."""

import json
import logging
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

import simdrt
from simdrt.checkpoints.hugging_face import read_config
from simdrt.checkpoints.tensors import ExpectedTensors
from simdrt.cli.main import main
from simdrt.system import memory
from tests.builders import TinyLlama
from tests.families.configs import CONFIGS
from tests.families.random_models import save_model
from tests.model.tiny_encoders import (
    PIECES,
    bert_rows,
    save_encoder,
    words,
    write_json,
    write_modules,
)

TEXTS = ["", "Café, W200!", words(13), words(70), words(400)]
PROMPTS = {"query": "w200 w201: ", "passage": "w202 "}
POOLINGS = {
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.max(0),
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
}
POOLING, TEXT = "1_Pooling/config.json", "sentence_bert_config.json"
OWN, TOKENIZER = "config_sentence_transformers.json", "tokenizer_config.json"


def load(folder, **options):
    return simdrt.load_encoder(folder, progress=False, **options)


def update(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def means(folder, texts, start=0):
    return np.array([bert_rows(folder, text)[start:].mean(0) for text in texts])


def assert_close(ours, expected):
    assert ours.dtype == np.float32 and ours.shape == np.shape(expected)
    np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"), prompts=PROMPTS)


@pytest.fixture(scope="module")
def cross(tmp_path_factory):
    folder = save_encoder(tmp_path_factory.mktemp("cross"), "bert reranker")
    biases = {"pooler.dense.bias": np.linspace(-1, 1, 40), "classifier.bias": np.ones(1)}
    weights = load_file(path := folder / "model.safetensors") | biases
    save_file({name: each.astype(np.float32) for name, each in weights.items()}, path)
    return folder


@pytest.fixture(scope="module")
def encoder(bert):
    return load(bert)


@pytest.fixture(scope="module")
def reranker(cross):
    return load(cross)


@pytest.fixture
def folder(bert, tmp_path):
    """To change."""
    return shutil.copytree(bert, tmp_path / "copy")


@pytest.mark.parametrize("pooling", POOLINGS)
def test_each_pooling(pooling, tmp_path):
    save_encoder(tmp_path, pooling=pooling, normalizes=False)
    expected = np.array([POOLINGS[pooling](bert_rows(tmp_path, text)) for text in TEXTS])
    assert_close((encoder := load(tmp_path)).embed(TEXTS), expected)
    assert_close(encoder.embed(TEXTS, dimensions=7), expected[:, :7])


def test_older_files_have_a_flag_for_each_pooling(folder):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    write_json(folder / POOLING, flags)
    assert_close(load(folder).embed("a b"), unit(bert_rows(folder, "a b")[0]))


def test_shapes_and_dimensions(encoder, bert):
    expected = means(bert, TEXTS)
    assert (encoder.dim, encoder.context_length) == (40, 290)
    assert_close(encoder.embed(iter(TEXTS)), unit(expected))
    assert_close(encoder.embed(np.array(TEXTS), dimensions=9), unit(expected[:, :9]))
    assert_close(encoder.embed(TEXTS[1]), unit(expected[1]))
    assert_close(encoder.embed([]), np.empty((0, 40)))


def test_prompts(encoder, folder):
    prompted = [PROMPTS["query"] + text for text in TEXTS]
    assert_close(encoder.embed(TEXTS, prompt_name="query"), unit(means(folder, prompted)))
    assert np.array_equal(encoder.embed("a", prompt_name="document"), encoder.embed("w202 a"))
    update(folder / OWN, default_prompt_name="query")
    update(folder / POOLING, include_prompt=False)
    assert_close(load(folder).embed(TEXTS), unit(means(folder, prompted, start=4)))


def test_a_prompt_name_is_applied_or_refused(folder, tmp_path):
    update(folder / OWN, prompts={"query": "[MASK] ", "document": ""})
    assert_close(load(folder).embed(["a"], prompt_name="query"), unit(means(folder, ["[MASK] a"])))
    assert_close(load(folder).embed(["a"], prompt_name="document"), unit(means(folder, ["a"])))
    for prompts in {}, {"query": "", "document": ""}:  # the second is how the library saves none
        update(folder / OWN, prompts=prompts)
        with pytest.raises(ValueError, match="files have no prompts"):
            load(folder).embed("a", prompt_name="query")
    update(folder / OWN, prompts=prompts | {"web_search_query": "[MASK] "})
    with pytest.raises(ValueError, match="one of web_search_query, not 'query'"):
        load(folder).embed("a", prompt_name="query")
    own = shutil.copytree(folder, tmp_path / "models--sentence-transformers--a/snapshots/1")
    assert_close(load(own).embed(["a"], prompt_name="query"), unit(means(folder, ["a"])))


def test_truncate_dim(folder):
    update(folder / OWN, truncate_dim=9)
    encoder, expected = load(folder), means(folder, TEXTS)
    assert encoder.dim == 9 and encoder.embed([]).shape == (0, 9)
    assert_close(encoder.embed(TEXTS), unit(expected)[:, :9])
    assert_close(encoder.embed(TEXTS, dimensions=5), unit(expected[:, :5]))
    update(folder / OWN, truncate_dim=99)
    assert_close(load(folder).embed(TEXTS), unit(expected))


@pytest.mark.parametrize("lowercases", [False, True])
def test_a_marker_in_a_text_is_a_token(lowercases, folder):
    update(folder / TEXT, do_lower_case=lowercases)
    texts = ["A[SEP]b", "a [sep] b", "[MASK]", "A[SEP]b"]
    assert_close(load(folder).embed(texts), unit(means(folder, texts)))


def test_the_reranker(reranker, cross):
    for query in "w200", words(200):
        expected = [bert_rows(cross, query, text) for text in TEXTS]
        assert_close(reranker.rerank(query, TEXTS), expected)
    assert_close(reranker.rerank("a", []), [])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["bert", "bert reranker", "xlm-roberta reranker"])
def test_texts_are_cut_as_tokenizers_cuts_them(name, side, tmp_path):
    update(save_encoder(tmp_path, name) / TOKENIZER, truncation_side=side)
    rng, theirs = random.Random(0), Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for limit in 12, 13:
        loaded = load(tmp_path, context=limit)
        theirs.enable_truncation(limit, direction=side)
        for seed in range(200):
            parts = [words(rng.randrange(16), seed + n) for n in range(1 + loaded.is_reranker)]
            [[ours]] = loaded.passes(parts[-1:], query=parts[0] if loaded.is_reranker else None)
            expected = theirs.encode(*parts)
            assert (ours.ids, ours.segments) == (expected.ids, expected.type_ids), parts
            n_markers = sum(expected.special_tokens_mask)
            assert ours.is_cut == (len(" ".join(parts).split()) + n_markers > limit)


def test_a_tokenizer_that_gives_the_model_no_segments(cross, tmp_path):
    folder = shutil.copytree(cross, tmp_path / "copy")
    update(folder / TOKENIZER, model_input_names=["input_ids", "attention_mask"])
    [[pair]] = load(folder).passes(["b"], query="a")
    assert pair.segments == [0] * 5


def test_cut_texts_are_counted(bert, caplog):
    encoder = load(bert, context=10)
    with caplog.at_level(logging.WARNING):
        encoder.embed([words(8)])
        encoder.embed([words(8), words(9), words(50)])
    assert caplog.messages == ["texts cut to the limit of 10 tokens: 2 of 3"]
    encoder.embed(words(9))
    assert encoder.n_truncated == 3
    with pytest.raises(ValueError, match="no room"):
        load(bert, context=2)


@pytest.mark.parametrize("texts", [None, 3, b"a", {"a": 1}, [1, 2], ["a", None], [["a", "b"]]])
def test_texts_of_a_wrong_type(texts, encoder, reranker):
    for call in encoder.embed, lambda t: reranker.rerank("a", t), lambda t: reranker.rerank(t, []):
        with pytest.raises(TypeError, match="text"):
            call(texts)


def test_wrong_arguments(encoder, reranker):
    for options in {"dimensions": 0}, {"dimensions": 41}, {"prompt_name": "x"}, {"prompt_name": []}:
        with pytest.raises(ValueError, match=next(iter(options))):
            encoder.embed([], **options)
    with pytest.raises(TypeError, match="dimensions"):
        encoder.embed("a", dimensions=2.5)
    with pytest.raises(TypeError, match="list of texts"):
        reranker.rerank("a", "one document")
    with pytest.raises(ValueError, match="Unicode"):
        encoder.embed("\ud800")
    with pytest.raises(ValueError, match="rerank with a cross-encoder"):
        encoder.rerank("a", [])
    with pytest.raises(ValueError, match="rerank with it"):
        reranker.embed([])


@pytest.mark.parametrize("command", ["generate", "ask -i a", "quantize", "tune"])
def test_an_encoder_writes_no_text(command, bert, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), str(bert)]) == 1
    assert "`simdrt embed" in capsys.readouterr().err and not any(tmp_path.iterdir())
    with pytest.raises(simdrt.SimdrtError, match=r"simdrt\.load_encoder"):
        simdrt.load(bert)


def test_a_model_with_no_pooling(folder, tiny_path, tmp_path):
    decoder = TinyLlama().save_hugging_face(tmp_path / "llama")
    gguf = tmp_path / "m.gguf"
    assert main(["quantize", str(decoder), str(gguf), "-q", "f32"]) == 0
    for path in tiny_path, decoder, gguf:
        with pytest.raises(simdrt.SimdrtError, match=r"no pooling.*`simdrt generate`.*MiniLM"):
            load(path)
    (folder / "modules.json").unlink()
    update(folder / "config.json", architectures=["BertForTokenClassification"])
    with pytest.raises(simdrt.SimdrtError, match=r"no pooling[^`]*MiniLM"):
        load(folder)


def test_an_encoder_that_was_not_trained_to_embed_gives_the_mean(folder, caplog):
    (folder / "modules.json").unlink()
    assert_close(load(folder).embed(TEXTS), means(folder, TEXTS))
    assert "copy has no modules.json" in caplog.text


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (POOLING, {"pooling_mode": "weightedmean"}, "weightedmean"),
        (POOLING, {"pooling_mode": ["mean", "max"]}, r"mean \+ max"),
        (POOLING, {"pooling_mode": None, "pooling_mode_mean_sqrt_len_tokens": True}, "sqrt_len"),
        (POOLING, {"include_prompt": "no"}, "include_prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "ReLU"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"out_features": 9}, "shape"),
        (TEXT, {"query_length": 32}, "query_length"),
        (TEXT, {"max_seq_length": -1}, "max_seq_length"),
        (TEXT, {"modality_config": {"message": {}}}, "chat template"),
        (TEXT, {"tokenizer_args": {"do_lower_case": False}}, "tokenizer_args"),
        (TEXT, {"config_kwargs": {"num_hidden_layers": 1}}, "config_kwargs"),
        (TEXT, {"model_args": {"is_decoder": True}}, "model_args"),
        (TEXT, {"transformer_task": "fill-mask"}, "transformer_task"),
        (OWN, {"truncate_dim": -8}, "truncate_dim"),
        (OWN, {"prompts": {"query": 1}}, "prompts"),
        (OWN, {"default_prompt_name": "other"}, "default_prompt_name"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_unsupported_settings_are_refused(file, changes, named, tmp_path):
    update(save_encoder(tmp_path, dense=[24]) / file, **changes)
    with pytest.raises(simdrt.SimdrtError, match=named):
        load(tmp_path)


def test_other_modules_are_refused(folder):
    modules = json.loads((folder / "modules.json").read_text())
    for last in {"type": "their.Module", "path": ""}, modules[1] | {"path": "../other"}, None:
        write_json(folder / "modules.json", [*modules[:2], last])
        with pytest.raises(simdrt.SimdrtError, match=r"modules\.json"):
            load(folder)


@pytest.mark.parametrize("file", [TEXT, "sentence_xlm-roberta_config.json"])
def test_the_limit_is_read_under_its_older_names(file, folder):
    write_json(folder / file, {"max_seq_length": 20, "model_args": {"trust_remote_code": True}})
    assert load(folder).context_length == 20


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_vocab_txt(ending, encoding, encoder, folder):
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes((ending.join(PIECES) + ending).encode(encoding))
    assert np.array_equal(load(folder).embed(TEXTS), encoder.embed(TEXTS))
    update(folder / TOKENIZER, do_lower_case=False)
    assert load(folder).tokenizer.encode("A", bos=False) == [PIECES.index("[UNK]")]
    update(folder / TEXT, do_lower_case=True)
    assert np.array_equal(load(folder).embed("A"), encoder.embed("a"))


def test_threads_share_an_encoder(bert):
    encoder, batches = load(bert), [TEXTS[n % 5 :] for n in range(40)]
    expected = encoder.embed(TEXTS)
    with ThreadPoolExecutor(4) as pool:
        for vectors in pool.map(encoder.embed, batches):
            assert np.array_equal(vectors, expected[-len(vectors) :])
    assert encoder.n_truncated == 41


def test_info_describes_an_encoder(bert, capsys):
    assert main(["info", str(bert), "--json", "--plan"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["pooling"], facts["config"]["context_length"]) == ("mean", 290)


def test_a_text_too_long_for_the_memory_is_refused(bert, monkeypatch):
    encoder = load(bert)
    monkeypatch.setattr(memory, "NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(memory, "available_memory", lambda: 50_000)
    with pytest.raises(simdrt.SimdrtError, match="a pass of 202 tokens needs"):
        encoder.embed(words(200))
    assert_close(encoder.embed(["w200"]), unit(means(bert, ["w200"])))


def test_a_longrope_embedder_keeps_its_short_factors(tmp_path):
    write_modules(save_model(tmp_path, CONFIGS["phi 4 mini"]), 96)
    assert load(tmp_path).context_length == 400


def test_rope_scaling_stretches_no_table_of_positions(bert):
    description = read_config(bert, encodes=True)
    yarn = description.settings | {"rope.scaling.type": "yarn", "rope.scaling.factor": 64.0}
    checkpoint = description._replace(settings=yarn).checkpoint(ExpectedTensors())
    assert checkpoint.longest_context == 300
