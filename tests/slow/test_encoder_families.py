"""Each kind of encoder against `sentence-transformers`, from its folder and from GGUF."""

import copy
import json
import random
import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

import simdrt
from simdrt.checkpoints.encoders import DEFAULT_ENCODER
from simdrt.checkpoints.sources import open_model
from tests.model.tiny_encoders import (
    DISTILBERT,
    ENCODERS,
    ONE_SCORE,
    results_of,
    words,
    write_json,
    write_modules,
    write_wordpiece,
)
from tests.slow.references import scramble, torch, transformers
from tests.slow.test_converter import CONVERT, LLAMA_CPP
from tests.slow.test_encoders import MODERN, cosines, load, probabilities
from tests.slow.test_encoders import TEXTS as REAL_TEXTS
from tests.slow.tokenizer_cases import numbered, text, trained_bytes

st = pytest.importorskip("sentence_transformers", reason="needs the `reference` extra")

needs_converter = pytest.mark.skipif(not LLAMA_CPP, reason="needs SIMDRT_LLAMA_CPP")

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# The converter refuses a BERT with XLM-RoBERTa's vocabulary, unless it is told which that is.
AS_UNIGRAM = CONVERT.replace("lambda: None", "self._xlmroberta_set_vocab")
# Around Gemma's window, a page and the limit.
TEXTS = [words(length) for length in (0, 1, 7, 34, 35, 36, 63, 71, 150, 287, 288, 289, 400)]
QUERIES = "", words(5), words(144), words(350)
PROMPTS = {"query": "w200 w201: ", "document": "w202 "}


def built(folder, name, changes=None, **options):
    config, own_options = ENCODERS[name]
    kind = "AutoModelForSequenceClassification" if "architectures" in config else "AutoModel"
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config | (changes or {})))
    model = getattr(transformers, kind).from_config(config, dtype=torch.float32)
    scramble(model).save_pretrained(folder)
    write_wordpiece(folder, has_segments=config.model_type == "bert")
    update(folder / "tokenizer_config.json", sep_token="[SEP]")  # or it counts as a prompt's
    write_modules(folder, config.hidden_size, **own_options | options)
    return folder


