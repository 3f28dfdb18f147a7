"""A float model's quantised copy: when it is made, and that it changes no token.

`tests/families/test_same_bits.py` has every family draft with one.
"""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import simdrt
from simdrt import SimdrtError
from simdrt.cli.main import main
from simdrt.engine import quantized_copy, shortlist
from simdrt.engine.quantized_copy import QuantizedCopy, draft_copy_bytes
from simdrt.generation import drafts, speculation
from simdrt.generation.drafts import LASTING_PASSES, MIN_PASSES, MIN_TOKENS_LEFT, DraftSource
from simdrt.generation.options import Options
from simdrt.generation.speculation import PromptLookup, Speculator
from simdrt.system import memory
from tests.builders import TinyLlama
from tests.families.configs import CONFIGS
from tests.families.random_models import random_tokens, save_adapter, save_model

LONG = {"max_tokens": 120, "ignore_eos": True, "seed": 1}
PROMPT = random_tokens(9)
PATIENCE = 300  # seconds, which only turn a hang into a failure


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Passes are counted, but take a second whatever the clock says. Only a model drafts."""
    learn = Speculator.learn
    monkeypatch.setattr(Speculator, "learn", lambda it, n, rows, _: learn(it, n, rows, 1.0))
    monkeypatch.setattr(speculation, "PRIOR_ROW_COST", 0.01)
    monkeypatch.setattr(DraftSource, "cost", lambda *_: 0.001)
    monkeypatch.setattr(PromptLookup, "chances", lambda *_: iter(()))
    monkeypatch.setattr(quantized_copy, "MIN_BYTES", 0)
    monkeypatch.setattr(shortlist, "COMMON_COST", 1)  # random tokens are all equally common


@pytest.fixture
def begun(monkeypatch):
    """Gets each thread that makes a copy. The answer waits for it, so that a test can repeat."""
    threads, start = [], drafts.ahead_of_need

    def awaited(work, **options):
        threads.append(thread := start(work, **options))
        thread.join(PATIENCE)
        return thread

    monkeypatch.setattr(drafts, "ahead_of_need", awaited)
    return threads


@pytest.fixture
def held(monkeypatch):
    """An event, before which no copy is finished; and the threads that have been making one."""
    release, threads, make = threading.Event(), [], QuantizedCopy.make

    def late(*args):
        threads.append(threading.current_thread())
        release.wait(PATIENCE)
        return make(*args)

    monkeypatch.setattr(QuantizedCopy, "make", late)
    yield release, threads
    release.set()
    for thread in threads:
        thread.join(PATIENCE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return TinyLlama().save_hugging_face(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model(tiny_path):
    return load(tiny_path)


def load(path, **options):
    return simdrt.load(path, progress=False, **options)


def checked(model, prompts=(PROMPT,), **options):
    """Gives the least share of an answer that came from drafts."""
    results = model.generate_batch(prompts, **LONG | options)
    for prompt, done in zip(prompts, results, strict=True):
        plain = model.generate(prompt, speculate="off", **LONG | options)
        assert (done.token_ids, done.logprobs) == (plain.token_ids, plain.logprobs)
        assert plain.n_drafted == 0
    return min(done.n_accepted / len(done.token_ids) for done in results)


# The same tokens


@pytest.mark.parametrize("n_prompts", [1, 3])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(("format", "its_copy"), [("f32", "q5_0"), ("bf16", "q4_0")])
@pytest.mark.parametrize("is_llama2c", [True, False])
def test_the_same_tokens(is_llama2c, format, its_copy, temperature, n_prompts, tiny_path, folder):
    model = load(tiny_path if is_llama2c else folder, quantize=format)
    assert model.is_llama2c == is_llama2c and model.prepare_drafts() == f"a {its_copy} copy"
    prompts = [random_tokens(n, seed=n) for n in (9, 63, 150)[:n_prompts]]
    temperature *= 0.2 if is_llama2c else 1  # two walks over such flat logits would seldom meet
    assert checked(model, prompts, temperature=temperature, logprobs=1) > 0.3


def test_with_a_short_classifier(folder, monkeypatch):
    monkeypatch.setattr(shortlist, "COMMON_COST", 0.1)
    monkeypatch.setattr(shortlist.ShortVocabulary, "pays", True)
    assert (model := load(folder)).prepare_drafts().endswith("copy")
    assert checked(model, logprobs=1) > 0.3


def test_with_penalties_and_under_a_form(folder):
    assert (model := load(folder)).prepare_drafts().endswith("copy")
    assert checked(model, repeat_penalty=1.5, presence_penalty=1, logit_bias={5: 2}) > 0.4
    assert checked(model, regex="[^!]{40}, then [^!]{40}", ignore_eos=False) > 0.1


def test_to_the_end_of_the_context(folder):
    assert (model := load(folder, context=64)).prepare_drafts().endswith("copy")
    assert checked(model, max_tokens=None, steps=0) > 0.4


@pytest.mark.parametrize("name", ["qwen3.5", "lfm3"])
def test_a_recurrent_family(name, tmp_path, begun, monkeypatch):
    monkeypatch.setattr(quantized_copy, "MAX_COST", 0.9)  # these matrices are mostly padding
    model = load(save_model(tmp_path, CONFIGS[name]))
    assert model.engine.layout.state_bytes
    assert checked(model, logprobs=1) > 0.3 and len(begun) == 1


def test_the_copy_has_the_models_adapter(tmp_path, begun, monkeypatch):
    monkeypatch.setattr(quantized_copy, "MAX_COST", 0.9)
    config = CONFIGS["qwen2 with windows and yarn"]
    path = save_model(tmp_path, config)
    model = load(path, lora=save_adapter(path / "adapter", config, is_dora=False))
    assert checked(model, logprobs=1) > 0.4
    engines = model.source.engine, model.engine, load(path).engine
    copied, adapted, base = (each.step(each.new_cache(), 5) for each in engines)
    assert np.std(copied - adapted) < np.std(copied - base) / 3


def test_a_copy_that_gives_nan_changes_no_token(model, monkeypatch):
    def spoil(source, out, *_):
        out.panels.view(np.uint8).fill(0xFF)

    monkeypatch.setattr(quantized_copy, "fill_from", spoil)
    assert model.prepare_drafts().endswith("copy")
    assert not checked(model, logprobs=1)
    assert np.isnan(model.source.engine._token_logits).all()


# When it is made


def test_once_in_the_course_of_a_long_answer(model, begun):
    before = [not begun for _ in model.stream(PROMPT, **LONG)]
    assert sum(before) == 1 + MIN_PASSES  # the first token is the prompt's
    assert checked(model, temperature=0) > 0.4 and len(begun) == 1


def test_never_before_an_answers_first_token(model, begun):
    model.generate(PROMPT, speculate="off", **LONG | {"max_tokens": LASTING_PASSES + 9})
    pieces = model.stream([5], **LONG)  # whose one row is planned as a later token's is
    assert next(pieces) and not begun
    assert next(pieces) and begun


def test_not_for_short_answers_until_there_have_been_many(model, begun):
    short = LONG | {"max_tokens": MIN_TOKENS_LEFT}
    for _ in range(LASTING_PASSES // MIN_TOKENS_LEFT):
        model.generate(PROMPT, **short)
    assert not begun
    assert model.generate(PROMPT, **short | {"temperature": 0}).n_accepted and begun


def test_not_with_speculation_off(tiny_path, begun, capsys):
    command = ["generate", str(tiny_path), "-s", "1", "--ignore-eos", "--max-tokens", "120"]
    assert not main([*command, "--speculate", "off"]) and not begun
    plain = capsys.readouterr().out
    assert not main(command) and begun
    assert capsys.readouterr().out == plain


def test_not_beside_a_draft_model_which_is_freed_when_dropped(model, tiny_path, begun):
    engine = weakref.ref((draft := load(tiny_path)).engine)
    assert checked(model, draft=draft) > 0.5 and not begun
    del draft
    gc.collect()
    assert not engine()


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_not_for_a_quantised_model(format, tiny_path, begun):
    model = load(tiny_path, quantize=format)
    assert not checked(model) and not begun and model.prepare_drafts() == "lookups"


def test_not_for_a_small_model(model, begun, monkeypatch):
    monkeypatch.setattr(quantized_copy, "MIN_BYTES", model.engine.bytes_per_token + 1)
    assert not checked(model) and not begun and model.prepare_drafts() == "lookups"


@pytest.mark.parametrize(("times", "is_made"), [(2.9, False), (3.1, True)])
def test_only_where_memory_is_ample(times, is_made, model, begun, monkeypatch):
    engine = model.engine
    n_available = int(times * draft_copy_bytes(engine.checkpoint, engine.weights.formats))
    monkeypatch.setattr(memory, "available_memory", lambda: n_available)
    assert bool(checked(model, temperature=0)) == bool(model.source.engine) == is_made
    assert len(begun) == 1


def test_another_engine_does_not_take_it_over(model):
    assert model.prepare_drafts().endswith("copy")
    other = model.with_engine(model.engine.retuned(model.engine.tuning))
    assert other.source.real is other.engine and not other.source.engine


# While it is made


def test_no_answer_waits_for_it(model, held):
    (release, threads), greedy = held, LONG | {"temperature": 0}
    assert not checked(model) and model.source.is_being_made
    pieces = model.pieces(generation := model.generation(PROMPT, Options(**greedy)))
    for _ in range(30):
        next(pieces)
    release.set()
    model.source._maker.join(PATIENCE)
    list(pieces)
    plain = model.generate(PROMPT, speculate="off", **greedy)
    assert generation.completion().token_ids == plain.token_ids
    assert generation.n_accepted and len(threads) == 1


@pytest.mark.parametrize("error", [SimdrtError, MemoryError, OSError, RuntimeError, ValueError])
def test_a_failure_leaves_the_answer_whole_and_is_not_repeated(error, model, begun, monkeypatch):
    def fail(*_):
        raise error("no luck")

    monkeypatch.setattr(quantized_copy, "fill_from", fail)
    assert not checked(model) and len(begun) == 1


def test_where_no_thread_can_start(model, monkeypatch):
    tries = []

    def refuse(thread):
        tries.append(thread.name)
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert not checked(model) and tries.count("simdrt-optional") == 1


def meeting(function):
    """It waits a little for a second thread to call it too, if anything lets one."""
    both = threading.Barrier(2)

    def met(*args, **options):
        with contextlib.suppress(threading.BrokenBarrierError):
            both.wait(0.3)
        return function(*args, **options)

    return met


def test_threads_that_share_a_model_make_one(model, held, monkeypatch):
    monkeypatch.setattr(QuantizedCopy, "__init__", meeting(QuantizedCopy.__init__))
    monkeypatch.setattr(drafts, "ahead_of_need", meeting(drafts.ahead_of_need))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: checked(model), range(2)))
    assert len(held[1]) == 1


def test_it_goes_with_its_model(tiny_path, begun):
    model = load(tiny_path)
    assert checked(model, temperature=0)
    engines = weakref.WeakSet([model.engine, model.source.engine])
    del model
    gc.collect()
    assert not engines


NEVER_DONE = """
import os, sys, threading, simdrt
from simdrt.engine import quantized_copy

quantized_copy.MIN_BYTES, make, parent = 0, quantized_copy.QuantizedCopy.make, os.getpid()
quantized_copy.QuantizedCopy.make = (
    lambda *args: threading.Event().wait() if os.getpid() == parent else make(*args)
)
source = simdrt.load(sys.argv[1], progress=False).source
assert not source.is_ready(1000, 1000) and source.is_being_made
if hasattr(os, "fork"):
    if not os.fork():
        source.is_ready(1000, 1000)
        source._maker.join()
        os._exit(not source.engine)
    assert os.wait()[1] == 0
"""


def test_a_forked_child_makes_its_own_and_an_exit_does_not_wait(model, tiny_path, python):
    model.prepare_drafts()  # so that the child finds its kernels
    done = python("-Wignore", "-c", NEVER_DONE, tiny_path)
    assert (done.returncode, done.stderr) == (0, "")
