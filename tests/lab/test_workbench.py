"""A user's own functions: inside a model, against each other, and as instructions."""

import ctypes
import threading

import numpy as np
import pytest
from numba import njit

import simdrt
from simdrt import SimdrtError, lab, simd
from tests.families.configs import CONFIGS, in_whole_blocks
from tests.families.random_models import random_tokens, save_model
from tests.pictures.builders import ids_and_logits, noise, save_seeing, showing

TOKENS = random_tokens(70)
thread_id = ctypes.CFUNCTYPE(ctypes.c_ulong)(("PyThread_get_thread_ident", ctypes.pythonapi))


@pytest.fixture(scope="module")
def unfused(tiny_path):
    return simdrt.load(tiny_path, no_fuse="all", threads=2, progress=False)


@njit
def add(x, delta, out):
    for i in simd.vectorize(len(out)):
        simd.store(out, i, simd.load(x, i) + simd.load(delta, i))


@njit
def times(w, x):
    """Numba takes seconds over each array expression, so these tests write loops."""
    total = 0.0
    for i in range(len(x)):
        total += w[i] * x[i]
    return total


@njit
def gated_row(row, x, gate, up, out):
    g = times(gate[row], x)
    out[row] = g / (1 + np.exp(-g)) * times(up[row], x)


@njit
def gated(x, gate, up, out):
    simd.parallelize(gated_row, len(out), x, gate, up, out)


def test_each_steps_outputs_follow_from_its_inputs_and_weights(unfused, tiny):
    steps = lab.steps(unfused, TOKENS)
    assert np.array_equal(steps[-1].outputs["classifier"], tiny.logits(TOKENS)[-1])
    products = [step for step in steps if step.name in ("q", "k", "output", "down", "classifier")]
    for step in products:
        (x,), (w,), (out,) = step.inputs.values(), step.weights.values(), step.outputs.values()
        np.testing.assert_allclose(out, w @ x, atol=1e-4)
    (x,), (gain,) = steps[1].inputs.values(), steps[1].weights.values()
    expected = x * gain / np.sqrt(np.mean(x * x) + 1e-5)
    np.testing.assert_allclose(steps[1].outputs["normed"], expected, rtol=1e-5)
    assert len(products) == 9 and "<td" in steps._repr_html_()
    fused = lab.steps(tiny)[1]
    assert (fused.name, list(fused.weights)) == ("norm + q + k + v", ["attn_norm", "q", "k", "v"])


@pytest.mark.parametrize("family", ["gemma 3", "granite moe", "qwen3.5"])
def test_an_exact_replacement_keeps_every_bit_in_any_family(family, tmp_path, eager):
    config = CONFIGS[family] | ({"residual_multiplier": 1.0} if "granite" in family else {})
    model = simdrt.load(save_model(tmp_path, config), no_fuse="residual", progress=False)
    mine = eager(lab.replace(model, "residual", add, tolerance=0))
    assert np.array_equal(mine.logits(TOKENS), model.logits(TOKENS))
    for options in {"draft": model, "max_tokens": 20}, {"regex": "[ab]{3}, then [ab]{3}"}:
        prompts = [TOKENS, TOKENS[:5]]
        ours, theirs = (each.generate_batch(prompts, seed=1, **options) for each in (mine, model))
        assert [done.token_ids for done in ours] == [done.token_ids for done in theirs]


