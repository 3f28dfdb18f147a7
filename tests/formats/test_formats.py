import ml_dtypes
import numpy as np
import pytest

from simdrt.formats import FORMATS
from simdrt.kernels.batch import Row
from simdrt.kernels.buffers import Activations, Launch
from simdrt.kernels.embed import embed_task
from simdrt.kernels.packing import pack_rows
from tests.kernels.helpers import RAGGED, all_rows, packed, rounded_weights, run


def unpacked(matrix, target):
    """Every row, by way of the embedding kernel."""
    launch, rows = Launch(target, 2, matrix.n_rows), np.zeros(matrix.n_rows, Row.dtype)
    rows["token"], out = np.arange(matrix.n_rows), Activations(matrix.n_rows, matrix.n_columns)
    run(launch, embed_task(launch, matrix, rows, out, all_rows(launch)))
    return out.array


@pytest.mark.parametrize("format", FORMATS)
def test_unpacked_weights_equal_the_reference(format, target):
    rng = np.random.default_rng(0)
    for n_columns in RAGGED:
        shape = rng.choice(RAGGED[:-1]), n_columns
        values = (rng.standard_normal(shape) * 10 ** rng.uniform(-6, 3, (shape[0], 1))).astype(
            np.float32
        )
        values[0, :32] = 0
        assert np.array_equal(
            unpacked(packed(values, format, target), target), rounded_weights(values, format)
        )


@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_ties_round_as_in_ggml(format, target):
    values = np.random.default_rng(0).integers(-254, 255, (64, 32)).astype(np.float32) / 2
    values[:32, :2], values[32:, :2] = (127, -127), (-128, 128)
    assert np.array_equal(
        unpacked(packed(values, format, target), target), rounded_weights(values, format)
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


def test_a_block_takes_as_many_bytes_as_in_ggml():
    assert [FORMATS[name].matrix_bytes(16, 32) // 16 for name in ("q4_0", "q8_0")] == [18, 34]
