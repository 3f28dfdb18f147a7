"""/v1/embeddings and /v1/rerank: beside a chat model, and from the command."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import simdrt
from simdrt.cli.main import main
from simdrt.server import retrieval
from tests.model.tiny_encoders import save_encoder, words
from tests.server.helpers import ENDLESS, HELLO, error_of, serving, wait_until
from tests.server.test_command import started

TEXTS = ["Café w200", "", words(70), words(400)]
VALID = {"embeddings": {"input": "a"}, "rerank": {"query": "a", "documents": ["b"]}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    bert = save_encoder(root / "bert", prompts={"query": "w201 "})
    return bert, save_encoder(root / "cross", "bert reranker")


@pytest.fixture(scope="module")
def encoder(folders):
    return simdrt.load_encoder(folders[0], progress=False)


@pytest.fixture(scope="module")
def reranker(folders):
    return simdrt.load_encoder(folders[1], progress=False)


@pytest.fixture(scope="module")
def both(tiny, encoder, reranker):
    with serving(tiny, {"bert": encoder, "cross": reranker}) as served:
        yield served


def vectors(client, texts, **fields):
    data = client.embeddings.create(model="any", input=texts, **fields).data
    assert [each.index for each in data] == list(range(len(data)))
    return np.float32([each.embedding for each in data])


def test_the_openai_client(both, encoder):
    expected = encoder.embed(TEXTS)
    assert np.array_equal(vectors(both.client, TEXTS), expected)  # it asks for base64
    assert np.array_equal(vectors(both.client, TEXTS, encoding_format="float"), expected)
    assert np.array_equal(vectors(both.client, TEXTS[0], user="me"), expected[:1])
    short = vectors(both.client, TEXTS, dimensions=8, extra_body={"prompt_name": "query"})
    assert np.array_equal(short, encoder.embed(TEXTS, dimensions=8, prompt_name="query"))
    answer = both.client.embeddings.create(model="any", input=TEXTS)
    usage = {"prompt_tokens": 371, "total_tokens": 371, "truncated_texts": 1}
    assert (answer.model, answer.usage.to_dict()) == ("bert", usage)
    assert [card.id for card in both.client.models.list()] == ["owner/tiny", "bert", "cross"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank"])
def test_reranking(path, both, reranker):
    def results(documents, **fields):
        body = {"model": "any", "query": "a", "documents": documents, **fields}
        return json.loads(both.ask(path, body).text)["results"]

    scores = reranker.rerank("a", TEXTS).tolist()
    best = [{"index": n, "relevance_score": scores[n]} for n in np.argsort(scores)[::-1]]
    assert results(TEXTS) == results(TEXTS, top_n=99) == best and results([]) == []
    top = results([{"text": text} for text in TEXTS], top_n=2, return_documents=True)
    assert top == [each | {"document": {"text": TEXTS[each["index"]]}} for each in best[:2]]


@pytest.mark.parametrize(
    ("route", "param", "values"),
    [
        ("embeddings", "input", [None, 3, [], [1], [[1]], ["a", None], "\ud800", ["a"] * 2049]),
        ("embeddings", "encoding_format", ["int8", 1, []]),
        ("embeddings", "dimensions", [0, 41, "8", 2.5, True]),
        ("embeddings", "prompt_name", ["other", 1]),
        ("embeddings", "normalize", [False]),
        ("rerank", "query", [None, ["a"], "\ud800"]),
        ("rerank", "documents", [None, "a", [1], [{"image": "a"}], [{"text": "a", "image": "b"}]]),
        ("rerank", "top_n", [0, "1"]),
        ("rerank", "return_documents", ["yes"]),
        ("rerank", "max_tokens_per_doc", [5]),
    ],
)
def test_refusals(route, param, values, both):
    for value in values:
        error = error_of(both.ask(f"/v1/{route}", VALID[route] | {param: value}), 400)
        assert error["param"] == param, value
    assert both.ask(f"/v1/{route}", VALID[route]).status == 200 and not both.worker.n_reserved


def test_a_missing_model_is_named(server):
    for route, flag in ("embeddings", "--embedder"), ("rerank", "--reranker"):
        assert flag in error_of(server.ask(f"/v1/{route}", VALID[route]), 404)["message"]


def test_a_chat_goes_on_between_the_passes_of_an_embedding(both, encoder, tiny, monkeypatch):
    valve, run, seen = both.valve, encoder.run, []
    expected = encoder.embed(texts := [words(280, seed) for seed in range(12)])

    def watched(*args):  # allows the chat one more pass, which it must take before the next call
        seen.append(valve.n_allowed)
        valve.n_allowed = 1
        return run(*args)

    monkeypatch.setattr(encoder, "run", watched)
    options = {"seed": 1, "max_tokens": 40, "logit_bias": ENDLESS}
    alone = both.chat(**options).choices[0].message.content
    with ThreadPoolExecutor(1) as pool:
        valve.n_allowed, chat = 0, pool.submit(both.chat, **options)
        try:
            wait_until(lambda: len(valve))
            assert np.array_equal(vectors(both.client, texts), expected)
        finally:
            valve.open()
        assert chat.result().choices[0].message.content == alone
    assert len(seen) > 2 and not any(seen)


def test_a_long_text_holds_up_no_other_request(both, encoder, monkeypatch):
    monkeypatch.setattr(retrieval, "LONG_PASS", 100)
    short, long = encoder.embed(["a", words(200)])
    with ThreadPoolExecutor(1) as pool:
        with encoder._second_engine().team.lock:  # as if its pass took long
            slow = pool.submit(vectors, both.client, words(200))
            wait_until(lambda: both.worker.n_reserved or slow.done())
            assert np.array_equal(vectors(both.client, "a")[0], short)
            assert both.chat(max_tokens=2).choices and not slow.done()
        assert np.array_equal(slow.result()[0], long)


@pytest.mark.parametrize("has_chat", [False, True])
def test_the_command(has_chat, folders, encoder, reranker, tiny, tiny_path):
    flags = "--embedder", folders[0], "--reranker", folders[1], "--api-key", "sesame"
    flags += ("-q", "f32", "--kv-cache", "f32", "-c", 200) * has_chat  # for the chat model alone
    options = {"prompt": "Once", "seed": 1, "top_p": 1, "max_tokens": 20}
    with started(*[tiny_path] * has_chat, *flags) as (process, client, _):
        process.stdin.close()
        assert [card.id for card in client.models.list()][has_chat:] == ["bert", "cross"]
        with ThreadPoolExecutor(4) as pool:
            text = pool.submit(client.completions.create, model="", **options)
            for each in pool.map(vectors, [client] * 6, [TEXTS] * 6):
                assert np.array_equal(each, encoder.embed(TEXTS))
        [result] = client.post("/rerank", body=VALID["rerank"], cast_to=object)["results"]
        assert result["relevance_score"] == reranker.rerank("a", ["b"])[0]
        assert client.get(str(client.base_url.join("/metrics")), cast_to=str).count("embeddings")
        if has_chat:
            assert text.result().choices[0].text == tiny.generate(**options).text
        else:
            with pytest.raises(openai.NotFoundError, match="start the server with a MODEL"):
                text.result()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--embedder cross", "rerank with it"),
        ("--reranker bert", "embed with it"),
        *(
            (f"--embedder bert {flag}", "name one")
            for flag in ("--special", "--draft d", "--no-think")
        ),
        ("--embedder bert --reranker cross -z bert", "one model"),
        ("--embedder bert --reranker cross --lora a", "one model"),
    ],
)
def test_bad_flags(flags, message, folders, capsys, monkeypatch):
    monkeypatch.chdir(folders[0].parent)
    monkeypatch.setattr("simdrt.server.listener.Server.run_until_stopped", lambda self: None)
    assert main(["serve", "--port=0", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "body", "own"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 1}, "owner/tiny"),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}, "owner/tiny"),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}, "owner/tiny"),
        ("/tokenize", {"content": "a"}, "owner/tiny"),
        ("/detokenize", {"tokens": [5]}, "owner/tiny"),
        ("/v1/embeddings", VALID["embeddings"], "bert"),
        ("/v1/rerank", VALID["rerank"], "cross"),
    ],
)
def test_no_other_model_answers(path, body, own, both):
    for name in own, own.upper(), None, "", "any", "default", "gpt-4o":
        assert both.ask(path, body | {"model": name}).status == 200, name
    for name in {"owner/tiny", "bert", "cross", "other/tiny", "a.gguf", "A.GGUF:Q4"} - {own}:
        error = error_of(both.ask(path, body | {"model": name}), 404)
        assert error["code"] == "model_not_found" and "owner/tiny, bert, cross" in error["message"]
    assert error_of(both.ask(path, body | {"model": ["any"]}), 400)["param"] == "model"
