"""Whichever allocation or write fails, one request pays, and nothing leaks."""

import contextlib
import gc
import http.client
import json
import select
import socket

import pytest

import simdrt
from simdrt.server import worker
from tests.failures import Countdown, allocating_every_page, failing_allocations, failing_spellings
from tests.families.test_state import load
from tests.model.tiny_encoders import save_encoder, words
from tests.server.helpers import HELLO, PATIENCE, error_of, serving, wait_until

TEXT, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
SHORT = {"seed": 1, "max_tokens": 2}
TEXT_REQUEST = SHORT | {"prompt": [5] * 64, "logprobs": 0, "n": 2}  # it crosses into a new page
CHAT_REQUEST = SHORT | {"messages": HELLO, "regex": "[a-z]+"}
REQUESTS = {
    "text": (TEXT, TEXT_REQUEST),
    "streamed text": (TEXT, TEXT_REQUEST | {"stream": True}),
    "chat": (CHAT, CHAT_REQUEST),
    "streamed chat": (CHAT, CHAT_REQUEST | {"stream": True}),
    "embeddings": (EMBEDDINGS, {"input": [words(300), "a"]}),
}
BYSTANDER = TEXT, {"prompt": [5] * 62, "seed": 2, "max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_encoder(tmp_path_factory.mktemp("failures") / "bert")
    return simdrt.load_encoder(folder, progress=False)


@pytest.fixture(scope="module")
def models(tiny_path, tmp_path_factory):
    recurrent = load("qwen3.5", tmp_path_factory.mktemp("recurrent"))
    return {"pages": simdrt.load(tiny_path, progress=False), "states": recurrent}


@pytest.fixture
def served(request, models, embedder, monkeypatch):
    """With no collector, which would hide what a failure holds on to."""
    model = models[getattr(request, "param", "pages")]
    count_pages = allocating_every_page(model, monkeypatch)
    with serving(model, {"bert": embedder}) as server:
        server.count_pages, server.team = count_pages, model.engine.rows_team
        gc.disable()
        yield server
        gc.enable()


def outcome(connection):
    """What an answer says, or the code of its error, or None if it broke off."""
    with contextlib.closing(connection):
        try:
            text = (response := connection.getresponse()).read().decode()
        except (http.client.HTTPException, ConnectionError):
            return None
    events = text.removesuffix("data: [DONE]\n\n").split("data: ")
    bodies = [json.loads(event) for event in events if event]
    if error := bodies[-1].get("error"):
        assert response.status == (200 if len(events) > 1 else 503)
        return error["code"]
    parts = [part for body in bodies for part in body.get("choices") or body["data"]]
    return sorted(parts, key=lambda part: part["index"])


def check_nothing_is_held(served):
    wait_until(lambda: not served.worker.n_reserved)
    wait_until(lambda: not any(lane.jobs for lane in [*served.worker._lanes.values()]))
    served.worker.free_kept_caches()
    wait_until(lambda: not len(served.valve) and not served.count_pages())


@pytest.mark.parametrize(
    ("served", "name", "lasts"),
    [
        *(("pages", name, False) for name in REQUESTS),
        ("pages", "text", True),
        ("states", "chat", False),
    ],
    indirect=["served"],
)
def test_each_allocation(served, name, lasts, monkeypatch, caplog):
    requests, valve, n_failed = [BYSTANDER, REQUESTS[name]], served.valve, 0
    expected = [outcome(served.send(*each)) for each in requests]
    check_nothing_is_held(served)
    for failure in failing_allocations(monkeypatch).each_k(lasts):
        valve.n_allowed = 1
        running = served.send(*BYSTANDER)
        wait_until(lambda: not valve.n_allowed and valve.added[-1].pieces)
        served.team._shared_address = 0  # so a pass allocates, as when a team changes its size
        with failure:
            other = served.send(*REQUESTS[name])
            wait_until(lambda: len(valve) > 1 or is_readable(other))  # noqa: B023
            valve.open()
            got = [outcome(running), outcome(other)]
        failed = [ours for ours, right in zip(got, expected, strict=True) if ours != right]
        assert failed == ["not_enough_memory"] * len(failed) and (lasts or len(failed) < 2)
        n_failed += len(failed)
        check_nothing_is_held(served)
    assert n_failed and served.valve is valve and not caplog.records


def test_each_spelling_of_a_forms_text(served, monkeypatch, caplog):
    request, valve = {"prompt": [5], "seed": 1, "regex": "ab[cd]ef[gh]"}, served.valve
    expected = outcome(served.send(TEXT, request))
    for failure in (countdown := failing_spellings(monkeypatch)).each_k():
        with failure:
            got = outcome(served.send(TEXT, request))
        assert got == ("not_enough_memory" if countdown.went_off else expected)
        check_nothing_is_held(served)
    assert served.valve is valve and not caplog.records


def is_readable(connection):
    return select.select([connection.sock], [], [], 0)[0]


@pytest.mark.parametrize("name", REQUESTS)
def test_each_write(served, name, monkeypatch, caplog):
    countdown, send, victim = Countdown(), socket.socket.send, None
    requests = [BYSTANDER, REQUESTS[name]]
    expected = [outcome(served.send(*each)) for each in requests]

    def failing_send(sock, data, *flags):
        if sock.family == socket.AF_INET and sock.getpeername() == victim and countdown.tick():
            if trouble != "short":
                raise trouble
            data = data[: len(data) // 2]
        return send(sock, data, *flags)

    monkeypatch.setattr(socket.socket, "send", failing_send)
    troubles = BrokenPipeError, ConnectionResetError, "short"
    for trouble, failure in ((each, k) for each in troubles for k in countdown.each_k()):
        with failure:
            running = served.send(*BYSTANDER)
            (other := http.client.HTTPConnection(*served.address, timeout=PATIENCE)).connect()
            victim = other.sock.getsockname()
            other.request("POST", requests[1][0], json.dumps(requests[1][1]))
            got, victim = [outcome(running), outcome(other)], None
        is_lost = countdown.went_off and trouble != "short"
        assert got == [expected[0], None if is_lost else expected[1]]
        check_nothing_is_held(served)
    assert not caplog.records


def test_a_thread_that_cannot_start_fails_one_request_and_frees_the_kept_pages(served, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    expected = outcome(served.send(*BYSTANDER))
    assert served.count_pages()
    with monkeypatch.context() as limited:
        limited.setattr(worker._threads, "submit", refuse)
        assert error_of(served.ask(*BYSTANDER), 503)["code"] == "not_enough_memory"
    wait_until(lambda: not served.count_pages())
    assert outcome(served.send(*BYSTANDER)) == expected
