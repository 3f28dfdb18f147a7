"""Formats from outside the package."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest

import simdrt
from simdrt import formats, ops, simd
from simdrt.codegen.fingerprint import fingerprint
from simdrt.formats import Format
from tests.builders import TinyLlama

PACKAGE = Path(formats.__file__).parent
Q3 = (Path(__file__).parents[2] / "examples" / "q3.py").read_text()
PUBLIC = {"simdrt": {"simd"}, "simdrt.simd": simd.__all__, "simdrt.formats": formats.__all__}

pytestmark = pytest.mark.usefixtures("no_plugins")


def run(source):
    exec(compile(source, "mine.py", "exec"), scope := {"__name__": "__main__"})
    return scope


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return TinyLlama().save_hugging_face(tmp_path_factory.mktemp("tiny"))


def logits(folder, cuts=(), **options):
    session = simdrt.load(folder, progress=False, **options).session()
    return [session.feed(piece) for piece in np.split(range(3, 73), cuts)][-1]


def test_formats_import_only_public_names_and_each_other():
    names = {*formats._FILES, *formats._WITH_VARIANTS.values()}
    files = {f"simdrt.formats.{name}" for name in names}
    for source in Q3, *((PACKAGE / f"{name}.py").read_text() for name in names):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("simdrt"):
                for name in (each.name for each in node.names):
                    builds_on_another = {node.module, f"{node.module}.{name}"} & files
                    assert builds_on_another or name in PUBLIC[node.module]
    assert len(Q3.splitlines()) < 80


def test_a_renamed_copy_of_q8_0_gives_its_bits_by_the_same_tiles(folder):
    source = (PACKAGE / "q8_0.py").read_text().replace('"q8_0"', '"mine"')
    simdrt.register(run(source)["Q8_0"])
    ours, mine = (simdrt.load(folder, quantize=name) for name in ("q8_0", "mine"))
    assert np.array_equal(mine.logits(range(70)), ours.logits(range(70)))
    assert [str(k).replace("mine", "q8_0") for k in mine.engine.kernels] == [
        *map(str, ours.engine.kernels)
    ]


def test_three_bits_multiply_as_they_unpack_and_keep_their_bits(folder):
    run(Q3)
    rng, before = np.random.default_rng(0), fingerprint(formats.FORMATS["q3"])
    w, x = rng.standard_normal((40, 96)), rng.standard_normal((20, 96), np.float32)
    packed = ops.pack(w, "q3")
    assert 0.1 < np.linalg.norm(packed.unpack() - w) / np.linalg.norm(w) < 0.2
    np.testing.assert_allclose(ops.linear(x, packed), x @ packed.unpack().T, atol=0.3)
    assert fingerprint(formats.FORMATS["q3"]) == before
    expected = logits(folder, quantize="q3", threads=1)
    for cuts in [69], [60]:
        assert np.array_equal(logits(folder, cuts, quantize="q3", threads=3), expected)


def test_three_bits_from_a_notebooks_cell(folder, python, tmp_path):
    script = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
for cell in json.loads(sys.argv[1]):
    InteractiveShell.instance().run_cell(cell)
"""
    broken = Q3.replace("low | (high << 2)", "low + simd.to_float(high)")
    show = f"print(simdrt.load({str(folder)!r}, quantize='q3').logits(range(3, 73))[-1].sum())"
    cells = json.dumps([broken, show, Q3, show])
    printed = python("-c", script, cells, env={"IPYTHONDIR": str(tmp_path)}).stdout
    run(Q3)
    assert printed.endswith(f"\n{logits(folder, quantize='q3').sum()!s}\n"), printed
    assert re.search(r"the format q3.*do not mix.*\n  in .*: return low \+ simd.to_float", printed)


CODE_BOOK = """
import numpy as np
import simdrt
from simdrt import simd
from simdrt.formats import Format

class Block(simd.Struct):
    roots = simd.array(simd.I32, 8 * 16)

@simd.inline
def column(block, index):
    root = simd.to_float(simd.load(block.roots, index // 8 * 16) << (28 - index % 8 * 4) >> 28)
    return root * abs(root) / 16

@simd.inline
def pack(block, columns, importance):
    for word in range(8):
        bits = simd.splat(0)
        for i in range(8):
            x = simd.load(columns, (8 * word + i) * 16)
            root = simd.round_to_int(simd.minimum(simd.sqrt(abs(x) * 16), 7.0))
            bits |= (simd.select(x < 0, -root, root) & 15) << 4 * i
        simd.store(block.roots, word * 16, bits)

def dequantize(blocks):
    shifts = np.int32(28 - np.arange(64) % 8 * 4)
    roots = blocks["roots"].repeat(8, axis=1) << shifts >> 28
    return roots * abs(roots) / 16

fields = dict(block=Block, columns=64, column=column, pack=pack, dequantize=dequantize)
simdrt.register(Format(name="squares", **fields))
"""


