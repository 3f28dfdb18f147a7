"""The server as a real process."""

import contextlib
import http.client
import json
import os
import re
import select
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import tokenizers

import simdrt
from tests import signals
from tests.builders import TinyLlama

PATIENCE = 60  # seconds; it only turns a hang into a failure
TEXT, CHAT, KEY = "/v1/completions", "/v1/chat/completions", "sesame"
HELLO = [{"role": "user", "content": "Hello"}]

# The command, with less patience for a client that reads nothing.
IMPATIENT = """
import contextlib, sys
from simdrt.cli.main import main
with contextlib.suppress(ImportError):
    from simdrt.server import listener, replies
    listener.URGENT_STALL_SECONDS, replies.SET_ASIDE_SECONDS = 0.5, 0.01
sys.exit(main())
"""

# The command, but it encodes a long text again and again until the prompt "enough" comes. Python
# takes the GIL from no thread here, so others run only if the tokenizer gives it up.
ENDLESS_ENCODING = """
import sys
from simdrt.cli.main import main
from simdrt.tokenizer.base import Tokenizer
encode, texts = Tokenizer.encode, set()
def encode_until_told(tokenizer, text, **options):
    texts.add(text)
    if len(text) > 50_000:
        sys.setswitchinterval(1000)
        print("encoding", file=sys.stderr, flush=True)
        while "enough" not in texts:
            encode(tokenizer, text, **options)
    return encode(tokenizer, text, **options)
Tokenizer.encode = encode_until_told
sys.exit(main())
"""


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.port = int(self.logged(r"serving at http://127\.0\.0\.1:(\d+)")[1])

    def logged(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(pattern, self._log.read_text("utf-8"))):
            assert time.monotonic() < deadline and self.process.poll() is None
            time.sleep(0.01)
        return found

    def send(self, path, key=KEY, method="POST", **fields):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request(method, path, json.dumps(fields), {"Authorization": f"Bearer {key}"})
        return connection

    def ask(self, path=TEXT, **fields):
        with contextlib.closing(self.send(path, **fields)) as connection:
            return (response := connection.getresponse()).status, json.load(response)

    def choice(self, path=TEXT, **fields):
        status, body = self.ask(path, **fields)
        assert status == 200, body
        return body["choices"][0]


@contextlib.contextmanager
def started(model, folder, program=("-m", "simdrt")):
    command, log = [sys.executable, *program, "serve", model, "--port=0", "-j=1"], folder / "log"
    env = os.environ | {"SIMDRT_API_KEY": KEY}
    with (
        log.open("wb") as file,
        subprocess.Popen(command, stderr=file, env=env) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tiny, tiny_path, tmp_path_factory):
    with started(tiny_path, tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="module")
def thinker_path(tmp_path_factory):
    """With a long context, and a `tokenizer.json` that has reasoning's tags."""
    folder = tmp_path_factory.mktemp("thinker")
    TinyLlama(vocab_size=302, max_position_embeddings=2**15).save_hugging_face(folder)
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text("utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {piece: id for piece, id in vocabulary.items() if id < 300}
    inner = tokenizers.Tokenizer.from_str(json.dumps(tokenizer))
    inner.add_tokens(["<think>", "</think>"])
    inner.save(str(path))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
        "{% if enable_thinking is false %}<think></think>{% endif %}",
        "ascii",
    )
    simdrt.load(folder, progress=False)  # any compiling is done outside the server's patience
    return folder


@pytest.fixture(scope="module")
def thinker(thinker_path):
    with started(thinker_path, thinker_path) as running:
        yield running


def test_stalled_clients_hold_up_neither_others_nor_the_end(tiny, tiny_path, tmp_path):
    request = {"prompt": "a", "n": 32, "max_tokens": 390, "ignore_eos": True, "logprobs": 20}
    program = "-c", signals.receiver(tmp_path) + IMPATIENT
    with started(tiny_path, tmp_path, program) as server, contextlib.ExitStack() as held:
        for _ in range(8):
            stalled = server.send(TEXT, stream=True, **request)
            held.callback(stalled.close)
            assert select.select([stalled.sock], [], [], PATIENCE)[0]  # it has its places
        deadline = time.monotonic() + PATIENCE
        while (answer := server.ask(prompt="Once", temperature=0))[0] == 429:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        expected = tiny.generate("Once", temperature=0, max_tokens=16)
        assert answer[1]["choices"][0]["text"] == expected.text

        held.callback((last := server.send(TEXT, stream=True, **request)).close)
        assert select.select([last.sock], [], [], PATIENCE)[0]
        signals.send(server.process, tmp_path, signals.GENTLE)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_lack_of_address_space_fails_one_request(tmp_path):
    large_pages = TinyLlama(num_hidden_layers=16, head_dim=512)
    simdrt.load(model := large_pages.save_hugging_face(tmp_path / "model"), progress=False)
    short = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 3}
    with started(model, tmp_path) as server:
        expected, process = server.choice(**short), psutil.Process(server.process.pid)
        limit = process.memory_info().vms + 28 * 2**20  # for one more block of pages, and not two
        process.rlimit(psutil.RLIMIT_AS, (limit, limit))
        status, body = server.ask(prompt=[9] * 390)
        assert server.choice(**short) == expected
        assert (status, body["error"]["code"]) == (503, "not_enough_memory")


