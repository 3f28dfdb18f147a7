"""Each way to show a picture gives the same answer, and each refusal is clear."""

import base64
import io
import json
import shutil
import sys

import pytest

import simdrt
from simdrt.chat.pictures import Picture
from simdrt.chat.turn import Conversation, Turn
from simdrt.cli.chat import run_command
from simdrt.cli.main import main
from simdrt.server.wire import MAX_BODY_BYTES
from tests.pictures.builders import ID, TEMPLATE, noise, saved, showing
from tests.server.helpers import error_of, serving

DATA = saved(PICTURE := noise())
TEXT = base64.b64encode(DATA).decode()
URL, GIVEN = f"data:image/png;base64,{TEXT}", {"temperature": 0, "max_tokens": 9}
CHAT = "/v1/chat/completions"


def pythons(picture):
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": "Who?"}]
    return [{"role": "user", "content": parts}]


def openais(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Who?"}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def expected(smol):
    return smol.chat(showing(PICTURE, "Who?"), **GIVEN)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("pictures") / "a picture.png").write_bytes(DATA)
    return path


def test_python(smol, expected, path):
    assert expected.prompt_ids.count(ID("<image>")) == (3 * 2 + 1) * 16
    for picture in DATA, path, str(path), URL:
        assert smol.chat(pythons(picture), **GIVEN).token_ids == expected.token_ids


def test_a_marker_in_a_text_stays_text(smol, expected):
    ids = smol.chat(showing(PICTURE, "<image><global-img>"), max_tokens=1).prompt_ids
    assert ids.count(ID("<image>")) == expected.prompt_ids.count(ID("<image>"))
    assert ids.count(ID("<global-img>")) == 1


