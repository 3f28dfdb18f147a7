"""`classify` on tiny models: in Python, the command and the server."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import simdrt
from simdrt.cli.main import main
from tests.model.test_encoder import load, update
from tests.model.tiny_encoders import LABELS, ONE_SCORE, bert_rows, results_of, save_encoder, words
from tests.server.helpers import error_of, serving

TEXTS = ["", "Café, W200!", words(70), words(400)]
PAIRS = [("a", "b"), ["a", words(400)], (words(300), words(200)), ("", "")]
NAMES = ["no", "maybe", "yes"]


def saved(folder, changes=LABELS):
    save_encoder(folder, "bert reranker", changes)
    weights = load_file(path := folder / "model.safetensors")
    for stem in "pooler.dense", "classifier":
        n_rows = len(weights[f"{stem}.weight"])
        weights[f"{stem}.bias"] = np.linspace(-0.3, 0.3, n_rows, dtype=np.float32)
    save_file(weights, path)
    return folder


def scores(folder, texts):
    return np.array([bert_rows(folder, *[t] if isinstance(t, str) else t) for t in texts])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def classifier(folder):
    return load(folder)


@pytest.mark.parametrize(
    ("changes", "function"),
    [
        (LABELS, softmax),
        (LABELS | {"problem_type": "multi_label_classification"}, sigmoid),
        (LABELS | {"problem_type": "regression"}, np.asarray),
        (ONE_SCORE, sigmoid),
        (ONE_SCORE | {"problem_type": "regression"}, np.asarray),
        ({"id2label": None}, softmax),
    ],
)
def test_each_kind_of_problem(changes, function, tmp_path):
    texts, model = [*TEXTS[:2], *PAIRS, *TEXTS[2:]], load(saved(tmp_path, changes))
    labels = [*(changes["id2label"] or {0: "LABEL_0", 1: "LABEL_1"}).values()]
    expected = function(scores(tmp_path, texts)).reshape(len(texts), -1)
    for ours, row in zip(model.classify(iter(texts)), expected, strict=True):
        assert ours == pytest.approx(dict(zip(labels, row, strict=True)), abs=2e-5)
        assert [*ours.values()] == sorted(ours.values(), reverse=True)
    assert model.classify([]) == [] and model.classify("a") == model.classify(["a"])[0]


def test_labels_go_by_their_numbers(tmp_path):
    named = {str(n): f"label {n}" for n in sorted(range(12), key=str)}
    assert load(saved(tmp_path, {"id2label": named})).labels == [f"label {n}" for n in range(12)]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"id2label": {"0": "a", "1": "b", "3": "c"}}, "id2label"),
        ({"id2label": {"0": "a", "1": "b", "2": "a"}}, "3 different"),
        ({"id2label": {"0": "a", "1": "b"}}, "shape"),
        ({"id2label": None, "num_labels": 10**12}, "num_labels"),
        ({"problem_type": "ranking"}, "problem_type"),
        ({"classifier_pooling": "max"}, "classifier_pooling"),
        ({"classifier_activation": "mish"}, "mish"),
        ({"classifier_bias": True}, r"head\.dense\.bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
    ],
)
def test_unsupported_settings_are_refused(changes, named, tmp_path):
    update(save_encoder(tmp_path, "modernbert classifier") / "config.json", **changes)
    with pytest.raises(simdrt.SimdrtError, match=named):
        load(tmp_path)


def test_wrong_arguments(classifier, folder, tmp_path):
    for texts in None, b"a", {"a": 1}, [1], [("a", None)], [{"text": "a"}]:
        with pytest.raises(TypeError, match="text"):
            classifier.classify(texts)
    with pytest.raises(ValueError, match="two texts, not 3"):
        classifier.classify([("a", "b", "c")])
    with pytest.raises(ValueError, match="no room"):
        load(folder, context=3).classify([("a", "b")])
    for call in classifier.embed, lambda texts: classifier.rerank("a", texts):
        with pytest.raises(ValueError, match="classify with it"):
            call([])
    with pytest.raises(ValueError, match="has no labels; embed with it"):
        load(save_encoder(tmp_path)).classify([])


@pytest.mark.parametrize("name", ["distilbert classifier", "qwen3 classifier"])
def test_info_knows_a_classifier(name, tmp_path, capsys):
    assert main(["info", str(save_encoder(tmp_path, name)), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["task"] == "classify"


def test_the_command(classifier, folder, tmp_path, capsys):
    def embed(*flags):
        code = main(["embed", str(folder), "-i", *TEXTS, *flags])
        out, err = capsys.readouterr()
        return err if code else json.loads(out)

    expected = classifier.classify(TEXTS)
    assert [[*row.items()] for row in embed("--classify")] == [[*row.items()] for row in expected]
    assert embed("--classify", "--json")["probabilities"] == expected
    assert embed("--classify", "--json", "--out", str(tmp_path / "p.npy"))["labels"] == NAMES
    assert np.array_equal(np.load(tmp_path / "p.npy"), results_of(classifier, TEXTS))
    assert "--dimensions is for vectors" in embed("--classify", "--dimensions", "2")
    assert "classify with it" in embed()


def test_the_route(classifier, folder, tiny, tmp_path):
    reranker = load(saved(tmp_path, ONE_SCORE))
    with serving(tiny, {"one": reranker, "three": classifier}) as served:

        def ask(**fields):
            return json.loads(served.ask("/classify", {"model": "any", **fields}).text)

        answer, expected = ask(input=TEXTS + PAIRS), results_of(classifier, TEXTS + PAIRS)
        assert answer.keys() == {"id", "object", "created", "model", "data", "usage"}
        assert (answer["model"], answer["usage"]["truncated_texts"]) == ("three", 3)
        assert answer["data"] == [
            {"index": n, "label": NAMES[row.argmax()], "probs": row.tolist(), "num_classes": 3}
            for n, row in enumerate(expected)
        ]
        [raw] = ask(input="a", use_activation=False, truncate_prompt_tokens=-1)["data"]
        assert raw["probs"] == pytest.approx(bert_rows(folder, "a"), abs=2e-5)
        [one] = ask(input="a", model="one")["data"]
        assert {one["label"]: one["probs"][0]} == reranker.classify("a")
        wrong = {
            "input": [None, [], [1], [[1, 2]], [["a"]], "\ud800", ["a"] * 2049],
            "use_activation": ["no"],
            "add_special_tokens": [False],
            "truncate_prompt_tokens": [5],
        }
        for param, values in wrong.items():
            for value in values:
                response = served.ask("/classify", {"input": "a", param: value})
                assert error_of(response, 400)["param"] == param
    with serving(tiny) as served:
        assert "a classifier" in error_of(served.ask("/classify", {"input": "a"}), 404)["message"]
