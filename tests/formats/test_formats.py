import gguf
import ml_dtypes
import numpy as np
import pytest

from simdrt.codegen.targets import host_targets
from simdrt.formats import FORMATS
from simdrt.formats.format import MAX_ROW
from simdrt.formats.matrix import fill_from_ggml
from simdrt.kernels import tiling
from simdrt.kernels.buffers import FEW_ROWS, Activations, Launch
from simdrt.kernels.embed import unpack_rows
from simdrt.kernels.packing import pack_rows
from simdrt.kernels.projection import Product, projection_steps
from tests.kernels.helpers import (
    GGML_FORMATS,
    RAGGED,
    STORABLE,
    activations,
    all_rows,
    dequantized,
    empty,
    on_each_target,
    packed,
    random_blocks,
    random_matrix,
    rotation,
    run,
    values_of,
    widths,
)

# For weights from -1 to 1: half a step, or up to a step and a half where the search clips.
WORST_ERRORS = {
    "f32": 0,
    "f16": 2**-11,
    "bf16": 2**-8,
    "q8_0": 1 / 127,
    "q4_0": 1.5 / 7,
    "q4_k": 3 / 15,
}


def unpacked(matrix, target):
    return unpack_rows(matrix, 0, matrix.n_rows, target)


QUANTIZED = [name for name, format in FORMATS.items() if format.is_quantized]


@on_each_target([name for name in QUANTIZED if name in GGML_FORMATS], multiplies=False)
def test_blocks_from_a_file_unpack_as_in_the_gguf_package(format, target):
    rng, columns = np.random.default_rng(0), FORMATS[format].columns
    for shape in (1, columns), (17, 3 * columns), (48, 2 * columns):
        matrix, rows = empty(format, shape), random_blocks(format, shape, rng)
        assert fill_from_ggml(matrix, 0, rows)
        assert np.array_equal(unpacked(matrix, target), dequantized(rows, format))
    assert matrix.panels.nbytes == rows.nbytes  # never widened
    assert fill_from_ggml(matrix, 0, np.full_like(rows, 0xFF)) == (format == "nvfp4")


def test_every_nvfp4_scale_is_exact(target):
    rows = np.random.default_rng(0).integers(256, size=(64, 36), dtype=np.uint8)
    rows[:, :4] = np.arange(256).reshape(-1, 4)
    assert fill_from_ggml(matrix := empty("nvfp4", (64, 64)), 0, rows)
    assert np.array_equal(unpacked(matrix, target), dequantized(rows, "nvfp4"))


def test_the_largest_narrow_sums_do_not_overflow(target):
    """Each input is its block's peak, with the sign of a weight that is as large as can be."""
    rng = np.random.default_rng(0)
    rows = random_blocks("iq2_xxs", (256, 256), rng)
    rows[:, 2:].reshape(256, 8, 8)[..., :4] = np.arange(256)[:, None, None]  # every code
    assert fill_from_ggml(matrix := empty("iq2_xxs", (256, 256)), 0, rows)
    weights = dequantized(rows, "iq2_xxs")
    x = np.vstack([np.sign(weights), -np.sign(weights), np.ones((1, 256), np.float32)])
    assert (
        np.abs(multiplied(matrix, x, target) - x @ weights.T).max()
        < 1e-5 * np.abs(weights).sum(1).max()
    )


def test_every_mxfp4_exponent_is_exact_or_reported(target):
    rows = np.empty((256, 17), np.uint8)
    rows[:, 0], rows[:, 1:] = np.arange(256), np.arange(16) * 0x11  # each level, twice
    with np.errstate(over="ignore"):
        expected = dequantized(rows, "mxfp4")
    is_finite = np.isfinite(expected).all(1)
    assert [fill_from_ggml(empty("mxfp4", (1, 32)), 0, row[None]) for row in rows] == [*is_finite]
    matrix = empty("mxfp4", expected[is_finite].shape)
    assert fill_from_ggml(matrix, 0, rows[is_finite])
    assert np.array_equal(unpacked(matrix, target), expected[is_finite])


def multiplied(matrix, x, target):
    launch, product = Launch(target, 1, len(x)), Product(matrix, Activations(len(x), matrix.n_rows))
    steps = projection_steps(launch, "test", activations(x), None, [product], all_rows(launch))
    run(launch, *steps)
    return product.out.array


@on_each_target(QUANTIZED)
def test_products_have_the_same_bits_on_every_target_and_tile(format, target):
    rng, best = np.random.default_rng(0), host_targets()[0]
    matrix, _ = random_matrix(format, (33, 512), rng, best)
    x = rng.standard_normal((FEW_ROWS + 1, 512), np.float32)
    x[0], x[1] = 1, np.tile(np.repeat([-1, 1], 16), 16)  # the largest sums of either half
    expected = multiplied(matrix, x, best)
    for n_rows in 1, 6, len(x):
        assert np.array_equal(multiplied(matrix, x[:n_rows], target), expected[:n_rows])