def test_ask_and_batch(folder_of, expected, path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    folder, flags = str(folder_of("smolvlm")), ["-t", "0", "--max-tokens", "9"]
    assert main(["ask", folder, "--image", str(path), "-i", "Who?", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected.token_ids
    lines = [{"messages": openais(URL)}, {"messages": pythons(str(path))}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    main(["batch", folder, str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl"), *flags])
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines()[-2:])
    assert good["text"] == expected.text and "no address or path" in bad["error"]


def test_a_chat_is_saved_with_its_pictures(smol, expected, path, tmp_path):
    first, second = Conversation(smol, GIVEN), Conversation(smol, GIVEN)
    run_command(first, "image", f"'{path}'")
    assert "".join(piece.text for piece in first.answer("Who?")) == expected.text
    run_command(first, "save", file := str(tmp_path / "chat.json"))
    run_command(second, "load", file)
    for conversation in first, second:
        list(conversation.answer("Why?"))
    assert first.last.tokens == second.last.tokens and len(second.last.tiles) == 7
    with pytest.raises(ValueError, match="damaged"):
        run_command(first, "image", file)


def test_each_dialect(smol, expected):
    source = {"type": "base64", "media_type": "image/png", "data": TEXT}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "Who?"}]
    items = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Who?"}]
    options = {"options": {"temperature": 0, "num_predict": 9}}
    with serving(smol) as served:
        served.chat(openais(URL), **GIVEN)
        served.client.responses.create(
            input=[{"role": "user", "content": items}], temperature=0, max_output_tokens=9
        )
        served.anthropic.messages.create(
            model="any",
            messages=[{"role": "user", "content": blocks}],
            max_tokens=9,
            extra_body=GIVEN,
        )
        served.ollama.chat(
            "any", [{"role": "user", "content": "Who?", "images": [DATA]}], **options
        )
        served.ollama.generate("any", "Who?", images=[DATA], **options)
        assert [g.completion().token_ids for g in served.valve.added] == [expected.token_ids] * 5
        assert "vision" in served.ollama.show("any").capabilities
        assert served.client.models.list().data[0].sees_pictures


def test_what_the_server_refuses(smol, path):
    large = base64.b64encode(DATA + bytes(MAX_BODY_BYTES)).decode()
    many = [{"role": "user", "content": openais(URL)[0]["content"] * 17}] * 2
    with serving(smol) as served:
        for messages, words in (
            (openais(served.url), "no address or path"),
            (pythons(str(path)), "no address or path"),
            (openais(URL[:300]), "cut short"),
            (openais("data:;base64,\u00e9"), "base64"),
            (many, "32 pictures"),
            ([openais(URL)[0] | {"role": "system"}], "only in a user's"),
        ):
            assert words in error_of(served.ask(CHAT, {"messages": messages}), 400)["message"]
        assert served.chat(openais(f"data:;base64,{large}"), max_tokens=1).choices
        error_of(served.ask(CHAT, {"messages": [[]] * (MAX_BODY_BYTES // 3)}), 413)


def test_a_model_that_cannot_see_says_so(tiny, folder_of):
    with pytest.raises(ValueError, match="cannot see pictures"):
        tiny.chat(showing(PICTURE))
    blind = simdrt.load(folder_of("smolvlm"), chat_template="chatml", progress=False)
    with pytest.raises((ValueError, simdrt.SimdrtError), match="template"):
        blind.chat(showing(PICTURE))


@pytest.mark.parametrize(
    ("name", "limit", "n_tokens"),
    [("smolvlm", 16, 16), ("smolvlm", 100, 80), ("qwen3.5", 20, 15), ("gemma 4", 150, 126)],
)
def test_a_limit_on_tokens(folder_of, name, limit, n_tokens):
    model = simdrt.load(folder_of(name), image_tokens=limit, progress=False)
    parts = model.vision.parts(Picture(PICTURE), None)
    assert sum(getattr(each, "n_tokens", 0) for each in parts) == n_tokens
    with pytest.raises(ValueError, match="image_tokens"):
        simdrt.load(folder_of("gemma 3"), image_tokens=20, progress=False).chat(showing(PICTURE))


def test_a_template_that_takes_only_parts_loses_no_text(smol, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("smolvlm"), tmp_path / "model")
    template = TEMPLATE.replace("m.content is string", "false").replace("MARKER", "<image>")
    (folder / "chat_template.jinja").write_text(template)
    messages = [*showing(PICTURE), {"role": "assistant", "content": "So."}, *showing("And?")]
    ids = simdrt.load(folder, progress=False).chat(messages, max_tokens=1).prompt_ids
    assert ids == smol.chat(messages, max_tokens=1).prompt_ids


def test_a_text_run_imports_nothing_for_pictures(folder_of, python):
    script = (
        "import sys, simdrt; simdrt.load(sys.argv[1]).chat([{'role': 'user', 'content': 'a'}])\n"
    )
    script += "print([name for name in sys.modules if 'PIL' in name or 'tower' in name])"
    assert python("-c", script, folder_of("smolvlm")).stdout == "[]\n"


def test_bench(folder_of, path, capsys):
    command = ["bench", str(folder_of("smolvlm")), "--image", str(path), "--repeats", "1"]
    assert main([*command, "--json"]) == 0
    [row] = json.loads(capsys.readouterr().out)["rows"]
    assert row["n_picture_tokens"] == 7 * 16 and row["seconds"] > 0
    assert main([*command, "--vs", "llama.cpp"]) == 1 and "GGUF" in capsys.readouterr().err
    assert main([*command, "--depth", "9"]) == 2


def test_pictures_take_the_processors_template_and_texts_the_tokenizers(smol, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("smolvlm"), tmp_path / "model")
    own = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own.read_text()}))
    own.write_text("{% for m in messages %}Only text: {{ m.content }}{% endfor %}")
    model, chat = simdrt.load(folder, progress=False), showing(noise(), "Who?")
    ids, expected = ([*map(int, Turn(each, chat, {}).prompt_ids)] for each in (model, smol))
    assert ids == expected
    assert model.tokenizer.decode(Turn(model, showing("Hi"), {}).prompt_ids) == "Only text: Hi"
