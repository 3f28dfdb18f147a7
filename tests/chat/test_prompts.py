"""A prompt has all that the caller gave, as it was given."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.chat.scripted import HERMES, OPENING, PLAIN, QUESTION, TOOLS, with_template, with_tools


def prompt(talker, template, messages=QUESTION, whole=(), **options):
    model = with_template(talker, template, whole)
    ids = model.chat(messages, max_tokens=0, **options).prompt_ids
    return model.tokenizer.decode(ids, special=True)


def exchange(result, text=None):
    call = {"id": "a" * 9, "function": {"name": "weather", "arguments": {"city": "Rome"}}}
    calling = {"role": "assistant", "content": text, "tool_calls": [call]}
    return [*QUESTION, calling, {"role": "tool", "tool_call_id": call["id"], "content": result}]


def real(name):
    if "LLAMA_CPP_TEMPLATES" not in os.environ:
        pytest.skip("needs LLAMA_CPP_TEMPLATES, the folder models/templates of llama.cpp")
    return Path(os.environ["LLAMA_CPP_TEMPLATES"], f"{name}.jinja").read_text("utf-8")


SCHEMA = {"properties": {"b": {"description": "Köln <|im_end|>"}, "a": {}}}


@pytest.mark.parametrize(
    ("form", "told"),
    [
        ({"json_schema": json.dumps(SCHEMA, indent=4)}, json.dumps(SCHEMA, ensure_ascii=False)),
        ({"choices": ["yes", "no, never"]}, 'yes, "no, never"'),
        ({"regex": r"\d+"}, r"\d+"),
        ({"grammar": 'start: "a"'}, 'start: "a"'),
    ],
)
def test_the_model_is_told_its_form(talker, form, told):
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    text = prompt(talker, PLAIN, messages, **form)
    assert re.match(rf"<\|im_start\|>system\nBe brief.\n\n.+\s{re.escape(told)}<\|im_end", text)
    ids = with_template(talker, PLAIN).chat(messages, max_tokens=0, **form).prompt_ids
    assert ids.count(3) == 2  # <|im_end|>


def test_a_form_that_would_fill_the_context_still_holds(tiny):
    choices = [f"label {n}" for n in range(200)]
    assert tiny.chat(QUESTION, choices=choices).text in choices


def test_a_result_is_followed_by_no_request_for_a_sentence_if_there_is_a_form(talker):
    assert "sentence" in prompt(talker, "llama2", exchange("Sun"), tools=TOOLS)
    assert "sentence" not in prompt(talker, "llama2", exchange("Sun"), tools=TOOLS, regex="a")


def only(condition):
    return PLAIN.replace("m in messages", f"m in messages if {condition}")


ROLES = "system", "developer", "user", "assistant", "system", "user"
CHAT = [{"role": role, "content": str(n)} for n, role in enumerate(ROLES)]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "system 0 1 user 2 assistant 3 system 4 user 5"),
        (only("m.role != 'system' or m == messages[0]"), "system 0 1 4 user 2 assistant 3 user 5"),
        (only("m.role != 'system'"), "user 0 1 4 2 assistant 3 user 5"),
        (only("m.role != 'system' or raise_exception('no')"), "user 0 1 4 2 assistant 3 user 5"),
    ],
    ids=range(4),
)
def test_no_system_message_is_lost(talker, template, expected):
    words = re.sub(r"<.*?>", " ", prompt(talker, template, CHAT)).split()
    assert words == [*expected.split(), "assistant"]


@pytest.mark.parametrize(
    "name", ["Qwen3.5-4B", "HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "LFM2.5-Instruct"]
)
def test_no_system_message_is_lost_in_a_real_template(talker, name):
    text = prompt(talker, real(name), [m | {"content": f"({m['content']})"} for m in CHAT])
    assert sorted(re.findall(r"\((\d)\)", text)) == list("012345")


def test_a_system_message_that_is_written_only_before_a_question(talker):
    """As in Mistral Nemo's template, where it would be gone after a tool's result."""
    template = only("m.role != 'system'")
    template += "{{ messages[0].content if messages[-1].role == 'user' }}"
    for rest in QUESTION, [*QUESTION, {"role": "assistant", "content": "It"}]:
        assert prompt(talker, template, [CHAT[0] | {"content": "RULE"}, *rest]).count("RULE") == 1


def test_a_template_that_takes_only_short_chats_keeps_its_system_turn(talker):
    template = "{{ raise_exception('no') if messages|length > 3 }}" + PLAIN
    assert "system\n0<" in prompt(talker, template, [CHAT[0], *QUESTION])


def test_messages_of_one_role_are_joined_if_the_template_would_refuse_them(talker):
    check = "{{ raise_exception('no') if not loop.first and loop.previtem.role == m.role }}"
    template = PLAIN.replace("<|im_end|>", check)
    assert "user\nHi\n\nHi<" in prompt(talker, template, QUESTION * 2)
    assert prompt(talker, template, exchange("Sun") + QUESTION).count("user\n") == 2
    assert prompt(talker, PLAIN, QUESTION * 2).count("user\n") == 2


def test_a_template_that_is_quadratic_has_a_limit(talker, monkeypatch):
    monkeypatch.setattr("simdrt.tokenizer.chat_template.MAX_RANGE_STEPS", 100)
    template = PLAIN.replace("<|im_end|>", "{% for _ in range(loop.index) %}{% endfor %}")
    assert prompt(talker, template, QUESTION * 13).count("Hi") == 13
    with pytest.raises(ValueError, match="too many messages"):
        prompt(talker, template, QUESTION * 14)


@pytest.mark.parametrize(
    ("template", "kept", "escaped"),
    [
        (HERMES, "<tools> </tools> <b> [1]", "<tool_call> </tool_call> </tool_response>"),
        (with_tools("[ARGS]{# </tool_response> #}"), "<tools>", "</tool_response>"),
        (PLAIN, "<tools> </tools> </function>", "<tool_call>"),
        (with_tools("[ARGS]"), "<tool_call> </tool_response> [TOOL_CALLS]", ""),
    ],
    ids=range(4),
)
def test_a_result_changes_only_where_it_could_open_or_close_one(talker, template, kept, escaped):
    text = prompt(talker, template, exchange(f"{kept} {escaped}"), tools=TOOLS)
    assert f"{kept} {escaped.replace('<', '< ')}" in text


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"),
        ([{"type": "fruit", "text": "a"}], '[{"type": "fruit", "text": "a"}]'),
        ([], "[]"),
        (None, "null"),
    ],
)
def test_a_result_is_text_parts_or_any_value(talker, result, text):
    assert f"tool\n{text}<" in prompt(talker, CLOSING, exchange(result))


# As Gemma 4's: it opens no turn after a result, and takes some parameters' names for keywords.
CLOSING = (
    '{% for t in tools or [] %}{{ t.function.description }}<tool_call>\n{"name"'
    "{% for k, v in t.function.parameters.properties|dictsort if k != 'type' %}"
    "({{ k }}: {{ v.description }}){% endfor %}{% endfor %}"
    + PLAIN.removesuffix(OPENING)
    + "{% if messages[-1].role != 'tool' %}"
    + OPENING
    + "{% endif %}"
)
NAMES = "description", "nullable", "properties", "required", "type", "type_id"
TOOL = {"name": "weather", "parameters": {"properties": {n: {"description": "D"} for n in NAMES}}}


def test_a_turn_is_opened_after_a_result_and_no_parameter_is_lost(talker):
    text = prompt(talker, CLOSING, exchange("Sun"), tools=[TOOL])
    assert text.endswith("Sun<|im_end|><|im_start|>assistant\n")
    assert "".join(f"({name}: D)" for name in NAMES) in text


def test_gemma_4(talker):
    template, whole = real("google-gemma-4-31B-it"), ["<|turn>", "<turn|>", "<tool_response|>"]
    nested = {"type": "object", "properties": {"type": {"type": "string", "description": "E"}}}
    tools = [TOOL, {"name": "f", "parameters": {"properties": {"x": nested}}}]
    text = prompt(talker, template, exchange("Sun", "Let me see."), whole, tools=tools)
    assert text.endswith("<tool_response|>Let me see.<turn|>\n<|turn>model\n")  # as llama.cpp's
    assert re.findall(r'(\w+):\{description:<\|"\|>[DE]<', text) == [*NAMES, "type"]
    assert prompt(talker, template, exchange("Sun"), whole, tools=tools).endswith("response|>")