@pytest.mark.parametrize(
    ("format", "unpacking"),
    [
        ("q4_0", "paired"),
        ("q4_k", "paired"),
        ("q4_k", "expanded"),
        ("q2_k", "held"),
        ("q8_r", "held"),
    ],
)
def test_each_way_to_unpack_gives_one_rows_bits(format, unpacking, target, monkeypatch):
    """Whichever this CPU would choose. Pairing adds levels to inputs, so both are at their ends."""
    rng = np.random.default_rng(0)
    matrix, _ = random_matrix(format, (33, 512), rng, target)
    if matrix.format.is_coarse:
        words = matrix.panels.view(matrix.format.block.dtype)["words"]
        words[0], words[1, ::2] = -1, 0
    x = rng.standard_normal((tiling.HELD_ROWS + 3, 512), np.float32)
    x[0], x[1], x[2] = 120, -120, rng.choice([-120, 120], 512)
    expected = [multiplied(matrix, row[np.newaxis], target)[0] for row in x]
    monkeypatch.setattr(tiling, "matmul_tile", lambda *_: tiling.MatmulTile(2, 2, 2048, unpacking))
    assert np.array_equal(multiplied(matrix, x, target), expected)


@pytest.mark.parametrize("n_columns", [64, 192, 1024])
def test_a_row_with_one_scale_stays_near_beside_a_large_input(n_columns, target):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((33, n_columns)) * 10 ** rng.uniform(-2, 3, (33, 1))).astype("f")
    x = rng.standard_normal((20, n_columns), np.float32)
    x[:, 5], values[7] = 20, 0
    matrix = packed(values, "q8_r", target)
    weights, sizes = values_of(matrix), np.abs(values).max(1, keepdims=True)
    assert np.all(np.abs(unpacked(matrix, target) - weights) <= 1e-6 * sizes)
    assert np.all(np.abs(weights - values) <= sizes / 50)
    assert np.array_equal(matrix.panels, packed(values, "q8_r", host_targets()[0]).panels)
    # Bytes up to 3.5 deviations lose 0.8% on each side. Not rotated, the input would lose 2 to 4%.
    exact = x.astype(float) @ values.T
    misses = (multiplied(matrix, x, target) - exact) / (sizes.T + 1e-30)
    assert np.linalg.norm(misses) < 0.014 * np.linalg.norm(exact / (sizes.T + 1e-30))


def test_the_longest_row_with_one_scale_does_not_overflow(target):
    """Rotated, every weight and every input is its row's largest."""
    row = np.tile(np.ones(64) @ rotation().T, MAX_ROW // 64).astype(np.float32)[np.newaxis]
    products = multiplied(packed(np.vstack([row, -row]), "q8_r", target), row, target)
    np.testing.assert_allclose(products, [[MAX_ROW, -MAX_ROW]], rtol=1e-3)
    assert FORMATS["q8_r"].fits(MAX_ROW) and not FORMATS["q8_r"].fits(MAX_ROW + 64)


@pytest.mark.parametrize("format", STORABLE)
def test_packed_weights_are_near_the_originals_and_as_the_gguf_package_reads_them(format, target):
    rng = np.random.default_rng(0)
    for n_columns in widths(format):
        shape = rng.choice(RAGGED[:-1]), n_columns
        sizes = 10 ** rng.uniform(-1, 3, (shape[0], 1))
        values = (rng.uniform(-1, 1, shape) * sizes).astype(np.float32)
        values[0, :32] = 0
        matrix = packed(values, format, target)
        assert np.array_equal(unpacked(matrix, target), values_of(matrix))
        assert np.all(np.abs(values_of(matrix) - values) <= WORST_ERRORS[format] * sizes)
        assert np.array_equal(matrix.panels, packed(values, format, host_targets()[0]).panels)


def squared_error(weights, values, importance=1):
    return (importance * (weights - values).astype(float) ** 2).sum()


@pytest.mark.parametrize(
    ("format", "plain"), [("q8_0", "Q8_0"), ("q4_0", "Q4_0"), ("q4_k", "Q4_1")]
)
def test_the_search_beats_plain_rounding_and_heeds_importance(format, plain, target):
    """Q4_K has no plain rounding in the `gguf` package; Q4_1 is the same with 0.5 bits more."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[plain]
    values = rng.standard_normal((64, 1024), np.float32)
    searched = values_of(packed(values, format, target))
    rounded = gguf.dequantize(gguf.quantize(values, kind), kind)
    assert squared_error(searched, values) < 0.95 * squared_error(rounded, values)

    importance = np.where(rng.random(1024) < 0.05, 100, 1)
    heeded = values_of(packed(values, format, target, importance))
    assert squared_error(heeded, values, importance) < 0.85 * squared_error(
        searched, values, importance
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_sources_are_widened_exactly(dtype, target):
    values = np.random.default_rng(0).standard_normal((47, 33)).astype(dtype).T
    source = values if dtype is np.float16 else values.view(np.uint16)
    assert np.array_equal(
        unpacked(packed(source, "f32", target), target), values.astype(np.float32)
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -7.0])
def test_packing_reports_the_largest_magnitude(value, target):
    values = np.ones((40, 40), np.float32)
    matrix = packed(values, "q4_0", target)
    values[37, 35] = value
    assert np.array_equal(pack_rows(matrix, 0, values, target), abs(value), equal_nan=True)
