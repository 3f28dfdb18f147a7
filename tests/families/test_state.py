"""What windowed and recurrent layers keep, and what going back costs them."""

import numpy as np
import pytest

import simdrt
from simdrt.chat.turn import Conversation
from simdrt.engine.engine import Feed
from simdrt.engine.kv_cache import KVCache
from simdrt.errors import NotEnoughMemory
from simdrt.generation.options import Options
from tests.families.configs import CONFIGS
from tests.families.random_models import random_tokens, random_weights, save_model


def load(name, folder, **changes):
    return simdrt.load(save_model(folder, CONFIGS[name] | changes), progress=False)


def count_rows(model, monkeypatch):
    """A list that gets the number of rows of every later pass."""
    counts, run_pass = [], model.engine.run_pass

    def counted(feeds, *more):
        counts.append(sum(len(feed.tokens) for feed in feeds))
        return run_pass(feeds, *more)

    monkeypatch.setattr(model.engine, "run_pass", counted)
    return counts


def test_a_windowed_layers_memory_stops_growing(tmp_path):
    model = load("phi 3", tmp_path, max_position_embeddings=8000)  # a window of 70
    session, n_pages = model.session(), []
    for token in random_tokens(1000):
        session.feed([token])
        n_pages.append(len(session._cache.pages))
    assert max(n_pages) == 3 == max(n_pages[:200])

    layout, cache = model.engine.layout, model.engine.new_cache()
    prompt = random_tokens(5000)
    for _ in model.pieces(model.generation(prompt, Options(max_tokens=500)), cache):
        assert sum(page.memory.nbytes for page in cache.pages) <= layout.most_bytes(8000)
    assert layout.most_bytes(8000) == layout.most_bytes(1000) and len(cache.pages) <= 6
    assert len(layout.kinds[0]._rotations) <= 9  # with the session's 3


def test_full_layers_beside_them_keep_every_page(tmp_path):
    session = load("ministral", tmp_path).session()
    for token in random_tokens(640):
        session.feed([token])
    assert sorted(len(memory.pages()) for memory in session._cache._memories) == [3, 10]


@pytest.mark.parametrize("name", ["qwen3.5", "lfm3", "nemotron 3"])
def test_a_draft_is_taken_back_with_no_replay(name, tmp_path):
    engine, tokens = load(name, tmp_path).engine, random_tokens(140)
    expected = [row.copy() for row in engine.feed_for_every_logit(engine.new_cache(), tokens)]
    for n_right in range(8):
        engine.feed(cache := engine.new_cache(), tokens[:125])
        draft = tokens[125 : 126 + n_right] + [1] * (7 - n_right)
        engine.run_pass([Feed(cache, draft, n_wanted=8, n_drafted=7)])
        cache.truncate(126 + n_right)
        assert len(cache.tokens) == 126 + n_right and len(cache._states.pages()) == 1 + n_right
        assert np.array_equal(engine.step(cache, tokens[126 + n_right]), expected[126 + n_right])
        assert len(cache._states.pages()) == 1


def test_states_that_drafts_left_survive_snapshots_forks_and_other_sequences(tmp_path):
    engine, tokens = load("qwen3.5", tmp_path).engine, random_tokens(400)
    expected = [row.copy() for row in engine.feed_for_every_logit(engine.new_cache(), tokens)]
    rng, caches = np.random.default_rng(0), [engine.new_cache() for _ in range(3)]
    for _ in range(150):
        feeds, rights = [], []
        for cache in caches:
            start, (n_sure, n_right, n_wrong) = len(cache.tokens), rng.integers([1, 0, 0], 4)
            fed = tokens[start : start + n_sure + n_right] + [1] * n_wrong
            feeds.append(Feed(cache, fed, len(fed) - n_sure + 1, n_right + n_wrong))
            rights.append(range(start + n_sure - 1, start + n_sure + n_right))
            if rng.random() < 0.2:
                cache.snapshot(start + int(rng.integers(5)))
        rows = engine.run_pass(feeds)
        for feed, right in zip(feeds, rights, strict=True):
            assert np.array_equal(rows[: len(right)], expected[right.start : right.stop])
            rows = rows[feed.n_wanted :]
            feed.cache.truncate(right.stop)
            assert len(feed.cache.tokens) == right.stop
        first, second, _ = rng.permutation(caches)
        if rng.random() < 0.3 and len(second.tokens) < 60:  # short of a page that they would share
            first.fork(second, len(second.tokens) - int(rng.integers(2)))
        for cache in caches:
            if len(cache.tokens) > 60 or rng.random() < 0.1:
                cache.truncate(len(cache.tokens) - 8 if len(cache.tokens) > 8 else 0)


