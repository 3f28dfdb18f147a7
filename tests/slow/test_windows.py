"""Windows' Python, under Wine, gives this machine's bytes. `.ci/windows-python` makes one."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from simdrt.system import cpus

WINDOWS_PYTHON = os.environ.get("SIMDRT_WINDOWS_PYTHON")
pytestmark = pytest.mark.skipif(not WINDOWS_PYTHON, reason="needs SIMDRT_WINDOWS_PYTHON")

MODEL, PATIENCE = "modèle.gguf", 600  # seconds, which only turn a hang into a failure


@pytest.fixture(scope="module")
def folder(llama2c_data, tmp_path_factory):
    """With a space and an accent, as a Windows user's home often has."""
    folder = tmp_path_factory.mktemp("wine") / "José Q"
    shutil.copytree(llama2c_data, folder, copy_function=shutil.copyfile)
    run(sys.executable, folder, "quantize", "stories260K.bin", MODEL, "-q", "q4_0")
    return folder


def start(python, folder, *args):
    """Wine gives Python its standard streams only if they are pipes."""
    cache = {"SIMDRT_CACHE_DIR": f"Z:{folder}/cache"} if python == WINDOWS_PYTHON else {}
    return subprocess.Popen(
        [python, "-m", "simdrt", *args],
        cwd=folder,
        env=os.environ | cache | {"LC_ALL": "C.UTF-8"},
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    )


def run(python, folder, *args, typed=""):
    process = start(python, folder, *args)
    out, errors = process.communicate(typed.encode(), PATIENCE)
    assert process.returncode == 0, errors.decode(errors="replace")
    return out.decode().replace("\r\n", "\n")


def on_both(folder, *args, typed=""):
    return (run(python, folder, *args, typed=typed) for python in (WINDOWS_PYTHON, sys.executable))


def wait_until(is_done, process):
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def test_the_kernels_give_the_known_bits_and_windows_counts_the_cores(folder):
    facts = json.loads(run(WINDOWS_PYTHON, folder, "info", "--check", "--json"))
    assert len(facts["check"]) == 4 and all(facts["check"].values())
    assert facts["n_threads"] == cpus.cores().n_physical and facts["cpu"] == cpus.cpu_name()


def test_quantize_writes_the_same_file(folder):
    written = []
    for python in WINDOWS_PYTHON, sys.executable:  # a file holds its name, so both have this one
        run(python, folder, "quantize", "stories260K.bin", "quantisé.gguf", "-q", "q4_0")
        written.append((folder / "quantisé.gguf").read_bytes())
        (folder / "quantisé.gguf").unlink()
    assert written[0] == written[1]


def test_generate(folder):
    theirs, ours = on_both(folder, "generate", MODEL, "-i", "Zoë 🐕 ran", "-s", "1", "-j", "2")
    assert theirs == ours and ours.startswith("Zoë 🐕 ran") and len(ours) > 200


def test_a_regex_which_is_tried_in_a_child_process(folder):
    theirs, ours = on_both(folder, "generate", MODEL, "--regex", "[a-z ]{9}[.]", "-s", "1")
    assert theirs == ours and ours.endswith(".\n")


def test_chat(folder):
    flags = "-s", "1", "--max-tokens", "30"
    theirs, ours = on_both(folder, "chat", MODEL, *flags, typed="Où is Zoë 🐕?\r\nAnd Tom?\r\n")
    assert theirs == ours and len(ours) > 80


def test_a_killed_batch_job_resumes(folder):
    lines = (json.dumps({"prompt": f"Zoë had {n} cats"}, ensure_ascii=False) for n in range(300))
    (folder / "in.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    job, output = ["batch", MODEL, "in.jsonl", "-s", "1", "--max-tokens", "200"], folder / "a.jsonl"
    with start(WINDOWS_PYTHON, folder, *job[:3], output.name, *job[3:]) as process:
        wait_until(lambda: output.exists() and output.stat().st_size, process)
        process.kill()
    assert 0 < len(output.read_bytes().splitlines()) < 300
    run(WINDOWS_PYTHON, folder, *job[:3], output.name, *job[3:])
    run(sys.executable, folder, *job[:3], "b.jsonl", *job[3:])
    assert output.read_bytes() == (folder / "b.jsonl").read_bytes()


def test_the_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    body = {"prompt": "Zoë ran", "max_tokens": 40, "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with start(WINDOWS_PYTHON, folder, "serve", MODEL, "--port", str(port)) as process:
        try:
            wait_until(is_listening, process)
            with urllib.request.urlopen(request, timeout=PATIENCE) as response:
                text = json.load(response)["choices"][0]["text"]
        finally:
            process.kill()
    flags = "-i", "Zoë ran", "--max-tokens", "40", "-t", "0"
    assert f"Zoë ran{text}\n" == run(sys.executable, folder, "generate", MODEL, *flags)
