"""Web pages are kept out, and one client learns nothing of another's prompt."""

import asyncio
import json
import socket

import pytest

from simdrt.server.access import SiteCheck
from tests.server.helpers import error_of, serving

TEXT, BODY = "/v1/completions", {"prompt": "a", "max_tokens": 1}


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded"])
def test_a_foreign_page_is_refused(kind, server):
    own = "http://{}:{}".format(*server.address)
    for origin in "https://other.test", "null", "", "http://127.0.0.1:1", f"{own}.other.test":
        response = server.ask(TEXT, BODY, headers={"Origin": origin, "Content-Type": kind})
        assert "--cors" in error_of(response, 403)["message"]
    assert server.ask(TEXT, BODY, headers={"Origin": own, "Content-Type": kind}).status == 200


def test_a_foreign_name_for_this_machine_is_refused(server):
    for host in "other.test", "other.test:80", "localhost.other.test", "127.0.0.1.other.test":
        for path in "/v1/models", "/metrics":
            response = server.ask(path, method="GET", headers={"Host": host})
            assert "--allow-host" in error_of(response, 403)["message"]
    names = "LocalHost:1", "localhost.", "a.localhost", "host.containers.internal:80"
    for host in *names, socket.gethostname(), "[::1]:80", "[::1]", "0.0.0.0:80":
        assert server.ask(TEXT, BODY, headers={"Host": host}).status == 200


def test_named_pages_and_hosts_are_let_in(tiny):
    def status(**headers):
        return served.ask(TEXT, BODY, headers=headers).status

    with serving(tiny, cors=["http://page.test"], hosts=["LLM.test"]) as served:
        assert status(Origin="http://page.test") == status(Host="llm.test:8000") == 200
        assert status(Host="llm.test", Origin="https://llm.test") == 200
        assert status(Origin="null") == status(Host="page.test", Origin="http://page.test") == 403
    with serving(tiny, cors=["*"], hosts=["*"]) as served:
        assert status(Origin="null", Host="other.test") == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "llm.test"}, 200),
        ({"host": "llm.test", "origin": "http://llm.test"}, 403),
        ({"host": "192.0.2.1:80", "origin": "http://192.0.2.1:80"}, 200),
        ({"host": "192.0.2.1:80", "origin": "http://other.test"}, 403),
    ],
)
def test_beyond_loopback_only_a_page_needs_a_known_name(headers, status):
    """With no socket, so that the test opens no port to the network."""
    sent = []

    async def app(scope, receive, send):
        await send({"status": 200})

    async def send(message):
        sent.append(message)

    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "server": ("192.0.2.1", 80), "headers": pairs, "path": "/"}
    asyncio.run(SiteCheck(app, [], [])(scope, None, send))
    assert sent[0]["status"] == status


@pytest.mark.parametrize("field", ["user", "prompt_cache_key", "cache_salt"])
def test_cached_tokens_confirm_no_guess(field, tiny):
    def n_cached(last, **fields):
        body = BODY | {"prompt": [5] * 70 + [last, 6, 6]} | fields
        usage = json.loads(served.ask(TEXT, body).text)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    with serving(tiny) as served:
        assert n_cached(7, **{field: "a"}) == n_cached(7, **{field: "b"}) == n_cached(7) == 0
        assert n_cached(8, **{field: "a"}) == n_cached(7, **{field: "a"}) == 64
        assert n_cached(7, cache_prompt=False, **{field: "a"}) == 0
