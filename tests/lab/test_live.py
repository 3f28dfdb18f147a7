"""Measuring a model that is in use. No test depends on a real time."""

import gc
import itertools
import statistics
import weakref

import numpy as np
import pytest

import simdrt
from simdrt.graph.fusion import FUSIONS
from simdrt.lab import live, timing
from tests.families.configs import CONFIGS
from tests.families.random_models import save_model

FUSED_LAYER = [
    ("norm + q + k + v", "matmul"),
    ("rope + attention", "attention"),
    ("output + residual", "matmul"),
    ("norm + gate + up + swiglu", "matmul"),
    ("down + residual", "matmul"),
]
GREEDY = {"temperature": 0, "max_tokens": 100, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(autouse=True)
def fewest_rounds(monkeypatch):
    monkeypatch.setattr(live, "TIMELINE_SECONDS", 0)
    monkeypatch.setattr(live, "RACE_SECONDS", 0)
    monkeypatch.setattr(live, "CONTEXT_SECONDS", float("inf"))


def finish(slices, between=lambda: None):
    while True:
        try:
            next(slices)
        except StopIteration as end:
            return end.value
        between()


def parts_of(timeline):
    return [part for part, _ in itertools.groupby(step.part for step in timeline.steps)]


def expected_parts(model):
    return ["embedding", *(f"layer {i}" for i in range(model.config.n_layers)), "classifier"]


def test_a_timeline_has_the_steps_of_each_layer(tiny):
    timeline = finish(live.timeline(tiny.engine, ()))
    assert parts_of(timeline) == expected_parts(tiny)
    assert [(s.name, s.kind) for s in timeline.steps if s.part == "layer 1"] == FUSED_LAYER
    assert timeline.position == live.MAX_POSITION and timeline.read_gbps > 0


@pytest.mark.parametrize("threads", [1, 3])
def test_the_steps_fill_the_median_token_and_hold_their_threads_work(tiny_path, threads):
    model = simdrt.load(tiny_path, threads=threads, progress=False)
    steps, samples, *_ = finish(live.timeline(model.engine, FUSIONS))
    assert [step.start for step in steps] == [0, *(step.stop for step in steps[:-1])]
    assert steps[-1].stop == pytest.approx(statistics.median_low(samples), abs=1e-3)
    for step in steps:
        spans = [span for span in step.threads if span]
        assert len(step.threads) == threads
        assert all(step.start <= start <= stop for start, stop in spans)
        assert max(stop for _, stop in spans) == step.stop


def test_a_steps_bytes_are_its_weights_and_little_else(tmp_path):
    config = CONFIGS["smollm3"] | {"hidden_size": 128, "intermediate_size": 256}
    model = simdrt.load(save_model(tmp_path, config), quantize="f32", progress=False)
    sizes = {step.name: step.n_bytes for step in finish(live.timeline(model.engine, ())).steps}
    assert sizes["down + residual"] == pytest.approx(128 * 256 * 4, rel=0.03)
    assert sizes["norm + gate + up + swiglu"] == pytest.approx(2 * 128 * 256 * 4, rel=0.03)


def test_each_fusion_saves_the_steps_that_it_is_said_to(tiny):
    n, fused = tiny.config.n_layers, finish(live.timeline(tiny.engine, ()))
    in_a_layer = {"qkv": 2, "gate_up": 1, "swiglu": 1, "residual": 2, "rope": 1}
    assert fused.steps_saved == {k: v * n for k, v in in_a_layer.items()} | {"norm": 2 * n + 1}
    for name, n_saved in fused.steps_saved.items():
        unfused = finish(live.timeline(tiny.engine, [name]))
        assert len(unfused.steps) == len(fused.steps) + n_saved
        assert unfused.steps_saved == fused.steps_saved


def test_a_fusion_that_the_model_lacks_stays_off(tiny_path):
    model = simdrt.load(tiny_path, no_fuse=["residual"], progress=False)
    timeline = finish(live.timeline(model.engine, ["rope"]))
    assert {"residual", "rope"} <= {step.name for step in timeline.steps}
    assert "residual" not in timeline.steps_saved


@pytest.mark.parametrize("name", ["granite moe", "gpt2", "gemma 4", "qwen3.5", "lfm2"])
def test_experts_windows_and_states_can_be_measured(tmp_path, name):
    model = simdrt.load(save_model(tmp_path, CONFIGS[name]), quantize="f32", progress=False)
    for no_fuse in (), FUSIONS:
        assert parts_of(finish(live.timeline(model.engine, no_fuse))) == expected_parts(model)
    assert finish(live.race(model.engine, FUSIONS)).has_same_bits


def test_the_timed_token_fits_a_short_context_and_a_slow_model(tiny, tiny_path, monkeypatch):
    short = simdrt.load(tiny_path, context=8, progress=False)
    assert finish(live.timeline(short.engine, ())).position == 7
    monkeypatch.setattr(live, "CONTEXT_SECONDS", -1)
    assert finish(live.timeline(tiny.engine, ())).position == 1


@pytest.fixture
def clock_of_steps(monkeypatch):
    """Every step takes a millisecond."""

    def seconds(decoder, engine, count):
        return count * len(engine.plans[1].steps) * 1e-3

    monkeypatch.setattr(live._Decoder, "seconds", seconds)


def test_a_race_gives_the_unfused_time_over_the_fused(tiny, clock_of_steps):
    race, n_layers = finish(live.race(tiny.engine, ["residual"])), tiny.config.n_layers
    assert (race.fused.n_steps, race.unfused.n_steps) == (5 * n_layers + 2, 7 * n_layers + 2)
    assert len(race.fused.samples_us) == len(race.unfused.samples_us) == timing.FEWEST_FOR_95
    assert race.gain.ratio == pytest.approx(race.unfused.n_steps / race.fused.n_steps)
    assert race.verdict.endswith("a gain") and race.has_same_bits and not race.is_busy


def test_beside_other_programs_a_race_has_no_verdict(tiny, monkeypatch):
    seconds = itertools.count(step=1000)
    monkeypatch.setattr(timing, "_seconds_of_work", lambda: (next(seconds), 1))
    assert finish(live.race(tiny.engine, ["residual"])).verdict == timing.NO_VERDICT
    assert finish(live.timeline(tiny.engine, ())).is_busy


def test_a_race_notices_other_bits(tiny, monkeypatch):
    monkeypatch.setattr(live._Decoder, "logits", lambda _, e: np.array(len(e.no_fuse)))
    assert not finish(live.race(tiny.engine, ["norm"])).has_same_bits


@pytest.mark.parametrize("no_fuse", [[], ["gelu"]])
def test_a_race_against_the_same_pass_is_refused(tiny, no_fuse):
    with pytest.raises(ValueError, match="a fusion that this model uses: qkv, gate_up"):
        live.race(tiny.engine, no_fuse)


@pytest.mark.parametrize("measure", [live.timeline, live.race])
def test_a_text_written_between_the_slices_has_the_same_bits(tiny, measure):
    expected, plans = list(tiny.stream("Once", **GREEDY)), dict(tiny.engine.plans)
    stream, pieces = tiny.stream("Once", **GREEDY), []
    finish(measure(tiny.engine, FUSIONS), lambda: pieces.extend(itertools.islice(stream, 1)))
    assert live.MAX_POSITION < len(pieces) < len(expected)  # so it was written during the turns
    assert pieces + list(stream) == expected
    assert tiny.engine.plans == plans and not tiny.engine.no_fuse


@pytest.mark.parametrize("measure", [live.timeline, live.race])
@pytest.mark.parametrize("n_slices", [3, None])
def test_a_measurement_leaves_nothing_for_the_collector(tiny, measure, n_slices, monkeypatch):
    """Its engines have threads, and hold the weights of a model that may have to leave."""
    engines, make = weakref.WeakSet(), live._for_one_row
    monkeypatch.setattr(live, "_for_one_row", lambda *args: engines.add(e := make(*args)) or e)
    gc.disable()
    try:
        slices = measure(tiny.engine, ["norm"])
        list(itertools.islice(slices, n_slices))
        assert engines or not n_slices
        del slices
        assert not engines
    finally:
        gc.enable()
