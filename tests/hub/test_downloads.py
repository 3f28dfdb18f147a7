"""Downloads, from a stand-in for the hub on this machine."""

import contextlib
import hashlib
import json
import os
import re
import runpy
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import CompletedProcess

import pytest
from huggingface_hub import constants, hf_hub_download

import simdrt
from simdrt.checkpoints.sources import open_model, tokenizer_for
from simdrt.cli.main import main
from simdrt.families.llama import LLAMA
from simdrt.hub import cache, catalogue, downloads
from simdrt.hub.names import locate, locate_adapter
from simdrt.runtime import linker
from tests.builders import TinyLlama
from tests.checkpoints.test_adapters import Lora
from tests.model.tiny_encoders import PIECES, save_encoder
from tests.tokenizer.test_sentencepiece import write_tokenizer_model

COMMIT, V1_COMMIT = "0123456789" * 4, "abcde" * 8


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0].replace(COMMIT, "main").replace(V1_COMMIT, "v1")
        body = self.listing(path) if path.startswith("/api/") else self.server.files.get(path)
        body, status = (None, 403) if path.endswith(self.server.breaks_at) else (body, None)
        etag, asked = hashlib.sha256(body or b"").hexdigest(), self.headers["Range"]
        if is_part := body is not None and asked and self.server.has_ranges:
            (first, last), size = map(int, re.findall(r"\d+", asked)), len(body)
            body, status = body[first : last + 1], 206 if first < size else 416
        self.send_response(status or (self.server.refusal if body is None else 200))
        if is_part:
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{size}")
        self.send_header("X-Repo-Commit", V1_COMMIT if "/v1/" in path else COMMIT)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        return body or b""

    def listing(self, path):
        owner, repo, kind, revision, *_ = *path.split("/")[3:], "revision", "main"
        start = f"/{owner}/{repo}/resolve/{revision}/"
        names = [name.removeprefix(start) for name in self.server.files if name.startswith(start)]
        tree = [{"type": "file", "path": name, "size": 0, "oid": ""} for name in names]
        info = {"id": f"{owner}/{repo}", "sha": V1_COMMIT if revision == "v1" else COMMIT}
        info["siblings"] = [{"rfilename": name} for name in names]
        return json.dumps(tree if kind == "tree" else info).encode() if names else None

    def do_GET(self):
        self.server.n_sent += len(body := self.do_HEAD())
        with contextlib.suppress(ConnectionError):  # it has read enough
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch, capsys):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
    server.cache, server.refusal, server.breaks_at = tmp_path / "cache", 404, ()
    server.has_ranges, server.n_sent = True, 0
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.chdir(tmp_path)

    def command(*args):
        return CompletedProcess(args, main(list(map(str, args))), *capsys.readouterr())

    server.simdrt = command
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def located(*names, find=locate):
    """Each one's text, its folder's files, or its refusal."""

    def outcome(name):
        try:
            path = find(name, False)
        except simdrt.SimdrtError as error:
            return str(error)
        return path.read_text() if path.is_file() else listed(path)

    return list(map(outcome, names))


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def no_downloads(hub, stories, monkeypatch):
    """An empty cache of simdrt's own. The kernels of `stories` are linked already."""
    monkeypatch.setenv("SIMDRT_CACHE_DIR", str(hub.cache))


@pytest.fixture
def tinyllamas(hub, no_downloads, llama2c_data):
    for name in "stories260K.bin", "tok512.bin":
        hub.files[f"/karpathy/tinyllamas/resolve/main/stories260K/{name}"] = (
            llama2c_data / name
        ).read_bytes()
    return hub


def test_a_catalogue_name_downloads_once_with_progress(tinyllamas, llama2c_expected):
    case = llama2c_expected["generate"][0]
    first = tinyllamas.simdrt("generate", "stories260K.bin", *case["args"])
    assert first.stdout == case["stdout"], first.stderr
    assert "stories260K.bin: 100%" in first.stderr and "tok512.bin: 100%" in first.stderr
    assert "%|" not in first.stderr  # a pipe gets no bar
    tinyllamas.requests.clear()
    assert tinyllamas.simdrt("generate", "stories260K", *case["args"]).stdout == case["stdout"]
    assert tinyllamas.requests == []


