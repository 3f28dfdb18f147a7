"""Ollama's and Anthropic's routes, and editors', through each client library's own types."""

import json
import math

import anthropic
import numpy as np
import ollama
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter
from tokenizers import AddedToken

import simdrt
from simdrt.chat.dialect import STYLES
from simdrt.server import infill, openai_ids
from simdrt.server.app import POSTS
from simdrt.server.listings import ROUTES
from simdrt.server.ollama import seconds
from simdrt.server.wire import MAX_BODY_WITH_PICTURES, ApiError
from tests.chat.scripted import PLAIN, with_template, with_tools
from tests.chat.test_replies import OPENED, SWITCHED, THOUGHT
from tests.chat.test_tools import ARGUMENTS, EXPECTED, WRITTEN
from tests.model.tiny_encoders import save_encoder, words
from tests.server.helpers import HELLO, error_of, serving
from tests.server.test_programs import FLAT_TOOLS, TOOLS, WEATHER, Lamp, last_prompt
from tests.tokenizer.folders import byte_level_folder, load
from tests.tokenizer.test_filling import QWEN

ANTHROPICS_TOOLS = [
    {"name": "weather", "input_schema": WEATHER, "cache_control": {"type": "ephemeral"}},
    {"name": "weather_now", "input_schema": {"type": "object", "additionalProperties": False}},
]
THINKING = {"type": "enabled", "budget_tokens": 1024}
ASKED = {"model": "any", "max_tokens": 500, "messages": HELLO}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    folders = {"bert": save_encoder(root / "a"), "cross": save_encoder(root / "b", "bert reranker")}
    return {name: simdrt.load_encoder(each, progress=False) for name, each in folders.items()}


@pytest.fixture(scope="module")
def agent(talker, encoders):
    with serving(model := with_template(talker, SWITCHED), encoders) as served:
        served.model = model
        yield served


def test_the_same_request_gives_the_same_tokens_in_each_dialect(agent):
    system, draw = "Be brief.", {"temperature": 0.9, "top_k": 30, "top_p": 0.95, "seed": 3}
    messages = [{"role": "system", "content": system}, *HELLO]
    expected = agent.model.chat(messages, max_tokens=20, think=False, **draw)
    off = {"think": False, "options": draw | {"num_predict": 20}}
    for ask in (
        lambda: agent.chat(messages, max_tokens=20, reasoning_effort="none", extra_body=draw),
        lambda: agent.ollama.chat("any", messages, **off),
        lambda: agent.ollama.generate("any", "Hello", system=system, **off),
        lambda: agent.anthropic.messages.create(
            **ASKED | {"max_tokens": 20}, system=system, extra_body=draw
        ),
    ):
        agent.valve.added.clear()
        ask()
        assert agent.valve.added[0].tokens == expected.prompt_ids + expected.token_ids


# Ollama


def test_ollamas_tool_loop(agent, script):
    script.set(agent.model, f"{THOUGHT}Wait.\n{WRITTEN['hermes']}")
    whole = agent.ollama.chat("owner/tiny:latest", HELLO, tools=TOOLS, keep_alive=-1)
    message = whole.message
    assert (message.thinking, message.content, whole.done_reason) == ("Hm.\nSo.", "Wait.", "stop")
    assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == EXPECTED
    assert whole.prompt_eval_count == len(agent.valve.added[-1].prompt_ids) and whole.eval_duration

    *chunks, last = agent.ollama.chat("any", HELLO, tools=TOOLS, stream=True)
    assert last.done and last.eval_count == whole.eval_count and not any(c.done for c in chunks)
    assert "".join(each.message.thinking or "" for each in chunks) == message.thinking
    assert [call for c in chunks for call in c.message.tool_calls or ()] == message.tool_calls

    script.set(agent.model, "Fine.")
    results = [{"role": "tool", "tool_name": name, "content": "Sunny"} for name, _ in EXPECTED]
    answer = agent.ollama.chat("any", [*HELLO, message, *results], tools=TOOLS)
    assert answer.message.content == "Fine."
    assert WRITTEN["hermes"] in last_prompt(agent) and last_prompt(agent).count("Sunny") == 2


def test_a_python_function_with_a_union_is_a_tool_for_ollama(agent, script):
    def weather(city: int | str):
        """The forecast."""

    script.set(
        agent.model, '<tool_call>\n{"name": "weather", "arguments": {"city": 4}}\n</tool_call>'
    )
    [call] = agent.ollama.chat("any", HELLO, tools=[weather], think=False).message.tool_calls
    assert call.function.arguments == {"city": 4}