def test_several_steps_become_one_and_replacements_add_up(unfused):
    before = unfused.logits(TOKENS)
    mine = lab.replace(unfused, ["gate", "up", "swiglu"], gated, tolerance=1e-5)
    both = lab.replace(mine, "residual", add)
    names = [step.name for step in lab.steps(both)]
    assert (names.count("gated"), names.count("add"), "up" in names) == (2, 4, False)
    logits = both.logits(TOKENS)
    np.testing.assert_allclose(logits, before, atol=1e-3)
    assert not np.array_equal(logits, before) and np.array_equal(unfused.logits(TOKENS), before)

    session, results = both.session(), []
    assert np.array_equal([session.feed([token]) for token in TOKENS], logits)
    threads = [
        threading.Thread(target=lambda m=m: results.append(m.logits(TOKENS)))
        for m in (mine, both, both)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(results, [logits] * 3)


def test_one_place_by_index_with_packed_weights(unfused):
    @njit
    def from_columns(x, columns, out):
        if columns.shape != (len(x), len(out)):  # the logits' buffer is wider than they are
            raise IndexError
        for row in range(len(out)):
            out[row] = times(columns[:, row], x)

    mine = lab.replace(unfused, 2, from_columns, pack=lambda w: w.T.copy())
    names = [step.name for step in lab.steps(mine)]
    assert (names[2], names.count("q")) == ("from_columns", 1)
    result = lab.compare({"original": unfused, "mine": mine}, seconds=0)
    assert list(result.median_us) == ["original", "mine"]
    assert mine.engine.user_steps == ["from_columns"]
    whole = lab.replace(unfused, "classifier", from_columns, pack=lambda w: w.T.copy())
    options = {"regex": "[ab]{3}, then [ab]{3}", "seed": 1}  # no panel is skipped for a form
    assert whole.generate("a", **options).text == unfused.generate("a", **options).text


@njit
def my_attention(q, keys, values, out):
    for head in range(len(q)):
        shared, weights = head // (len(q) // keys.shape[1]), np.empty(len(keys))
        for t in range(len(keys)):
            weights[t] = times(q[head], keys[t, shared])
        peak, total, out[head] = max(weights), 0.0, 0
        for t in range(len(keys)):
            weight = np.exp(weights[t] - peak)
            total += weight
            for i in range(q.shape[1]):
                out[head, i] += weight * values[t, shared, i]
        for i in range(q.shape[1]):
            out[head, i] /= total


@pytest.mark.parametrize(("kv_cache", "error"), [("f16", 1e-4), ("i16", 2e-3), ("q8_0", 0.05)])
def test_attentions_output_follows_from_the_query_and_the_cache(kv_cache, error, tmp_path):
    folder = save_model(tmp_path, in_whole_blocks(CONFIGS["gemma 4"]))
    model = simdrt.load(folder, quantize="q4_0", kv_cache=kv_cache)
    found = [step for step in lab.steps(model, random_tokens(150)) if "attention" in step.name]
    assert {len(step.inputs["keys"]) for step in found} == {70, 150}  # a window, and none
    for step in found:
        (q, *cached), (out,) = step.inputs.values(), step.outputs.values()
        keys, values = (each.repeat(len(q) // each.shape[1], axis=1) for each in cached)
        weights = np.exp(np.einsum("hd,thd->ht", q.astype(float), keys))
        mixed = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values)
        assert np.linalg.norm(mixed - out) < error * np.linalg.norm(out)


def test_a_users_attention_sees_ahead_within_a_picture(tmp_path):
    model, chat = simdrt.load(save_seeing(tmp_path, "gemma 3")), showing("See ", noise(90, 66), "?")
    mine = lab.replace(model, "rope + attention", my_attention, tolerance=1e-5)
    logits, expected = (ids_and_logits(each, chat)[1] for each in (mine, model))
    np.testing.assert_allclose(logits, expected, atol=2e-3)


@pytest.mark.parametrize("family", ["gemma 4", "qwen3.5"])  # windows, shared keys, and states
def test_attention_can_be_replaced(family, tmp_path, eager):
    model, tokens = (
        simdrt.load(save_model(tmp_path, CONFIGS[family]), threads=3),
        random_tokens(300),
    )
    names = {step.name for step in lab.steps(model)}
    mine = lab.replace(model, "rope + attention", my_attention, tolerance=1e-5)
    if "attention" in names:
        mine = lab.replace(mine, "attention", my_attention, tolerance=1e-5)
    after = {step.name for step in lab.steps(mine)}
    assert after - names == {"rope", "my_attention"} and names - after <= {
        "rope + attention",
        "attention",
    }
    logits, session = mine.logits(tokens), mine.session()
    np.testing.assert_allclose(logits, model.logits(tokens), atol=2e-3)
    assert np.array_equal([session.feed([token]) for token in tokens[:140]], logits[:140])
    prompts, options = (
        [tokens, tokens[:5], tokens[:90]],
        {"max_tokens": 9, "logprobs": 1, "seed": 1},
    )
    for prompt, done in zip(prompts, eager(mine).generate_batch(prompts, **options), strict=True):
        assert done.logprobs == mine.generate(prompt, speculate="off", **options).logprobs


def test_parallelize_has_the_models_threads_for_a_token_and_one_for_a_prompts_row(tiny_path):
    @njit
    def note(index, seen):
        seen[index] = thread_id()

    @njit
    def noting(x, w, out):
        for row in range(len(out)):
            out[row] = times(w[0][row], x)
        simd.parallelize(note, len(w[1]), w[1])

    seen, model = np.zeros(2**16, np.uint64), simdrt.load(tiny_path, threads=2, no_fuse="all")
    mine = lab.replace(model, "classifier", noting, pack=lambda w: (w, seen))
    session, found = mine.session(), set()
    session.feed(TOKENS)
    assert len({*seen}) == 1
    for _ in range(200):  # the caller may take every chunk before a helper has woken
        session.truncate(len(TOKENS))
        session.feed([5])
        if len(found := found | {*np.unique(seen)}) > 1:
            break
    assert found == {threading.get_ident(), *(h.ident for h in mine.engine.team._helpers)}


@pytest.mark.parametrize("step", ["output", "bias + residual"])
def test_a_step_on_either_side_of_an_unfused_bias(step, tmp_path):
    @njit
    def product(x, w, out):
        for row in range(len(out)):
            out[row] = times(w[row], x)

    @njit
    def biased(x, delta, bias, out):
        for i in range(len(out)):
            out[i] = x[i] + delta[i] + bias[i]

    model = simdrt.load(save_model(tmp_path, CONFIGS["gpt2"]), no_fuse="bias")
    mine = lab.replace(model, step, product if step == "output" else biased, tolerance=1e-5)
    np.testing.assert_allclose(mine.logits(TOKENS), model.logits(TOKENS), atol=1e-3)
    fused = mine.with_engine(mine.engine.retuned(mine.engine.tuning, no_fuse=()))
    assert np.array_equal(fused.logits(TOKENS), mine.logits(TOKENS))


def too_few(x, out): ...
def untyped(x, delta, out):
    simd.store(out, 0, simd.load(x, 0) + simd.lane_ids())


def subtracts(x, delta, out):
    np.subtract(x, delta, out)


def accumulates(x, delta, out):
    out += x + delta


def returns(x, delta, out):
    return x + delta


def overwrites(x, delta, out):
    for i in range(len(x)):
        out[i] = x[i] = x[i] + delta[i]


def overruns(x, delta, out):
    for i in range(len(x) + 1):
        out[i] = x[i % len(x)] + delta[i % len(x)]


def raises(x, delta, out):
    raise KeyError("no")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (too_few, TypeError, r"too_few\(x, out\) must take 3 arguments .*inputs embedding, output"),
        (untyped, TypeError, "does not compile for step 8.*\nsimd: integers and floats"),
        (subtracts, SimdrtError, r"gave other values at step 8 \(residual\): its `x` is off by"),
        (accumulates, SimdrtError, "64 of 64 numbers unwritten"),
        (returns, SimdrtError, "64 of 64 numbers unwritten"),
        (overwrites, SimdrtError, "changed its input `embedding`"),
        (overruns, SimdrtError, "wrote outside `x`"),
        (raises, SimdrtError, "raises raised KeyError at step 8"),
    ],
)
def test_a_wrong_function_is_refused_and_the_model_still_works(
    function, error, message, unfused, tiny
):
    with pytest.raises(error, match=message):
        lab.replace(unfused, "residual", njit(function))
    assert np.array_equal(unfused.logits(TOKENS), tiny.logits(TOKENS))