def test_a_lone_checkpoint_downloads_only_its_tokenizer(tinyllamas, llama2c_data, tmp_path):
    shutil.copyfile(llama2c_data / "stories260K.bin", tmp_path / "stories260K.bin")
    result = tinyllamas.simdrt("generate", "stories260K.bin", "-t", 0, "-n", 4)
    assert result.stdout == "Once upon a time\n" and "using the tokenizer" in result.stderr
    assert not any(path.endswith("stories260K.bin") for path in tinyllamas.requests)


def test_a_catalogue_file_that_is_refused_can_be_fetched_by_hand(hub, no_downloads, llama2c_data):
    cases = ("stories260K.bin", 401, "its path"), ("tok512.bin", 403, "it with -z")
    for name, status, instead in cases:
        hub.refusal = status
        message = hub.simdrt("generate", "stories260K").stderr
        address = f"https://huggingface.co/karpathy/tinyllamas/resolve/main/stories260K/{name}"
        assert "login" not in message and f"({status}); get {address} " in message
        folder = re.search(f"put it in (.*), or name {instead}$", message)[1]
        Path(shutil.copy(llama2c_data / name, folder)).chmod(0o666)
    assert hub.simdrt("generate", "stories260K", "-t", 0, "-n", 4).stdout == "Once upon a time\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix's permissions")
def test_a_download_is_private_or_else_is_hashed_again(hub, monkeypatch):
    monkeypatch.setenv("SIMDRT_CACHE_DIR", str(hub.cache))
    hub.files["/a.bin"], digest = b"right", hashlib.sha256(b"right").hexdigest()
    entry, umask = catalogue.Entry("a.bin", 5, digest, "MIT", url=f"{hub.url}/a.bin"), os.umask(0)
    try:
        path = entry.fetch(progress=False)
    finally:
        os.umask(umask)
    modes = [each.stat().st_mode & 0o777 for each in (path, *path.parents[:2])]
    assert modes == [0o644, 0o755, 0o755]
    path.chmod(0o666)
    assert entry.find() == path
    path.write_bytes(b"wrong")
    assert entry.find() is None and entry.fetch(progress=False).read_bytes() == b"right"


def test_a_download_with_the_wrong_hash_is_not_kept(hub, monkeypatch):
    monkeypatch.setenv("SIMDRT_CACHE_DIR", str(hub.cache))
    hub.files["/karpathy/tinyllamas/resolve/main/stories15M.bin"] = b"something else"
    result = hub.simdrt("generate", "stories15M")
    assert result.returncode == 1 and "does not match its SHA-256" in result.stderr
    assert not [path for path in (hub.cache / "downloads").rglob("*") if path.is_file()]


def test_llama_2s_tokenizer_comes_from_its_url(
    hub, no_downloads, llama2c_data, tmp_path, monkeypatch
):
    entry = replace(catalogue.tokenizers()[32000], url=f"{hub.url}/tokenizer.bin")
    monkeypatch.setattr(catalogue, "tokenizers", lambda: {32000: entry})
    path = TinyLlama(vocab_size=32000).save_llama2c(tmp_path / "stories15M.bin")
    (tmp_path / "tokenizer.bin").unlink()
    source = open_model(path, False)
    with pytest.raises(simdrt.SimdrtError, match=r"download tokenizer\.bin: .*404.*; get http"):
        tokenizer_for(source, None, False)
    hub.files["/tokenizer.bin"] = (llama2c_data / "tokenizer.bin").read_bytes()
    assert tokenizer_for(source, None, False).encode("Once") == [1, 9038]


