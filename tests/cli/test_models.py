"""`simdrt models`, and the completion that offers them."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from simdrt import load
from simdrt.hub import catalogue
from simdrt.hub.names import locate
from tests.builders import TinyLlama
from tests.cli.test_commands import simdrt  # noqa: F401 (a fixture)
from tests.model.tiny_encoders import save_encoder

COMMIT, OTHER_COMMIT = "0123456789" * 4, "abcde" * 8


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    cache, model = tmp_path_factory.mktemp("hub"), TinyLlama()

    def snapshot(repo, ref="main", commit=COMMIT):
        folder = cache / f"models--{repo.replace('/', '--')}"
        (folder / "snapshots" / commit).mkdir(parents=True)
        if ref:
            (folder / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
            (folder / "refs" / ref).write_text(commit)
        return folder / "snapshots" / commit

    model.save_hugging_face(snapshot("o/whole"), n_shards=2)
    model.save_hugging_face(snapshot("o/whole", "refs/pr/1", OTHER_COMMIT))
    model.save_hugging_face(snapshot("o/pinned", None))
    model.save_hugging_face(snapshot("ownerless"))
    save_encoder(snapshot("o/embedder"))
    save_encoder(snapshot("o/reranker"), "bert reranker")
    files = snapshot("o/files")
    for name in "m-Q4_0", "a-F16", "b-F16", "my model", "mmproj-Q8_0":
        model.save_gguf(files / f"{name}.gguf")
    # None of these can run.
    (files / "m-Q5_0.gguf").write_bytes((files / "m-Q4_0.gguf").read_bytes()[:-99])
    next(model.save_hugging_face(snapshot("o/half"), 2).glob("*.safetensors")).unlink()
    (model.save_hugging_face(snapshot("o/no-tokenizer")) / "tokenizer.json").unlink()
    model.save_hugging_face(snapshot("o/foreign"), settings={"model_type": "whisper"})
    (snapshot("o/damaged") / "config.json").write_text("{")
    (cache / "models--o--empty").mkdir()
    return cache


@pytest.fixture
def offline(hub_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr(catalogue, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))


def test_only_whole_models_that_run_are_listed(simdrt, offline, hub_cache):  # noqa: F811
    code, out, err = simdrt("models", "--json")
    listed = {each["name"]: each for each in json.loads(out)["downloaded"]}
    listed = {name: each for name, each in listed.items() if name not in catalogue.models()}
    writers = ["o/whole", "o/whole@refs/pr/1", f"o/pinned@{COMMIT}", "o/files:Q4_0"]
    writers += [f"o/files/{name}.gguf" for name in ("a-F16", "b-F16", "my model")]
    writers += [str(hub_cache / "models--ownerless" / "snapshots" / COMMIT)]
    tasks = dict.fromkeys(writers, "generate") | {"o/embedder": "embed", "o/reranker": "rerank"}
    assert (code, err) == (0, "") and {name: e["task"] for name, e in listed.items()} == tasks
    shards = Path(listed["o/whole"]["path"]).glob("*.safetensors")
    assert listed["o/whole"]["bytes"] == sum(shard.stat().st_size for shard in shards)
    for name in writers[3:]:
        assert locate(name, False) == Path(listed[name]["path"])
    text = simdrt("models")[1]
    assert all(name in text for name in tasks) and '  "o/files/my model.gguf"\n' in text


def test_each_name_of_a_folder_leads_to_it(simdrt, offline, monkeypatch):  # noqa: F811
    monkeypatch.setattr("simdrt.hub.cache.lacking", lambda *_: [])  # as after a download
    for each in json.loads(simdrt("models", "--json")[1])["downloaded"]:
        assert locate(each["name"], False) == Path(each["path"])
    assert load("o/whole@refs/pr/1", progress=False).config.vocab_size == 300


def test_the_catalogue_and_the_families(simdrt, offline, tmp_path, llama2c_data):  # noqa: F811
    folder = tmp_path / "downloads" / catalogue.models()["stories260K"].sha256[:16]
    folder.mkdir(parents=True)
    shutil.copy(llama2c_data / "stories260K.bin", folder)
    facts = json.loads(simdrt("models", "--json")[1])
    assert facts["catalogue"][0] == {"name": "stories260K", "bytes": 1056540, "is_downloaded": True}
    assert facts["downloaded"][0]["name"] == "stories260K"
    is_encoder = {family["architecture"]: family["is_encoder"] for family in facts["families"]}
    assert is_encoder["bert"] and not is_encoder["llama"]
    assert "bert" in simdrt("models")[1].partition("Families of encoders:")[2]


# Each Tab ends its process, so here one process takes several.
TABS = """
import functools, json, os, sys, argcomplete
from simdrt.cli.main import main
argcomplete.autocomplete = functools.partial(argcomplete.autocomplete, exit_method=sys.exit)
os.environ.update(_ARGCOMPLETE="1", _ARGCOMPLETE_SHELL="powershell", _ARGCOMPLETE_IFS="|")
os.environ["_ARGCOMPLETE_STDOUT_FILENAME"] = ".out"
for line in sys.argv[1:]:
    os.environ.update(COMP_LINE=line, COMP_POINT=str(len(line)))
    try:
        main([])
    except SystemExit:
        print(open(".out", encoding="utf-8").read())
"""


def test_what_tab_offers(python, hub_cache, tmp_path):
    (tmp_path / "notes[1]").mkdir()
    (tmp_path / "notes[1]" / "a.txt").touch()
    folder = f"notes[1]{os.sep}"
    offers = {
        "pe": "perplexity",
        "chat --top": "--top-p|--top-k",
        "chat -q q4": "q4_0|q4_k",
        "chat -t 0 o/wh": "o/whole|o/whole@refs/pr/1",
        "chat o/ha": "",
        "rm o/ha": "o/half",
        "rm o/em": "o/embedder",
        "rm Hugg": "",
        "pull stories4": "stories42M",
        "quantize stories4": "stories42M",
        "serve --embedder o/em": "o/embedder",
        "generate --draft no": folder,
        "generate -f notes[1]/": "notes[1]/a.txt",
        "generate --grammar - --lora no": folder,
        "batch m no": folder,
        "ask -i no": "",
        "ask --chat-template chat": "chatml",
        "bench --no-fuse qkv,ro": "qkv,rope",
        "bench --vs nu": "numpy",
        "bench --vs llama.cpp=no": f"llama.cpp={folder}",
    }
    lines, env = (f"simdrt {typed}" for typed in offers), {"HF_HUB_CACHE": str(hub_cache)}
    result = python("-c", TABS, *lines, env=env, cwd=tmp_path)
    assert dict(zip(offers, result.stdout.splitlines(), strict=False)) == offers, result.stderr


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("fish"), reason="needs fish")
def test_the_script_in_a_shell(simdrt, tmp_path):  # noqa: F811
    program = f"function simdrt; '{sys.executable}' -m simdrt $argv; end"
    script = f"{program}\n{simdrt('completion', 'fish')[1]}\ncomplete -C 'simdrt chat --tempe'"
    command = ["fish", "--no-config", "-c", script]
    assert subprocess.check_output(command, timeout=300).startswith(b"--temperature\t0 = greedy")


def test_a_start_imports_nothing_for_completion_or_mistakes(python):
    code = "import sys, simdrt.cli.parser as p; p.parse(['generate']); print(*sys.modules)"
    modules = set(python("-c", code).stdout.split())
    assert "simdrt.cli.generate" in modules and "simdrt.cli.models" not in modules
    assert not {"argcomplete", "difflib", "tqdm", "simdrt.hub.cache"} & modules