def test_ollamas_formats_and_options(agent):
    given = {"think": False, "options": {"num_gpu": 0, "num_predict": -2, "seed": 1}}
    answer = agent.ollama.chat("any", HELLO, format=Lamp.model_json_schema(), **given)
    Lamp.model_validate_json(answer.message.content)
    given["options"] |= {"num_predict": 4}
    cut = agent.ollama.generate("any", "a", format="json", logprobs=True, top_logprobs=2, **given)
    assert cut.response.startswith("{") and cut.done_reason == "length"
    assert [len(entry.top_logprobs) for entry in cut.logprobs] == [2] * 4
    agent.ollama.generate("any", "<|im_start|>a", raw=True, options={"num_predict": 1})
    assert agent.valve.added[-1].prompt_ids == agent.model.prompt_ids("<|im_start|>a", True)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"options": {"novel": 1}}, "novel"),
        ({"options": []}, "options"),
        ({"options": {"num_ctx": 4}}, "num_ctx"),
        ({"format": "yaml"}, "format"),
        ({"think": "much"}, "think"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2]}, "context"),
        ({"raw": True, "system": "a"}, "system"),
        ({"suffix": "a"}, "fill in the middle"),
        ({"prompt": ["a"]}, "prompt"),
    ],
)
def test_what_ollamas_clients_are_refused(agent, fields, words):
    response = agent.ask("/api/generate", {"prompt": "Hello"} | fields)
    assert response.status == 400 and words in json.loads(response.text)["error"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0, 0),
        (2.5, 2.5),
        ("0", 0),
        ("1h30m", 5400),
        ("300ms", 0.3),
        (-1, math.inf),
        ("-1m", math.inf),
    ],
)
def test_durations(given, expected):
    assert seconds(given) == expected


@pytest.mark.parametrize("given", ["", "m", "5 m", "1" * 99, True, [], "nan"])
def test_bad_durations(given):
    with pytest.raises(ApiError):
        seconds(given)


def test_ollamas_embeddings(agent, encoders):
    expected = encoders["bert"].embed(texts := ["a", words(20)])
    assert np.allclose(agent.ollama.embed("bert", texts).embeddings, expected, atol=1e-7)
    assert agent.ollama.embeddings("bert", texts[1]).embedding == expected[1].tolist()
    [short] = agent.ollama.embed("bert", "a", dimensions=8, options={"top_k": 1}).embeddings
    assert len(short) == 8 and np.linalg.norm(short) == pytest.approx(1)
    assert agent.ollama.embed("bert", []).embeddings == []
    assert agent.ollama.embed("bert", words(999)).prompt_eval_count
    with pytest.raises(ollama.ResponseError, match="over the context"):
        agent.ollama.embed("bert", words(999), truncate=False)


def test_ollamas_listings(agent):
    assert [each.model for each in agent.ollama.list().models] == ["owner/tiny", "bert", "cross"]
    shown = agent.ollama.show("owner/tiny")
    assert shown.capabilities == ["completion", "tools", "thinking"] and shown.template == SWITCHED
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 8000
    assert agent.ollama.show("bert").capabilities == ["embedding"]
    assert agent.ollama.ps().models[0].context_length == 8000
    assert json.loads(agent.ask("/api/version", method="GET").text)["version"]
    for change in agent.ollama.pull, agent.ollama.delete:
        with pytest.raises(ollama.ResponseError, match="simdrt pull"):
            change("owner/tiny")
    with pytest.raises(ollama.ResponseError, match="owner/tiny, bert") as caught:
        agent.ollama.show("llama3")
    assert caught.value.status_code == 404


# Anthropic