def publish(hub, folder, revision="main"):
    hub.files |= {
        f"/owner/tiny/resolve/{revision}/{path.relative_to(folder).as_posix()}": path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


@pytest.mark.parametrize("n_shards", [1, 3])
def test_a_hub_name_downloads_once(n_shards, hub, tmp_path):
    publish(hub, folder := TinyLlama().save_hugging_face(tmp_path / "source", n_shards))
    expected = simdrt.load(folder, progress=False).generate("a", seed=1, max_tokens=9).token_ids
    for is_first in True, False:
        hub.requests.clear()
        result = hub.simdrt(
            "generate", "owner/tiny", "-i", "a", "-s", 1, "--max-tokens", 9, "--json"
        )
        assert json.loads(result.stdout or "{}").get("token_ids") == expected, result.stderr
        assert bool(hub.requests) == is_first == ("safetensors: 100%" in result.stderr)


@pytest.mark.parametrize("name", ["bert by its first token", "bert reranker"])
def test_an_encoder_downloads_once(name, hub, tmp_path):
    folder, reranks = save_encoder(tmp_path / "source", name), "reranker" in name
    if reranks:  # as older repositories are
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.txt").write_text("\n".join(PIECES))
    publish(hub, folder)
    encoder = simdrt.load_encoder(folder, progress=False)
    expected = encoder.rerank("q", ["a"]) if reranks else encoder.embed(["a"])
    for is_first in True, False:
        hub.requests.clear()
        result = hub.simdrt("embed", "owner/tiny", "-i", "a", "--json", *["--rerank=q"] * reranks)
        assert result.returncode == 0, result.stderr
        values = json.loads(result.stdout)["scores" if reranks else "embeddings"]
        assert (expected == expected.dtype.type(values)).all() and bool(hub.requests) == is_first


def test_a_model_of_the_other_kind_is_refused_before_its_weights(hub, tmp_path):
    for command, save in ("generate", save_encoder), ("embed", TinyLlama().save_hugging_face):
        hub.files.clear()
        shutil.rmtree(tmp_path / "hf", ignore_errors=True)
        publish(hub, save(tmp_path / command))
        assert "; use `simdrt " in hub.simdrt(command, "owner/tiny", "-i", "a").stderr
        assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_a_split_gguf_by_its_hub_name(hub, tmp_path):
    (tmp_path / "source").mkdir()
    TinyLlama().save_gguf(tmp_path / "source" / "m.gguf", split_max_tensors=12)
    publish(hub, tmp_path / "source")
    for is_first in True, False:
        hub.requests.clear()
        result = hub.simdrt("generate", "owner/tiny/m-00001-of-00002.gguf", "--max-tokens", 2)
        assert result.returncode == 0 and bool(hub.requests) == is_first, result.stderr


def test_another_architecture_is_refused_before_its_weights_download(hub, tmp_path, no_plugins):
    publish(hub, TinyLlama(model_type="mamba").save_hugging_face(tmp_path / "source"))
    assert "'mamba' is not supported" in hub.simdrt("generate", "owner/tiny").stderr
    assert not any(path.endswith(".safetensors") for path in hub.requests)
    simdrt.register(LLAMA._replace(architecture="mine", model_types=("mamba",)))
    assert open_model("owner/tiny", False).checkpoint.architecture == "mine"


def test_a_name_that_the_hub_lacks(hub):
    result = hub.simdrt("generate", "owner/nothing")
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "cannot download owner/nothing" in result.stderr


def cache_by_hand(folder, tmp_path, but=()):
    """With copies for links, as on Windows, and no note of what the repository lacks."""
    repo = tmp_path / "hf" / "models--owner--tiny"
    shutil.copytree(folder, repo / "snapshots" / COMMIT, ignore=shutil.ignore_patterns(*but))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    return repo


@pytest.mark.parametrize("missing", ["[gs]*.json", "*.index.json", "adapter_model.safetensors"])
def test_what_a_cache_lacks_is_fetched_once(missing, hub, tmp_path):
    folder = Lora().save_peft(TinyLlama().save_hugging_face(tmp_path / "source", n_shards=2))
    for name in "generation_config.json", "special_tokens_map.json":
        (folder / name).write_text("{}")
    publish(hub, folder)
    cache_by_hand(folder, tmp_path, [missing])
    for is_first in True, False:
        hub.requests.clear()
        assert located("owner/tiny") == [listed(folder)] and bool(hub.requests) == is_first


def test_only_what_is_needed_comes_and_only_the_library_writes(hub, tmp_path):
    needed = listed(folder := TinyLlama().save_hugging_face(tmp_path / "source"))
    for name in "pytorch_model.bin", "vocab.json", "tokenizer.model", "README.md":
        (folder / name).write_text("?")
    publish(hub, folder)
    tokenizers = listed(locate("owner/tiny", False, with_weights=False))
    assert tokenizers == [name for name in needed if name != "model.safetensors"]
    assert located("owner/tiny") == [needed]
    assert listed(tmp_path / "hf" / "models--owner--tiny") == [
        "blobs",
        "refs",
        "snapshots",
        "trees",
    ]


@pytest.mark.parametrize(
    "lost", ["added_tokens.json", "tokenizer.json", "00002.safetensors", "adapter_config.json"]
)
def test_an_interrupted_download_is_never_taken_for_whole(lost, hub, tmp_path, monkeypatch):
    folder = Lora().save_peft(TinyLlama().save_hugging_face(tmp_path / "source", n_shards=2))
    (folder / "added_tokens.json").write_text("{}")
    publish(hub, folder)
    hub.breaks_at = lost
    assert located("owner/tiny")[0].startswith("cannot download")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert re.match("cannot download .* offline", located("owner/tiny")[0])
        if "token" in lost:
            with pytest.raises(simdrt.SimdrtError, match="cannot download"):
                simdrt.load_tokenizer("owner/tiny")
    hub.breaks_at = ()
    assert located("owner/tiny") == [listed(folder)]


def test_a_hub_that_stops_answering_between_two_requests(hub, tmp_path):
    publish(hub, folder := TinyLlama().save_hugging_face(tmp_path / "source"))
    cache_by_hand(folder, tmp_path, ["tokenizer_config.json"])
    hub.breaks_at = "/tree/main"  # the library then gives the folder as it is
    assert located("owner/tiny")[0].endswith("the hub stopped answering")


def test_a_hub_models_own_adapter_is_fetched(hub, tmp_path):
    publish(hub, folder := Lora().save_peft(TinyLlama().save_hugging_face(tmp_path / "source")))
    assert located("owner/tiny") == [listed(folder)]


def test_a_warm_start_needs_neither_the_network_nor_the_library(hub, tmp_path, python):
    publish(hub, TinyLlama().save_hugging_face(tmp_path / "source"))
    folder = locate("owner/tiny", False)
    hub.requests.clear()
    code = "import sys, simdrt; print(simdrt.load_tokenizer('owner/tiny').path.parent)"
    result = python("-c", code + "; print('huggingface_hub' in sys.modules)")
    assert result.stdout == f"{folder}\nFalse\n" and not hub.requests, result.stderr


@pytest.mark.parametrize("first", range(5))
def test_the_cache_is_where_the_library_has_it(first, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", str(tmp_path))
    names = "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"
    for rank, name in enumerate(names):
        monkeypatch.setenv(name, f"$PLACE/{name}" if rank % 2 else f"~/{name}")
        if rank < first:
            monkeypatch.delenv(name)
    assert cache.root() == Path(runpy.run_path(constants.__file__)["HF_HUB_CACHE"])


@pytest.mark.parametrize("notes", [".no_exist", ".simdrt_no_exist"])  # b834dc1's, from a mirror
def test_a_cache_that_notes_missing_files_needs_no_network(notes, hub, tmp_path):
    folder = write_tokenizer_model(TinyLlama().save_hugging_face(tmp_path / "source")).parent
    (folder / "tokenizer.json").unlink()
    absent = cache_by_hand(folder, tmp_path) / notes / COMMIT
    absent.mkdir(parents=True)
    for name in "tokenizer.json", "generation_config.json", "chat_template.jinja":
        (absent / name).touch()
    assert located("owner/tiny") == [listed(folder)] and not hub.requests


@pytest.mark.parametrize("reason", ["offline", "no server", "commit gone"])
def test_a_cache_that_cannot_be_completed_runs_with_a_notice(
    reason, hub, tmp_path, monkeypatch, caplog
):
    cache_by_hand(folder := TinyLlama().save_hugging_face(tmp_path / "source"), tmp_path)
    if reason == "no server":
        hub.shutdown()
        hub.server_close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", reason == "offline")
    assert located("owner/tiny") == [listed(folder)]
    assert "without any generation_config.json or chat_template.jinja" in caplog.text


def publish_names(hub, names, revision="main"):
    """Each file holds its own name and revision."""
    hub.files |= {f"/o/r/resolve/{revision}/{n}": f"{n}@{revision}".encode() for n in names}


def test_a_tag_picks_its_file_and_then_needs_no_network(hub):
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    others = ["m-Q4_K.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "README.md"]
    others.append("._m.Q4_K_M.gguf")
    publish_names(hub, ["m.Q4_K_M.gguf", "m-f16.gguf", *parts, *others])
    publish_names(hub, ["old-q4_k_m.gguf"], "v1")
    expected = {
        "o/r:q4_k_m": "m.Q4_K_M.gguf@main",
        "hf.co/o/r:F16": "m-f16.gguf@main",
        "o/r:Q8_0": f"{parts[0]}@main",
        "o/r@v1:Q4_K_M": "old-q4_k_m.gguf@v1",
        "https://huggingface.co/o/r/resolve/v1/old-q4_k_m.gguf?download=true": "old-q4_k_m.gguf@v1",
    }
    assert located(*expected) == [*expected.values()]
    assert any(path.endswith(parts[1]) for path in hub.requests)
    hub.requests.clear()
    assert located(*expected) == [*expected.values()] and not hub.requests


def test_a_tag_without_unsloths_prefix(hub):
    publish_names(hub, ["m-UD-Q4_K_XL.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"])
    assert located("o/r:Q4_K_XL", "o/r:UD-Q4_K_M", "o/r:Q4_K_M") == [
        f"m-{tag}.gguf@main" for tag in ("UD-Q4_K_XL", "UD-Q4_K_M", "Q4_K_M")
    ]
    hub.files.clear()
    assert located("o/r:Q4_K_XL") == ["m-UD-Q4_K_XL.gguf@main"]


@pytest.mark.parametrize("others", [[], ["config.json"]])
def test_a_missing_or_ambiguous_tag_lists_what_is_there(others, hub):
    publish_names(hub, ["a-Q4_0.gguf", "b-Q4_0.gguf", "a-Q8_0.gguf", "imatrix.gguf", *others])
    assert located("o/r", "o/r:Q5_0", "o/r:q4_0") == [
        "o/r holds GGUF files; name one as o/r:TAG, with one of Q4_0, Q8_0",
        "o/r has no GGUF file tagged Q5_0; its tags are Q4_0, Q8_0",
        "o/r has several files tagged q4_0; name one as o/r/FILE: a-Q4_0.gguf, b-Q4_0.gguf",
    ]
    assert not any(path.endswith(".gguf") for path in hub.requests)


def test_an_adapter_downloads_once(hub):
    files = ["adapter_config.json", "adapter_model.safetensors", "generation_config.json"]
    files += ["tokenizer.json", "tokenizer_config.json"]
    publish_names(hub, [*files, "optimizer.pt"], "v1")
    publish_names(hub, ["lora-f16.gguf"])
    for is_first in True, False:
        hub.requests.clear()
        found = located("hf.co/o/r/tree/v1", "o/r:F16", find=locate_adapter)
        assert found == [files, "lora-f16.gguf@main"] and bool(hub.requests) == is_first
    for name in files[2:]:  # as PEFT leaves the cache
        next(hub.cache.parent.rglob(name)).unlink()
    assert located("o/r@v1", find=locate_adapter) == [files]
    assert "cannot download o/r@v2 " in located("o/r@v2", find=locate_adapter)[0]


def test_a_revision_with_only_a_tokenizer_model(hub, tmp_path):
    folder = TinyLlama().save_hugging_face(tmp_path / "source")
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink()
    write_tokenizer_model(folder)
    publish(hub, folder, "v1")
    hub.files["/o/r/resolve/main/tokenizer.model"] = (folder / "tokenizer.model").read_bytes()
    for is_first in True, False:
        hub.requests.clear()
        for options in [], ["-z", "o/r"]:
            result = hub.simdrt("generate", "owner/tiny@v1", "--max-tokens", 2, *options)
            assert result.returncode == 0 and bool(hub.requests) == is_first, result.stderr


@pytest.mark.parametrize(
    ("name", "format"), [("owner/tiny", "q4_0"), ("owner/tiny/m-00001-of-00002.gguf", None)]
)
def test_the_right_kernels_compile_before_the_weights_arrive(
    name, format, hub, tmp_path, monkeypatch
):
    tiny = TinyLlama(torch_dtype="float32")
    folder = tiny.save_hugging_face(tmp_path / "source")
    tiny.save_gguf(folder / "m.gguf", {"ffn_down": "q8_0"}, split_max_tensors=12)
    publish(hub, folder)
    asked, load_kernels, hub_file = {}, linker.load_kernels, downloads.hub_file

    def noted(kernels, *args, **options):
        is_ahead = threading.current_thread().name == "simdrt-ahead"
        asked.setdefault(is_ahead, set()).update(kernels := list(kernels))
        return load_kernels(kernels, *args, **options)

    def once_compiled(*args, **options):
        for thread in threading.enumerate():
            if thread.name == "simdrt-ahead":
                thread.join()
        assert asked[True]
        return hub_file(*args, **options)

    monkeypatch.setattr(linker, "load_kernels", noted)
    monkeypatch.setattr(downloads, "hub_file", once_compiled)
    simdrt.load(name, quantize=format, progress=False)
    assert asked[True] == asked[False]


def test_a_hub_model_that_is_cached_without_its_template(hub, tmp_path):
    names = listed(folder := TinyLlama().save_hugging_face(tmp_path / "source"))
    (folder / "chat_template.jinja").write_text("Own:{{ messages[0].content }}")
    publish(hub, folder)
    for name in names:
        hf_hub_download("owner/tiny", name, cache_dir=tmp_path / "hf")
    tokenizer = simdrt.load_tokenizer("owner/tiny")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])
    assert tokenizer.decode(chat) == "Own:hi"


def test_nothing_asks_the_network_while_downloads_are_forbidden(tinyllamas, tmp_path, caplog):
    hub, names = tinyllamas, ["o/r", "o/r:Q4_0", "o/r/m-Q4_0.gguf", "stories260K"]
    publish(hub, folder := TinyLlama().save_hugging_face(tmp_path / "source"))
    publish_names(hub, ["m-Q4_0.gguf"])
    cache_by_hand(folder, tmp_path)
    refusals = [f"{name} is not downloaded; run `simdrt pull {name}`" for name in names]
    with downloads.forbidden(), ThreadPoolExecutor() as pool:
        with downloads.forbidden():
            assert located("o/r", find=locate_adapter)[0].endswith("pull MODEL --lora o/r`")
        assert pool.submit(located, *names).result() == refusals
        with pytest.raises(simdrt.SimdrtError, match=r"tok512\.bin is not .* `simdrt pull "):
            catalogue.tokenizers()[512].fetch(progress=False)
        assert located("owner/tiny") == [listed(folder)]
    assert not hub.requests and not caplog.text
    assert located("o/r:Q4_0") == ["m-Q4_0.gguf@main"]
