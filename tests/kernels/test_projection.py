import math

import numpy as np
import pytest

from simdrt.kernels.buffers import FEW_ROWS, Activations, Launch, Span, padded_vector
from simdrt.kernels.epilogues import Epilogue, Outlet, combine_task
from simdrt.kernels.prepare import Norm, norm_task
from simdrt.kernels.projection import Product, projection_steps
from tests import reference
from tests.kernels.helpers import (
    GGML_FORMATS,
    RAGGED,
    activations,
    all_rows,
    on_each_target,
    packed,
    random_matrix,
    rounded_inputs,
    run,
    values_of,
    widths,
)

ROUNDING = 2.0**-24


def assert_product(actual, x, weights, format, slack=0):
    """Within the worst case of a float32 sum: one rounding for each term."""
    x, sizes = rounded_inputs(x, format).astype(float), np.abs(weights)
    if format in (
        "q4_1",
        "q5_1",
        "q2_k",
        "q4_k",
        "q5_k",
    ):  # a level and its minimum are summed apart
        sizes = sizes + 2 * sizes.max()
    bound = (x.shape[1] + 4) * ROUNDING * (np.abs(x) @ sizes.T + slack)
    assert np.all(np.abs(actual - x @ weights.T) <= bound)


def project(launch, x, products, norm=None, span=None):
    steps = projection_steps(
        launch, "test", activations(x), norm, products, span or all_rows(launch)
    )
    run(launch, *steps)
    return steps


@on_each_target(GGML_FORMATS)
@pytest.mark.parametrize("rows", [(1, 1), (2, FEW_ROWS), (FEW_ROWS + 1, 70)])
def test_fused_products_match_numpy(format, rows, target):
    rng = np.random.default_rng(1)
    for case, n_columns in enumerate(widths(format) * 2):
        launch = Launch(
            target, n_threads=case % 3 + 1, max_rows=int(rng.integers(*rows, endpoint=True))
        )
        x = rng.standard_normal((launch.max_rows, n_columns), np.float32)
        x[0, 32:64] = 0
        products, checks = [], []
        for n_rows in rng.choice(RAGGED[:-1], case % 4 + 1):
            matrix, weights = random_matrix(format, (n_rows, n_columns), rng, target)
            bias = rng.standard_normal(n_rows, np.float32) * rng.integers(2)
            old = rng.standard_normal((len(x), n_rows), np.float32)
            epilogue = [Epilogue.STORE, Epilogue.RESIDUAL][rng.integers(2)]
            padded_bias = padded_vector(bias) if bias.any() else None
            products.append(Product(matrix, activations(old), padded_bias, epilogue))
            checks.append(
                (weights, bias.astype(float) + old * (epilogue is Epilogue.RESIDUAL), abs(bias))
            )
        project(launch, x, products)
        for product, (weights, offset, bias_size) in zip(products, checks, strict=True):
            assert_product(
                product.out.array - offset, x, weights, format, slack=np.abs(offset) + 2 * bias_size
            )


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
@pytest.mark.parametrize("n_inputs", [1, 5])
def test_extreme_blocks_do_not_saturate(format, n_inputs, target):
    signs = np.random.default_rng(0).choice([-1, 1], (64, 64)).astype(np.float32)
    signs[0], signs[1], signs[2] = 1, -1, np.tile([1, 1, -1, -1], 16)
    for x in signs[:n_inputs], signs[2 : 2 + n_inputs]:
        product = Product(packed(signs, format, target), Activations(n_inputs, 64))
        project(Launch(target, 1, n_inputs), x, [product])
        assert_product(product.out.array, x, values_of(product.matrix), format)


@pytest.mark.parametrize("n_inputs", [1, 7, 17])
def test_mixed_formats_are_one_step_with_one_preparation_a_form(n_inputs, target):
    rng, formats = np.random.default_rng(2), ["q4_0", "f16", "q8_0", "q4_k"]
    x = rng.standard_normal((n_inputs, 256), np.float32)
    weights = rng.standard_normal((4, 50, 256), np.float32)
    products = [
        Product(packed(w, f, target), Activations(n_inputs, 50))
        for w, f in zip(weights, formats, strict=True)
    ]
    steps = project(Launch(target, 2, n_inputs), x, products)
    assert [len(step.setup) + len(step.tasks) for step in steps] == (
        [6] if n_inputs == 1 else [2, 4]  # q4_0 and q4_k share a form, and f16 needs none
    )
    for product, format in zip(products, formats, strict=True):
        assert_product(product.out.array, x, values_of(product.matrix), format)


