"""Clients that are slow to read or to ask, or that have stopped; and a prompt that is slow."""

import contextlib
import json
import select
import socket
import sys
from http.client import HTTPResponse, IncompleteRead

import pytest

from simdrt.generation.options import Options
from simdrt.generation.scheduler import LONG_PROMPT
from simdrt.server import listener, replies
from tests.server.helpers import PATIENCE, Clock, serving, wait_until

TEXT = "/v1/completions"
OPTIONS = {"prompt": "a", "ignore_eos": True, "max_tokens": 100, "logprobs": 20}
LARGE = OPTIONS | {"n": 16, "seed": 1}  # about a megabyte
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture
def served(tiny):
    with serving(tiny) as server:
        yield server


@pytest.fixture
def clock(served):
    return Clock(served)


def wait_until_closed(client, clock):
    clock.skip_until(lambda: select.select([client], [], [], 0)[0], listener.KEEP_ALIVE_SECONDS)
    with contextlib.suppress(ConnectionResetError):  # if the server had not read it all
        assert client.recv(1) == b""


def test_a_stream_that_is_not_read_leaves_the_passes_and_later_goes_on(served, tiny, monkeypatch):
    monkeypatch.setattr(replies, "SET_ASIDE_SECONDS", 0.01)
    monkeypatch.setattr(listener, "URGENT_STALL_SECONDS", 0)  # nobody is kept waiting
    with contextlib.closing(served.send(TEXT, LARGE | {"stream": True})) as paused:
        served.valve.n_allowed = 50
        wait_until(lambda: served.valve.added and not len(served.valve))
        assert not any(generation.is_done for generation in served.valve.added)
        served.valve.open()
        assert served.complete().choices
        *events, last = paused.getresponse().read().decode().split("data: ")[1:]
    texts = [""] * 16
    for [choice] in (json.loads(event)["choices"] for event in events):
        texts[choice["index"]] += choice["text"]
    assert last == "[DONE]\n\n"
    assert texts == [tiny.generate(seed=1 + n, top_p=1, **OPTIONS).text for n in range(16)]


def test_a_slow_reader_gets_it_all_and_one_that_has_stopped_is_dropped(served, clock):
    stopped, slow = served.send(TEXT, LARGE), served.send(TEXT, LARGE | {"max_tokens": 250})
    with contextlib.closing(stopped), contextlib.closing(slow):
        slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)  # or it would grow
        unread, response, body = stopped.getresponse(), slow.getresponse(), b""
        while part := response.read(2**15):  # a mebibyte in the time allowed
            body += part
            clock.skipped += listener.STALL_SECONDS / 32
            assert served.ask("/health", method="GET").status == 200  # the loop has seen the time
        assert len(json.loads(body)["choices"]) == 16 and len(body) > 60 * 2**15
        clock.skip_until(lambda: not served.worker.n_reserved, listener.STALL_SECONDS)
        with pytest.raises((ConnectionError, IncompleteRead)):
            unread.read()


@pytest.mark.parametrize(
    "sent",
    [
        [b""],
        [HEALTH[:-2]],
        [HEALTH, HEALTH[:9]],
        [b"POST /other HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n", b"{"],
    ],
    ids=["nothing", "some headers", "some of a second request", "some of a refused body"],
)
def test_a_client_that_never_finishes_asking_is_dropped(served, sent, clock, monkeypatch):
    # Uvicorn's own limit must not be what ends it.
    monkeypatch.setattr(listener.Connection, "timeout_keep_alive_handler", lambda _: None)
    with socket.create_connection(served.address, PATIENCE) as client:
        for part in sent[:-1]:
            client.sendall(part)
            (response := HTTPResponse(client)).begin()
            assert response.read()
        client.sendall(sent[-1])
        wait_until_closed(client, clock)


def test_an_answer_may_take_longer_than_headers_may(held):
    clock = Clock(held)
    with contextlib.closing(held.send(TEXT, {"prompt": "a"})) as waiting:
        wait_until(lambda: held.valve.added)
        with socket.create_connection(held.address, PATIENCE) as idle:
            wait_until_closed(idle, clock)
        held.valve.open()
        assert waiting.getresponse().status == 200


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such a limit")
def test_only_unsent_bytes_are_limited_so_that_a_long_link_stays_full():
    unsent, all_bytes = (
        (socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT),
        (socket.SOL_SOCKET, socket.SO_SNDBUF),
    )
    with listener.listen("127.0.0.1", 0) as ours, socket.socket() as untouched:
        assert ours.getsockopt(*all_bytes) == untouched.getsockopt(*all_bytes)
        with socket.create_connection(ours.getsockname()), ours.accept()[0] as accepted:
            assert accepted.getsockopt(*unsent) == listener.MAX_UNSENT_BYTES


def test_a_connection_past_the_limit_is_closed_and_the_others_go_on(served, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 1)
    assert served.complete().choices  # the client keeps its connection
    with pytest.raises(ConnectionError):
        served.ask("/health", method="GET")
    assert served.complete().choices


def test_a_short_prompt_passes_long_ones(talker):
    options = {"max_tokens": 3, "seed": 1, "logprobs": 0}
    prompts = [[5] * (2 * LONG_PROMPT), [6] * (2 * LONG_PROMPT), [7] * 200]
    first, second, short = (talker.generation(each, Options(**options)) for each in prompts)
    scheduler = talker.scheduler()
    for generation in first, second, short:
        scheduler.add(generation)
    while not short.is_done:
        scheduler.step()
    assert not first.pieces and not second.pieces
    while len(scheduler):
        scheduler.step()
    for prompt, generation in zip(prompts, [first, second, short], strict=True):
        assert generation.completion().logprobs == talker.generate(prompt, **options).logprobs