def test_anthropics_tool_loop(agent, script):
    script.set(agent.model, f"{THOUGHT}Wait.\n{WRITTEN['hermes']}")
    given = ASKED | {"tools": ANTHROPICS_TOOLS, "thinking": THINKING}
    whole = Message.model_validate_json(agent.ask("/v1/messages", given).text)
    thinking, text, *calls = whole.content
    assert (thinking.thinking, text.text, whole.stop_reason) == ("Hm.\nSo.", "Wait.", "tool_use")
    assert [(call.name, call.input) for call in calls] == EXPECTED

    lines = agent.ask("/v1/messages", given | {"stream": True}).text.splitlines()
    events = [TypeAdapter(RawMessageStreamEvent).validate_json(line[6:]) for line in lines[1::3]]
    assert [f"event: {each.type}" for each in events] == lines[::3]
    with agent.anthropic.messages.stream(**given) as stream:
        assert sum(each.type == "input_json" for each in stream) > 10
        streamed = stream.get_final_message()
    assert [(call.name, call.input) for call in streamed.content[2:]] == EXPECTED
    usage = streamed.usage
    del given["max_tokens"]
    n_prompt = agent.anthropic.messages.count_tokens(**given).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == n_prompt
    assert usage.cache_read_input_tokens and usage.output_tokens == whole.usage.output_tokens

    script.set(agent.model, "Fine.")
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Sunny"} for c in calls]
    results[1] |= {"is_error": True, "content": [{"type": "text", "text": "Rainy"}]}
    turns = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    answer = agent.anthropic.messages.create(**given | ASKED | {"messages": HELLO + turns})
    assert (answer.content[0].text, answer.stop_reason) == ("Fine.", "end_turn")
    assert all(part in last_prompt(agent) for part in (WRITTEN["hermes"], "Sunny", "Error: Rainy"))


