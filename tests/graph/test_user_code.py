"""A user's epilogues, operations and fusions in a pass, and the checks that they meet first."""

import re
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from numba import njit

import simdrt
from simdrt import SimdrtError, simd
from simdrt.codegen.targets import choose_target
from simdrt.families import ConfigJson, Family, attention, gated_mlp
from simdrt.graph import Epilogue, Fusion, Operation, Value
from simdrt.graph.checking import check_epilogue
from simdrt.graph.fusion import FUSIONS
from tests.families.configs import BASE, CONFIGS
from tests.families.random_models import random_tokens, save_model
from tests.model.tiny_encoders import save_encoder

pytestmark = pytest.mark.usefixtures("no_plugins")

TOKENS = random_tokens(40)


def family_with(mlp, folder):
    def forward(g):
        x = g.embed()
        for layer in g.layers():
            x = g.add(x, attention(layer, layer.rms_norm(x, "attn_norm")))
            x = g.add(x, mlp(layer, x))
        return g.classify(g.rms_norm(x, "output_norm"))

    simdrt.register(Family("mine", ("mine",), forward, settings=ConfigJson.rope_settings))
    return save_model(folder, BASE | {"model_type": "mine"})


def gated_by(gate):
    return lambda g, x: gated_mlp(g, g.rms_norm(x, "ffn_norm"), gate)


def steps_of(model):
    return [step.name for step in model.engine.plans[1].steps]


@simd.inline
def lifted(new, other, constant):
    return simd.fma(new, other, 1.0)


LIFTED = Epilogue(lifted, lambda new, other, constant: new * other + 1)


@simd.kernel
def lift(up, gate, out):
    for i in simd.vectorize(len(out)):
        simd.store(out, i, simd.fma(simd.load(up, i), simd.load(gate, i), 1.0))


LIFT = Operation(lift, lambda up, gate: up * gate + 1)


def test_an_epilogue_that_is_not_zero_at_zero_leaves_the_padding_alone(tmp_path):
    """A norm sums the padding's squares, and an operation never writes there."""

    def mlp_with(combine):
        def mlp(g, x):
            gate, up = (g.linear(x, f"ffn_{name}", g.dim) for name in ("gate", "up"))
            return g.rms_norm(combine(g, up, gate), "ffn_norm")

        return family_with(mlp, tmp_path)

    expected = simdrt.load(mlp_with(lambda g, *both: g.apply(LIFT, *both))).logits(TOKENS)
    folder = mlp_with(lambda g, *both: g.combine(LIFTED, *both))
    for no_fuse, step in (None, "gate + up + lifted"), ("epilogue", "lifted"):
        model = simdrt.load(folder, no_fuse=no_fuse, threads=2)
        assert step in steps_of(model) and np.array_equal(model.logits(TOKENS), expected)
        assert np.array_equal([*map(model.session().feed, np.c_[TOKENS])], expected)


def test_a_users_epilogue_needs_no_matmul_of_its_own(tmp_path):
    ours, theirs = (
        {*simdrt.load(family_with(gated_by(gate), tmp_path)).engine.kernels}
        for gate in (Epilogue.SWIGLU, LIFTED)
    )
    assert [*map(str, theirs - ours)] == ["epilogue[lifted]"]


def test_our_epilogues_match_their_definitions_and_survive_pickling():
    for epilogue in (each for each in vars(Epilogue).values() if isinstance(each, Epilogue)):
        check_epilogue(epilogue, True, 7.0, choose_target())
        assert cloudpickle.loads(cloudpickle.dumps(epilogue)) is epilogue


@simd.inline
def untyped(new, other, constant):
    return new + simd.lane_ids()


@pytest.mark.parametrize(
    ("epilogue", "has_other", "message"),
    [
        (Epilogue(lifted, lambda new, other, _: new * other), True, "gives 901, and its def.* 900"),
        (Epilogue(lifted, lambda new, other, _: new + 1), False, "for -30 it gives nan"),
        (Epilogue(lifted, lambda new: new), True, "TypeError"),
        (Epilogue(untyped, lambda new, *_: new), False, "integers and floats"),
    ],
)
def test_a_faulty_epilogue_is_named(epilogue, has_other, message, tmp_path):
    folder = family_with(lambda g, x: g.combine(epilogue, x, x if has_other else None), tmp_path)
    with pytest.raises(SimdrtError, match=f"(?s)the epilogue {epilogue.name}.*{message}"):
        simdrt.load(folder)


@njit
def norm_and_sign(x, gain, epsilon, normed, sign):
    total = np.float32(0)
    for value in x:
        total += value * value
    for i in range(len(x)):
        normed[i] = x[i] * gain[i] / np.sqrt(total / len(x) + epsilon)
    sign[0] = x[0] > 0


def both(x, gain, epsilon):
    return x * gain / np.sqrt(np.mean(x * x) + epsilon), x[:1] > 0


def with_norm(operation, width=(40, 1)):
    def mlp(g, x):
        normed, *_ = g.apply(operation, x, g.vector("ffn_norm.weight", 40), g.epsilon, width=width)
        return gated_mlp(g, normed)

    return mlp


