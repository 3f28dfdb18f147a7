import json
import os
import subprocess

import pytest

from tests.chat.scripted import QUESTION
from tests.cli.test_commands import simdrt  # noqa: F401 (a fixture)


def test_only_the_answer_is_printed(tiny, tiny_path, python):
    args = (
        "-m",
        "simdrt",
        "ask",
        tiny_path,
        "-s",
        1,
        "--max-tokens",
        9,
        "-y",
        "Be brief",
        "-i",
        "Hi",
    )
    typed = "\ufeffmore\r\nlines\r\n".replace(os.linesep, "\n")  # the pipe undoes that
    report = json.loads(python(*args, "--json", input=typed).stdout)
    assert "Be brief" in (prompt := tiny.tokenizer.decode(report["prompt_ids"]))
    assert "more\nlines\n\nHi [" in prompt and report["message"]["content"] == report["text"]
    result = python(*args[:-4], "-i", "Hi", "--regex", "[a-z]{20}", stdin=subprocess.DEVNULL)
    assert result.stdout == tiny.chat(QUESTION, seed=1, max_tokens=9, regex="[a-z]{20}").text + "\n"
    assert "seed 1, temperature 0.7, top-p 0.9, top-k 40\n(cut short" in result.stderr


@pytest.mark.parametrize("command", ["generate", "ask"])
def test_each_form_flag(simdrt, tiny_path, tmp_path, command):  # noqa: F811
    (schema := tmp_path / "schema").write_bytes(b'\xef\xbb\xbf{\r\n"const": "\xc3\xa9"}\r\n')
    (grammar := tmp_path / "grammar").write_bytes(b'\xef\xbb\xbfroot ::= "a" "b"\r\n')
    for flags, expected in (
        (["--json-schema", schema], "é"),
        (["--json-schema", ' {"enum": [1]}'], 1),
        (["--grammar", grammar], "ab"),
        (["--choice", "a", "--choice", "a"], "a"),
    ):
        code, out, _ = simdrt(command, tiny_path, "-f", grammar, "--json", *flags)
        report = json.loads(out)
        answer = json.loads(report["text"]) if "--json-schema" in flags else report["text"]
        assert (code, answer, report["finish_reason"]) == (0, expected, "stop")


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        (["ask", "--json-schema", '{"type": 1}'], 2, "json_schema: "),
        (["ask", "--json-schema", "lost.json"], 1, "lost.json"),
        (["ask", "--regex", "a", "--choice", "b"], 2, "not allowed with"),
        (["generate", "--no-think"], 2, "is for -m chat"),
        (["chat", "--chat-template", "lost"], 2, "chatml"),
        (["serve", "--cors", "localhost:3000/page"], 2, "--cors"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_opened(simdrt, flags, code, cause):  # noqa: F811
    found, _, err = simdrt(flags[0], "no such model", *flags[1:])
    assert found == code and cause in err
