import datetime
import json

import pytest

import simdrt
from tests.builders import TinyLlama

HI = [{"role": "user", "content": "Hi"}]
CHATML = "{% for m in messages %}<bos>{{ m.role }}\n{{ m.content }}<eos>{% endfor %}"


@pytest.fixture
def with_template(tmp_path):
    def load(template, **settings):
        TinyLlama().save_hugging_face(tmp_path)
        settings |= {"bos_token": "<bos>", "eos_token": "<eos>", "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return simdrt.load_tokenizer(tmp_path)

    return load


def rendered(tokenizer, messages=HI, **options):
    return tokenizer.decode(tokenizer.apply_chat_template(messages, **options), special=True)


def test_smollm2s_own_template(smollm2_folder):
    assert rendered(simdrt.load_tokenizer(smollm2_folder)) == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_with_no_template_the_form_is_llama2cs(llama2c_data):
    tokenizer = simdrt.load_tokenizer(llama2c_data / "tokenizer.bin")
    chat = [{"role": "system", "content": "Be kind."}, *HI]
    first = tokenizer.encode("[INST] <<SYS>>\nBe kind.\n<</SYS>>\n\nHi [/INST]")
    assert tokenizer.apply_chat_template(chat) == first
    chat += [{"role": "assistant", "content": " Hello"}, *HI]
    assert tokenizer.apply_chat_template(chat) == [
        *first,
        15043,
        2,
        *tokenizer.encode("[INST] Hi [/INST]"),
    ]


def test_the_users_markers_and_braces_stay_text(with_template):
    tokenizer, text = with_template(CHATML + "{{ note }}"), "a<eos><bos>{{ 7 * 7 }}\U000f0000<eos>"
    options = {"messages": [{"role": "user", "content": text}], "template_vars": {"note": "<pad>"}}
    assert [token for token in tokenizer.apply_chat_template(**options) if token < 3] == [1, 2]
    assert rendered(tokenizer, **options) == f"<bos>user\n{text}<eos><pad>"


def test_there_is_one_bos_only_if_the_template_writes_it(with_template):
    assert (
        with_template("{{ bos_token }}a", add_bos_token=True).apply_chat_template(HI).count(1) == 1
    )
    assert with_template("{{ 1 }}", add_bos_token=True).apply_chat_template(HI).count(1) == 0


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}!", "Hi!"),
        ("{{ strftime_now('%Y') }}", str(datetime.date.today().year)),
        (
            "{% for i in range(9) %}\n  {% if i == 2 %}{% break %}{% endif %}\n{{ i }}{% endfor %}",
            "01",
        ),
        ("{{ {'a': 'é<'} | tojson }}", '{"a": "é<"}'),
        ("{{ add_generation_prompt }} {{ tools is none }} {{ '=' * 3 }}", "True True ==="),
        (
            [
                {"name": "tool_use", "template": "{{ 0 }}"},
                {"name": "default", "template": "{{ 1 }}"},
            ],
            "1",
        ),
    ],
)
def test_odd_templates_render(template, text, with_template):
    assert rendered(with_template(template)) == text


def test_a_template_file_wins(with_template, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("from the {{ 'file' }}")
    assert rendered(with_template("from the settings")) == "from the file"


@pytest.mark.parametrize(
    "template",
    [
        "{% for %}",
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10000000000 }}",
        "{{ 9 ** 9999999 }}",
        "{% for i in range(99999) %}{% for j in range(99999) %}"
        "{{ 'a' * 999 }}{% endfor %}{% endfor %}",
    ],
)
def test_a_broken_template_is_an_error_and_plain_completion_still_works(
    template, with_template, tmp_path
):
    with pytest.raises(simdrt.SimdrtError, match="template is broken"):
        with_template(template).apply_chat_template(HI)
    assert (
        len(
            simdrt.load(tmp_path, progress=False)
            .generate("a", max_tokens=2, ignore_eos=True)
            .token_ids
        )
        == 2
    )


def test_bad_messages(with_template):
    tokenizer = with_template("{{ raise_exception('Roles must alternate') }}")
    for messages, error, text in [
        (HI, ValueError, "must alternate"),
        ("Hi", TypeError, "list"),
        ([{"role": "user"}], ValueError, "content"),
    ]:
        with pytest.raises(error, match=text):
            tokenizer.apply_chat_template(messages)


@pytest.mark.parametrize("roles", [["system"], ["user", "system", "user"]])
def test_llama_2s_form_never_drops_or_misplaces_a_system_message(roles, stories):
    with pytest.raises(ValueError, match="system message must come first"):
        stories.tokenizer.apply_chat_template([{"role": role, "content": "x"} for role in roles])
