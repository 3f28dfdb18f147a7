"""A picture's logits depend on no thread count, batch, draft or reused prefix."""

import numpy as np
import pytest

import simdrt
from simdrt.chat.turn import Turn
from simdrt.engine.tower_engine import TowerEngine
from simdrt.generation.sampler import log_softmax
from tests.pictures.builders import SEEING, ids_and_logits, noise, saved, showing

GIVEN = {"seed": 1, "max_tokens": 70, "logprobs": 0, "logit_bias": {1: -100, 2: -100}}
FIRST, SECOND = noise(90, 66), noise(90, 66, seed=1)  # of one shape, and so of the same ids
CHATS = [
    showing("Look: ", FIRST, "Who? " * 30),
    showing("Look: ", FIRST, "Who? " * 29, "Why?"),
    showing("Look: ", SECOND, "Who? " * 30),
    showing("Look: ", FIRST, SECOND),
    showing("No picture. " * 9),
]


def load(folder, **options):
    return simdrt.load(folder, progress=False, **options)


def scores(reply):
    return [(each.token_id, each.logprob) for each in reply.logprobs]


@pytest.fixture
def readings(monkeypatch):
    done, read = [], TowerEngine.read
    monkeypatch.setattr(TowerEngine, "read", lambda *args: done.append(1) or read(*args))
    return done


@pytest.mark.parametrize("name", SEEING)
def test_threads_batches_drafts_and_prefixes(name, folder_of):
    alone, model = load(folder_of(name), threads=1), load(folder_of(name), threads=3)
    given = GIVEN | {"speculate": "off", "cache_prompt": False}
    expected = [alone.complete([Turn(alone, chat, given).generation()])[0] for chat in CHATS]
    assert expected[0].prompt_ids == expected[2].prompt_ids
    assert scores(expected[0]) != scores(expected[2])
    first = expected[0].logprobs[0]
    assert first.logprob == log_softmax(ids_and_logits(alone, CHATS[0])[1][-1])[first.token_id]

    generations = [Turn(model, chat, GIVEN | {"draft": alone}).generation() for chat in CHATS[::-1]]
    together = model.complete(generations, n_kept=8)[::-1]
    in_turn = [model.chat(chat, **GIVEN) for chat in CHATS]
    assert [*map(scores, together)] == [*map(scores, in_turn)] == [*map(scores, expected)]


@pytest.mark.parametrize("name", ["smolvlm", "qwen3.5", "gemma 4 that sees ahead"])
def test_a_second_question_does_not_read_the_picture_again(name, folder_of, readings, tmp_path):
    question = "Tell me all that you see. " * 12
    model = load(folder_of(name), prompt_cache=tmp_path / "cache")
    assert "vision" not in vars(model)
    model.chat(showing(FIRST, question), max_tokens=1)
    n_tiles = len(readings)
    again = showing(saved(FIRST, "BMP"), question + "Now.")  # in another kind of file
    expected = model.chat(again, **GIVEN)
    model.prompt_cache.wait()
    later = load(folder_of(name), prompt_cache=tmp_path / "cache")
    assert scores(later.chat(again, **GIVEN)) == scores(expected)
    assert len(readings) == n_tiles > 0
    other = later.chat(showing(SECOND, question + "Now."), **GIVEN)
    assert len(readings) == 2 * n_tiles and scores(other) != scores(expected)


def test_a_quantised_tower_is_close(folder_of, smol):
    _, coarse = ids_and_logits(load(folder_of("smolvlm"), quantize="q8_0"), CHATS[0])
    assert 0 < np.abs(coarse - ids_and_logits(smol, CHATS[0])[1]).mean() < 0.05


def test_a_form_drafts_nothing_before_a_tile_that_must_be_whole(folder_of):
    model, chat = load(folder_of("gemma 3")), showing("a" * 130, FIRST, "Who?")
    keys = {key: {"type": "boolean"} for key in ("ab", "cd")}
    given = {"json_schema": {"properties": keys, "required": [*keys]}, "seed": 1, "logprobs": 0}
    drafted = model.complete([Turn(model, chat, given).generation()])[0]
    assert scores(drafted) == scores(model.chat(chat, speculate="off", **given))


def test_a_slow_tower_holds_up_no_text_and_reads_nothing_for_those_who_left(folder_of, readings):
    model, start = load(folder_of("qwen3.5")), "The same long opening. " * 3
    chats = [showing(start, FIRST), showing(start, FIRST), showing(start, SECOND), showing(start)]
    first, twin, leaver, text = (Turn(model, chat, GIVEN).generation() for chat in chats)
    scheduler = model.scheduler()
    with model.vision._reading:
        for generation in first, twin, leaver, text:
            scheduler.add(generation)
        for _ in range(200):
            scheduler.step()
        assert text.is_done and not first.pieces
        scheduler.cancel(leaver)
    while len(scheduler):
        scheduler.step()
    with model.vision._reading:
        assert len(readings) == 1 and twin.n_reused > len(start) and twin.tokens == first.tokens


def test_pictures_past_the_context_are_not_all_decoded_and_private_ones_are_not_kept(folder_of):
    model = load(folder_of("gemma 3"), context=200)
    with pytest.raises(ValueError, match="pictures have 243 tokens or more"):
        Turn(model, showing(FIRST, SECOND, noise(), b"damaged"), {"cache_prompt": False})
    assert not model.vision._kept
