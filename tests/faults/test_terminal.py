"""The first release's faults at the terminal."""

import logging
import os
import select
import signal
import subprocess
import sys
import time

import pytest

from simdrt.cli import flags
from simdrt.cli.main import main


def refusal(capsys, *args):
    try:
        assert main(args)
    except SystemExit as exit:
        assert exit.code
    return capsys.readouterr().err


@pytest.mark.parametrize("prompt", [[], ["-i", "a"]])
def test_piped_text_stays_unread_and_gets_a_hint_if_there_is_no_prompt(
    prompt, tiny, tiny_path, python
):
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as stdin, open(writer, "wb", 0) as pipe:
        pipe.write(b"Once")  # it stays open, so reading it to its end would hang
        result = python("-m", "simdrt", "generate", tiny_path, *prompt, "-n", 1, stdin=stdin)
        assert result.returncode == 0 and ("-f -" in result.stderr) == (not prompt)
        assert not prompt or result.stdout == "a\n"
        pipe.close()
        assert stdin.read() == b"Once"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and terminals")
def test_ctrl_c_clears_a_half_typed_line(tiny, tiny_path):
    ours, theirs = os.openpty()

    def read_until(text):
        seen, limit = b"", time.monotonic() + 300
        while text not in seen:
            assert process.poll() is None and time.monotonic() < limit, seen
            if select.select([ours], [], [], 0.1)[0]:
                seen += os.read(ours, 4096)

    with subprocess.Popen(
        [sys.executable, "-m", "simdrt", "chat", tiny_path, "-c", "60", "--max-tokens", "1"],
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it
    ) as process:
        try:
            read_until(b"\n> ")
            os.write(ours, b"half")
            read_until(b"half")
            # Python misses a signal that comes while readline handles a key, until the next one.
            while process.poll() is None and not select.select([ours], [], [], 0.5)[0]:
                process.send_signal(signal.SIGINT)
            read_until(b"\n> ")
            os.write(ours, b"\x04")  # which ends the chat only on an empty line
            assert process.wait(timeout=120) == 0
        finally:
            process.kill()
            os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("args", "meant"),
    [
        ("genrate", "generate"),
        ("generate --temprature 0", "--temperature"),
        ("generate stories15", "stories15M"),
    ],
)
def test_a_mistyped_word_gets_did_you_mean(args, meant, capsys):
    assert f"did you mean {meant}?" in refusal(capsys, *args.split())


def test_help_has_examples(capsys):
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    assert "examples:\n  simdrt generate " in capsys.readouterr().out


def test_a_log_gets_plain_lines_and_no_bar(tiny, tiny_path, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "max_tokens": 1}\n' * 3)
    files = tiny_path, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    assert main(["batch", *map(str, files)]) == 0
    log = capsys.readouterr().err
    assert "\r" not in log and "|" not in log and "batch: 100% of 3" in log


def test_a_notice_spells_out_control_characters(tiny, monkeypatch, capsys):
    def load_with_a_notice(args, **_):
        logging.getLogger("simdrt.loaders").warning("reading %s", args.model)
        return tiny._loaded

    monkeypatch.setattr(flags, "load_model", load_with_a_notice)
    assert main(["generate", "a\x1b[2J\x9b.bin", "-n", "1"]) == 0
    assert "reading a\\x1b[2J\\x9b.bin\n" in capsys.readouterr().err


def test_messages_are_utf_8_whatever_the_code_page(python):
    done = python("-m", "simdrt", "generate", "./modèle.bin", env={"PYTHONIOENCODING": "cp1252"})
    assert "modèle" in done.stderr
