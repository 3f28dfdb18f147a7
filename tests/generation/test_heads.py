"""Drafts from heads. `tests/slow` compares their logits with `transformers`."""

import logging
import re

import numpy as np
import pytest

import simdrt
from simdrt import SimdrtError
from simdrt.checkpoints.sources import open_model
from simdrt.cli.main import main
from simdrt.engine import shortlist
from simdrt.engine.kv_cache import N_VECTORS
from simdrt.files.gguf import read_gguf
from simdrt.generation import speculation
from simdrt.generation.drafts import DraftSource, ModelDraft
from simdrt.generation.options import Options
from simdrt.generation.speculation import PromptLookup
from simdrt.model.inventory import task_of
from simdrt.quantization.quantize import quantize
from tests.families import heads
from tests.families.configs import CONFIGS
from tests.families.random_models import random_tokens, save_adapter, save_model
from tests.families.test_files import rewrite_gguf

LONG = {"max_tokens": 90, "ignore_eos": True, "seed": 1}


def load(path, **options):
    return simdrt.load(path, progress=False, **options)


@pytest.fixture
def written(monkeypatch):
    """Gets each text that a head went on from, and its draft. No lookup drafts beside it."""
    drafts, end = [], ModelDraft.end

    def noted(draft, count):
        end(draft, count)
        drafts.append((list(draft.text), draft.tokens))

    monkeypatch.setattr(ModelDraft, "end", noted)
    monkeypatch.setattr(PromptLookup, "chances", lambda *_: iter(()))
    monkeypatch.setattr(shortlist, "COMMON_COST", 1)  # random tokens are all equally common
    heads.keep_floats(monkeypatch)
    return drafts


@pytest.fixture(scope="module", params=[heads.save_right_qwen, heads.save_right_gemma])
def right_files(request, tmp_path_factory):
    folder, draft = request.param(tmp_path_factory.mktemp("right"))
    return load(folder), draft


@pytest.fixture
def right(right_files, eager, written):
    """A model whose head is right by construction, and the options that draft with it."""
    model, draft = right_files
    assert draft or model.prepare_drafts() == "its draft head"
    return eager(model), LONG | {"draft": draft}


def check(model, options, completions, written):
    """The tokens are the plain ones, and a draft goes wrong only where its head must."""
    for done in completions:
        plain = model.generate(done.prompt_ids, **options | {"speculate": "off", "seed": done.seed})
        assert done.token_ids == plain.token_ids and plain.n_drafted == 0
        assert len(done.token_ids) / 2 < done.n_accepted < done.n_drafted
    texts = [done.prompt_ids + done.token_ids for done in completions]
    for start, drafts in written:
        text = next(each for each in texts if each[: len(start)] == start)
        for position, draft in enumerate(drafts[: len(text) - len(start)], len(start)):
            if draft != text[position]:
                assert text[position - 1] in heads.OVERLOOKED
                break
    written.clear()


@pytest.mark.parametrize("n_prompt", [4, 62, N_VECTORS + 300])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_right_head_is_accepted_and_recovers_from_rejections(
    right, written, n_prompt, temperature
):
    model, options = right[0], right[1] | {"temperature": temperature}
    check(model, options, [model.generate(random_tokens(n_prompt), **options)], written)


def test_in_a_batch_with_shared_prefixes(right, written):
    model, options = right
    prompts = [random_tokens(150) + random_tokens(n, seed=n) for n in (1, 2, 40, 300)]
    check(model, options, model.generate_batch([*prompts, prompts[0][:5]], **options), written)


def test_in_turns_on_one_cache_with_and_without_drafts(right, written):
    (model, options), text = right, random_tokens(40)
    cache = model.engine.new_cache()
    for speculate, n_cut, n_new in ("auto", 0, 0), ("auto", 0, 0), ("off", 3, 9), ("auto", 5, 2):
        text = text[: len(text) - n_cut] + random_tokens(n_new, seed=len(text))
        generation = model.generation(text, Options.among(options | {"speculate": speculate}))
        list(model.pieces(generation, cache))
        if speculate == "auto":
            check(model, options, [generation.completion()], written)
        else:  # which pays for no hidden state
            assert max(cache.vectors, default=0) < len(text)
        assert generation.n_reused or len(text) == 40
        text = generation.tokens


def test_a_head_that_has_been_idle_for_long_begins_again(right, written, monkeypatch):
    model, options = right[0], right[1] | {"max_tokens": N_VECTORS + 600}
    generation = model.generation(random_tokens(9), Options.among(options))
    cache = model.engine.new_cache()
    for _ in model.pieces(generation, cache):
        is_idle = 40 < len(generation.tokens) < N_VECTORS + 60
        model.speculator._one_row_seconds = 0 if is_idle else 1
        assert len(cache.vectors) <= N_VECTORS + 17
    check(model, options, [generation.completion()], written)