def test_drafts_that_find_no_memory_are_dropped(tmp_path, eager, monkeypatch):
    model, reserve, refused = eager(load("qwen3.5", tmp_path)), KVCache.reserve, []
    options = {"max_tokens": 30, "seed": 1, "logit_bias": {5: 30.0}, "ignore_eos": True}
    expected = model.generate([5] * 9, speculate="off", **options).token_ids

    def reserve_no_drafts(cache, n_tokens, n_drafted=0):
        if n_drafted:
            refused.append(n_drafted)
            raise NotEnoughMemory("no room")
        return reserve(cache, n_tokens)

    monkeypatch.setattr(KVCache, "reserve", reserve_no_drafts)
    assert model.generate([5] * 9, **options).token_ids == expected and refused


@pytest.mark.parametrize("name", ["qwen3.5", "phi 3"])
def test_a_session_that_keeps_going_back_to_one_place(name, tmp_path, monkeypatch):
    model, tokens = load(name, tmp_path), random_tokens(480)
    session, counts = model.session(), count_rows(model, monkeypatch)
    session.feed(tokens[:300])
    for _ in range(3):
        counts.clear()
        for start in 300, 360, 420:
            session.feed(tokens[start : start + 60])
        session.truncate(300)
    assert counts == [60, 60, 60]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma 3"])
def test_going_further_back_replays_once_from_a_snapshot(name, tmp_path, monkeypatch):
    model, tokens = load(name, tmp_path), random_tokens(900)
    session, counts = model.session(), count_rows(model, monkeypatch)
    session.feed(tokens[:300])
    session.feed(tokens[300:])
    for n_replayed in 50, 0, 0:
        session.truncate(350)
        counts.clear()
        session.feed(tokens[350:])
        assert sum(counts) == n_replayed + 550


def test_a_chat_does_not_read_its_old_turns_again(tmp_path, monkeypatch):
    model = load("qwen3.5", tmp_path)
    chat = Conversation(model, {"max_tokens": 20, "seed": 1, "speculate": "off"})
    counts = count_rows(model, monkeypatch)
    list(chat.answer("a" * 400))
    counts.clear()
    list(chat.answer("b"))
    assert 0 < sum(counts) < 200


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_an_interrupted_pass_leaves_no_trace(name, tmp_path, monkeypatch):
    model, tokens = load(name, tmp_path), random_tokens(60)
    session, run = model.session(), model.engine.team.run

    def interrupted(*args):
        run(*args)
        raise KeyboardInterrupt

    session.feed(tokens[:30])
    for piece in tokens[30:31], tokens[30:]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for team in model.engine.team, model.engine.rows_team:
                patch.setattr(team, "run", interrupted)
            session.feed(piece)
    assert np.array_equal(session.feed(tokens[30:]), model.logits(tokens)[-1])


@pytest.mark.parametrize("name", ["granite moe", "gemma 4", "qwen3.5"])
def test_an_overflow_spoils_no_later_sequence(name, tmp_path):
    config = CONFIGS[name] | {"tie_word_embeddings": False}
    weights = random_weights(config)
    weights["model.embed_tokens.weight"][1] = 1e30
    model = simdrt.load(save_model(tmp_path, config, weights), progress=False)
    tokens = random_tokens(30)
    before = model.logits(tokens), model.logits(tokens[:1])
    for bad in [1] * 30, [1]:
        with pytest.raises(simdrt.SimdrtError, match="NaN"):
            model.logits(bad)
    assert all(map(np.array_equal, (model.logits(tokens), model.logits(tokens[:1])), before))


def test_a_fork_and_its_origin_go_on_apart(tmp_path):
    engine, tokens = load("qwen3.5", tmp_path).engine, random_tokens(41)
    expected = engine.feed(engine.new_cache(), tokens).copy()
    origin, fork = engine.new_cache(), engine.new_cache()
    engine.feed(origin, tokens[:40])
    fork.fork(origin, 40)
    engine.step(fork, 1)
    assert np.array_equal(engine.step(origin, tokens[40]), expected)
