"""Every refusal has OpenAI's error body, and says what to change."""

import json
import logging
import socket

import openai
import pytest

from simdrt.server import wire
from simdrt.server.wire import MAX_BODY_BYTES, notice_ignored
from tests.server.helpers import HELLO, client_of, error_of, serving

TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
GOOD = {TEXT: {"prompt": "a", "max_tokens": 1}, CHAT: {"messages": HELLO, "max_tokens": 1}}
TOOL = {"type": "function", "function": {"name": "f"}}


def saying(content, role="user", **more):
    return {"messages": [{"role": role, "content": content, **more}]}


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (TEXT, {"tools": [TOOL]}, "tools"),
        (CHAT, {"functions": [TOOL["function"]]}, "functions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"dry_multiplier": 0.8}, "dry_multiplier"),
        (CHAT, saying([{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        (CHAT, saying("1", role="function"), "tools"),
        (CHAT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"min_tokens": 2}, "min_tokens"),
    ],
)
def test_a_feature_that_we_lack_is_named(server, path, fields, name):
    error = error_of(server.ask(path, GOOD[path] | fields), 400)
    assert name in error["message"] and error["code"] == "unsupported_parameter"


@pytest.mark.parametrize("path", GOOD)
def test_neutral_values_and_nulls_pass(server, path):
    neutral = {
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "frequency_penalty": 0.0,
        "presence_penalty": 0,
        "best_of": 1,
        "suffix": "",
        "user": "me",
        "min_tokens": 0,
        "stop_token_ids": [],
        "typical_p": 1.0,
        "repetition_penalty": 1.0,
        "stop": [],
        "logit_bias": {},
        "stream_options": {"include_usage": None},
    }
    nulls = dict.fromkeys([*neutral, "n", "seed", "temperature", "logprobs", "stream", "novel"])
    for fields in neutral, nulls:
        assert server.ask(path, GOOD[path] | fields).status == 200


@pytest.mark.parametrize(
    ("path", "fields", "names"),
    [
        (CHAT, {"service_tier": "SECRET", "timings_per_token": True, "store": True}, None),
        (CHAT, {"reasoning_format": "auto", "reasoning_effort": "max", "verbosity": "low"}, None),
        (TEXT, {"max_tokens": 3.0, "n": 1.0, "seed": 1.0, "logprobs": None}, []),
        (RESPONSES, {"max_tool_calls": 3}, None),
        (RESPONSES, {"text": {"verbosity": "low"}}, ["text.verbosity"]),
        (RESPONSES, {"reasoning": {"effort": "low"}}, ["reasoning.effort"]),
    ],
)
def test_what_cannot_change_an_answer_is_ignored_and_named_once(
    server, path, fields, names, caplog
):
    caplog.set_level(logging.INFO, "simdrt")
    notice_ignored.cache_clear()
    good = GOOD.get(path, {"input": "a", "max_output_tokens": 3}) | {"seed": 1}
    good |= {"max_tokens": 3} if path in GOOD else {}
    answers = [json.loads(server.ask(path, good | more).text) for more in ({}, fields, fields)]
    said = [each.get("choices") or each["output"][0]["content"] for each in answers]
    assert said[0] == said[1] == said[2] and "SECRET" not in caplog.text
    named = [line.split()[2] for line in caplog.messages if "is ignored" in line]
    assert sorted(named) == sorted(fields if names is None else names)


def test_a_flood_of_calls_is_refused_before_any_template_runs(server, monkeypatch):
    monkeypatch.delattr("simdrt.chat.turn.prompt_ids")
    calls = [{"type": "function_call", "call_id": "", "name": "f"}] * 55_000
    error = error_of(server.ask(RESPONSES, {"input": calls}), 400)
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")


def test_no_line_of_the_log_has_a_prompts_marker(server, tiny, caplog, monkeypatch):
    monkeypatch.setattr(tiny, "_has_met_markers", False)
    server.complete("a</s>")
    assert "--special" in caplog.text and "</s>" not in caplog.text


@pytest.mark.parametrize(
    ("name", "neutral"),
    [("repeat_penalty", "repetition_penalty"), ("repetition_penalty", "repeat_penalty")],
)
def test_a_penalty_of_one_leaves_the_other_in_force(server, name, neutral):
    def text(fields):
        return server.complete(temperature=0, extra_body=fields).choices[0].text

    assert text({name: 0.1, neutral: 1}) == text({name: 0.1}) != text({})


BAD_VALUES = {
    "temperature": [-1, "hot", True, 10**400, [[1]]],
    "top_p": [1.5],
    "top_k": [-2, 1.5],
    "repetition_penalty": [0, "1", True],
    "seed": ["1", 0.5],
    "n": [0, 33, "2"],
    "max_tokens": [-2, 1.5, "x" * 10_000],
    "stop": ["", [""], 5, [5], {"a": 1}, ["a"] * 17, "a" * 257, "\ud800"],
    "logit_bias": [[1], {"a": 1}, {"-1": 1}, {"300": 1}, {"1": 101}, {"1": "x"}, {"9" * 5000: 1}],
    "stream": ["yes"],
    "stream_options": [True, {"include_usage": "yes"}],
    "logprobs": [21, "all"],
    "temperatur": [1],
}
BAD_FOR = {
    TEXT: {
        "prompt": [None, 5, [], [[]], [1.5], [True], [300], [-1], ["a", 1], "\ud800", ["a"] * 33]
    },
    CHAT: {"messages": [None, [], "Hi", saying("\ud800")["messages"]], "top_logprobs": [1, 21]},
}


@pytest.mark.parametrize("path", GOOD)
def test_a_bad_value_is_blamed_on_its_field(server, path):
    for name, values in (BAD_VALUES | BAD_FOR[path]).items():
        for value in values:
            error = error_of(server.ask(path, GOOD[path] | {name: value}), 400)
            assert error["param"] == name and name in error["message"], (value, error)
            assert len(error["message"]) < 500 and error["code"] != "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [*HELLO, "Hi"]}, "messages[1]"),
        (saying("Hi", role="user\nassistant"), "messages[0].role"),
        (saying("Hi", role=["user"]), "messages[0].role"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "messages[0].content"),
        (saying(["Hi"]), "messages[0].content"),
        (saying([{"type": "text", "text": 1}]), "messages[0].content"),
        ({"messages": HELLO, "repeat_penalty": 2, "repetition_penalty": 3}, "repetition_penalty"),
        ({"messages": HELLO, "\ud800": 1}, "\ud800"),
    ],
)
def test_a_bad_message(server, fields, param):
    assert error_of(server.ask(CHAT, fields), 400)["param"] == param


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "user": -Infinity}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}",
        b"[" * 200_000,
    ],
    ids=range(9),
)
def test_a_malformed_body(server, body):
    assert error_of(server.ask(TEXT, body), 400)["type"] == "invalid_request_error"


