import numpy as np
import pytest

from simdrt.ops import scatter_nd
from tests.ops.test_products import awkward

# The examples of ScatterND in ONNX's operator documentation (Apache 2.0).
UP = [[1, 2, 3, 4], [5, 6, 7, 8], [8, 7, 6, 5], [4, 3, 2, 1]]
DOWN = [[8, 7, 6, 5], [4, 3, 2, 1], [1, 2, 3, 4], [5, 6, 7, 8]]
FIRST, SECOND = [[n] * 4 for n in (5, 6, 7, 8)], [[n] * 4 for n in (1, 2, 3, 4)]
ADDED = [[7, 8, 9, 10], [13, 14, 15, 16], [18, 17, 16, 15], [16, 15, 14, 13]]


@pytest.mark.parametrize(
    ("data", "indices", "updates", "mode", "expected"),
    [
        (range(1, 9), [[4], [3], [1], [7]], [9, 10, 11, 12], "update", [1, 11, 3, 10, 9, 6, 7, 12]),
        ([UP, UP, DOWN, DOWN], [[0], [2]], [FIRST, SECOND], "update", [FIRST, UP, SECOND, DOWN]),
        ([UP, UP, DOWN, DOWN], [[0], [0]], [FIRST, SECOND], "add", [ADDED, UP, DOWN, DOWN]),
    ],
)
def test_onnxs_examples(data, indices, updates, mode, expected):
    assert (
        scatter_nd(np.float32(data), indices, np.float32(updates), mode=mode).tolist() == expected
    )


@pytest.mark.parametrize("mode", ["update", "add"])
def test_repeated_indices_give_the_serial_result(mode):
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = tuple(rng.choice([1, 2, 3, 17, 40], rng.integers(1, 4)))
        depth, batch = rng.integers(len(shape) + 1), tuple(rng.integers(7, size=rng.integers(3)))
        sizes = np.array(shape[:depth], int)
        indices = rng.integers(-sizes, sizes, (*batch, depth)).astype(
            rng.choice(["i1", "i4", "i8"])
        )
        data, updates = (rng.standard_normal(s, np.float32) for s in (shape, batch + shape[depth:]))
        expected = data.copy()
        for i in np.ndindex(batch):
            expected[*indices[i]] = updates[i] + (expected[*indices[i]] if mode == "add" else 0)
        out = scatter_nd(
            awkward(data), indices, updates, mode=mode, threads=int(rng.integers(1, 6))
        )
        assert np.array_equal(out, expected)


@pytest.mark.parametrize(
    ("indices", "updates", "options", "error", "message"),
    [
        ([[3]], (1, 2), {}, ValueError, "index 3 is outside axis 0"),
        ([[0, -3]], (1,), {}, ValueError, "index -3 is outside axis 1"),
        (np.uint64([[2**64 - 1]]), (1, 2), {}, ValueError, "outside"),
        ([[0.0]], (1, 2), {}, TypeError, "integers"),
        ([[True]], (1, 2), {}, TypeError, "integers"),
        ([[0, 0, 0]], (1,), {}, ValueError, "at most 2"),
        ([[0]], (2,), {}, ValueError, r"shape \(1, 2\)"),
        ([[0]], (1, 2), {"mode": "mul"}, ValueError, "unknown mode"),
    ],
)
def test_bad_arguments(indices, updates, options, error, message):
    with pytest.raises(error, match=message):
        scatter_nd(np.zeros((3, 2), np.float32), indices, np.zeros(updates, np.float32), **options)
