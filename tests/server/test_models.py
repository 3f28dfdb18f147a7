"""Several models: which one a request means, and how they come and go."""

import asyncio
import dataclasses
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import simdrt
from simdrt.cli.main import main
from simdrt.cli.parser import parse
from simdrt.errors import SimdrtError
from simdrt.server import models, residency, startup
from simdrt.server.models import Served
from tests.builders import TinyLlama
from tests.model.tiny_encoders import save_encoder
from tests.server.helpers import ENDLESS, HELLO, PATIENCE, error_of, serving, wait_until

ASKED = {"prompt": [5, 6, 7], "seed": 1, "top_p": 1, "max_tokens": 12}
GB = 10**9


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    writers = {n: TinyLlama(seed).save_hugging_face(root / n) for seed, n in enumerate("abc")}
    return writers | {"bert": save_encoder(root / "bert")}


@pytest.fixture(scope="module")
def expected(folders):
    return {n: simdrt.load(folders[n], progress=False).generate(**ASKED).text for n in "abc"}


def offered(*arguments, may_find=True):
    args = parse(["serve", *map(str, arguments)])
    roles = {"embed": args.embedder, "rerank": args.reranker}
    return startup.chosen_models(args.models, roles, vars(args), may_find)


@pytest.fixture
def loads(monkeypatch):
    """Each model counts as 100 GB of a machine that has room for all. Gives the loads so far."""
    done, load = [], Served.load

    def noted(served, spec):
        model = load(served, spec)
        done.append((served.id, weakref.ref(model.engine.weights.memory)))
        return model

    monkeypatch.setattr(Served, "load", noted)
    monkeypatch.setattr(residency, "BASE_BYTES", 100 * GB)
    monkeypatch.setattr(residency.memory, "available_memory", lambda: 9999 * GB)
    return done


def text_of(served, name, **more):
    return served.client.completions.create(model=name, **ASKED | more).choices[0].text


def loaded(served):
    return {card.id for card in served.client.models.list() if card.is_loaded}


def test_a_name_chooses_among_several(folders, expected):
    with serving(offered(*folders.values(), "-c", 350)) as served:
        cards = [(c.id, c.task, c.max_model_len) for c in served.client.models.list()]
        assert cards == [*((n, "generate", 350) for n in "abc"), ("bert", "embed", 290)]
        for name, meant in ("b", "b"), ("C:latest", "c"), (str(folders["b"]), "b"), ("any", "a"):
            assert text_of(served, name) == expected[meant]
        assert served.client.embeddings.create(model="text-embedding-3-small", input="a").data
        assert len({stay.service.model.engine.team for stay in served.stays}) == 1
        assert "?model=" in error_of(served.ask("/tokenizer_info", method="GET"), 400)["message"]
        assert served.ask("/tokenizer_info?model=b", method="GET").status == 200
        for name in "gpt-4o", "bert", str(folders["a"].parent), "owner/repo":
            with pytest.raises(openai.NotFoundError, match="a, b, c, bert"):
                text_of(served, name)


def test_an_encoder_that_was_not_trained_to_embed_is_offered_only_by_name(tmp_path, monkeypatch):
    folders = {
        "bare": save_encoder(tmp_path / "bare", pooling=None),
        "labels": save_encoder(tmp_path / "labels", "distilbert classifier"),
    }
    named = {name: offered(folder).named[0].facts for name, folder in folders.items()}
    assert [facts.task for facts in named.values()] == ["embed", "classify"]
    found = [dataclasses.replace(facts, name=name) for name, facts in named.items()]
    monkeypatch.setattr(startup, "downloaded", lambda: found)
    monkeypatch.setattr(startup, "DEFAULT_MODEL", str(tmp_path / "missing"))
    assert [each.id for each in asyncio.run(offered().all())] == ["labels"]


def test_flags_that_describe_one_model_belong_to_the_first(folders, tmp_path):
    twin = TinyLlama().save_hugging_face(tmp_path / "a")
    flags = "--draft", folders["c"], "--chat-template", "chatml", "-q", "q8_0"
    first, second, bert = offered(folders["a"], twin, folders["bert"], *flags).named
    assert (first.id, first.options.chat_template) == ("a", "chatml") and first.flags["draft"]
    assert (second.id, second.options.chat_template, second.flags["draft"]) == ("a-2", None, None)
    assert [each.options.quantize for each in (first, second, bert)] == ["q8_0", "q8_0", None]


def test_with_room_for_two_all_are_answered_and_two_are_held(folders, expected, loads, monkeypatch):
    most_held, load = [0], Served.load

    def counted(served, spec):
        most_held.append(1 + sum(weights() is not None for _, weights in loads))
        return load(served, spec)

    monkeypatch.setattr(Served, "load", counted)
    names = list("abc" * 12)
    with serving(offered(*map(folders.get, "abc")), max_bytes=250 * GB) as served:
        with ThreadPoolExecutor(9) as pool:
            texts = list(pool.map(text_of, [served] * len(names), names))
        assert len(loaded(served)) == 2
    assert texts == list(map(expected.get, names)) and max(most_held) == 2