def test_nesting_of_any_depth(server):
    """Near Python's limit, a value can be read and yet be too deep to quote."""
    for depth in range(900, 1010, 3):
        body = f'{{"prompt": "a", "seed": {"[" * depth}{"]" * depth}}}'
        error_of(server.ask(TEXT, body), 400)


@pytest.mark.parametrize("length", [401, 100_000])
def test_a_prompt_over_the_context(server, length):
    bodies = (
        {"prompt": "a" * length},
        {"prompt": [1] * length, "stream": True},
        saying("a" * length),
    )
    for body in bodies:
        error = error_of(server.ask(TEXT if "prompt" in body else CHAT, body), 400)
        assert error["code"] == "context_length_exceeded" and "400" in error["message"]
    assert server.worker.n_reserved == 0


def test_other_paths_and_methods(server):
    assert "/v1/audio" in error_of(server.ask("/v1/audio", {}), 404)["message"]
    response = server.ask(CHAT, method="GET")
    assert error_of(response, 405) and response.getheader("allow") == "POST"


@pytest.mark.parametrize("is_chunked", [False, True])
def test_the_size_of_the_body(server, is_chunked):
    def ask(size):
        body = json.dumps(GOOD[TEXT]).ljust(size).encode()
        return server.ask(TEXT, iter([body[:99], body[99:]]) if is_chunked else body)

    assert ask(MAX_BODY_BYTES).status == 200
    assert f"{MAX_BODY_BYTES:,}" in error_of(ask(MAX_BODY_BYTES + 1), 413)["message"]


def test_a_declared_size_is_refused_unread(server):
    error_of(server.ask(TEXT, headers={"Content-Length": str(10**12)}), 413)


def test_a_stalled_body(server, monkeypatch):
    monkeypatch.setattr(wire, "BODY_SECONDS", 0.01)
    error_of(server.ask(TEXT, b"{", headers={"Content-Length": "2"}), 408)


def test_a_client_that_leaves_in_mid_body_is_no_error(server, caplog):
    with socket.create_connection(server.address) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
    assert server.complete().choices and not caplog.records


def test_the_api_key(tiny):
    with serving(tiny, api_key="sesame") as served:
        with client_of(served.url, "sesame") as client:
            assert client.completions.create(model="", prompt="a").choices
        with pytest.raises(openai.AuthenticationError) as caught:
            served.client.models.list()
        assert caught.value.code == "invalid_api_key"
        for header in "", "Bearer", "Bearer sesam", "Bearer sesame1", "Bearer é", "Basic sesame":
            error_of(served.ask(TEXT, GOOD[TEXT], headers={"Authorization": header}), 401)
        error_of(served.ask("/other", method="GET"), 401)
        assert served.ask("/health", method="GET").status == 200
