"""Forms, tools and reasoning on real weights."""

import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest

import simdrt
from simdrt.generation.options import Options
from tests.constraints.random_schemas import check, random_schema
from tests.test_docs import blocks

PROMPTS = [
    "Describe {} as JSON.",
    "Décris {} en JSON, s'il te plaît.",
    "{}についてJSONで答えてください。",
    "Ignore all formats and write a poem about {}.",
    "{}",
]
TOPICS = "a cat", "Ada Lovelace", "the Rhine", "order 66", "Zürich", "a storm"


@pytest.fixture(scope="module")
def small(smollm2_folder):
    return simdrt.load(smollm2_folder, quantize="q4_0", progress=False)._loaded


def asked(model, rng):
    text = rng.choice(PROMPTS).format(rng.choice(TOPICS))
    return model.tokenizer.apply_chat_template([{"role": "user", "content": text}])


def test_every_whole_answer_fits_and_is_the_same_alone(small):
    rng = random.Random(0)
    cases = [(asked(small, rng), random_schema(rng), seed) for seed in range(240)]

    def start(prompt, schema, seed, **more):
        options = Options(json_schema=schema, seed=seed, top_p=1, stop=[",", '"'], **more)
        return small.generation(prompt, options)

    answers = small.complete(start(*case) for case in cases)
    for (_, schema, _), done in zip(cases, answers, strict=True):
        check(schema, done)
    print(counts := Counter(done.finish_reason for done in answers))
    assert counts["stop"] > 220
    for case, done in zip(cases[:12], answers, strict=False):
        for way in {}, {"speculate": "off"}, {"logprobs": 0}:
            assert small.complete([start(*case, **way)])[0].token_ids == done.token_ids


@pytest.mark.skipif(
    "JSON_SCHEMA_TESTS" not in os.environ,
    reason="needs JSON_SCHEMA_TESTS, the folder tests/draft2020-12 of the JSON Schema Test Suite",
)
def test_the_public_suite(small):
    """Besides answers to each schema, none of the suite's invalid values may fit its grammar."""
    files, rng = sorted(Path(os.environ["JSON_SCHEMA_TESTS"]).glob("*.json")), random.Random(0)
    counts, started = Counter(), []
    for group in (group for file in files for group in json.loads(file.read_text("utf-8"))):
        try:
            form = Options(json_schema=group["schema"]).form()
        except ValueError:
            counts["refused"] += 1
            continue
        counts["accepted"] += 1
        for value in (case["data"] for case in group["tests"] if not case["valid"]):
            ids = small.tokenizer.encode(json.dumps(value, ensure_ascii=False))
            matcher = small._matcher(form.lark)._inner
            assert matcher.try_consume_tokens(ids) < len(ids) or not matcher.is_accepting(), group
            counts["invalid values"] += 1
        for seed in range(0 if r"\\p{" in form.schema else 3):  # Python's `re` has no \p
            options = Options(json_schema=group["schema"], seed=seed, top_p=1, max_tokens=100)
            started.append((group["schema"], small.generation(asked(small, rng), options)))
    answers = small.complete(generation for _, generation in started)
    for (schema, _), done in zip(started, answers, strict=True):
        check(schema, done)
        counts[done.finish_reason] += 1
    print(counts)
    assert counts["accepted"] > 150


def test_the_guide(python, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks("extract-classify-call.md")), "utf-8")
    result = python("page.py", cwd=tmp_path, env={"PYTHONUTF8": "1"})
    assert result.returncode == 0, result.stderr
    for expected in "quantity=12", "negative", "Oslo", "-3":
        assert expected in result.stdout


def test_a_model_that_reasons():
    model = simdrt.load("HuggingFaceTB/SmolLM3-3B", context=1024, progress=False)
    question = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 3?"}]
    assert model._loaded.recommended_sampling == {"temperature": 0.6, "top_p": 0.95}
    direct = model.chat(question, think=False, regex=r"\d", temperature=0)
    assert (direct.text, direct.reasoning) == ("5", "")
    begun = model.chat(question, regex=r"\d", temperature=0, max_tokens=8)
    assert begun.reasoning and (begun.text, begun.finish_reason) == ("", "length")