def test_to_the_end_of_a_short_context(right_files, eager, written):
    (model, draft), options = right_files, {"max_tokens": None, "steps": 0, "ignore_eos": True}
    short = eager(load(model.spec.options.model, context=64))
    short.prepare_drafts()
    options |= {"draft": draft, "seed": 1}
    check(short, options, [short.generate(random_tokens(5), **options)], written)


def test_under_a_form_and_with_penalties(right):
    model, options = right[0], right[1] | {"ignore_eos": False}
    for more in {"regex": "([a-z]{6}-forced-){4}"}, {"repeat_penalty": 1.5, "logprobs": 2}:
        done = model.generate(random_tokens(9), **options | more)
        plain = model.generate(random_tokens(9), **options | more | {"speculate": "off"})
        assert (done.token_ids, done.logprobs) == (plain.token_ids, plain.logprobs)
        assert done.n_drafted


def test_quantised_files_draft_too(right_files, eager, tmp_path, monkeypatch):
    monkeypatch.setattr(shortlist, "COMMON_COST", 1)
    model, draft = right_files
    quantize(model.spec.options.model, tmp_path / "m.gguf", format="q8_0", progress=False)
    if draft:
        quantize(draft, draft := tmp_path / "draft.gguf", format="q8_0", progress=False)
    model = eager(load(tmp_path / "m.gguf"))
    assert draft or model.prepare_drafts() == "its draft head"
    done = model.generate(random_tokens(9), draft=draft, **LONG)
    assert done.token_ids == model.generate(random_tokens(9), speculate="off", **LONG).token_ids
    assert done.n_accepted > LONG["max_tokens"] / 2


# Qwen3.5's own

QWEN = CONFIGS["qwen3.5"]


def test_it_loads_during_a_long_answer_and_never_when_speculation_is_off(tmp_path, eager):
    model = eager(load(heads.save_right_qwen(tmp_path)[0]))
    model.speculator._n_passes = 16
    model.generate([5], speculate="off", **LONG)
    assert "source" not in vars(model)
    model.generate([5], **LONG | {"max_tokens": 9})
    assert not model.source._maker
    model.generate([5], **LONG)
    model.source._maker.join()
    assert (
        model.source.engine.weights.matrices["classifier"]
        is model.engine.weights.matrices["classifier"]
    )


@pytest.mark.parametrize("prefix", ["mtp.", "model.mtp."])
def test_it_is_found_beside_a_vision_tower(prefix, tmp_path, caplog):
    weights = {
        name.replace("model.", "model.language_model.").replace("mtp.", prefix): each
        for name, each in heads.with_random_head(QWEN).items()
    }
    folder = save_model(tmp_path, {"model_type": "qwen3_5", "text_config": QWEN}, weights)
    assert load(folder).prepare_drafts() == "its draft head" and not caplog.records


def test_it_runs_beside_an_adapter_and_outlasts_merging_that(tmp_path, eager, written):
    folder, adapter = heads.save_random(tmp_path, "qwen3.5")[0], tmp_path / "adapter"
    model = eager(load(folder, lora=save_adapter(adapter, QWEN, is_dora=True)))
    assert model.prepare_drafts() == "its draft head"
    plain = model.generate([5], speculate="off", **LONG)
    assert model.generate([5], **LONG).token_ids == plain.token_ids and written
    quantize(folder, tmp_path / "m.gguf", format="f32", lora=adapter, progress=False)
    assert load(tmp_path / "m.gguf").prepare_drafts() == "its draft head"


DAMAGES = {
    "no tensor": lambda weights: weights.pop("mtp.layers.0.mlp.up_proj.weight"),
    "has shape": lambda weights: weights.update({"mtp.norm.weight": np.ones(3, np.float32)}),
    "up_proj.* NaN": lambda weights: weights["mtp.layers.0.mlp.up_proj.weight"].fill(np.nan),
    "norm.* NaN": lambda weights: weights["mtp.norm.weight"].fill(np.inf),
    "is I32": lambda weights: weights.update({"mtp.fc.weight": np.ones((40, 80), np.int32)}),
}


@pytest.mark.parametrize("fault", DAMAGES)
def test_a_damaged_one_is_left_out_with_a_warning(fault, tmp_path, caplog, eager):
    DAMAGES[fault](weights := heads.with_random_head(QWEN))
    model = eager(load(save_model(tmp_path, QWEN, weights)))
    assert model.prepare_drafts() == "lookups"
    plain = model.generate([5], speculate="off", **LONG)
    assert model.generate([5], **LONG).token_ids == plain.token_ids
    quantize(tmp_path, tmp_path / "m.gguf", format="f32", progress=False)
    assert not load(tmp_path / "m.gguf").spec.checkpoint.open_head
    said = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert len(said) == 2 and all(
        re.search(f"^leaving out the draft head: .*{fault}", s) for s in said
    )


