"""The simulated team, on made-up costs whose outcome can be worked out."""

import math
import runpy
from pathlib import Path

import pytest

from simdrt.runtime.team import SPIN_SECONDS

NAMES = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "replay_team.py"))
Chunk, Machine, Step = NAMES["Chunk"], NAMES["Machine"], NAMES["Step"]
FREE = Machine(bandwidth=math.inf)


def seconds(steps, speeds, machine=FREE):
    return pytest.approx(sum(length for _, length in NAMES["replay"](steps, machine, speeds)))


@pytest.mark.parametrize(("n_threads", "expected"), [(1, 24), (4, 6), (5, 6), (64, 2)])
def test_a_step_ends_with_its_last_chunk(n_threads, expected):
    assert seconds([Step("a", [Chunk(1)] * 12)] * 2, [1] * n_threads) == expected


def test_python_is_serial_and_each_thread_sets_up_once():
    step = Step("a", [Chunk(1)] * 8, [[Chunk(0.5)]] * 4, python_seconds=3)
    assert seconds([step], [1] * 4) == 3 + 0.5 + 2


def test_a_fast_core_takes_a_slow_ones_chunks_but_waits_for_the_one_it_holds():
    step = Step("a", [Chunk(1)] * 12)
    assert seconds([step], [1, 0.5]) == 8
    assert seconds([step], [1, 0.01]) == 100


def test_only_three_helpers_and_the_caller_find_a_long_queue():
    chunks = [Chunk(1 if index // 40 == 8 else 1e-9) for index in range(16 * 40)]
    assert seconds([Step("a", chunks)], [1] * 16) == 40 / 5


@pytest.mark.parametrize(("bandwidth", "expected"), [(100, 2), (40, 2), (20, 4)])
def test_memory_holds_back_only_a_team_that_asks_for_more(bandwidth, expected):
    step = Step("a", [Chunk(1, memory_bytes=10)] * 8)
    assert seconds([step], [1] * 4, Machine(bandwidth)) == expected


def test_a_core_fetches_the_others_part_of_an_input_once_a_step():
    step, machine = Step("a", [Chunk(1, shared={"x": 8})] * 8), FREE._replace(byte_seconds=1)
    assert seconds([step] * 2, [1] * 4, machine) == 2 * (6 + 2)
    assert seconds([step], [1], machine) == 8


def test_threads_that_end_together_take_turns_at_the_count():
    step, machine = Step("a", [Chunk(1000)] * 32), FREE._replace(line_seconds=1)
    assert 1000 + 31 < seconds([step], [1] * 32, machine).expected < 1000 + 2 * 32


@pytest.mark.parametrize(("idle", "waking"), [(SPIN_SECONDS / 2, 0), (SPIN_SECONDS * 2, 0.4)])
def test_sleepers_are_woken_one_by_one(idle, waking):
    step = Step("a", [Chunk(1)] * 4, python_seconds=idle)
    machine = FREE._replace(waking_seconds=0.1, woken_seconds=0.2)
    assert seconds([step], [1] * 4, machine) == idle + waking + 1