def update(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def largest_error(ours, folder, texts=TEXTS, queries=QUERIES, **options):
    """Of the largest number expected. One text at a time, since padding moves the reference."""
    if (folder / "1_Pooling").exists():
        theirs = st.SentenceTransformer(str(folder), device="cpu")
        results = ours.embed(texts, **options)
        expected = theirs.encode(texts, batch_size=1, **options)
    elif ours.task == "classify":
        texts = [*texts, *((query, text) for query in queries for text in texts[1::4])]
        results, expected = results_of(ours, texts), probabilities(folder, texts, ours.labels)
    else:
        theirs = st.CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
        results = np.concatenate([ours.rerank(query, texts) for query in queries])
        expected = theirs.predict([(q, text) for q in queries for text in texts], batch_size=1)
    error = np.abs(results - expected).max() / np.abs(expected).max()
    assert np.ptp(expected, axis=0).max() > 0.02 * np.abs(expected).max()  # the texts matter
    print(f"{error:.1e}")
    return error


@pytest.mark.parametrize("name", ENCODERS)
def test_each_family(name, tmp_path):
    ours = simdrt.load_encoder(built(tmp_path, name, prompts=PROMPTS), progress=False)
    assert largest_error(ours, tmp_path) < 1e-4 and ours.n_truncated
    if not ours.labels:
        assert largest_error(ours, tmp_path, prompt_name="query") < 1e-4


BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
SILU = {"hidden_activation": "silu", "classifier_activation": "silu", "classifier_pooling": "cls"}
THREE = {"id2label": {"0": "c", "1": "a", "2": "b"}}
VARIANTS = {
    "bert": ("bert reranker", THREE | {"problem_type": "multi_label_classification"}),
    "xlm-roberta": ("xlm-roberta reranker", THREE | {"problem_type": "regression"}),
    "mpnet": ("xlm-roberta reranker", THREE | {"model_type": "mpnet"}),
    "gpt2": ("bert reranker", ONE_SCORE | {"model_type": "gpt2"}),
    "distilbert reranker": ("distilbert classifier", ONE_SCORE | {"activation": "gelu_new"}),
    "modernbert with biases": ("modernbert classifier", BIASES | {"local_attention": 9}),
    "modernbert reranker": ("modernbert classifier", ONE_SCORE | SILU),
    "modernbert by twos": ("modernbert", {"global_attn_every_n_layers": 2}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_heads_and_settings(variant, tmp_path):
    ours = simdrt.load_encoder(built(tmp_path, *VARIANTS[variant]), progress=False)
    assert largest_error(ours, tmp_path, TEXTS[::2], QUERIES[1:3]) < 1e-4


def test_a_distilbert_with_no_head(tmp_path):
    """Its tensors' names start as those of another family's whole model do."""
    folder = built(tmp_path, "modernbert")
    config = transformers.AutoConfig.for_model(**DISTILBERT)
    scramble(transformers.AutoModel.from_config(config)).save_pretrained(folder)
    assert largest_error(simdrt.load_encoder(folder, progress=False), folder) < 1e-4


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_pytorch_tanh", "gelu_python"])
def test_other_gelus_and_tensorflows_names(activation, tmp_path):
    folder = built(tmp_path, "bert", {"hidden_act": activation})
    weights = load_file(path := folder / "model.safetensors")
    for name in [name for name in weights if "LayerNorm" in name]:
        weights[name.replace("weight", "gamma").replace("bias", "beta")] = weights.pop(name)
    save_file(weights, path, {"format": "pt"})
    # The two GELUs are close, so the limit is a tenth of the others'.
    assert largest_error(simdrt.load_encoder(folder, progress=False), folder) < 1e-5


@pytest.mark.parametrize("pooling", ["mean", "cls", "max", "lasttoken"])
@pytest.mark.parametrize("name", ["bert", "qwen3 embedding"])
def test_a_prompt_that_is_not_pooled(name, pooling, tmp_path):
    built(tmp_path, name, pooling=pooling, prompts=PROMPTS, normalizes=False)
    update(tmp_path / "1_Pooling/config.json", include_prompt=False)
    ours = simdrt.load_encoder(tmp_path, progress=False)
    assert largest_error(ours, tmp_path, prompt_name="query") < 1e-4


@pytest.mark.parametrize("name", ["bert", "bert reranker"])
@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 20}),
        ("sentence_roberta_config.json", {"max_seq_length": 20}),
        ("tokenizer_config.json", {"do_lower_case": False, "tokenizer_class": "BertTokenizer"}),
        ("config_sentence_transformers.json", {"prompts": PROMPTS, "default_prompt_name": "query"}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"model_max_length": 1e30}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]}),
    ],
    ids=lambda each: " ".join(each) if isinstance(each, dict) else "",
)
def test_settings(name, file, changes, tmp_path):
    update(built(tmp_path, name) / file, **changes)
    ours = simdrt.load_encoder(tmp_path, progress=False)
    assert largest_error(ours, tmp_path, [*TEXTS[::3], "W200 ABC"]) < 1e-4


def test_truncate_dim_markers_and_a_text_that_is_mostly_cut(tmp_path):
    update(built(tmp_path, "bert") / "config_sentence_transformers.json", truncate_dim=9)
    update(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    ours = simdrt.load_encoder(tmp_path, progress=False)
    assert largest_error(ours, tmp_path, ["A[SEP]b [MASK]", "[sep]", words(9000)]) < 1e-4


@pytest.mark.parametrize("name", ["bert by its first token", "embedding gemma", "bert reranker"])
def test_as_the_library_saves_it(name, tmp_path):
    kind = st.CrossEncoder if "reranker" in name else st.SentenceTransformer
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "device": "cpu"}
    theirs = kind(str(built(tmp_path / "built", name)), **options)
    theirs.max_seq_length = 100
    theirs.save(str(folder := tmp_path / "saved"), create_model_card=False)
    ours = simdrt.load_encoder(folder, progress=False)
    assert largest_error(ours, folder) < 1e-4 and ours.context_length == 100


@pytest.fixture
def convert(python, tmp_path):
    def run(folder, *flags, patched=None):
        script = ["-c", patched, LLAMA_CPP] if patched else [f"{LLAMA_CPP}/convert_hf_to_gguf.py"]
        done = python(*script, folder, "--outtype", "f32", "--outfile", tmp_path / "m.gguf", *flags)
        assert done.returncode == 0, done.stderr[-1000:]
        return tmp_path / "m.gguf"

    return run


