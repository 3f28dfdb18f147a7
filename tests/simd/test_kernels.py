"""`@simd.kernel`: compile-time parameters, tiles, structs, and the cache."""

import ml_dtypes
import numpy as np
import pytest
from numba.core.errors import NumbaError

from simdrt import simd
from simdrt.codegen.fingerprint import fingerprint


@simd.kernel(rows=(1, 2, 4), panels=(1, 3))
def matmul(x, weights, out, *, rows, panels):
    for p in range(0, len(weights), panels):
        for r in range(0, len(x), rows):
            columns, inputs = simd.along_n(weights[p:], panels), simd.along_t(x[r:], rows)
            sums = simd.zeros(panels, rows)
            for i in range(x.shape[1]):
                sums = simd.fma(simd.load(columns, 16 * i), inputs[i], sums)
            for k in range(min(panels, len(weights) - p)):
                simd.store(simd.along_t(out[r:], rows), 16 * (p + k), simd.part(sums, k))


def test_every_tile_gives_the_same_bits_and_stays_inside_a_ragged_matrix():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((7, 20), np.float32), rng.standard_normal((64, 20), np.float32)
    panels = w.reshape(4, 16, 20).swapaxes(1, 2).reshape(4, -1).copy()
    results = np.full((3, 9, 64), np.nan, np.float32)
    for kernel, out in zip([matmul, matmul[2, 1], matmul[4, 3]], results, strict=True):
        kernel(x, panels, out[:7])
    np.testing.assert_allclose(results[0, :7], x @ w.T, atol=1e-4)
    assert (results[:, :7] == results[0, :7]).all() and np.isnan(results[:, 7:]).all()
    assert matmul[4, 3] is matmul[4, 3] and str(matmul[4, 3]) == "matmul[4, 3]"


@simd.inline
def power(x, *, exponent):
    return x if exponent == 1 else x * power[exponent - 1](x)


def test_parameters_may_be_functions_and_expressions_of_them_are_constants():
    @simd.kernel
    def each(x, *, function, n, as_ints=False):
        size = 2 * n
        tile = function(simd.load(simd.along_n(simd.cast(x, simd.F32), size), 0))
        total = simd.reduce_add(simd.round_to_int(tile) if as_ints else tile)
        return total, simd.unroll(lambda k: k * size + power[n](3), n + 1)

    x = np.full(64, 1.5, np.float32)
    assert each[power[3], 2](x) == (64 * 3.375, (9, 13, 17))
    assert each[power[1], 1, True](x) == (64, (3, 5))


def test_values_that_python_holds_equal_are_still_told_apart():
    given = simd.kernel(lambda *, value: value)
    results = [given[value,]() for value in ((1, 2), (1.0, 2.0), 0.0, -0.0, (4,))]
    assert repr(results) == "[(1, 2), (1.0, 2.0), 0.0, -0.0, (4,)]"
    assert given[np.int64(2)] is given[2]


def test_in_njit_too_a_body_may_use_the_constants_around_it(python):
    script = """
from numba import njit
from simdrt import simd
def make(n):
    return njit(lambda: simd.unroll(lambda k: k * n, n))
print(make(3)())
"""
    assert python("-c", script).stdout == "(0, 3, 6)\n"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_arrays_of_half_floats(dtype):
    @simd.kernel
    def triple(arrays):
        for i in simd.vectorize(len(arrays[0])):
            simd.store(arrays[1], i, simd.load(arrays[0], i) * 3.0)

    x = np.random.default_rng(0).standard_normal(21).astype(dtype)
    triple((x, out := np.zeros_like(x)))
    assert np.array_equal(out, (x.astype(np.float32) * 3).astype(dtype))


class Block(simd.Struct):
    scales = simd.array(simd.F16, 16)
    words = simd.array(simd.I32, 16)


class Table(simd.Struct):
    blocks = simd.pointer(Block)
    count = simd.scalar(simd.I64)


SQUARES = tuple(i * i for i in range(16))


