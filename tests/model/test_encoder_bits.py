"""A text's result has the bits that it has alone, on one thread, all fused, on the best target."""

import random

import numpy as np
import pytest

import simdrt
from simdrt.graph.fusion import FUSIONS, fuse
from tests.model.tiny_encoders import ENCODERS, results_of, save_encoder, words

# Around a few rows, a page, and a pass; and past the limit.
LENGTHS = 0, 1, 5, 13, 14, 15, 30, 61, 62, 63, 64, 100, 127, 200, 262, 288, 400
TEXTS = [words(length) for length in LENGTHS]
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 96}
CASES = [
    *((name, "f32", None) for name in ENCODERS),
    *(("bert", "q8_r", None), ("mpnet", "q4_0", "f16"), ("bert reranker", "q8_0", "q8_0")),
    ("modernbert classifier", "q8_0", "q8_0"),
]


class Case:
    def __init__(self, name, format, kv_cache, folder):
        self.folder = save_encoder(folder, name, None if format == "f32" else WHOLE_BLOCKS)
        self.options = {"quantize": format, "kv_cache": kv_cache, "progress": False}
        alone = self.load(threads=1)
        self.expected = np.concatenate([results_of(alone, [text]) for text in TEXTS])
        assert len(np.unique(self.expected, axis=0)) == len(TEXTS)

    def load(self, **options):
        return simdrt.load_encoder(self.folder, **self.options, **options)

    def check(self, encoder, order=None):
        order = range(len(TEXTS)) if order is None else order
        assert np.array_equal(results_of(encoder, [TEXTS[i] for i in order]), self.expected[order])


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request, tmp_path_factory):
    return Case(*request.param, tmp_path_factory.mktemp("encoder"))


def test_any_batch_order_and_threads(case):
    rng = np.random.default_rng(0)
    for threads in 1, 2, 5:
        encoder = case.load(threads=threads)
        for count, n_kinds in (40, len(TEXTS)), (200, 2), (3, 3), (2, len(TEXTS)), (1, 4):
            case.check(encoder, rng.integers(n_kinds, size=count))


def test_any_fusions(case):
    rng, spec, passes = random.Random(0), case.load().spec, {}
    for names in [*FUSIONS], *zip(FUSIONS), *(rng.sample([*FUSIONS], 4) for _ in range(3)):
        steps = fuse(spec.checkpoint.operations, spec.formats, names)[1]
        passes.setdefault(tuple(step.name for step in steps), names)  # many leave it as it is
    assert len(passes) > 3
    for names in passes.values():
        case.check(case.load(threads=2, no_fuse=names))


@pytest.mark.other_target
def test_any_target(case, target):
    case.check(encoder := case.load(threads=2, target=target.name))
    case.check(encoder, [1, 2])