@needs_converter
@pytest.mark.parametrize(
    ("name", "format"), [(DEFAULT_ENCODER, "f32"), (DEFAULT_ENCODER, "q8_0"), (MULTILINGUAL, "f32")]
)
def test_published_models_in_gguf(name, format, convert, request):
    """GGUF has no place for the limit, nor for whether to normalise."""
    limit = load(request, name).context_length
    folder, patched = open_model(name, progress=False, encodes=True).path, None
    if name == MULTILINGUAL:
        patched = AS_UNIGRAM
        hf_hub_download(name, "sentencepiece.bpe.model", revision=folder.name)
    path = convert(folder, "--outtype", format, patched=patched)
    ours = simdrt.load_encoder(path, context=limit, progress=False).embed(REAL_TEXTS)
    expected = st.SentenceTransformer(name, device="cpu").encode(REAL_TEXTS)
    print(f"1 - {1 - (lowest := cosines(ours, expected).min()):.1e}")
    assert lowest > (0.99999 if format == "f32" else 0.998)


@needs_converter
def test_an_xlm_roberta_reranker_in_gguf(convert, tmp_path):
    folder = built(tmp_path / "model", "xlm-roberta reranker", {"vocab_size": 250002})
    for name in "tokenizer.json", "sentencepiece.bpe.model":
        shutil.copyfile(hf_hub_download(MULTILINGUAL, name), folder / name)
    settings = {"tokenizer_class": "XLMRobertaTokenizer", "model_max_length": 298}
    write_json(folder / "tokenizer_config.json", settings)
    ours = simdrt.load_encoder(convert(folder), progress=False)
    assert largest_error(ours, folder, REAL_TEXTS, REAL_TEXTS[4:7]) < 1e-4 and ours.n_truncated


@needs_converter
@pytest.mark.parametrize("name", ["xlm-roberta", "xlm-roberta reranker"])
def test_a_roberta_in_gguf(name, convert, tmp_path):
    """The converter knows RoBERTa's rule only by its published vocabulary, so it is told."""
    pieces, merges = trained_bytes()
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *pieces, "<mask>"]
    changes = {"model_type": "roberta", "vocab_size": len(pieces), "architectures": None}
    options = {} if "reranker" in name else {"pooling": "mean"}
    folder = built(tmp_path / "model", name, changes, **options)
    theirs = transformers.RobertaTokenizer(numbered(pieces), merges, model_max_length=298)
    theirs.save_pretrained(folder)
    patched = CONVERT.replace(
        "set_vocab = lambda: None", 'get_vocab_base_pre = lambda _: "roberta-bpe"'
    )
    ours = simdrt.load_encoder(convert(folder, patched=patched), progress=False)
    texts = [text(random.Random(seed), n_words=30).strip() for seed in range(20)]
    assert largest_error(ours, folder, texts, texts[:2]) < 1e-4


@needs_converter
@pytest.mark.parametrize("name", ["distilbert classifier", "modernbert", "modernbert classifier"])
def test_distilbert_and_modernbert_in_gguf(name, convert, tmp_path):
    path = convert(folder := built(tmp_path / "model", name), patched=CONVERT)
    ours = simdrt.load_encoder(path, tokenizer=folder, context=290, progress=False)
    assert largest_error(ours, folder) < 1e-4


@needs_converter
def test_a_published_modernbert_in_gguf(convert, request):
    theirs = load(request, MODERN)
    ours = simdrt.load_encoder(convert(theirs.spec.source.path), progress=False)
    texts = [*REAL_TEXTS[:-2], "def f():\n        return  1"]
    assert cosines(ours.embed(texts), theirs.embed(texts)).min() > 0.99999


@needs_converter
def test_a_bert_reranker_in_gguf_lacks_a_layer(convert, tmp_path):
    path = convert(built(tmp_path / "model", "bert reranker"), patched=CONVERT)
    with pytest.raises(simdrt.SimdrtError, match="name the Hugging Face model"):
        simdrt.load_encoder(path, progress=False)


@needs_converter
@pytest.mark.parametrize("name", ["qwen3 embedding", "embedding gemma"])
def test_decoders_in_gguf(name, convert, tmp_path):
    """The changes make them like the published ones, which is all that the converter keeps."""
    is_gemma = "gemma" in name
    changes = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 24}
    folder = built(tmp_path / "model", name, changes if is_gemma else {"tie_word_embeddings": True})
    if is_gemma:
        update(folder / "3_Dense/config.json", bias=False, activation_function="torch.nn.Identity")
        weights = load_file(path := folder / "3_Dense/model.safetensors")
        save_file({"linear.weight": weights["linear.weight"]}, path)
    else:
        update(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    path = convert(folder, "--sentence-transformers-dense-modules", patched=CONVERT)
    ours = simdrt.load_encoder(path, tokenizer=folder, context=290, progress=False)
    assert largest_error(ours, folder) < 1e-4