def test_structs_bit_casts_and_byte_look_ups():
    @simd.kernel
    def last(table, blocks):
        block, first = table.blocks + (table.count - 1), simd.cast(blocks, Block)
        table.count = 0
        scales = simd.as_float(simd.as_int(simd.load(block.scales, 0)) + (1 << 23))
        return scales, simd.look_up_bytes(SQUARES, simd.load(first.words, 0))

    blocks = np.zeros(2, Block.dtype)
    blocks["scales"][1], blocks["words"][0] = 0.25, 0x0F030200
    scales, words = last(table := Table(blocks=blocks, count=2), blocks)
    assert (scales[0], words[5] % 2**32, table.count) == (0.5, 0xE1090400, 0)


def test_words_are_looked_up_and_float8_widens():
    @simd.kernel
    def both(table, codes, out):
        for start in range(0, 256, 16):
            simd.store(out, start, simd.from_float8(simd.load(codes, start), 1.0))
        by_byte = simd.look_up(table, simd.cast(codes, simd.BYTE) + 100, 0, 8)
        return by_byte, simd.look_up(table, simd.cast(codes, simd.I32), 19, 10)

    table, codes = np.arange(1024, dtype=np.int32) ** 2, np.arange(256, dtype=np.uint8)
    by_byte, by_word = both(table, codes, out := np.empty(256, np.float32))
    assert np.array_equal(by_byte, table[100:116])
    assert np.array_equal(by_word, table[codes.view(np.int32)[:16] >> 19 & 1023])
    expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    expected[[127, 255]] = 480, -480
    assert np.array_equal(out, expected)


@pytest.mark.parametrize("element", [simd.F16, simd.BF16], ids=["f16", "bf16"])
def test_a_single_half_float_is_a_number(element):
    class Base(simd.Struct):
        half = simd.scalar(element)

    class Both(Base):
        halves = simd.array(element, 2)

    @simd.kernel
    def scaled(both):
        both.half = 1.5
        both.halves[1] = both.half * 3
        return both.halves[1], simd.along_n(both.halves, 2, 1)[0]

    number, tile = scaled(Both())
    assert number == 4.5 and np.array_equal(np.array(tile)[:, 0, 0], [0, 4.5])


def test_a_tuple_of_arrays_is_a_tile_of_pointers():
    @simd.kernel
    def outer(weights, inputs):
        return simd.load(simd.along_n(weights), 1) * simd.along_t(inputs)[0]

    w, x = np.arange(34, dtype=np.float32).reshape(2, 17), np.float32([[1], [2], [3]])
    assert np.array_equal(outer(tuple(w), tuple(x)), w[:, None, 1:] * x)


def test_a_tile_reaches_python_as_nested_tuples():
    tile = simd.kernel(lambda: simd.splat(simd.lane_ids(2), simd.zeros(2, 3)))()
    assert np.array_equal(tile, np.arange(32).reshape(2, 1, 16).repeat(3, axis=1))


def grows(x):
    total = simd.splat(0.0)
    for _ in range(len(x)):
        total += simd.zeros(2, 3)


@pytest.mark.parametrize(
    ("function", "message", "line"),
    [
        (lambda x: simd.zeros(len(x), 1), "known at compile time", "zeros"),
        (lambda x: simd.zeros(2, 1) + simd.zeros(3, 1), "do not broadcast", "zeros"),
        (lambda x: simd.zeros(0, 1), "1 to 256 cells", "zeros"),
        (grows, "start a sum in its final shape", "range"),
        (lambda x: power[len(x)](1), "takes constants in its brackets", "power"),
        (lambda x: matmul[1, 2, 3](x), "it is 3 values", "matmul"),
        (lambda x: power(1), "square brackets", "power"),
        (lambda x: simd.sum(x), "no attribute 'sum'", "sum"),
        (lambda x: simd.cast(x, Block).scale, "no field `scale`", "Block"),
        (lambda x: simd.load(simd.cast(x, Block), 0), "one of its fields", "Block"),
        (lambda x: simd.cast(x, 4), "an element type", "cast"),
        (lambda x: simd.along_n(x, 2), "a 2-D array, or a pointer", "along_n"),
        (lambda x: simd.zeros(2, 1)[0], "see simd.part", "zeros"),
        (lambda x: grows(x), "put @simd.inline above it", "grows"),
        (lambda x: x + missing, "`missing` is not defined", "missing"),  # noqa: F821
        (lambda x: power[2](x, 1), "too many positional arguments", "power"),
        (lambda x: simd.cast(x, simd.F16), "holds no f16", "cast"),
        (lambda x: simd.cast(x.astype(np.float64), simd.F32), "not float64", "cast"),
        (lambda x: simd.stack(simd.F32, 2**30), "the stack has room", "stack"),
    ],
)
def test_a_mistake_is_two_lines(function, message, line):
    with pytest.raises(NumbaError) as error:
        simd.kernel(function)(np.ones(20, np.float32))
    cause, place = str(error.value).splitlines()
    assert message in cause and line in place