def test_a_format_of_floats_gives_the_bits_of_its_weights_in_f32():
    run(CODE_BOOK)
    rng = np.random.default_rng(0)
    packed = ops.pack(rng.standard_normal((40, 100)), "squares")
    x = rng.standard_normal((20, 100), np.float32)
    expected = ops.linear(x, ops.pack(packed.unpack()))
    assert np.array_equal(ops.linear(x, packed), expected) and expected.std() > 1
    assert np.array_equal(ops.linear(x[0], packed), expected[0])


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("4 * high - 4", "4 * high - 3", "its readers give .* and its definition gives"),
        ("bits=3", "bits=2", "its readers give"),
        ("(low + 4 * high - 4)", "1", r"`dequantize` must give the shape \(128, 32\)"),
        ('blocks["highs"]', 'blocks["tops"]', r"mine.py, line \d+\): ValueError: no field"),
        (", dequantize=dequantize", "", "needs `dequantize`"),
        ("    simd.store(block.highs, 0, highs)\n", "", "must write every field"),
        ("store(block.highs, 0,", "store(block.highs, 160,", "writes outside its block"),
        ("block.scales, 0, scale)", "block.scales, 0, -scale)", "reads back 19.% away"),
        ("block.scales, 0, scale)", "block.scales, 0, scale * scale / scale)", "not finite"),
        ("simd.load(block.highs, 0)", "simd.load(block.highs, 0)[0]", "only one vector"),
        (
            "    return low |",
            "    assert part >= 0\n    return low |",
            "cannot raise or assert\n  in mine.py",
        ),
        ("    return low |", "    np.ones(part)\n    return low |", "cannot make arrays"),
    ],
)
def test_a_faulty_format_is_named_and_never_runs(right, wrong, message, folder):
    assert right in Q3
    run(Q3.replace(right, wrong))
    with pytest.raises(simdrt.SimdrtError, match=f"^the format q3.*{message}"):
        simdrt.load(folder, quantize="q3", progress=False)


@pytest.mark.parametrize("decorator", ["simd.inline", "numba.njit"])
def test_a_format_keeps_its_code_while_the_notebook_changes(decorator):
    helper = f"import numba\nfrom simdrt import simd\nMASK = 3\nmask = {decorator}(lambda: MASK)\n"
    scope = run(helper + Q3.replace("& 0x03030303\n", "& 0x01010101 * mask()\n"))
    scope["MASK"] = 1
    x = np.random.default_rng(0).standard_normal((16, 64))
    assert np.abs(ops.pack(x, "q3").unpack() - x).mean() < 0.2


def test_a_reader_may_use_a_large_table():
    table = "import numpy; MASKS = numpy.full(2**19, 0x01010101, numpy.int32)\n"
    run(table + Q3.replace("k & 0x01010101", "k & simd.load(MASKS, simd.address(block) % 999)"))
    x = np.random.default_rng(0).standard_normal((16, 64))
    assert np.abs(ops.pack(x, "q3").unpack() - x).mean() < 0.2


def test_levels_past_their_bits_would_differ_between_targets():
    run(Q3.replace("bits=3", "bits=2").replace("high - 4", "high - 2"))
    with pytest.raises(simdrt.SimdrtError, match="a level of 7, past its 2 bits"):
        ops.pack(np.ones((1, 32)), "q3")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block": int}, "a simd.Struct of arrays"),
        ({"word": len}, "`word` must be a @simd.inline"),
        ({"word": None}, "either `word` and `bits`, or `column`"),
        ({"bits": 9}, "1 to 8 bits"),
        ({"is_coarse": True}, "four bits"),
        ({"is_narrow": True}, "seven bits"),
        ({"columns": 48}, "a multiple of 32"),
    ],
)
def test_a_format_that_cannot_work_is_refused_as_it_is_defined(change, message):
    scope = run(Q3)
    with pytest.raises(ValueError, match=f"the format mine: .*{message}"):
        Format(name="mine", **{"block": scope["Block"], "bits": 3, "word": scope["word"]} | change)
