import numpy as np
import pytest

from simdrt import SimdrtError
from simdrt.generation.options import Options
from simdrt.generation.sampler import RNG, Sampler
from simdrt.runtime.team import Team
from tests import reference


def choose(logits, target, history=(), team=None, **options):
    roomy = np.concatenate([logits, np.full(64, 1e9)]).astype(np.float32)[: len(logits)]
    sampler = Sampler(Options(**options), len(logits), target, team or Team(1, target))
    return sampler.choose(roomy, list(history))


@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.3])
@pytest.mark.parametrize(("top_k", "min_p"), [(0, 0.0), (1, 0.0), (40, 0.0), (0, 0.02), (40, 0.1)])
def test_draws_match_numpy(top_p, top_k, min_p, target):
    rng = np.random.default_rng(0)
    for seed in range(1, 61):
        logits = rng.standard_normal(
            rng.choice([1, 2, 63, 65, 500, 3001]), np.float32
        ) * rng.choice([0.1, 3, 30])
        logits = (np.round(logits) if seed % 3 == 0 else logits).astype(
            np.float32
        )  # with many ties
        options = {
            "temperature": rng.choice([0.5, 1.0, 2.0]),
            "top_p": top_p,
            "top_k": top_k,
            "min_p": min_p,
        }
        # Equal weights can sum to exactly p, where float32 and float64 may part: step aside.
        options["top_p"] += 1e-5 * (top_p < 1)
        coin = RNG(seed * 7919).next_bits() / 2**24
        assert choose(logits, target, seed=seed * 7919, **options) == reference.sample(
            logits, coin, **options
        )


@pytest.mark.parametrize("temperature", [0, 1e-40])
def test_greedy_takes_the_first_largest(temperature, target):
    rng = np.random.default_rng(0)
    for size in 1, 17, 64, 65, 1000:
        logits = rng.integers(-9, -1, size)
        assert choose(logits, target, temperature=temperature) == logits.argmax()


@pytest.mark.parametrize(
    "off", [{"top_p": 1}, {"top_p": 0}, {"top_p": 1, "top_k": 10**30}, {"temperature": 1e30}]
)
def test_off_values_stay_random(off, target):
    assert {choose(np.zeros(5), target, seed=seed * 7919, **off) for seed in range(99)} == {
        0,
        1,
        2,
        3,
        4,
    }


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_logit_is_an_error(temperature, poison, target):
    for place in 0, 70, 199:
        logits = -np.arange(200.0)
        logits[place] = poison
        with pytest.raises(SimdrtError, match="NaN or infinite"):
            choose(logits, target, temperature=temperature)


def test_the_repeat_penalty_lowers_recent_tokens_of_either_sign(target):
    options = {"temperature": 0, "repeat_penalty": 1.5}
    assert choose(np.array([4, 3, 0]), target, [0, 0], **options) == 1
    assert (
        choose(np.array([4, 2, 0]), target, [0, 0], **options) == 0
    )  # once, however often it came
    assert choose(np.array([-3, -4, -9]), target, [0], **options) == 1
    assert choose(np.array([4, 3, 0]), target, [0] + [2] * 64, **options) == 0


def test_seed_zero_is_not_stuck():
    rng = RNG(0)
    assert len({rng.next_bits() for _ in range(10)}) == 10


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_p": 1.0}, {"top_p": 0.9}])
def test_a_team_draws_what_one_thread_does(options, target):
    rng, teams = np.random.default_rng(0), [Team(size, target) for size in (1, 2, 7)]
    for seed in range(1, 21):
        logits = np.round(rng.standard_normal(120_001, np.float32) * 3, 1)
        logits[: seed % 3 * 5000] = -np.inf  # whole groups with no weight
        tokens = {choose(logits, target, team=team, seed=seed, **options) for team in teams}
        assert len(tokens) == 1 and np.isfinite(logits[tokens.pop()])
    logits[70_000] = np.nan
    with pytest.raises(SimdrtError, match="NaN"):
        choose(logits, target, team=teams[-1], **options)
