"""`simdrt pull` and `simdrt rm`, on a stand-in for the hub and a cache of each test's own."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir

import simdrt
from simdrt import background
from simdrt.checkpoints.sources import open_model
from simdrt.hub import catalogue, downloads
from simdrt.hub.names import locate
from simdrt.model import loading, weight_cache
from tests.builders import TinyLlama
from tests.checkpoints.test_adapters import Lora
from tests.hub.test_downloads import (  # noqa: F401 (fixtures)
    cache_by_hand,
    hub,
    no_downloads,
    publish,
    publish_names,
    tinyllamas,
)
from tests.model.tiny_encoders import save_encoder

# ruff: noqa: F811

needs_links = pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")


@pytest.fixture(autouse=True)
def packed(hub, tmp_path, monkeypatch):
    """Lists the weight cache, which takes tiny models too."""
    monkeypatch.setattr(loading, "MIN_CACHED_WEIGHTS", 1)
    monkeypatch.setattr(weight_cache, "cache_folder", lambda: tmp_path / "own")
    return lambda: {*(tmp_path / "own").glob("weights/*")}


@pytest.fixture
def source(hub, tmp_path):
    publish(hub, folder := TinyLlama().save_hugging_face(tmp_path / "source", n_shards=2))
    return folder


def run(name, **options):
    simdrt.load(name, quantize="q4_0", progress=False, **options)
    background.finish_deferred()


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def cached():
    """As the library sees it."""
    found = scan_cache_dir("hf")
    assert not found.warnings
    revisions = [(repo.repo_id, each) for repo in found.repos for each in repo.revisions]
    return sorted(f"{r}@{min(e.refs)} {f.file_name}" for r, e in revisions for f in e.files)


def answer(monkeypatch, line, meanwhile=lambda: None):
    class Terminal(io.StringIO):
        def isatty(self):
            meanwhile()
            return True

    monkeypatch.setattr(sys, "stdin", Terminal(line))


@pytest.mark.parametrize("name", ["owner/tiny", "owner/tiny/m-00001-of-00002.gguf"])
def test_what_is_pulled_is_not_loaded_and_runs_offline(name, hub, source, monkeypatch):
    TinyLlama().save_gguf(source / "m.gguf", split_max_tensors=12)
    publish(hub, source)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "Weights", None)
        first = hub.simdrt("pull", name)
    assert first.returncode == 0 and "100%" in first.stderr
    hub.requests.clear()
    assert hub.simdrt("pull", name).stdout == first.stdout == f"{locate(name, False)}\n"
    assert hub.simdrt("generate", name, "--max-tokens", 2).returncode == 0 and not hub.requests


@pytest.mark.parametrize("is_decoder", [False, True])
def test_an_encoder_is_pulled_with_its_pooling(is_decoder, hub, tmp_path):
    folder = save_encoder(tmp_path / "source")
    if is_decoder:
        TinyLlama().save_hugging_face(folder)
    publish(hub, folder)
    assert hub.simdrt("pull", "owner/tiny").returncode == 0
    with downloads.forbidden():
        assert open_model("owner/tiny", False, encodes=True).checkpoint.pooling


def test_an_adapter_and_a_tokenizer_are_pulled_too(hub, source, tmp_path):
    publish(hub, Lora().save_peft(tmp_path / "adapter"), "v1")
    hub.files["/o/z/resolve/main/tokenizer.json"] = (source / "tokenizer.json").read_bytes()
    words = "owner/tiny", "--lora", "owner/tiny@v1", "-z", "o/z"
    assert hub.simdrt("pull", *words).returncode == 0
    hub.requests.clear()
    assert hub.simdrt("generate", *words, "-i", "a", "-n", 3).returncode == 0 and not hub.requests


def test_pull_fails_where_a_run_would_go_on_without_a_file(hub, source, tmp_path):
    cache_by_hand(source, tmp_path)
    hub.files.clear()
    result = hub.simdrt("pull", "owner/tiny")
    assert result.returncode == 1 and "error: cannot download" in result.stderr


def test_a_gguf_file_that_cannot_run_is_not_pulled(hub, tmp_path):
    data = TinyLlama().save_gguf(tmp_path / "m.gguf").read_bytes()
    hub.files["/o/r/resolve/main/m.gguf"] = data.replace(b"llama", b"zebra")
    assert "'zebra' is not supported" in hub.simdrt("pull", "o/r/m.gguf").stderr
    assert not files_in("hf")


def test_a_catalogue_model_comes_with_its_tokenizer_and_goes(
    tinyllamas, llama2c_data, tmp_path, monkeypatch
):
    shutil.copy(llama2c_data / "tok512.bin", tmp_path)  # which a run elsewhere would not find
    monkeypatch.setattr(catalogue, "FOLDER", Path(shutil.copytree(catalogue.FOLDER, "models")))
    entry, own = catalogue.models()["stories260K"], catalogue.FOLDER / "stories260K.bin"
    own.unlink(missing_ok=True)
    assert tinyllamas.simdrt("pull", "stories260K").returncode == 0
    assert catalogue.tokenizers()[512].find()
    shutil.copy(entry.find(), own)
    assert tinyllamas.simdrt("rm", "stories260K", "--yes").stdout == "deleted 1.1 MB\n"
    assert "never deletes" in tinyllamas.simdrt("rm", "stories260K", "--yes").stderr
    assert own.exists() and not entry.cached_path.exists()


def test_models_shows_the_packed_weights_and_rm_takes_them(hub, source, packed, tmp_path):
    run(source)
    others = packed()
    run("owner/tiny"), run("owner/tiny", lora=Lora().save_peft(tmp_path / "adapter"))
    own = packed() - others
    n_bytes = sum(path.stat().st_size for path in own)
    listed = json.loads(hub.simdrt("models", "--json").stdout)["downloaded"][-1]
    assert len(own) == 2 and (listed["name"], listed["packed_bytes"]) == ("owner/tiny", n_bytes)
    assert f" {n_bytes / 1e6:.1f} MB  generate  owner/tiny" in hub.simdrt("models").stdout

    (tmp_path / "hf/models--owner--tiny/blobs/a.incomplete").write_bytes(bytes(10**6))
    n_bytes += 10**6 + sum(map(len, files_in(source).values()))
    hub.requests.clear()
    result = hub.simdrt("rm", "owner/tiny", "--yes")
    assert result.stdout == f"deleted {n_bytes / 1e6:.1f} MB\n" and not hub.requests
    assert all(f"{path.name}\n" in result.stderr for path in [*source.iterdir(), *own])
    assert packed() == others and not [*tmp_path.glob("hf/models--*")]


@pytest.mark.parametrize(("line", "code"), [(None, 2), ("", 1), ("\n", 1), ("no\n", 1), ("Y\n", 0)])
def test_rm_asks_first(line, code, hub, source, packed, monkeypatch):
    run("owner/tiny")
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))  # a pipe's answer does not count
    if line is not None:
        answer(monkeypatch, line)
    before, result = cached(), hub.simdrt("rm", "owner/tiny")
    assert result.returncode == code and "which other programs share" in result.stderr
    assert (cached(), len(packed())) == ((before, 1) if code else ([], 0))


def test_what_arrives_during_the_question_stays(hub, monkeypatch):
    publish_names(hub, ["m-Q4_0.gguf"])
    locate("o/r:Q4_0", False)
    answer(monkeypatch, "y\n", Path("hf/models--o--r/blobs/a.incomplete").touch)
    assert "changed meanwhile" in hub.simdrt("rm", "o/r:Q4_0").stderr and cached()


@pytest.mark.parametrize("kind", ["folder", "shard", "cached", "like a name", "gguf", "deleted"])
def test_of_a_path_only_the_packed_weights_go(kind, hub, source, packed, tmp_path):
    snapshot = locate("owner/tiny", False)
    path = {
        "shard": lambda: max(source.glob("*.safetensors")),
        "cached": lambda: snapshot,
        "like a name": lambda: shutil.copytree(source, "owner/tiny"),
        "gguf": lambda: TinyLlama().save_gguf(tmp_path / "m.gguf"),
        "deleted": lambda: TinyLlama().save_hugging_face(tmp_path / "gone"),
    }.get(kind, lambda: source)()
    before = files_in(tmp_path)
    run(path)
    assert packed()
    if kind == "deleted":
        shutil.rmtree(path)
        before = {file: data for file, data in before.items() if file.parent != path}
    assert [hub.simdrt("rm", path, "--yes").returncode for _ in range(2)] == [0, 1]
    assert files_in(tmp_path) == before


def test_an_adapters_packed_weights_go_with_it(hub, source, packed, tmp_path):
    run(source)
    plain = packed()
    run(source, lora=Lora().save_peft(tmp_path / "adapter"))
    assert hub.simdrt("rm", "adapter", "--yes").returncode == 0 and packed() == plain


def test_one_name_takes_one_model(hub, tmp_path):
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    files = ["a-Q4_0.gguf", "b-Q4_0.gguf", "mmproj-F16.gguf", *parts, "config.json"]
    publish_names(hub, files)
    hub.files["/o/r/resolve/v1/a-Q4_0.gguf"] = hub.files["/o/r/resolve/main/a-Q4_0.gguf"]
    for name in files:
        downloads.hub_file("o/r", name, False)
    shared = locate("o/r@v1/a-Q4_0.gguf", False)  # the two revisions have one blob
    shutil.copytree("hf/models--o--r", "hf/models--a--fork", symlinks=True)
    assert "several files tagged Q4_0" in hub.simdrt("rm", "o/r:Q4_0", "--yes").stderr
    steps = {
        "o/r": ["main config.json"],
        "hf.co/o/r:q8_0": [f"main {Path(part).name}" for part in parts],
        "o/r/a-Q4_0.gguf": ["main a-Q4_0.gguf"],
        "o/r:Q4_0": ["main b-Q4_0.gguf", "main mmproj-F16.gguf"],
        "o/r:Q4_0@v1": ["v1 a-Q4_0.gguf"],
    }
    for name, gone in steps.items():
        before = cached()
        assert shared.read_text() == "a-Q4_0.gguf@main"
        assert hub.simdrt("rm", name, "--yes").returncode == 0
        assert sorted({*before} - {*cached()}) == [f"o/r@{each}" for each in gone]
        blobs = {path.resolve() for path in tmp_path.glob("hf/*--r/blobs/*")}
        assert blobs <= {path.resolve() for path in tmp_path.glob("hf/*--r/snapshots/**/*")}
        assert "is not downloaded" in hub.simdrt("rm", name, "--yes").stderr
    assert [path.name for path in tmp_path.glob("hf/models--*")] == ["models--a--fork"]


def test_a_name_that_is_not_here_says_what_is(hub):
    assert hub.simdrt("rm", "o/r").stderr == "simdrt: error: 'o/r' is not downloaded\n"
    publish_names(hub, ["m-Q4_0.gguf"])
    locate("o/r:Q4_0", False)
    for name in "o/r", "o/r:Q8_0", "o/r@v1":
        assert hub.simdrt("rm", name, "--yes").stderr.endswith("; the cache has o/r:Q4_0\n")
    for name in "", "stories15M", "o/../r", "a\0":
        assert hub.simdrt("rm", name, "--yes").returncode
    assert cached()


def test_a_half_downloaded_model_and_a_cache_of_copies(hub, source, tmp_path):
    hub.breaks_at = "00002-of-00002.safetensors"
    assert hub.simdrt("pull", "owner/tiny").returncode == 1
    for _ in range(2):
        assert hub.simdrt("rm", "owner/tiny", "--yes").returncode == 0
        cache_by_hand(source, tmp_path)  # which needs the folder to be gone


@needs_links
@pytest.mark.parametrize("linked", ["file", "folder", "nothing"])
def test_a_users_files_behind_links_in_the_cache_stay(linked, hub, source):
    snapshot, before = locate("owner/tiny", False), files_in(source)
    link = snapshot if linked == "folder" else snapshot / "config.json"
    (shutil.rmtree if linked == "folder" else os.unlink)(link)
    link.symlink_to(source / {"file": "config.json", "folder": ""}.get(linked, linked))
    result = hub.simdrt("rm", "owner/tiny", "--yes")
    assert files_in(source) == before and snapshot.exists() == (linked != "file")
    assert ("delete that by hand" in result.stderr) == (linked != "file")


def test_a_cache_that_cannot_be_written(hub, source, monkeypatch):
    def refuse(path):
        raise PermissionError

    locate("owner/tiny", False)
    monkeypatch.setattr(os, "remove", refuse)
    before, result = cached(), hub.simdrt("rm", "owner/tiny", "--yes")
    assert result.returncode == 1 and "cannot delete" in result.stderr and cached() == before
