"""`simdrt info` before a download, against what it says of the same model afterwards."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import constants

from simdrt.hub import catalogue, downloads
from simdrt.model import preview
from simdrt.system import memory
from tests.builders import TinyLlama
from tests.chat.scripted import HERMES, PLAIN
from tests.families import heads
from tests.hub.test_downloads import hub, no_downloads, publish, tinyllamas  # noqa: F401 (fixtures)
from tests.model.tiny_encoders import save_encoder

# ruff: noqa: F811

WIDE = {"hidden_size": 256, "intermediate_size": 4096}  # 27 MB


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(memory, "available_memory", lambda: 10**10)
    yield
    assert not [*scratch.iterdir()]


def facts_of(hub, *words):
    result = hub.simdrt("info", *words, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def with_gguf(folder):
    TinyLlama().save_gguf(folder / "m-Q8_0.gguf", {"ffn_down": "q8_0"}, split_max_tensors=12)
    return folder


def with_a_stored_copy(folder):
    model = TinyLlama()
    model.weights["lm_head.weight"] = model.weights["model.embed_tokens.weight"]
    return model.save_hugging_face(folder)


KINDS = {
    "shards": ("", "generate", lambda folder: TinyLlama().save_hugging_face(folder, 3)),
    "a stored copy": ("", "generate", with_a_stored_copy),
    "split gguf": (":Q8_0", "generate", with_gguf),
    "embedder": ("", "embed", save_encoder),
    "reranker": ("", "rerank", lambda folder: save_encoder(folder, "bert reranker")),
    "head": ("", "generate", lambda folder: heads.save_random(folder, "qwen3.5")[0]),
    "assistant": ("", "draft", lambda folder: heads.save_random(folder, "gemma 4")[1]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_says_the_same_before_and_after(kind, hub, tmp_path):
    (tag, task, save), folder = KINDS[kind], tmp_path / "source"
    folder.mkdir()
    publish(hub, save(folder))
    before = facts_of(hub, name := f"owner/tiny{tag}", "--plan")
    assert not Path("hf").exists() and "download   0." in hub.simdrt("info", name).stdout
    assert hub.simdrt("pull", name).returncode == 0
    hub.requests.clear()
    after = facts_of(hub, name, "--plan")
    n_bytes = sum(path.stat().st_size for path in Path("hf").glob("*/snapshots/**/*.*"))
    assert before == after | {"model": name, "download_bytes": n_bytes}
    assert (after["task"], after["problem"], after["download_bytes"]) == (task, None, 0)
    assert before["has_draft_head"] == (kind == "head") and not hub.requests


@pytest.mark.parametrize("name", ["owner/tiny", "owner/tiny/m.gguf"])
def test_only_headers_come(name, hub, tmp_path, monkeypatch):
    folder = (model := TinyLlama(**WIDE)).save_hugging_face(tmp_path / "source")
    model.save_gguf(folder / "m.gguf")
    publish(hub, folder)
    monkeypatch.setattr(downloads, "READ_BYTES", 100)  # so that each takes several requests
    facts = facts_of(hub, name)
    assert facts["n_parameters"] == sum(each.size for each in model.weights.values())
    assert hub.n_sent < facts["download_bytes"] / 10
    hub.has_ranges = False
    assert facts_of(hub, name) == facts


def test_a_catalogue_name(tinyllamas):
    before = facts_of(tinyllamas, "stories260K")
    assert not tinyllamas.cache.exists() and tinyllamas.n_sent < 10**5
    assert tinyllamas.simdrt("info", "stories260K").stderr == ""  # its widths fit no blocks
    catalogue.models()["stories260K"].fetch(progress=False)
    after = facts_of(tinyllamas, "stories260K")
    assert before == after | {"model": "stories260K", "download_bytes": 1_056_540}


@pytest.mark.parametrize(
    ("template", "tokens", "expected"),
    [
        (None, [], []),
        (PLAIN, ["<think>", "</think>"], ["chat"]),
        (HERMES, [], ["chat", "tools"]),
        (PLAIN + "<think>", ["<think>", "</think>"], ["chat", "reasoning"]),
        (None, ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], ["infill"]),
    ],
)
def test_what_it_can_do(template, tokens, expected, hub, tmp_path):
    folder = TinyLlama(vocab_size=310).save_hugging_face(tmp_path / "source")
    small = TinyLlama().save_hugging_face(tmp_path / "small")
    tokenizer = json.loads((small / "tokenizer.json").read_text("utf-8"))
    added = tokenizer["added_tokens"]
    added += [added[0] | {"id": 300 + n, "content": each} for n, each in enumerate(tokens)]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    publish(hub, folder)
    lines = hub.simdrt("info", "owner/tiny").stdout
    assert re.findall(r"^(\w+) +yes$", lines, re.MULTILINE) == ["runs", *expected]
    assert "\npictures   no\n" in lines


@pytest.mark.parametrize(
    ("file", "change", "reason"),
    [
        ("config.json", lambda data: data.replace(b"llama", b"zebra"), "'zebra' is not supported"),
        ("config.json", lambda data: b"", "config.json is empty"),
        ("model.safetensors", lambda data: data.replace(b"up_proj", b"up_prij"), "no tensor"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "simdrt reads F32"),
        ("model.safetensors", lambda data: b"\xff" * 99, "its header claims"),
        ("model.safetensors", lambda data: data[:99], "truncated"),
        ("m.gguf", lambda data: data.replace(b"llama", b"zebra"), "'zebra' is not supported"),
    ],
)
def test_why_it_will_not_run(file, change, reason, hub, tmp_path):
    TinyLlama().save_gguf(TinyLlama().save_hugging_face(folder := tmp_path / "source") / "m.gguf")
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    publish(hub, folder)
    for name in "owner/tiny", "source":
        result = hub.simdrt("info", name := name + "/m.gguf" * (file == "m.gguf"))
        assert result.stderr.startswith(f"simdrt: error: {name} will not run: ")
        assert result.returncode == 1 and reason in result.stderr and "scratch" not in result.stderr


def test_what_cannot_be_fetched_gets_no_verdict(hub, tmp_path, monkeypatch):
    def refusal(name="owner/tiny"):
        result = hub.simdrt("info", name)
        assert result.returncode == 1 and "will not run" not in result.stderr
        return result.stderr

    publish(hub, TinyLlama().save_hugging_face(tmp_path / "source"))
    assert "not found" in refusal("owner/other") and "not found" in refusal("owner/tiny/m.gguf")
    hub.breaks_at = "model.safetensors"
    assert "hf auth login" in refusal()
    del hub.files["/owner/tiny/resolve/main/model.safetensors"]
    assert "it has no model.safetensors" in refusal()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert "offline" in refusal() and "offline" in refusal("owner/tiny/m.gguf") and not hub.requests


def test_a_tokenizer_that_is_missing(hub, tmp_path):
    (TinyLlama().save_hugging_face(tmp_path / "source") / "tokenizer.json").unlink()
    publish(hub, tmp_path / "source")
    facts = facts_of(hub, "owner/tiny")
    assert facts["problem"].startswith("owner/tiny has no tokenizer.json")
    assert "tools" not in facts["abilities"]


def test_memory_against_the_machines(hub, tmp_path, monkeypatch):
    def verdict(spare):
        for name in "available_memory", "_most_memory":
            monkeypatch.setattr(memory, name, lambda: preview.RUNTIME_BYTES + spare)
        return re.search("runs +(.*)", hub.simdrt("info", "owner/tiny").stdout)[1]

    publish(hub, TinyLlama(**WIDE).save_hugging_face(tmp_path / "source"))
    facts = facts_of(hub, "owner/tiny")
    assert facts["kv_cache_bytes_per_token"] == 2 * 2 * 2 * 32 * 4  # layers, K and V, heads, floats
    for format, expected in facts["quantized"].items():
        assert expected.items() <= facts_of(hub, "owner/tiny", "-q", format).items()
    weights, coarsest = facts["weight_bytes"], facts["quantized"]["q4_0"]["weight_bytes"]
    assert verdict(weights + facts["kv_cache_bytes"]) == "yes"
    assert verdict(weights).startswith("yes, but a full context would not fit")
    assert verdict(weights - 1).endswith("; -q q8_0 fits")
    assert verdict(coarsest).endswith("; -q q4_0 fits")
    assert verdict(coarsest - 1).endswith("; use a smaller model")


def test_biases_that_are_not_here_may_need_a_float_cache(hub, tmp_path):
    model = TinyLlama(model_type="qwen2")
    model.weights["model.layers.0.self_attn.k_proj.bias"] *= 1000
    publish(hub, folder := model.save_hugging_face(tmp_path / "source"))
    for name in folder, "owner/tiny":
        assert facts_of(hub, name, "-q", "q4_0")["kv_cache"] == "f32"