def test_an_operation_with_a_weight_a_number_and_two_outputs(tmp_path):
    expected = simdrt.load(family_with(gated_by(Epilogue.SWIGLU), tmp_path)).logits(TOKENS)
    model = simdrt.load(family_with(with_norm(Operation(norm_and_sign, both)), tmp_path), threads=3)
    np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4)
    shared = [step for step in model.engine.plans[288].steps if step.name == "norm_and_sign"]
    assert shared and all(step.tasks[0].n_chunks >= 3 for step in shared)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (Operation(norm_and_sign, lambda x, *_: (x, x[:1] > 0)), "`norm_and_sign` is off by"),
        (Operation(norm_and_sign, lambda x, *_: x), r"shaped \[\(40,\), \(1,\)\], not \[\(40,\)\]"),
        (Operation(norm_and_sign, lambda x, *_: x[99]), r"test_user_code.py, line \d+\): IndexE"),
        (Operation(lift, both), r"lift\(up, gate, out\) must take 5 arguments"),
        (Operation(both, both), "expected a @simd.kernel or a @numba.njit function"),
    ],
)
def test_a_faulty_operation_is_named(operation, message, tmp_path):
    with pytest.raises(SimdrtError, match=f"the operation (norm_and_sign|lift|both).*{message}"):
        simdrt.load(family_with(with_norm(operation), tmp_path))


@simd.kernel
def my_swiglu(up, gate, out):
    for i in simd.vectorize(len(out)):
        x = simd.load(gate, i)
        simd.store(out, i, x / (1.0 + simd.exp(0.0 - x)) * simd.load(up, i))


SWIGLU = Operation(my_swiglu, lambda up, gate: up * gate / (1 + np.exp(-gate)))


def test_an_exact_fusion_on_experts_rows_and_a_model_that_was_loaded_before(tmp_path):
    before = simdrt.load(save_model(tmp_path, CONFIGS["granite moe"]), threads=2)
    simdrt.register(Fusion("mine", ("swiglu",), lambda _, s: SWIGLU(s.new, s.other, out=s.out)))
    after, engine = simdrt.load(tmp_path, threads=2), before.engine
    assert after.engine.user_steps == ["my_swiglu"] and not engine.retuned(engine.tuning).user_steps
    assert np.array_equal(after.logits(TOKENS), before.logits(TOKENS))
    assert np.array_equal(after.session().feed([5]), before.session().feed([5]))


@pytest.mark.parametrize("name", ["qkv", "swiglu", "norm", "rope"])
def test_a_copy_of_a_built_in_fusion_passes_the_check_and_does_its_work(name, tmp_path):
    expected = simdrt.load(save_model(tmp_path, CONFIGS["qwen3.5"]), no_fuse=[*{*FUSIONS} - {name}])
    others = [*FUSIONS]
    simdrt.register(FUSIONS[name]._replace(name="mine"))
    model = simdrt.load(tmp_path, no_fuse=others)
    assert steps_of(model) == steps_of(expected) != steps_of(simdrt.load(tmp_path, no_fuse="all"))


def raises(flow, step):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (raises, r"test_user_code.py, line \d+\): KeyError"),
        (lambda _, s: "faster", "must be a step or None, not 'faster'"),
        (lambda _, s: SWIGLU(s.new, s.other, out=s.new), "must write what the pattern's last"),
        (lambda _, s: SWIGLU(s.new, Value("other", 1), out=s.out), "only the values that the pass"),
        (lambda _, s: SWIGLU(1.0, s.new, out=s.out), "takes values, then numbers"),
        (
            lambda _, s: SWIGLU(s.other, s.new, out=s.out),
            "after its step `my_swiglu`, `gated` is off",
        ),
    ],
)
def test_a_faulty_fusion_is_named_and_can_be_turned_off(replace, message, tiny_path):
    simdrt.register(Fusion("mine", ("swiglu",), replace))
    with pytest.raises(SimdrtError, match=f"the fusion mine.*{message}"):
        simdrt.load(tiny_path)
    assert not simdrt.load(tiny_path, no_fuse="mine").engine.user_steps


def test_an_encoders_fusions_are_checked_too(tmp_path):
    def approximate(flow, step):
        return step._replace(epilogue=Epilogue.GELU)

    simdrt.register(Fusion("mine", ("exact_gelu",), approximate))
    with pytest.raises(SimdrtError, match=r"the fusion mine changes the pass.*tolerance is 0\."):
        simdrt.load_encoder(folder := save_encoder(tmp_path))
    simdrt.register(Fusion("mine", ("exact_gelu",), approximate, tolerance=0.01))
    ours, exact = (simdrt.load_encoder(folder, no_fuse=off).embed(["a b"]) for off in ("", "mine"))
    assert 0 < np.abs(ours - exact).max() < 0.01


def test_the_manuals_activation_operation_and_fusion(tmp_path):
    page, names = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]), names)
    folder = family_with(lambda g, x: g.scale(gated_by(names["REGLU"])(g, x), 0.3), tmp_path)
    fused, plain = (simdrt.load(folder, no_fuse=off) for off in (None, "scale_add"))
    assert {"norm + gate + up + reglu", "add"} <= {*steps_of(fused)}
    np.testing.assert_allclose(fused.logits(TOKENS), plain.logits(TOKENS), atol=1e-4)


def test_an_operation_takes_no_packed_matrix(tiny_path):
    def replace(flow, down):
        return LIFT(down.x, down.outputs[0].matrix, out=down.writes)

    simdrt.register(Fusion("mine", ("down",), replace))
    with pytest.raises(SimdrtError, match=r"takes no packed matrix, such as `0\.down`"):
        simdrt.load(tiny_path)


def test_a_misspelt_step_gets_one_notice(tiny_path, caplog):
    for name, word in ("mine", "residul"), ("for_others", "geglu"):
        simdrt.register(Fusion(name, ("norm", word), lambda flow, *steps: None))
    simdrt.load(tiny_path)
    (notice,) = caplog.messages
    assert notice == "the fusion mine finds no step 'residul' in this model; did you mean residual?"