@pytest.mark.parametrize("n_inputs", [1, 9, 19])
@pytest.mark.parametrize("n_rows", [1, 33, 172])
def test_swiglu_as_an_epilogue_and_as_a_step(n_inputs, n_rows, target):
    rng, launch = np.random.default_rng(3), Launch(target, 3, n_inputs)
    x = rng.standard_normal((n_inputs, 40), np.float32)
    weights = rng.standard_normal((2, n_rows, 40), np.float32)
    weights[0] *= 10  # gates far into both of exp's tails
    gate, up = (Product(packed(w, "f32", target), Activations(n_inputs, n_rows)) for w in weights)
    project(launch, x, [gate, up])
    expected = reference.silu(gate.out.array.astype(float)) * up.out.array
    sink = Outlet(gate.out, None, Epilogue.SWIGLU, gate.out)
    run(launch, combine_task(launch, up.out, sink, all_rows(launch)))
    separate = gate.out.array.copy()
    np.testing.assert_allclose(separate, expected, rtol=1e-6, atol=1e-12)

    project(launch, x, [gate, up._replace(out=gate.out, other=gate.out, epilogue=Epilogue.SWIGLU)])
    assert np.array_equal(gate.out.array, separate)


def test_each_epilogue_matches_numpy(target):
    rng, launch = np.random.default_rng(5), Launch(target, 2, 3)
    other, new = (rng.standard_normal((2, 3, 50)) * [[0.1], [3], [40]]).astype(np.float32)
    a, b = other.astype(float), new.astype(float)
    for epilogue, expected in {
        Epilogue.RESIDUAL: a + b * 7,
        Epilogue.GEGLU: reference.gelu(a) * b,
        Epilogue.GLU: reference.silu(a) / a * b,
        Epilogue.MULTIPLY: a * b,
        Epilogue.SCALE: b * 7,
        Epilogue.SILU: reference.silu(b),
        Epilogue.GELU: reference.gelu(b),
        Epilogue.EXACT_GELU: b * (1 + np.vectorize(math.erf)(b / 2**0.5)) / 2,
        Epilogue.EXACT_GEGLU: b * a * (1 + np.vectorize(math.erf)(a / 2**0.5)) / 2,
        Epilogue.RELU: np.maximum(b, 0),
        Epilogue.SOFTCAP: np.tanh(b / 7) * 7,
    }.items():
        out = Activations(3, 50)
        sink = Outlet(out, None, epilogue, activations(other), constant=7)
        run(launch, combine_task(launch, activations(new), sink, all_rows(launch)))
        atol = 7e-7 * np.abs(b).max() if epilogue is Epilogue.EXACT_GEGLU else 2e-6  # see TAIL
        np.testing.assert_allclose(out.array, expected, rtol=1e-5, atol=atol, err_msg=epilogue.name)


def test_layer_norm_matches_numpy(target):
    rng, launch = np.random.default_rng(6), Launch(target, 2, 3)
    for width in RAGGED[1:]:
        x = (rng.standard_normal((3, width)) + np.array([[0], [5], [-50]])).astype(np.float32)
        (gain, bias), out = rng.standard_normal((2, width), np.float32), Activations(3, width)
        norm = Norm(padded_vector(gain), 1e-5, padded_vector(bias))
        run(launch, norm_task(launch, activations(x), norm, out, all_rows(launch)))
        centred = x - x.mean(-1, keepdims=True, dtype=float)
        np.testing.assert_allclose(
            out.array, reference.rms_norm(centred, gain, 1e-5) + bias, atol=1e-4
        )


def test_rms_norm_matches_numpy(target):
    rng, launch = np.random.default_rng(4), Launch(target, 2, 5)
    for width in RAGGED:
        x = (rng.standard_normal((5, width)) * [[0], [1e-4], [1], [30], [1e10]]).astype(np.float32)
        gain, out = rng.standard_normal(width, np.float32), Activations(5, width)
        run(
            launch,
            norm_task(
                launch, activations(x), Norm(padded_vector(gain), 1e-5), out, all_rows(launch)
            ),
        )
        np.testing.assert_allclose(
            out.array, reference.rms_norm(x.astype(float), gain, 1e-5), rtol=1e-6
        )


def test_rows_outside_the_span_are_untouched(target):
    ones = np.ones((20, 32), np.float32)
    product = Product(packed(ones, "f32", target), activations(np.full((20, 20), -1)))
    project(Launch(target, 2, 20), ones, [product], span=Span(start=3, stop=10))
    assert product.out.array[:, 0].tolist() == [-1] * 3 + [32] * 7 + [-1] * 10


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_inputs_of_any_size_keep_their_precision(format, target):
    rng, sizes = (
        np.random.default_rng(7),
        np.float32([0, 1e-28, 120 / 128, 1, 120, 121, 127, 128, 1e28]),
    )
    x = rng.uniform(-1, 1, (len(sizes), 64)).astype(np.float32)
    x[:, ::32] = 1  # so that each block's peak is its row's size
    x *= sizes[:, np.newaxis]
    matrix, weights = random_matrix(format, (16, 64), rng, target)
    product = Product(matrix, Activations(len(x), 16))
    project(Launch(target, 1, len(x)), x, [product])
    assert_product(product.out.array, x, weights, format)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("format", ["q8_0", "q8_r", "q4_0"])
def test_a_bad_input_is_not_quantised_away(poison, format, target):
    x = np.ones((1, 64), np.float32)
    x[0, 40] = poison
    product = Product(packed(np.ones((16, 64), np.float32), format, target), Activations(1, 16))
    project(Launch(target, 1, 1), x, [product])
    assert not np.isfinite(product.out.array).any()