@pytest.mark.parametrize(
    ("steps", "function", "error", "message"),
    [
        ("residual", subtracts, TypeError, "njit function"),
        ("qkv", add, ValueError, "no 'qkv'; it has 'embed', 'norm'"),
        (["up", "gate"], add, ValueError, "no 'up' followed by 'gate'"),
        ([1, 3], add, ValueError, "follow one another"),
        (99, add, ValueError, "from 0 to 30"),
        ([], add, TypeError, "name or index"),
        ("rope", add, ValueError, "cannot be replaced"),
        (["attention", "output"], add, ValueError, "only on its own"),
        ("embed", add, ValueError, "cannot be replaced"),
    ],
)
def test_what_cannot_be_replaced(steps, function, error, message, unfused):
    with pytest.raises(error, match=message):
        lab.replace(unfused, steps, function)


def test_a_function_may_not_change_its_weights(unfused):
    @njit
    def wipes(x, w, out):
        for row in range(len(out)):
            out[row] = times(w[row], x)
        w[0, 0] = 0

    with pytest.raises(SimdrtError, match="changed its weight `down`"):
        lab.replace(unfused, "down", wipes)


def test_weights_of_one_name_are_all_listed(tmp_path):
    model = simdrt.load(save_model(tmp_path, CONFIGS["gemma 4"]), progress=False)
    step = next(step for step in lab.steps(model) if step.name.startswith("layer_input +"))
    assert len(step.weights) == len(step.outputs) == model.config.n_layers


def test_a_function_that_raises_later_spoils_only_that_call(unfused):
    @njit
    def fussy(x, w, out):
        for row in range(len(out)):
            out[row] = times(w[0][row], x)
        if w[1][0]:
            raise ValueError("not now")

    switch = np.zeros(1)
    mine = lab.replace(unfused, "down", fussy, pack=lambda w: (w, switch))
    session, expected = mine.session(), mine.logits(TOKENS[:9])
    session.feed(TOKENS[:4])
    switch[0] = 1
    for call in lambda: mine.generate("a"), lambda: session.feed(TOKENS[4:9]):
        with pytest.raises(ValueError, match="not now"):
            call()
    switch[0] = 0
    assert np.array_equal(session.feed(TOKENS[4:9]), expected[-1])
