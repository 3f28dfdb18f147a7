"""The harmony format, in which a reply is a run of messages."""

import json
import os
from pathlib import Path

import pytest

from simdrt.chat.turn import Turn, reply_of
from tests.chat.scripted import QUESTION, TOOLS, with_template
from tests.server.helpers import serving

CONTROL = ["<s>", "<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"]
CONTROL += ["<|constrain|>", "<|call|>"]
# It has the limits of gpt-oss's own.
TEMPLATE = """<|start|>system<|message|>Reasoning: {{ reasoning_effort or "medium" }}
{{- tools|tojson if tools else "" }}<|end|>
{%- for m in messages %}<|start|>
{%- if m.tool_calls %}
{%- if m.content and m.thinking %}{{ raise_exception("not both") }}{% endif %}
{%- if m.content or m.thinking -%}
assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>
{%- endif %}{% set f = m.tool_calls[0].function -%}
assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments|tojson -}}
<|call|>
{%- else %}{{ m.role }}{{ "<|channel|>final" if m.role == "assistant" else "" -}}
<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ "<|start|>assistant" if add_generation_prompt else "" }}"""

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm, é.{NEXT}"
FINAL = "<|channel|>final<|message|>"
ARGUMENTS = {"city": 'S"o }', "days": 2}
CALLS = [
    f"{header}<|message|>{json.dumps(ARGUMENTS)}"
    for header in (
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather",
        " to=functions.weather<|channel|>commentary json",
    )
]
SCHEMA = {"properties": {"a": {"type": "integer"}}, "required": ["a"], "type": "object"}


@pytest.fixture(scope="module", params=["like it", "its own"])
def model(request, talker):
    template = TEMPLATE
    if request.param == "its own":
        if not (folder := os.environ.get("LLAMA_CPP_TEMPLATES")):
            pytest.skip("needs LLAMA_CPP_TEMPLATES, the folder models/templates of llama.cpp")
        template = Path(folder, "openai-gpt-oss-120b.jinja").read_text("utf-8")
    return with_template(talker, template, whole=(), control=CONTROL)


def text_of(model, ids):
    return model.tokenizer.decode(ids, special=True)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [
        (f"{THOUGHT}{FINAL}Hello, é", "Hm, é.", "Hello, é"),
        (f"{FINAL}Hello", "", "Hello"),
        (f"{THOUGHT}<|channel|>commentary<|message|>So.{NEXT}{FINAL}Yes", "Hm, é.", "So.\n\nYes"),
    ],
)
def test_each_channel_goes_to_its_place(model, script, said, reasoning, text, tools):
    reply = script.chat(model, said, tools=tools)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, text, "stop")
    assert text_of(model, reply.token_ids) == said


@pytest.mark.parametrize(
    ("said", "options", "reasoning", "text"),
    [
        (f"{THOUGHT * 2}{FINAL}A{NEXT}{FINAL}B", {}, "Hm, é.\n\nHm, é.", "A"),
        (f"{THOUGHT}{FINAL}A, Hm", {"stop": "Hm"}, "Hm, é.", "A, "),
        ("<|channel|>commentary to=python<|message|>1", {}, "1", ""),
        ("No header", {}, "", "No header"),
        (THOUGHT, {"max_tokens": 5}, "", ""),
        (f"{THOUGHT}{FINAL}", {"max_tokens": 22}, "Hm, é.", ""),
    ],
)
def test_replies_that_stray_or_are_cut(model, script, said, options, reasoning, text):
    reply = script.chat(model, said, **options)
    assert (reply.reasoning, reply.text) == (reasoning, text)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_in_each_spelling(model, script, call, choice):
    for before in "", THOUGHT:
        reply = script.chat(model, before + call, tools=TOOLS, tool_choice=choice)
        assert text_of(model, reply.token_ids) == before + call
        assert [(each.name, each.arguments) for each in reply.tool_calls] == [
            ("weather", ARGUMENTS)
        ]
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")


