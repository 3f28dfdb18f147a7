"""However a family runs, it gives the bits of one thread, all fused, on the best target."""

import random

import numpy as np
import pytest

import simdrt
from simdrt.engine import quantized_copy
from simdrt.generation.options import Options
from simdrt.generation.speculation import Drafter
from simdrt.graph.fusion import FUSIONS
from simdrt.model.loading import LoadOptions
from simdrt.model.model import load_model
from simdrt.quantization.quantize import quantize
from tests.families.configs import CONFIGS, in_whole_blocks
from tests.families.random_models import random_tokens, save_adapter, save_model

TOKENS = random_tokens(340)
CUTS = 1, 2, 61, 63, 64, 65, 70, 340
QUANTIZED = "granite moe", "gpt2", "gemma 4", "qwen3.5", "lfm3"  # between them, every kernel
CASES = [
    *((name, "f32", "f32") for name in CONFIGS),
    *((name, "q4_0", "i16") for name in QUANTIZED),
    ("gemma 4", "q4_0", "q8_0"),
    ("qwen3 moe", "f32", "q8_0"),  # whose heads are not whole blocks
    ("qwen3 moe", "q4_0", "i16", "LoRA"),
    ("qwen2 with windows and yarn", "f32", "f32", "DoRA"),
]


class Case:
    def __init__(self, folder, name, format, kv_cache, adapter=None):
        config = CONFIGS[name] if format == "f32" else in_whole_blocks(CONFIGS[name])
        self.folder, self.format = save_model(folder, config), format
        self.options = {"quantize": format, "kv_cache": kv_cache, "progress": False}
        if adapter:
            self.options["lora"] = save_adapter(folder / "adapter", config, adapter == "DoRA")
        self.model = self.load(threads=1)
        self.expected = self.model.logits(TOKENS)
        assert self.expected.std() > 0.1

    def load(self, **options):
        return simdrt.load(self.folder, **self.options, **options)

    def check(self, model, cuts=CUTS):
        session = model.session()
        ends = [session.feed(piece) for piece in np.split(TOKENS[: cuts[-1]], cuts[:-1])]
        assert np.array_equal(ends, self.expected[np.array(cuts) - 1])


@pytest.fixture(scope="module", params=CASES, ids=", ".join)
def case(request, tmp_path_factory):
    return Case(tmp_path_factory.mktemp("family"), *request.param)


def test_any_threads(case):
    for threads in 2, 5:
        case.check(model := case.load(threads=threads))
        assert np.array_equal(model.logits(TOKENS), case.expected)


def test_any_split(case):
    rng = np.random.default_rng(0)
    for n_cuts in 0, 3, 40, 339:
        case.check(case.model, [*sorted(rng.choice(np.arange(1, 340), n_cuts, replace=False)), 340])


def test_any_fusions(case):
    engine, seen = case.model.engine, set()
    for names in (
        (),
        [*FUSIONS],
        *([name] for name in FUSIONS),
        random.Random(0).sample([*FUSIONS], 4),
    ):
        steps = tuple(node.name for node in engine.operations(names)[0])
        if seen and steps not in seen:  # most fusions find nothing in most families
            case.check(case.load(threads=2, no_fuse=names), cuts=(1, 2, 9, 65, 66))
        seen.add(steps)
    assert len(seen) > 4


@pytest.mark.other_target
def test_any_target(case, target):
    case.check(case.load(threads=2, target=target.name))


def test_after_going_back_to_any_position(case):
    session, rng = case.model.session(), random.Random(0)
    session.feed(TOKENS)
    for n_kept in 339, 338, 200, 128, 127, 64, 5, 0, *rng.choices(range(340), k=25):
        session.truncate(min(n_kept, len(session.token_ids)))
        start = len(session.token_ids)
        session.feed([7] * rng.choice([1, 3]))  # a wrong turn, which must leave no trace
        session.truncate(start)
        stop = min(start + rng.choice([1, 1, 9, 90, 300]), 340)
        if stop > start:
            assert np.array_equal(session.feed(TOKENS[start:stop]), case.expected[stop - 1])
            assert session.token_ids == TOKENS[:stop]


def test_scores_go_back_to_the_prefix(case):
    endings = [TOKENS[150:300], TOKENS[150:153], TOKENS[150:300]]
    long, short, again = case.model.score(TOKENS[:150], endings)
    assert long == again and long.token_logprobs[:3] == short.token_logprobs