def test_mistakes_in_python():
    for call, message in [
        (lambda: matmul[1, 2, 3], "it is 3 values"),
        (lambda: matmul[[1], 2], r"matmul\[rows, panels\] cannot take that.*unhashable"),
        (
            lambda: type("S", (simd.Struct,), {"__annotations__": {"a": simd.scalar(simd.F32)}}),
            "`=`",
        ),
        (lambda: matmul(1, rows=2), "square brackets"),
        (lambda: simd.kernel(n=(1, 2))(lambda x, n: 0), r"put it after a \*"),
        (lambda: simd.kernel(n=4)(lambda x, *, n: 0), "its candidates"),
        (lambda: simd.kernel(lambda x, *, n: 0)(1), "needs the values"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


SCRIPT = """
import numpy, helpers
from simdrt import simd

@simd.kernel
def fill(out, *, n):
    simd.parallelize(lambda i, out: helpers.put(out, i, n), len(out), out)

for n in 2, 3:
    fill[n](out := numpy.zeros(9))
    print(out.sum(), len(fill[n].dispatcher.stats.cache_hits), end=" ")
"""
HELPERS = """
from simdrt import simd
FACTOR = {}

@simd.inline
def put(out, i, n):
    out[i] = n * FACTOR
"""


def test_the_cache_knows_all_the_code_that_a_kernel_inlines(tmp_path, python):
    printed = []
    for factor in 1, 1, 10:
        (tmp_path / "helpers.py").write_text(HELPERS.format(factor))
        run = python("-c", SCRIPT, cwd=tmp_path, env={"SIMDRT_CACHE_DIR": str(tmp_path)})
        printed.append(run.stdout or run.stderr)
    assert printed == ["18.0 0 27.0 0 ", "18.0 1 27.0 1 ", "180.0 0 270.0 0 "]


@pytest.mark.parametrize(
    "decorator", ["simd.inline", "numba.njit", "numba.extending.register_jitable"]
)
def test_a_helper_from_an_earlier_cell_never_leaves_stale_code_in_the_cache(decorator):
    def cells(*factors):
        scope = {"__name__": "__main__"}
        exec(f"import numba\nfrom simdrt import simd\nhelper = {decorator}(lambda: K)", scope)
        for scope["K"] in factors:
            result = eval("simd.kernel(lambda: helper())()", scope)
        return result

    cells(1, 2)
    assert cells(2) == 2


DEFINITIONS = """
TABLE = np.arange(10)
class S(simd.Struct):
    a = simd.array(simd.F16, 16)
    BITS = 11
class Box:
    size = 12
    helper = staticmethod(simd.inline(lambda: 13))
    def __getitem__(self, key): return 14
class Pair(typing.NamedTuple):
    first: int
    doubled = property(lambda self: 15)
@dataclasses.dataclass
class Settings:
    def __post_init__(self): self.derived = 17
module = types.ModuleType("mine"); module.K = 18
box, pair, settings = Box(), Pair(19), Settings()
def g(x, y=20): return TABLE[x] + (x in {"a", "b"})
f = simd.inline(lambda x, *, m: [g(x) for _ in (S, box.size, pair, settings)])[module]
"""


def test_a_fingerprint_follows_code_and_constants_and_not_their_place():
    def of(source):
        imports = "import dataclasses, types, typing, numpy as np; from simdrt import simd\n"
        exec(imports + source, scope := {"__name__": "__main__"})
        return fingerprint(scope["f"])

    assert of(DEFINITIONS) == of(f"\n# moved\nsize = 1\n{DEFINITIONS}")
    changes = [(f"{n}", "32") for n in range(10, 21)]
    for change in *changes, ("F32", "I32"), ('"b"', '"c"'), ("] +", "] -"), ("first", "other"):
        source = DEFINITIONS.replace("F16", "F32")
        assert of(source.replace(*change)) != of(source), change
