import itertools
import threading

import numpy as np
import pytest

import simdrt
from simdrt.runtime import contention
from simdrt.runtime.contention import ContentionMonitor
from simdrt.system import cpus


def sizes(monkeypatch, n_threads, free_cores, seconds):
    """A team's size at each poll, on a pretended machine that has `free_cores(time)` for it."""
    waited, size, seen = [0.0], n_threads, []
    monkeypatch.setattr(cpus, "seconds_without_a_core", lambda thread: waited[0] * (thread == 0))
    monitor = ContentionMonitor(n_threads)
    for now in np.arange(1, 1 + seconds, contention.POLL_SECONDS):
        waited[0] += max(0, size - free_cores(now - 1)) * contention.POLL_SECONDS
        seen.append(size := monitor.poll(range(size), now))
    return np.array(seen)


def test_an_idle_machine_keeps_the_whole_team(monkeypatch):
    assert (sizes(monkeypatch, 8, lambda time: 7.9, seconds=10) == 8).all()


def test_a_passing_process_costs_no_thread(monkeypatch):
    assert (sizes(monkeypatch, 2, lambda time: 1 if 1 < time < 1.03 else 2, seconds=3) == 2).all()


@pytest.mark.parametrize("n_threads, n_free, expected", [(2, 1.5, 1), (2, 0.5, 1), (16, 13, 13)])
def test_a_team_gives_up_only_the_cores_that_are_taken(n_threads, n_free, expected, monkeypatch):
    seen = sizes(monkeypatch, n_threads, lambda time: n_free, seconds=30)
    assert seen.min() == expected and (seen == expected).mean() > 0.95


def test_the_team_returns_when_the_contention_ends(monkeypatch):
    seen = sizes(monkeypatch, 4, lambda time: 1 if time < 10 else 4, seconds=20)
    assert 1 in seen and (seen[-len(seen) // 4 :] == 4).all()


def test_a_team_that_keeps_changing_size_gives_the_same_bits(tiny, tiny_path, monkeypatch):
    model, turns = simdrt.load(tiny_path), itertools.cycle([1, 3, 2])
    engine = model._engine
    engine._make_plans(type(engine.tuning)(decode_threads=3, prefill_threads=3), [], False)
    monkeypatch.setattr(engine.team._contention, "poll", lambda threads, now: next(turns))
    n_before = threading.active_count()
    done = model.generate(list(range(5, 45)), seed=1, max_tokens=30, logprobs=2)
    assert (
        done.logprobs == tiny.generate(done.prompt_ids, seed=1, max_tokens=30, logprobs=2).logprobs
    )
    assert threading.active_count() <= n_before + 4


def test_threads_that_were_asked_for_stay(tiny_path):
    assert simdrt.load(tiny_path, threads=2)._engine.team._contention is None