def test_anthropics_endings_and_forms(agent, script):
    create = agent.anthropic.messages.create
    lamp = agent.anthropic.messages.parse(**ASKED, output_format=Lamp).parsed_output
    assert isinstance(lamp, Lamp) and last_prompt(agent).endswith("</think>\n\n")
    forced = create(
        **ASKED, tools=ANTHROPICS_TOOLS, tool_choice={"type": "tool", "name": "weather_now"}
    )
    assert [block.name for block in forced.content] == ["weather_now"]
    script.set(agent.model, "One, two")
    stopped = create(**ASKED, stop_sequences=["x", ", t"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("One", ", t")
    assert stopped.stop_reason == "stop_sequence"
    assert create(**ASKED | {"max_tokens": 2}).stop_reason == "max_tokens"
    create(**ASKED | {"messages": [*HELLO, {"role": "assistant", "content": "It"}]})
    assert "It" in last_prompt(agent)[-25:]
    assert agent.anthropic.models.list().data[0].display_name == "owner/tiny"


@pytest.mark.parametrize("tools", [[], ANTHROPICS_TOOLS])
def test_thinking_keeps_to_its_budget(talker, tools):
    with serving(model := with_template(talker, OPENED)) as served:
        given = {"thinking": THINKING | {"budget_tokens": 7}, "max_tokens": 12, "tools": tools}
        greedy = {"logit_bias": {"1": -100}, "temperature": 0}  # a draw may end the thought sooner
        served.anthropic.messages.create(**ASKED | given, extra_body=greedy)
        [generation] = served.valve.added
    written = generation.tokens[len(generation.prompt_ids) :]
    assert 7 <= written.index(model.tokenizer.codec.tags["</think>"]) <= 10  # after a character


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        ({"messages": [{"role": "user", "content": [7]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 9000}]}, "context"),
        ({"system": 7}, "system"),
        ({"extra_body": {"thread": {"type": "create"}}}, "no threads"),
        ({"thinking": {"type": "enabled", "budget_tokens": "a"}}, "budget_tokens"),
    ],
)
def test_what_anthropics_clients_are_refused(agent, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as caught:
        agent.anthropic.messages.create(**ASKED | fields)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


# Calls in streams


def deltas_of(served, **fields):
    chunks = [chunk.choices[0] for chunk in served.chat(stream=True, tools=TOOLS, **fields)]
    return [call for each in chunks for call in each.delta.tool_calls or ()], chunks[-1]


@pytest.mark.parametrize("style", STYLES)
def test_a_calls_arguments_stream_as_they_are_written(talker, script, style):
    with serving(model := with_template(talker, with_tools(STYLES[style].sign))) as served:
        script.set(model, WRITTEN[style])
        deltas, last = deltas_of(served)
    texts = [each.function.arguments for each in deltas if each.index == 0]
    assert json.loads("".join(texts)) == ARGUMENTS and len(texts) > 8
    assert deltas[0].function.name == "weather" and last.finish_reason == "tool_calls"
    assert [bool(each.id) for each in deltas[: len(texts)]] == [True] + [False] * (len(texts) - 1)


def test_a_call_that_is_cut_short_ends_with_length(agent, script):
    script.set(agent.model, WRITTEN["hermes"])
    deltas, last = deltas_of(agent, max_tokens=44)
    assert last.finish_reason == "length" and deltas and not last.delta.content
    given = {"model": "", "input": "a", "tools": FLAT_TOOLS, "max_output_tokens": 44}
    *_, last = agent.client.responses.create(**given, stream=True)
    assert [last.response.status, last.response.output[0].status] == ["incomplete"] * 2
    given = ASKED | {"tools": ANTHROPICS_TOOLS, "max_tokens": 44}
    with agent.anthropic.messages.stream(**given) as stream:
        assert stream.get_final_message().stop_reason == "max_tokens"


def test_a_streamed_call_that_misfits_ends_with_an_error(agent, script):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    script.set(agent.model, '<tool_call>\n{"name": "f", "arguments": {"a": [1, 1]}}\n</tool_call>')
    tool = {"type": "function", "function": {"name": "f", "parameters": unique}}
    with pytest.raises(openai.APIError, match="does not fit"):
        list(agent.chat(stream=True, tools=[tool]))
    tools = [{"name": "f", "input_schema": unique}]
    with pytest.raises(anthropic.APIStatusError, match="does not fit"):
        list(agent.anthropic.messages.create(**ASKED, tools=tools, stream=True))


# A full context


def test_a_long_chat_loses_its_oldest_turns_only_where_that_is_asked_for(talker):
    turn = [{"role": "user", "content": "u" * 990}, {"role": "assistant", "content": "a" * 990}]
    messages = [{"role": "system", "content": "Rules"}, *turn * 5, *HELLO]
    asked, short = {"messages": messages, "stream": False}, {"num_predict": 1}
    with serving(model := with_template(talker, PLAIN)) as served:
        served.model = model
        for path, fields, n_dropped in (
            ("/v1/chat/completions", asked | {"truncation": "auto", "max_tokens": 1}, 4),
            ("/v1/responses", {"input": messages, "truncation": "auto", "max_output_tokens": 1}, 4),
            ("/api/chat", asked | {"options": short, "stream": True}, 4),
            ("/api/chat", asked | {"options": short | {"num_ctx": 2500}}, 8),
        ):
            assert served.ask(path, fields).getheader("X-Dropped-Messages") == str(n_dropped)
            kept = model.chat([messages[0], *messages[1 + n_dropped :]], max_tokens=1)
            assert served.valve.added[-1].prompt_ids == kept.prompt_ids
        for path, more in ("/v1/chat/completions", {}), ("/api/chat", {"truncate": False}):
            assert "context holds" in served.ask(path, asked | more).text
        alone = {"messages": [{"role": "user", "content": "a" * 9000}]}
        assert served.ask("/api/chat", alone).status == 400


# Editors, and others


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    added = [AddedToken(marker, normalized=False) for marker in QWEN]
    with serving(
        model := load(byte_level_folder(tmp_path_factory.mktemp("coder"), added))
    ) as served:
        served.model = model
        yield served


def test_each_way_to_fill_in_the_middle(coder):
    expected = coder.model.generate("def f(", suffix="):", temperature=0, max_tokens=6)
    whole = coder.complete("def f(", suffix="):", temperature=0, max_tokens=6).choices[0].text
    options = {"temperature": 0, "num_predict": 6}
    assert whole == coder.ollama.generate("any", "def f(", "):", options=options).response
    asked = {"input_prefix": "def ", "prompt": "f(", "input_suffix": "):", "n_predict": 6}
    answer = json.loads(coder.ask("/infill", asked | {"temperature": 0}).text)
    assert answer["content"] == whole == expected.text
    assert {tuple(each.prompt_ids) for each in coder.valve.added} == {tuple(expected.prompt_ids)}
    events = coder.ask("/infill", asked | {"temperature": 0, "stream": True}).text.split("data: ")
    assert "".join(json.loads(each)["content"] for each in events[1:]) == whole
    assert "insert" in coder.ollama.show("any").capabilities


def test_an_editors_request(coder):
    asked = {
        "input_prefix": "a",
        "input_suffix": "",
        "input_extra": [{"filename": "b.py", "text": "import c", "time": [1, 2]}],
        "samplers": ["top_k", "top_p", "infill"],
        "response_fields": ["content", "timings/prompt_n", "truncated"],
        "n_predict": 3,
        "n_indent": 0,
        "top_k": 40,
        "top_p": 0.9,
        "id_slot": 0,
        "stop": [],
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 1000,
        "cache_prompt": True,
    }
    answer = json.loads(coder.ask("/infill", asked).text)
    assert [*answer] == asked["response_fields"] and "b.py\nimport c" in last_prompt(coder)
    assert coder.ask("/infill", asked | {"n_predict": 0, "samplers": []}).status == 200
    for bad in {"samplers": ["mirostat"]}, {"input_extra": [{"text": 1}]}, {"input_suffix": 1}:
        assert error_of(coder.ask("/infill", asked | bad), 400)["param"] in bad


@pytest.mark.parametrize(
    ("indent", "seconds", "expected"),
    [(0, math.inf, "a\n\n    b\n  c\n"), (4, math.inf, "a\n\n    b\n  "), (0, -1, "a")],
)
def test_a_middle_ends_by_its_indent_or_its_time(agent, indent, seconds, expected):
    tokenizer, text = agent.model.tokenizer, ""
    lines = infill.Lines(infill.StreamDecoder(tokenizer), (), indent, seconds)
    for token in tokenizer.encode("a\n\n    b\n  c\n", bos=False):
        text += "" if lines.has_stopped else lines.add(token).text
    assert text + lines.finish("stop").text == expected


def test_coheres_scores_are_from_0_to_1(agent, encoders):
    documents = ["a", words(9), words(30)]
    asked = {"model": "rerank-v3.5", "query": "b", "documents": documents, "top_n": 2}
    results = json.loads(agent.ask("/v2/rerank", asked).text)["results"]
    scores = 1 / (1 + np.exp(-encoders["cross"].rerank("b", documents)))
    assert [each["index"] for each in results] == np.argsort(-scores)[:2].tolist()
    assert [each["relevance_score"] for each in results] == pytest.approx(sorted(scores)[:0:-1])
    refused = agent.ask("/v2/rerank", asked | {"max_tokens_per_doc": 2})
    assert refused.status == 400 and json.loads(refused.text)["message"]


def test_what_lm_eval_learns_of_the_tokenizer(agent):
    info = json.loads(agent.ask("/tokenizer_info", method="GET").text)
    assert (info["eos_token"], info["chat_template"]) == ("</s>", SWITCHED)
    asked = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert json.loads(agent.ask("/tokenize", asked).text)["tokens"] == [1]


def test_openais_ids_are_read_from_tiktokens_cache(agent, encoders, tmp_path, monkeypatch):
    table = b"YQ== 0\nIHcyMDE= 1\n"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(openai_ids, "FILE_BYTES", len(table))
    monkeypatch.setattr(openai_ids, "_pieces", openai_ids._pieces.__wrapped__)
    (tmp_path / openai_ids.FILE_NAME).write_bytes(table)
    asked = {"model": "text-embedding-ada-002", "input": [[0, 1]]}
    assert "tiktoken's cache" in error_of(agent.ask("/v1/embeddings", asked), 400)["message"]
    monkeypatch.setattr(openai_ids, "SHA256", openai_ids.hashlib.sha256(table).hexdigest())
    [row] = json.loads(agent.ask("/v1/embeddings", asked).text)["data"]
    assert row["embedding"] == encoders["bert"].embed("a w201").tolist()
    for bad in {"input": [[2]]}, {"input": [[0], "a"]}, {"model": "bert"}, {"model": []}:
        error_of(agent.ask("/v1/embeddings", asked | bad), 400)


# Guards


def test_every_route_is_guarded_in_its_own_dialect(tiny, caplog):
    posts = [("POST", path) for paths in POSTS.values() for path in paths]
    routes = posts + [(method, path.replace("{id:path}", "a")) for method, path, _ in ROUTES]
    shapes = {"/api/": {"error"}, "/v1/messages": {"type", "error"}, "/v2/": {"message"}}
    key, secret = {"x-api-key": "sesame"}, {"model": "SECRET/a", "prompt": "SECRET"}
    with serving(tiny, api_key="sesame") as served, caplog.at_level("INFO", "simdrt"):
        for method, path in routes:
            refusals = [({}, 401), ({"x-api-key": "a"}, 401)]
            refusals += [(key | {name: "http://a.test"}, 403) for name in ("Origin", "Host")]
            if (method, path) in [*posts, ("POST", "/api/show")]:
                refusals += [
                    (key | {"Content-Length": MAX_BODY_WITH_PICTURES + 1}, 413),
                    (key, 404),
                ]
            for headers, status in refusals:
                response = served.ask(path, secret, method, headers)
                shape = next(
                    (keys for start, keys in shapes.items() if path.startswith(start)), None
                )
                assert response.status == status, (path, headers)
                assert json.loads(response.text).keys() == (shape or {"error"})
        assert served.ask("/", method="GET").status == 200
        assert served.ask("/", method="GET", headers={"Host": "a.test"}).status == 403
    assert "POST /api/chat 404" in caplog.text and "SECRET" not in caplog.text
