"""A model that starts with one plan, and gets the others later."""

import threading

import pytest

from simdrt.generation.loading import load_model
from simdrt.generation.options import Options
from simdrt.kernels.launch import MAX_ROWS
from simdrt.runtime import linker


def test_tokens_go_on_untimed_while_the_other_plans_compile(tiny_path, tiny, monkeypatch):
    model = load_model(tiny_path, quick_start=True, progress=False)
    engine, options = model.engine, {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    expected = tiny.generate("a", **options).token_ids
    may_end, load_kernels, timed = threading.Event(), linker.load_kernels, []

    def slowly(*args, **options):
        assert may_end.wait(60)
        load_kernels(*args, **options)

    monkeypatch.setattr(model.speculator, "learn", lambda *args: timed.append(args))
    pieces = model.pieces(generation := model.generation("a", Options(**options)))
    before = set(threading.enumerate())
    with monkeypatch.context() as patch:
        patch.setattr(linker, "load_kernels", slowly)
        patch.setattr(linker, "load_cached", lambda kernels, target: kernels)
        engine.add_plans(wait=False)
        (compiling,) = set(threading.enumerate()) - before
    for _ in range(10):
        next(pieces)
    assert list(engine.plans) == [MAX_ROWS] and not timed
    may_end.set()
    compiling.join(60)
    list(pieces)
    assert engine.has_all_plans and len(timed) == 10
    assert generation.completion().token_ids == expected


@pytest.mark.parametrize("wait", [False, True])
def test_plans_whose_kernels_are_cached_come_at_once(wait, tiny_path, tiny):
    engine = load_model(tiny_path, quick_start=True, progress=False).engine
    engine.add_plans(wait=wait)
    assert set(engine.kernels) == set(tiny._engine.kernels)
