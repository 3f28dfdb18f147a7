"""`simdrt serve` as a process: starting, refusing to start, and stopping."""

import contextlib
import functools
import logging
import re
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from http.client import HTTPConnection
from pathlib import Path

import pytest

from simdrt.cli import serve
from simdrt.cli.main import main
from simdrt.server import listener, monitoring
from tests import signals
from tests.builders import TinyLlama
from tests.server.helpers import ENDLESS, PATIENCE, client_of, wait_until

# The command, but each pass first reads a byte of stdin: closing that lets them all run.
HELD_SERVER = """
import os, sys
from simdrt.cli.main import main
from simdrt.generation.scheduler import Scheduler
step = Scheduler.step
Scheduler.step = lambda self: (os.read(0, 1), step(self))[1]
sys.exit(main())
"""


@contextlib.contextmanager
def started(*args, preamble=""):
    scratch = tempfile.TemporaryDirectory()
    program = signals.receiver(folder := Path(scratch.name)) + preamble + HELD_SERVER
    command = [sys.executable, "-c", program, "serve", *map(str, args), "--port", "0"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with scratch, subprocess.Popen(command, text=True, **pipes) as process:
        process.signal = functools.partial(signals.send, process, folder)
        try:
            line = next(line for line in process.stderr if line.startswith("serving at "))
            url, port = re.search(r"(http://127\.0\.0\.1:(\d+)/v1)", line).groups()
            with client_of(url, "sesame") as client:
                yield process, client, int(port)
        finally:
            process.kill()


def is_taken(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return True
    return False


def test_sigterm_finishes_what_is_running(tiny_path, tiny, tmp_path):
    draft = TinyLlama(seed=1).save_llama2c(tmp_path / "draft.bin")
    options = {"prompt": "Once", "seed": 1, "top_p": 1, "max_tokens": 50}
    flags = "--api-key", "sesame", "--draft", draft, "--allow-host=LLM.test"
    with started(tiny_path, *flags, "--cors=https://a.test:443/") as (process, client, port):
        cards = client.models.list(extra_headers={"Host": "llm.test", "Origin": "https://a.test"})
        assert [card.id for card in cards] == ["tiny.bin"]
        stream = client.completions.create(model=str(tiny_path), stream=True, **options)
        process.signal(signals.GENTLE)
        wait_until(lambda: not is_taken(port))
        process.stdin.close()
        assert "".join(chunk.choices[0].text for chunk in stream) == tiny.generate(**options).text
        assert process.wait(PATIENCE) == 0
        log = [line.partition(" in ")[0] for line in process.stderr if " /v1" in line]
        assert (process.stdout.read(), log) == (
            "",
            ["GET /v1/models 200", "POST /v1/completions 200"],
        )


def test_ctrl_c_drops_what_is_running(tiny_path):
    with started(tiny_path) as (process, client, _):
        stream = client.completions.create(model="", prompt="a", stream=True, logit_bias=ENDLESS)
        process.signal(signal.SIGINT)
        with pytest.raises(Exception, match=r"(?i)connection"):  # its type is the HTTP library's
            list(stream)
        process.stdin.close()
        assert process.wait(PATIENCE) == 130 and "Traceback" not in process.stderr.read()


def test_a_stderr_that_nobody_reads_holds_up_nothing(tiny_path):
    long_lines = "from simdrt.server import monitoring; monitoring.OTHER *= 2000\n"
    with started(tiny_path, preamble=long_lines) as (process, _, port):
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            for _ in range(150):  # more than a pipe holds
                connection.request("POST", "/missing")
                assert b"Not Found" in connection.getresponse().read()
        process.signal(signals.GENTLE)
        assert process.wait(PATIENCE) == 0


def test_lines_that_stderr_has_no_room_for_are_counted(monkeypatch, capfd):
    logger = logging.getLogger("simdrt.server")
    with monitoring.unblocked_log(logging.Formatter()):
        with monkeypatch.context() as full:
            full.setattr(monitoring, "MAX_WAITING_LINES", 0)
            logger.warning("one")
            logger.warning("two")
        logger.warning("thr\u00e9e")
    lines = capfd.readouterr().err.splitlines()
    assert lines == ["2 lines were dropped while stderr was blocked", "thr\\xe9e"]


def test_the_log_says_where_an_error_arose_and_quotes_nothing(capfd):
    card = "-".join(["4111"] * 4)

    def fail():
        try:
            int(card)
        except ValueError as error:
            raise ExceptionGroup(card, [KeyError(card), OSError(24, card, card)]) from error

    with monitoring.unblocked_log(logging.Formatter()), warnings.catch_warnings(action="always"):
        warnings.warn(card, stacklevel=1)
        try:
            fail()
        except ExceptionGroup:
            logging.getLogger("simdrt.server").exception("a pass failed")
            logging.getLogger("uvicorn.error").exception("Bad status %s", card)
            logging.getLogger("asyncio").exception(f"Exception in callback {card}")
    logged = capfd.readouterr().err
    assert "4111" not in logged and "py.warnings: warning" in logged
    for words in "int(card)", "in fail", "ValueError", "KeyError", "OSError: Too many open files":
        assert logged.count(words) >= 3


def test_the_log_spells_out_control_characters(tiny_path, monkeypatch, capfd):
    logger = logging.getLogger("simdrt.server")
    monkeypatch.setattr(listener.Server, "run_until_stopped", lambda _: logger.info("a\x1b[2Jb"))
    assert main(["serve", str(tiny_path), "--port=0"]) == 0
    assert "a\\x1b[2Jb" in capfd.readouterr().err


def test_an_empty_key_in_the_environment_is_refused_unless_the_flag_gives_one(monkeypatch, capsys):
    monkeypatch.setenv("SIMDRT_API_KEY", "")
    assert main(["serve", "./missing.bin", "--port=0"]) == 2
    assert "SIMDRT_API_KEY must be" in capsys.readouterr().err
    assert main(["serve", "./missing.bin", "--port=0", "--api-key=k"]) == 1


def test_a_busy_port_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "./missing.bin", "--port", str(port)]) == 1
    assert f"cannot listen on 127.0.0.1 port {port}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag", ["--api-key=", "--api-key=a b", "--port=65536", "--port=-1", "--allow-host=http://a"]
)
def test_bad_flags(flag, capsys):
    assert main(["serve", "./missing.bin", "--port=0", flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "origin", ["file://", "app://.", "vscode-webview://a1", "http://[::1]:443"]
)
def test_an_apps_origin_can_be_named(origin):
    assert serve._origin(origin) == origin


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "./missing.bin", "--port=0"]) == 1
    assert "`serve` extra" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("address", "flags", "warns"),
    [("::1", [], False), ("0.0.0.0", [], True), ("0.0.0.0", ["--api-key=k"], False)],
)
def test_an_open_server_is_warned_of(address, flags, warns, monkeypatch, capsys):
    class Unbound(contextlib.AbstractContextManager):
        """So that the test itself opens no port to the network."""

        def getsockname(self):
            return address, 8000

        def __exit__(self, *_):
            pass

    monkeypatch.setattr(listener, "listen", lambda host, port: Unbound())
    main(["serve", "./missing.bin", "--host", address, *flags])
    assert ("warning: anyone" in capsys.readouterr().err) == warns


def test_other_commands_do_without_the_extra(python):
    script = "import sys, simdrt.cli.parser as p; p.build_parser()\n"
    script += "print({'starlette', 'uvicorn'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"