def test_batches_drafts_and_shared_prefixes(case, eager, monkeypatch):
    """Each is seen to happen, and changes no token and no log-probability."""
    draft, rng = Drafter.draft, random.Random(0)

    def spoiled(*args):
        return [7 if rng.random() < 0.1 else token for token in draft(*args)]

    monkeypatch.setattr(Drafter, "draft", spoiled)
    loaded = eager(case.load(threads=2))
    options = {"max_tokens": 40, "logprobs": 1, "seed": 1}
    options |= {"logit_bias": {5: 12.0, 6: 11.5}, "ignore_eos": True}  # so a draft is often right
    prompts = [TOKENS[:150] + random_tokens(n, seed=n) for n in (1, 30, 100, 7)] + [TOKENS[9:20]]
    drafts = [None, case.model] * 2 + [None]
    generations = [
        loaded.generation(prompt, Options(draft=draft, **options))
        for prompt, draft in zip(prompts, drafts, strict=True)
    ]
    results = loaded.complete(generations, n_kept=8)
    for prompt, done in zip(prompts, results, strict=True):
        assert done.logprobs == case.model.generate(prompt, speculate="off", **options).logprobs
    assert 0 < sum(done.n_accepted for done in results) < sum(done.n_drafted for done in results)
    assert min(generation.n_reused for generation in generations[1:4]) == 150


def test_prompts_from_disk(case, tmp_path):
    options = {"max_tokens": 3, "logprobs": 1, "seed": 1, "ignore_eos": True}
    for prompt, n_reused in (TOKENS, 0), (TOKENS, 320), (TOKENS[:300] + TOKENS[:50], 256):
        model = case.load(threads=2 if n_reused else 1, prompt_cache=tmp_path)
        [done] = model.complete([generation := model.generation(prompt, Options(**options))])
        model.prompt_cache.wait()
        assert generation.n_reused == n_reused
        assert done.logprobs == case.model.generate(prompt, **options).logprobs


def test_a_copy_that_drafts_on_the_models_own_cache(case, eager, monkeypatch):
    """It leaves no trace in pages that are shared, in a window or in a recurrent state."""
    monkeypatch.setattr(quantized_copy, "MIN_BYTES", 0)
    monkeypatch.setattr(quantized_copy, "MAX_COST", 0.9)  # tiny matrices are mostly padding
    model = eager(case.load(threads=2))
    has_copy = case.format == "f32" and not any(v.choices for v in model.spec.checkpoint.values)
    assert model.prepare_drafts().endswith("copy") == has_copy
    options = {"max_tokens": 70, "logprobs": 1, "seed": 1, "ignore_eos": True}
    prompts = [TOKENS[:150], TOKENS[:128] + TOKENS[:9], TOKENS[9:20]] * has_copy
    for together in prompts[:1], prompts:
        for prompt, done in zip(together, model.generate_batch(together, **options), strict=True):
            assert done.logprobs == case.model.generate(prompt, speculate="off", **options).logprobs
            assert done.n_accepted > 25


def test_forms(case, eager):
    """Forced rows, drafts and the classifier's shortlist, against passes that have every logit."""
    model, prompts = eager(case.load(threads=2)), [TOKENS[:280], TOKENS[:9]]
    options = {"regex": "([ab]{3}, then w[0-9]{3}[.!] ){4}", "seed": 1}
    options["logit_bias"] = {
        case.model.tokenizer.encode("a")[-1]: 12.0
    }  # so a draft is often right
    results = model.generate_batch(prompts, draft=case.model, **options)
    for prompt, done in zip(prompts, results, strict=True):
        expected = case.model.generate(prompt, speculate="off", logprobs=0, **options).token_ids
        assert done.token_ids == expected == model.generate(prompt, **options).token_ids
        assert done.n_forced and done.n_accepted


def test_from_the_gguf_that_quantize_writes(case, tmp_path):
    quantize(case.folder, tmp_path / "m.gguf", format=case.format, progress=False)
    logits = simdrt.load(tmp_path / "m.gguf", **case.options | {"quantize": None}).logits(TOKENS)
    # A file rounds its settings to float32, and any change grows where there is rounding.
    tolerance = 1e-4 if case.options["kv_cache"] == "f32" else 0.05 * case.expected.std()
    assert np.sqrt(np.mean((logits - case.expected) ** 2)) < tolerance


def test_the_prompts_plan_alone(case):
    case.check(load_model(LoadOptions(case.folder, **case.options), quick_start=True))
