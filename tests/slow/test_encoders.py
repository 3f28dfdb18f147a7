"""Encoders against `sentence-transformers`: published ones, and others on random weights."""

import logging
from pydoc_data.topics import topics

import numpy as np
import pytest

import simdrt
from simdrt.model.encoder import DEFAULT_CLASSIFIER
from tests.conftest import missing
from tests.model.tiny_encoders import results_of
from tests.slow.references import transformers
from tests.test_docs import blocks

st = pytest.importorskip("sentence_transformers", reason="needs the `reference` extra")

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
MODERN = "ibm-granite/granite-embedding-small-english-r2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    *("", " ", "a", "  Spaces,\ttabs\nand lines.  ", "How do I stop a loop early?"),
    "Déjà vu: ÇA, c'est naïve. Ångström, Straße, İstanbul, cafe\N{COMBINING ACUTE ACCENT}",
    *(
        "東京は日本の首都です。",
        "机器学习是人工智能的一个分支。",
        "안녕하세요, 세계",
        "Привет, мир!",
    ),
    "\N{LLAMA} ﬁne ①②\x07\N{ZERO WIDTH SPACE}end " + "x" * 150,
    *topics["for"].split("\n\n")[:8],
    topics["class"],  # past every limit
    "长文本。" * 400,
]


def load(request, name, **options):
    try:
        return simdrt.load_encoder(name, progress=False, **options)
    except simdrt.SimdrtError as error:
        if "download" not in str(error):
            raise
        return missing(request, f"{name}: {error}")


def probabilities(model, texts, labels):
    """From `transformers`' pipeline."""
    pipeline = transformers.pipeline("text-classification", str(model), device="cpu")
    inputs = [t if isinstance(t, str) else {"text": t[0], "text_pair": t[1]} for t in texts]
    rows = pipeline(inputs, top_k=None, truncation=True)
    named = [{each["label"]: each["score"] for each in row} for row in rows]
    return np.array([[row[label] for label in labels] for row in named])


def cosines(a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_published_embedders(name, request, caplog):
    ours, theirs = load(request, name), st.SentenceTransformer(name, device="cpu")
    expected = theirs.encode(TEXTS, batch_size=1)
    with caplog.at_level(logging.WARNING):
        exact = ours.embed(TEXTS)
    rounded = load(request, name, quantize="q8_0").embed(TEXTS)
    lowest = [cosines(each, expected).min() for each in (exact, rounded)]
    print(f"{name}: 1 - {1 - lowest[0]:.1e} in f32, {lowest[1]:.5f} in q8_0")
    assert lowest[0] >= 0.99999 and lowest[1] >= 0.998
    np.testing.assert_allclose(exact, expected, atol=1e-4)  # so the lengths agree too
    n_long = sum(len(ids) > theirs.max_seq_length for ids in theirs.tokenizer(TEXTS).input_ids)
    assert ours.context_length == theirs.max_seq_length and ours.n_truncated == n_long >= 2
    assert f"{n_long} of {len(TEXTS)}" in caplog.text
    assert np.array_equal(exact, [ours.embed(text) for text in TEXTS])


def test_a_published_reranker(request):
    ours, theirs = load(request, RERANKER), st.CrossEncoder(RERANKER, device="cpu")
    for query in TEXTS[4], "", TEXTS[6], TEXTS[-2]:
        texts = TEXTS if query is TEXTS[4] else TEXTS[::5]
        expected = theirs.predict([(query, text) for text in texts], batch_size=1)
        print(f"{(error := np.abs(ours.rerank(query, texts) - expected).max()):.1e}")
        assert error < 1e-3 and np.ptp(expected) > 0.1


def test_the_guide_answers_from_a_folder(python, tmp_path):
    notes = {
        "travel": "The ferry to Harris leaves at 9:40.\n\nThe bus to Portree leaves at 11:15.",
        "house": "Bins go out on Tuesday.\n\nThe spare key is under the blue flowerpot.",
        "python": topics["for"] + topics["while"],
    }
    for name, text in notes.items():
        (tmp_path / f"{name}.txt").write_text(text, "utf-8")
    (tmp_path / "answer.py").write_text("\n".join(blocks("embeddings.md")), "utf-8")
    questions = "When does the ferry to Harris leave?", "Where is the spare key?"
    result = python("answer.py", ".", *questions, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    ferry, key = result.stdout.splitlines()
    assert "9:40" in ferry and ferry.endswith("[travel.txt]")
    assert "flowerpot" in key and key.endswith("[house.txt]")


def test_a_published_classifier(request):
    texts = [*TEXTS[:12], "A warm, funny film.", "It goes on far too long.", ("Good?", "No.")]
    ours = load(request, DEFAULT_CLASSIFIER)
    expected = probabilities(DEFAULT_CLASSIFIER, texts, ours.labels)
    assert np.abs(results_of(ours, texts) - expected).max() < 1e-4
    assert [*ours.classify("A warm, funny film.")] == ["POSITIVE", "NEGATIVE"]


def test_a_published_modernbert(request):
    texts = [*TEXTS[:12], topics["for"]]  # the last is several windows long
    expected = st.SentenceTransformer(MODERN, device="cpu", model_kwargs={"dtype": "float32"})
    ours = load(request, MODERN, quantize="f32").embed(texts)
    assert cosines(ours, expected.encode(texts, batch_size=1)).min() > 0.99999
