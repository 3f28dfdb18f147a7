"""Prompts on disk: found again, with the bits of a model that has no such cache, whatever befalls
the folder. `tests/families/test_same_bits.py` has every family and type of KV cache."""

import errno
import gc
import os
import random
import shutil
import sys
import threading
import weakref

import pytest

import simdrt
from simdrt.cli.main import main
from simdrt.engine import prompt_cache, prompt_folder
from simdrt.engine.prompt_folder import LIMIT_VARIABLE, SUFFIX, PageEntry
from simdrt.generation.options import Options
from tests.families.configs import CONFIGS
from tests.families.heads import save_random
from tests.families.random_models import (
    random_tokens,
    random_weights,
    save_adapter,
    save_model,
)
from tests.server.helpers import serving

DOCUMENT = random_tokens(660)  # ten whole pages
OPTIONS = {"max_tokens": 4, "logprobs": 1, "seed": 1, "ignore_eos": True}
PLAIN, WINDOWED, RECURRENT = "granite", "gemma 3", "qwen3.5"
each_kind = pytest.mark.parametrize("site", [PLAIN, WINDOWED, RECURRENT], indirect=True)
has_modes = pytest.mark.skipif(sys.platform == "win32", reason="Windows has access lists")


class Site:
    """A model's files, and a folder for its prompts."""

    def __init__(self, root, name):
        self.config, self.folder = CONFIGS[name], root / "prompts"
        self.path = save_model(root / "model", self.config)
        self.reference = self.load(prompt_cache=None)

    def load(self, **options):
        usual = {"prompt_cache": self.folder, "threads": 1, "progress": False}
        return simdrt.load(self.path, **usual | options)

    def ask(self, prompt=DOCUMENT, model=None, **options):
        """Gives how many tokens it did not have to read."""
        model = model or self.load()
        generation = model.generation(prompt, Options(**OPTIONS | options))
        model.complete([generation])
        model.prompt_cache.wait()
        self.check(generation)
        return generation.n_reused

    def check(self, generation):
        expected = self.reference.generate(generation.prompt_ids, **OPTIONS)
        assert generation.completion().logprobs == expected.logprobs

    @property
    def entries(self):
        """The most recently used first."""
        return sorted(self.folder.glob(f"*{SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture
def site(request, tmp_path):
    return Site(tmp_path, getattr(request, "param", PLAIN))


@pytest.fixture
def gate(monkeypatch):
    """Nothing is written until it is set."""
    event, write = threading.Event(), prompt_cache.Writer._write
    monkeypatch.setattr(prompt_cache.Writer, "_write", lambda *a: event.wait() and write(*a))
    yield event
    event.set()


@each_kind
def test_another_question_reads_little_of_the_document_again(site):
    assert site.ask(DOCUMENT + random_tokens(100, seed=1)) == 0
    assert site.ask(DOCUMENT + random_tokens(20, seed=2)) == 640
    n_entries = len(site.entries)
    assert site.ask(DOCUMENT[:600] + random_tokens(9, seed=3)) == 576
    assert site.ask(DOCUMENT[:640]) == 576  # the last token is read for its logits
    assert site.ask(DOCUMENT[:200]) == 0
    assert len(site.entries) == n_entries


@each_kind
def test_chats_and_batches_go_on_from_memory_and_disk_at_once(site):
    rng, model = random.Random(0), site.load()
    texts = [DOCUMENT, DOCUMENT[:300] + random_tokens(360, seed=1)]
    for text in texts:
        site.ask(text, model)

    def some_generation():
        prompt = rng.choice(texts)[: rng.randrange(1, 660)] + random_tokens(rng.randrange(40))
        return model.generation(prompt, Options(**OPTIONS))

    cache = model.engine.new_cache()
    for _ in range(15):
        list(model.pieces(generation := some_generation(), cache))
        site.check(generation)
    for n_bytes in 10**9, model.engine.layout.most_bytes(700) * 3 // 2:
        (scheduler := model.scheduler()).limit_memory(n_bytes)
        work = [(each := some_generation(), lambda each=each: each) for _ in range(10)]
        for generation in scheduler.run_in_order(work):
            site.check(generation)
    model.prompt_cache.wait()
    assert [site.ask(text) for text in texts] == [640, 640]


@each_kind
def test_a_cache_cannot_go_back_into_what_it_has_skipped(site):
    site.ask(model=(model := site.load()))
    scheduler = model.scheduler()  # which reserves pages for the second, and asks to keep 100
    for prompt in DOCUMENT[:100] + [5] * 200, DOCUMENT, DOCUMENT[:100] + [6] * 9:
        list(scheduler.stream(generation := model.generation(prompt, Options(**OPTIONS))))
        site.check(generation)
    assert generation.n_reused == (100 if site.config is CONFIGS[PLAIN] else 0)


@pytest.mark.parametrize("name", [RECURRENT, "gemma 4"])
def test_a_draft_head_needs_nothing_from_disk(name, tmp_path, eager):
    path, draft = save_random(tmp_path, name)
    model = eager(simdrt.load(path, prompt_cache=tmp_path / "prompts", progress=False))
    model.prepare_drafts()
    options = OPTIONS | {"max_tokens": 30, "draft": draft}
    first = model.generate(DOCUMENT, **options | {"speculate": "off"})
    model.prompt_cache.wait()
    [second] = model.complete([generation := model.generation(DOCUMENT, Options(**options))])
    assert generation.n_reused == 640 and second.n_drafted and second.logprobs == first.logprobs


def test_what_a_cancelled_prompt_has_read_is_kept(site):
    scheduler = (model := site.load()).scheduler()
    scheduler.add(generation := model.generation(DOCUMENT, Options(**OPTIONS)))
    scheduler.step(), scheduler.step(), scheduler.cancel(generation)
    model.prompt_cache.wait()
    assert site.ask() == 512


def test_salts_share_nothing_and_a_request_may_opt_out(site):
    assert site.ask(cache_prompt=False) == 0 and not site.entries
    assert [site.ask(cache_salt=salt) for salt in (None, "a", "None", "a")] == [0, 0, 0, 640]
    assert site.ask(cache_prompt=False) == 0


def test_whatever_changes_the_bits_has_entries_of_its_own(site, tmp_path):
    site.ask()
    adapter = save_adapter(tmp_path / "adapter", site.config, is_dora=False)
    for options in {"kv_cache": "f16"}, {"quantize": "f16"}, {"lora": adapter}, {"context": 900}:
        site.reference = site.load(prompt_cache=None, **options)
        assert site.ask(model=site.load(**options)) == 0
    site.reference = site.load(prompt_cache=None)
    assert site.ask(model=site.load(no_fuse="all")) == 640
    assert (model := site.load()).with_engine(model.engine).prompt_cache is None


def test_new_weights_take_the_stale_entries_places(site):
    site.ask()
    entries = {*site.entries}
    save_model(site.path, site.config, random_weights(site.config, seed=1))
    site.reference = site.load(prompt_cache=None)
    assert [site.ask(), site.ask()] == [0, 640] and {*site.entries} == entries


def flipped(content):
    return content[:99] + bytes([content[99] ^ 1]) + content[100:]


@each_kind
@pytest.mark.parametrize("damage", [flipped, lambda content: content[9:]])
def test_a_damaged_entry_is_dropped_and_written_again(site, damage):
    site.ask(model=(model := site.load()))
    for place in -1, 2:
        path = site.entries[place]
        path.write_bytes(damage(path.read_bytes()))
        assert site.ask(model=model) < 640 or place != -1
        assert site.ask(model=model) == 640


@each_kind
def test_pages_that_change_before_they_are_written_are_left_out(site, gate):
    """And no answer waits for the disk."""
    cache = (model := site.load()).engine.new_cache()
    for prompt in DOCUMENT, DOCUMENT[:600] + random_tokens(60, seed=1), DOCUMENT[:300] + [5] * 99:
        list(model.pieces(model.generation(prompt, Options(**OPTIONS)), cache))
    assert not site.entries
    gate.set()
    model.prompt_cache.wait()
    assert 0 < site.ask() < 640 or site.config is not CONFIGS[PLAIN]


def test_a_state_that_goes_on_counts_as_changed(tmp_path):
    engine = Site(tmp_path, RECURRENT).reference.engine
    engine.feed(cache := engine.new_cache(), DOCUMENT[:64])
    state = cache.pages_at(64)[max(cache.pages_at(64))]
    before = state.n_changes
    engine.feed(cache, [5])
    assert state.n_changes > before


def test_a_writer_keeps_no_model_alive(site, gate):
    (model := site.load()).generate(DOCUMENT, **OPTIONS)
    writer, references = model.prompt_cache._writer, [weakref.ref(model), weakref.ref(model.engine)]
    del model
    gc.collect()
    assert not any(reference() for reference in references)
    gate.set()
    writer.wait()
    assert site.ask() == 640


def test_the_limit_takes_the_ends_of_the_prompts_that_were_used_longest_ago(site, monkeypatch):
    a, b, c = (random_tokens(660, seed) for seed in (1, 2, 3))
    site.ask(a)
    entry_bytes = site.entries[0].stat().st_size
    monkeypatch.setenv(LIMIT_VARIABLE, str(25.5 * entry_bytes / 1e9))
    (others := site.folder / f"notes{SUFFIX}").write_bytes(bytes(30 * entry_bytes))
    assert [site.ask(b), site.ask(a), site.ask(c)] == [0, 640, 0]
    assert len(site.entries) == 25 + 1 and others.exists()
    assert [site.ask(a), site.ask(b)] == [640, 320]

    monkeypatch.setenv(LIMIT_VARIABLE, str(6.5 * entry_bytes / 1e9))
    assert [site.ask(), site.ask()] == [0, 384] and len(site.entries) == 6 + 1
    monkeypatch.setenv(LIMIT_VARIABLE, "lots")
    with pytest.raises(ValueError, match=LIMIT_VARIABLE):
        site.load()


def test_a_full_disk_only_warns_once(site, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = site.load()
    with monkeypatch.context() as patch:
        patch.setattr(PageEntry, "_header", full)  # once its file is open
        assert [site.ask(model=model), site.ask(model=model)] == [0, 0]
    assert caplog.text.count("No space left") == 1 and not any(site.folder.iterdir())
    shutil.rmtree(site.folder)  # which may happen at any time
    assert [site.ask(model=model), site.ask(model=model)] == [0, 640]


KILLED = """
import os, sys, simdrt
from simdrt.engine.prompt_folder import PageEntry
from tests.families.random_models import random_tokens

counts, header = iter(range(5, -1, -1)), PageEntry._header
PageEntry._header = lambda *args: header(*args) if next(counts) else os._exit(9)
os.O_TMPFILE = 0  # as on systems that lack it
simdrt.load(sys.argv[1], prompt_cache=sys.argv[2], progress=False).generate(random_tokens(660))
"""


def test_a_kill_loses_only_the_entry_and_its_litter_goes(site, python):
    assert python("-c", KILLED, site.path, site.folder).returncode == 9
    [litter] = site.folder.glob(".*.part")
    assert site.ask() == 320 and litter.exists()  # its writer might still be running
    os.utime(litter, (0, litter.stat().st_mtime - prompt_folder.ABANDONED_SECONDS - 1))
    site.ask(random_tokens(300, seed=1))
    assert {*site.folder.iterdir()} == {*site.entries}


@has_modes
def test_the_folder_is_its_owners_alone(site, monkeypatch):
    site.folder.mkdir(0o755)
    site.ask()
    assert {path.stat().st_mode & 0o777 for path in site.entries} == {0o600}
    assert site.folder.stat().st_mode & 0o777 == 0o700

    site.folder.chmod(0o755)
    with pytest.raises(simdrt.SimdrtError, match="open to other users"):
        site.load()
    assert site.folder.stat().st_mode & 0o777 == 0o755
    with pytest.raises(simdrt.SimdrtError, match="not a folder"):
        site.load(prompt_cache=site.entries[0])
    with pytest.raises(ValueError, match="must name a folder"):
        site.load(prompt_cache="")
    monkeypatch.setattr(os, "geteuid", lambda: site.folder.stat().st_uid + 1)
    with pytest.raises(simdrt.SimdrtError, match="another user's"):
        site.load()


@pytest.mark.parametrize("command", ["ask", "chat"])
def test_the_commands(site, command, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    usual = [command, str(site.path), "-i", "a long text. " * 40, "-s", "1", "--max-tokens", "9"]
    outputs = []
    for more in [], *[["--prompt-cache", str(site.folder)]] * 2:
        assert main(usual + more) == 0
        for thread in (each for each in threading.enumerate() if each.name == "simdrt-ahead"):
            thread.join()  # as the process would
        outputs.append(capsys.readouterr())
    assert len({output.out for output in outputs}) == 1 and site.entries
    assert "from the cache: 512 of" in outputs[2].err or command == "chat"


def test_without_the_option_none_of_it_is_imported(site, python):
    code = "import sys, simdrt; simdrt.load(sys.argv[1]).generate([5] * 300); print(*sys.modules)"
    modules = python("-c", code, site.path).stdout.split()
    assert "simdrt.engine.engine" in modules
    assert not [name for name in modules if name.startswith("simdrt") and "prompt" in name]


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_a_server_keeps_prompts_even_of_the_shortest_answers(site, max_tokens):
    with serving(model := site.load()) as served:
        served.ask("/v1/completions", {"prompt": DOCUMENT, "max_tokens": max_tokens})
        model.prompt_cache.wait()
    assert site.ask() == 640