def test_a_loop_of_calls(model, script):
    preamble = f"<|channel|>commentary<|message|>I will look.{NEXT}"
    first = script.chat(model, THOUGHT + preamble + CALLS[0], tools=TOOLS)
    assert (first.reasoning, first.text) == ("Hm, é.", "I will look.")
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Sunny<|end|>"}
    second = script.chat(model, f"{FINAL}Fine", [*QUESTION, first.message, result], tools=TOOLS)
    prompt = text_of(model, second.prompt_ids)
    assert f"analysis<|message|>Hm, é.\n\nI will look.{NEXT}{CALLS[3]}<|call|>" in prompt
    assert "The forecast." in prompt and "Sunny" in prompt and second.text == "Fine"
    assert second.prompt_ids.count(CONTROL.index("<|end|>")) == prompt.count("<|end|>") - 1


def test_earlier_calls_that_came_together_each_get_their_result(model):
    calls = [
        {"id": id, "function": {"name": "weather", "arguments": {"city": id * 3}}} for id in "XYZ"
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": id * 2 + "!"} for id in "YX"]
    messages = [*QUESTION, {"role": "assistant", "tool_calls": calls}, *results, *QUESTION]
    prompt = text_of(model, Turn(model, messages, {"tools": TOOLS}).prompt_ids)
    places = [prompt.index(part) for part in ("YYY", "YY!", "XXX", "XX!", "ZZZ")]
    assert places == sorted(places)


@pytest.mark.parametrize("header", [FINAL, "<|channel|>final <|constrain|>json<|message|>"])
def test_a_form_holds_the_final_message_alone(model, script, header):
    reply = script.chat(model, THOUGHT + header + '{"a": 1}', json_schema=SCHEMA)
    assert (reply.reasoning, reply.text) == ("Hm, é.", '{"a": 1}')
    assert script.chat(model, CALLS[0], json_schema=SCHEMA, tools=TOOLS).tool_calls


def test_without_reasoning_whatever_the_model_draws(model):
    schema = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = [{"name": "switch", "parameters": schema | {"additionalProperties": False}}]
    for seed in range(3):
        options = {"think": False, "seed": seed, "max_tokens": 200}
        reply = model.chat(QUESTION, choices=["a", "b"], **options)
        assert reply.text in "ab" and text_of(model, reply.prompt_ids).endswith(FINAL)
        reply = model.chat(QUESTION, tools=tools, tool_choice="required", **options)
        assert reply.tool_calls[0].name == "switch" and not reply.reasoning


def test_a_message_is_continued(model, script):
    script.set(model, " there")
    messages = [*QUESTION, {"role": "assistant", "content": "Hello"}]
    generation = Turn(model, messages, {"continue_final_message": True}).generation()
    list(model.pieces(generation))
    assert text_of(model, generation.prompt_ids).endswith(f"{FINAL}Hello")
    assert reply_of(generation).message["content"] == "Hello there"


def test_a_budget_closes_only_the_analysis(model):
    rule = Turn(model, QUESTION, {"max_reasoning_tokens": 3}).options.rules
    for said, closes in ("<|channel|>analy", 0), (THOUGHT[:32], 1), (f"{THOUGHT}{FINAL}A", 0):
        logits = [0.0] * len(CONTROL)
        rule(logits, model.tokenizer.encode(said, special=True, bos=False), 0)
        assert (logits[CONTROL.index("<|end|>")] > 0) == closes


def test_the_server_streams_a_call_and_passes_the_effort_on(model, script, monkeypatch):
    prompts, start = [], type(model).start
    monkeypatch.setattr(
        type(model),
        "start",
        lambda self, ids, *rest: prompts.append(ids) or start(self, ids, *rest),
    )
    script.set(model, THOUGHT + CALLS[0])
    schema = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    with serving(model) as served:
        chunks = served.client.chat.completions.create(
            model="any", messages=QUESTION, tools=tools, stream=True, reasoning_effort="max"
        )
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    parts = [call.function for delta in deltas for call in delta.tool_calls or ()]
    assert parts[0].name == "weather" and len(parts) > 5
    assert json.loads("".join(part.arguments for part in parts)) == ARGUMENTS
    assert "".join(getattr(each, "reasoning_content", None) or "" for each in deltas) == "Hm, é."
    assert "Reasoning: high" in text_of(model, prompts[-1])
