"""The public SIMD names, in ordinary `njit` functions."""

import threading

import numpy as np
import pytest
from numba import njit, prange
from numba.core.errors import TypingError

from simdrt import simd


@njit
def apply(function, x, y, out):
    for i in simd.vectorize(len(out)):
        simd.store(out, i, function(simd.load(x, i), simd.load(y, i)))


@njit
def mixture(x, y):
    low, high = simd.minimum(x, y), simd.maximum(x, 0.5)
    return simd.select(
        x < y, simd.fma(low, high, 2.0), simd.sqrt(high) / simd.exp(y) - simd.splat(1.0)
    )


@pytest.mark.parametrize("size", [0, 1, 15, 16, 17, 100])
def test_lane_formulas_and_tails(size):
    x, y = np.random.default_rng(size).standard_normal((2, size), np.float32)
    x.flags.writeable, out = False, np.full(size + 20, 7, np.float32)
    apply(mixture, x, y, out[:size])
    high = np.maximum(x, 0.5)
    expected = np.where(x < y, np.minimum(x, y) * high + 2, np.sqrt(high) / np.exp(y) - 1)
    np.testing.assert_allclose(out, [*expected, *[7] * 20], atol=1e-5)


def test_bytes_widen_and_narrow():
    x = np.arange(230, 250, dtype=np.uint8)
    y = np.arange(20, dtype=np.int32)
    out = np.zeros(20, np.uint8)
    apply(njit(lambda x, y: (x >> 4) * 30 + (x & 15) - y), x, y, out)
    assert np.array_equal(out, ((np.int32(x) >> 4) * 30 + (x & 15) - y).astype(np.uint8))


def test_reductions_and_indices_outside_the_array():
    @njit
    def at(x, index):
        simd.store(x, index, simd.load(x, index) * 1)
        return simd.reduce_add(simd.to_float(simd.load(x, index))), simd.reduce_max(
            simd.load(x, index)
        )

    x = np.arange(100, dtype=np.int32)[10:30]
    inside = {0: (280, 25), 18: (57, 29), -14: (21, 11), np.uint64(2**64 - 14): (21, 11)}
    for index, expected in (inside | dict.fromkeys([20, -16, 2**40, -(2**63)], (0, 0))).items():
        assert at(x, index) == expected, index


def test_masks_lists_keywords_prange_and_a_callers_fastmath():
    @njit(parallel=True, fastmath=True)
    def count_inside(rows, out):
        for row in prange(len(rows)):
            vectors = [simd.load(rows[row], index=i) for i in simd.vectorize(rows.shape[1])]
            for x in vectors:
                is_inside = (-x < 0) & (simd.exp(x) < 3) | (x != x)
                out[row] += simd.reduce_add(simd.select(is_inside, 1, 0))

    rows, out = np.random.default_rng(0).standard_normal((9, 50), np.float32), np.zeros(9, int)
    count_inside(rows, out)
    assert np.array_equal(out, ((rows > 0) & (np.exp(rows) < 3)).sum(1))


def test_unroll_makes_a_tuple():
    @njit
    def both(arrays):
        squares = simd.unroll(lambda k: k * k, 4)
        return squares, simd.unroll(lambda k, arrays, i: arrays[k][i], arrays, arrays, 1)

    assert both((np.arange(3), np.ones(3))) == ((0, 1, 4, 9), (1, 1.0))


@njit
def count_visit(i, visits):
    visits[i] += 1


@njit(nogil=True)
def visit_all(visits):
    simd.parallelize(
        lambda i, visits: simd.parallelize(count_visit, len(visits[i]), visits[i]),
        len(visits),
        visits,
    )


def test_parallelize_calls_each_index_once_nested_and_from_several_threads():
    tables = [np.zeros((n_rows, 37), np.int64) for n_rows in (0, 1, 5, 1000)]
    visit_all(tables[0])
    threads = [
        threading.Thread(target=lambda t=t: [visit_all(t) for _ in range(200)]) for t in tables
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((table == 200).all() for table in tables)


def test_an_exception_in_a_body_reaches_the_caller():
    @njit
    def body(i, bad):
        if i >= bad:
            raise KeyError("bad index")

    run = njit(lambda bad: simd.parallelize(body, 100, bad))
    with pytest.raises(KeyError, match="bad index"):
        run(60)
    run(100)


@pytest.mark.parametrize(
    ("function", "array", "message"),
    [
        (lambda x: simd.load(x, 0), np.ones(4), "float32, int32 or uint8"),
        (lambda x: simd.load(x, 0), np.ones(4, np.float32)[::2], "contiguous"),
        (lambda x: simd.store(x, 0, simd.splat(1.0)), np.frombuffer(b"1234", "f4"), "read-only"),
        (lambda x: simd.store(x, 0, simd.splat(1)), np.ones(4, np.float32), "cannot store"),
        (lambda x: simd.unroll(lambda k: k, len(x)), np.ones(4), "needs a constant"),
        (lambda x: simd.sqrt(simd.load(x, 0)), np.ones(4, np.int32), "floats"),
        (lambda x: simd.to_float(simd.load(x, 0)), np.ones(4, np.float32), "integers"),
        (lambda x: simd.select(simd.load(x, 0), 1.0, 2.0), np.ones(4, np.float32), "mask"),
        (lambda x: simd.reduce_add(simd.load(x, 0) > 0), np.ones(4, np.float32), "of numbers"),
        (lambda x: (simd.load(x, 0) > 0) * 2, np.ones(4, np.float32), "expected numbers"),
        (lambda x: simd.store(x, 0, 0.0), np.ones(4, np.float32), "a vector of numbers"),
    ],
)
def test_misuse_does_not_compile(function, array, message):
    with pytest.raises(TypingError, match=message):
        njit(function)(array)


def test_outside_compiled_code():
    with pytest.raises(TypeError, match=r"simd\.load works only inside"):
        simd.load(np.ones(16, np.float32), 0)


def test_a_vector_reaches_python_as_a_tuple(capsys):
    @njit
    def lanes(array):
        x = simd.load(array, 0)
        print(x)
        return x, [x < 2], simd.to_float(x)

    expected = tuple(range(3)) + (0,) * 13
    assert lanes(np.arange(3, dtype=np.int32)) == (
        expected,
        [tuple(x < 2 for x in expected)],
        expected,
    )
    assert capsys.readouterr().out == f"{expected}\n"