def test_a_useless_one_is_soon_given_up(tmp_path, eager, written, monkeypatch):
    model = load(heads.save_random(tmp_path, "qwen3.5")[0])
    monkeypatch.setattr(DraftSource, "cost", lambda *_: 0.08)  # as the 0.8B model's costs
    monkeypatch.setattr(speculation, "PRIOR_ROW_COST", 0.08)
    assert eager(model).prepare_drafts() == "its draft head"
    model.generate([5], max_tokens=200, temperature=0, ignore_eos=True)
    assert 0 < 2 * 0.08 * sum(len(drafts) for _, drafts in written) < 0.03 * 200


def test_one_that_overflows_changes_no_token(tmp_path, eager):
    weights = heads.with_random_head(QWEN)
    weights["mtp.fc.weight"] *= 1e37
    model = eager(load(save_model(tmp_path, QWEN, weights)))
    assert model.prepare_drafts() == "its draft head"
    done, plain = (model.generate([5], speculate=how, **LONG) for how in ("auto", "off"))
    assert done.token_ids == plain.token_ids


def test_gguf_has_it_as_one_more_layer_and_may_be_cut_short_inside_it(tmp_path, caplog):
    folder, path = heads.save_random(tmp_path, "qwen3.5")[0], tmp_path / "m.gguf"
    quantize(folder, path, format="f32", progress=False)
    settings = read_gguf(path).settings
    assert settings["qwen35.block_count"] == 6 and settings["qwen35.nextn_predict_layers"] == 1
    assert settings["qwen35.attention.recurrent_layers"][3:] == [False, True, False]
    quantize(path, tmp_path / "again.gguf", format="f32", progress=False)
    assert read_gguf(tmp_path / "again.gguf").entries.keys() == read_gguf(path).entries.keys()
    path.write_bytes(path.read_bytes()[:-1000])
    model = load(path)
    assert model.prepare_drafts() == "lookups" and "truncated" in caplog.text
    assert np.array_equal(model.logits([5, 6]), load(folder).logits([5, 6]))


def test_a_gguf_file_of_the_head_alone_is_a_draft(tmp_path, eager, written):
    def drop_the_layers(settings, tensors):
        for name in [name for name in tensors if name.startswith(("blk.0.", "blk.1."))]:
            del tensors[name]

    folder, path = heads.save_right_qwen(tmp_path)[0], tmp_path / "mtp.gguf"
    quantize(folder, path, format="f32", progress=False)
    model, options = eager(load(folder)), LONG | {"draft": rewrite_gguf(path, drop_the_layers)}
    check(model, options, [model.generate(random_tokens(9), **options)], written)
    assert "source" not in vars(model)


# Gemma 4's assistant


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma 3", {}, "hidden states of width 40, and this one has none"),
        ("qwen3.5", {}, "keys of 2 x 24, and this one has none"),
        ("gemma 4", {"hidden_size": 48}, "width 40, and this one has 48"),
        ("gemma 4", {"global_head_dim": 32}, "keys of 2 x 40, and this one has 2 x 32"),
        ("gemma 4", {"vocab_size": 310}, "vocabulary of 301, and this one has 310"),
    ],
)
def test_an_assistant_refuses_another_model(name, changes, message, tmp_path):
    _, assistant = heads.save_random(tmp_path, "gemma 4")
    model = load(save_model(tmp_path / "other", CONFIGS[name] | changes))
    with pytest.raises(SimdrtError, match=f"for another model: .*{message}"):
        model.generate([5], draft=assistant)


def test_an_assistant_is_no_model(tmp_path):
    _, assistant = heads.save_random(tmp_path, "gemma 4")
    with pytest.raises(SimdrtError, match="give this as --draft"):
        load(assistant)
    assert task_of(open_model(assistant, False, encodes=None).checkpoint) == "draft"


@pytest.mark.parametrize("name", ["qwen3.5", "gemma 4"])
def test_the_commands(name, tmp_path, capsys, monkeypatch):
    heads.keep_floats(monkeypatch)
    folder, draft = heads.save_random(tmp_path, name)
    command, texts = ["generate", str(folder), "-i", "a", "-s", "1", "--max-tokens", "70"], []
    for flags in ["--speculate", "off"], ["--draft", str(draft)] if draft else []:
        assert not main([*command, *flags])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != "a\n"
    assert not main(["info", str(draft or folder)])
    assert ("with a draft head" in capsys.readouterr().out) == (not draft)