def test_others_are_answered_while_a_very_long_prompt_is_encoded(thinker_path, tmp_path):
    with (
        started(thinker_path, tmp_path, ("-c", ENDLESS_ENCODING)) as server,
        contextlib.closing(server.send(TEXT, prompt="a b1," * 20_000)) as long,
    ):
        server.logged("encoding")
        for prompt in "a", "enough":
            assert server.choice(prompt=prompt, max_tokens=1)
        assert json.load(long.getresponse())["error"]["code"] == "context_length_exceeded"


def test_no_reasoning_effort_is_no_reasoning(thinker):
    eager_to_think = {"messages": HELLO, "max_tokens": 3, "logit_bias": {"300": 100}}
    message = thinker.choice(CHAT, **eager_to_think)["message"]
    assert message["reasoning_content"] and not message["content"]
    message = thinker.choice(CHAT, reasoning_effort="none", **eager_to_think)["message"]
    assert "<think>" not in message["content"] and not message.get("reasoning_content")


def test_a_seed_of_minus_one_is_random(server):
    texts = {server.choice(prompt="a", seed=-1, ignore_eos=True)["text"] for _ in range(3)}
    assert len(texts) == 3


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_with_logprobs_scores_the_prompt(server, max_tokens):
    logits = TinyLlama().logits(ids := [1, 270, 9, 280])
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(3), ids[1:]]
    choice = server.choice(prompt=ids, echo=True, logprobs=0, max_tokens=max_tokens, seed=1)
    first, *scores = choice["logprobs"]["token_logprobs"]
    assert first is None and len(scores) == 3 + max_tokens
    assert scores[:3] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("field", [{"top_k": -1}, {"cache_prompt": True}, {"cache_prompt": False}])
def test_fields_that_change_no_answer(server, tiny, field):
    expected = tiny.generate("a", seed=1, top_p=1, max_tokens=16).text
    assert server.choice(prompt="a", seed=1, **field)["text"] == expected


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_a_limit_of_minus_one_is_the_end_of_the_context(server, name):
    for path, asked in (TEXT, {"prompt": "a"}), (CHAT, {"messages": HELLO}):
        status, body = server.ask(path, ignore_eos=True, **asked, **{name: -1})
        assert status == 200 and body["usage"]["total_tokens"] == 401


def test_repetition_penalty_covers_the_whole_text(server):
    llama, ids = TinyLlama(), [*range(3, 250)]
    for _ in range(3):
        logits, seen = llama.logits(ids)[-1], list(set(ids))
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 5, logits[seen] * 5)
        ids.append(int(logits.argmax()))
    asked = {"prompt": ids[:-3], "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    whole = server.choice(repetition_penalty=5, echo=True, **asked)["text"]
    assert whole == server.choice(prompt=ids, echo=True, max_tokens=0)["text"]
    assert whole != server.choice(repeat_penalty=5, echo=True, **asked)["text"]  # the last 64


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_null_content_is_an_empty_text(thinker, role):
    def answer(content):
        messages = [{"role": role, "content": content}, *HELLO]
        return thinker.choice(CHAT, messages=messages, seed=1, max_tokens=9)

    assert answer(None) == answer("")


def test_each_request_is_logged_with_no_secret(server):
    server.choice(prompt="private", max_tokens=2, ignore_eos=True)
    server.ask("/v1/models/private")
    server.ask("/health", method="private")
    server.ask("/private%1b[2J%0a?key=private")
    log = server.logged(r"(?s).*POST other 404")[0]
    assert "POST /v1/models/{id:path} 405" in log and "other /health 405" in log
    assert re.search(r"(?m)^POST /v1/completions 200 in .* 2 new$", log)
    assert "private" not in log and KEY not in log


def test_the_key_may_come_from_the_environment(server):
    assert server.ask(prompt="a", key="wrong")[0] == 401 and server.ask(prompt="a")[0] == 200