def test_the_idle_one_leaves_and_a_busy_one_finishes_first(folders, expected, loads, monkeypatch):
    monkeypatch.setattr(residency, "FREEING_SECONDS", [0])  # this test holds on to the models
    with serving(offered(*map(folders.get, "abc")), max_bytes=250 * GB) as served:
        (valve := served.valve).n_allowed = 0
        with ThreadPoolExecutor(4) as pool:
            first = pool.submit(text_of, served, "a")
            wait_until(lambda: len(valve))
            assert [text_of(served, name) for name in "bc"] == [expected["b"], expected["c"]]
            assert loaded(served) == {"a", "c"}

            (other := [*served.worker._lanes.values()][1].scheduler).n_allowed = 0
            pool.submit(text_of, served, "c")
            wait_until(lambda: len(other))
            newcomer = pool.submit(text_of, served, "b")
            wait_until(lambda: loaded(served) == {"c"})
            late = pool.submit(text_of, served, "a")
            wait_until(lambda: served.worker.n_reserved == 4)
            assert len(valve) == 1 and not newcomer.done()
            valve.open()
            assert [each.result() for each in (first, newcomer, late)] == [
                *map(expected.get, "aba")
            ]
            other.open()
    assert [name for name, _ in loads] == list("abcba")


def test_idle_models_leave_and_a_request_may_say_when(folders, expected, loads):
    with serving(offered(folders["a"], folders["b"]), keep_alive=0.01) as served:
        assert served.ollama.generate("b", keep_alive=-1).done_reason == "load"
        wait_until(lambda: len(loads) == 2 and dict(loads)["a"]() is None)
        assert [each.model for each in served.ollama.ps().models] == ["b"]
        assert served.ollama.chat("b", keep_alive=0).done_reason == "unload"
        served.ollama.generate("a", keep_alive="0s")
        assert not loaded(served) and len(loads) == 2
        assert text_of(served, "a") == expected["a"]


def test_an_idle_model_leaves_when_memory_runs_low(folders, loads, monkeypatch):
    with serving(offered(folders["a"], folders["b"])) as served:
        text_of(served, "a"), text_of(served, "b")
        monkeypatch.setattr(residency, "LOW_BYTES", math.inf)
        wait_until(lambda: loaded(served) == {"b"})


def test_others_are_answered_while_a_model_loads(folders, expected, monkeypatch):
    may_load, load = threading.Event(), Served.load
    slowly = lambda each, spec: (each.id == "a" or may_load.wait(PATIENCE)) and load(each, spec)  # noqa: E731
    monkeypatch.setattr(Served, "load", slowly)
    with serving(offered(folders["a"], folders["b"])) as served, ThreadPoolExecutor(1) as pool:
        wait_until(lambda: loaded(served) == {"a"})
        waiting = pool.submit(text_of, served, "b")
        wait_until(lambda: served.worker.n_reserved)
        assert served.ask("/health", method="GET").status == 200
        assert text_of(served, "a") == expected["a"] and not waiting.done()
        may_load.set()
        assert waiting.result() == expected["b"]


def test_a_model_that_fails_spoils_no_other_and_may_be_mended(folders, expected, tmp_path, loads):
    weights = TinyLlama(1).save_hugging_face(tmp_path / "b") / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-99])
    with serving(offered(folders["a"], weights.parent), max_bytes=150 * GB) as served:
        assert text_of(served, "a") == expected["a"]
        for path in "/v1/chat/completions", "/api/show":
            response = served.ask(path, {"model": "b", "messages": HELLO})
            assert response.status == 500 and str(tmp_path) not in response.text
        assert loaded(served) == {"a"}
        weights.write_bytes(whole)
        assert text_of(served, "b") == expected["b"]


def test_a_failed_pass_spoils_no_other_model(folders, expected):
    with serving(offered(folders["a"], folders["b"])) as served, ThreadPoolExecutor(1) as pool:
        (valve := served.valve).n_allowed = 0
        bystander = pool.submit(text_of, served, "a")
        wait_until(lambda: len(valve))
        text_of(served, "b")
        [*served.worker._lanes.values()][1].scheduler.error = RuntimeError()
        with pytest.raises(openai.InternalServerError):
            text_of(served, "b", logit_bias=ENDLESS)
        valve.open()
        assert (bystander.result(), text_of(served, "b")) == (expected["a"], expected["b"])


def test_a_model_past_the_budget_is_refused(folders, loads, capfd):
    assert main(["serve", str(folders["a"]), "--port=0", "--memory=50"]) == 1
    assert "needs --memory 10" in capfd.readouterr().err and not loads


def test_with_no_name_it_serves_what_is_downloaded(folders, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(startup, "DEFAULT_MODEL", "z/default")
    monkeypatch.setattr(models, "LOOK_SECONDS", 0)

    def download(repo, seed):
        (root := tmp_path / f"models--{repo.replace('/', '--')}").joinpath("refs").mkdir(
            parents=True
        )
        (root / "refs" / "main").write_text(commit := "a" * 40)
        (root / "snapshots").mkdir()
        TinyLlama(seed).save_hugging_face(root / "snapshots" / commit)

    download("z/default", 0), download("o/b", 1)
    with serving(offered()) as served:
        assert [card.id for card in served.client.models.list()][:2] == ["z/default", "o/b"]
        download("o/c", 2)
        assert [text_of(served, name) for name in ("any", "o/b", "o/c")] == [*expected.values()]
    assert offered(may_find=False).is_one and offered("--embedder", folders["bert"]).is_one


def test_nothing_to_serve_is_an_error(tmp_path):
    with pytest.raises(SimdrtError, match="missing"):
        offered(tmp_path / "missing", tmp_path / "gone")


def test_no_request_makes_the_server_download(folders, monkeypatch):
    from simdrt.hub import downloads
    from simdrt.server.listener import Server

    seen = []
    monkeypatch.setattr(Server, "run_until_stopped", lambda _: seen.extend(downloads._prohibitions))
    assert main(["serve", str(folders["a"]), "--port=0"]) == 0 and seen
