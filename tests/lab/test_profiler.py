import functools
import itertools
import json
import re

import numpy as np
import pytest

from simdrt import lab
from simdrt.cli.main import main
from simdrt.kernels import attention, embed, matmul, prepare, recurrent, rope
from simdrt.lab import listings
from simdrt.lab.probes import Lap, Watched
from simdrt.lab.profiler import _Recorder
from simdrt.system import libc


@pytest.fixture(scope="module")
def profile(tiny_path):
    return lab.profile(
        tiny_path, prompt_tokens=265, max_tokens=4, depth=70, threads=2, progress=False
    )


def test_the_stopwatch_changes_no_bit_and_is_in_no_other_plan(tiny):
    recorder, engine = _Recorder(tiny.engine), tiny.engine
    recorder.feed([5, 6, 7], is_sampled=False)
    assert np.array_equal(recorder.engine.step(recorder.cache, 8), tiny.logits([5, 6, 7, 8])[-1])
    kernels = engine.kernels
    assert "stopwatch" not in {kernel.name for kernel in kernels}


def test_waiting_is_what_a_step_lasts_beyond_its_mean_threads_work(tiny):
    watched = Watched(tiny.engine.plans[1], 2, tiny.engine.target)
    laps = np.zeros(watched.laps.shape, Lap.dtype)
    laps["start"], laps["stop"] = 100, 200
    laps["start"][0], laps["stop"][0], laps["busy"][0] = (
        [100, 0],
        [110, 0],
        [10, 0],
    )  # on one thread
    laps["busy"][1:3] = [[4, 6], [70, 80]]  # preparing, and the matmul
    busy, waiting = np.multiply(watched.seconds(laps), libc.ticks_per_second()).round()
    assert (busy[:3].tolist(), waiting[:3].tolist()) == ([5, 5, 75], [5, 0, 10])


def test_rows_count_the_bytes_and_no_more_than_the_time(profile):
    rows = {(row.phase, row.step, row.kernel.partition("[")[0]): row for row in profile.rows}
    down = rows["decode", "down + residual", "matmul"]
    assert down.gbps * 1e9 * down.seconds == pytest.approx(4 * 2 * (64 * 96 + 96 + 2 * 64) * 4)
    assert down.gflops * 1e9 * down.seconds == pytest.approx(4 * 2 * 2 * 64 * 96)
    # A score and a value of 64 numbers for each position seen. The last row has a pass of its own,
    # and is the only one that the second layer needs.
    attention, n_seen = rows["prefill", "attention", "attention_by_rows"], sum(range(71, 71 + 264))
    assert attention.gflops * 1e9 * attention.seconds == pytest.approx(4 * 64 * n_seen)
    for phase in "prefill", "decode":
        assert 0 < sum(row.share for row in profile.rows if row.phase == phase) <= 1
    assert "<table>" in profile._repr_html_() and profile.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_traces_events_follow_the_plan_and_never_overlap_on_a_thread(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    events = [
        e
        for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if e["ph"] == "X"
    ]
    assert sum(e["name"] == "embed (embed)" and e["cat"] == "decode" for e in events) == 4
    for thread in {event["tid"] for event in events}:
        own = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e["tid"] == thread)
        assert all(earlier[1] <= later[0] + 0.002 for earlier, later in itertools.pairwise(own))


def test_the_command(tiny_path, capsys, monkeypatch, lasting_compilers):
    @functools.cache
    def code_of(kernel, target):
        return next(iter(lasting_compilers.compile_kernels([kernel], target, as_assembly=True)))

    def compile_kernels(kernels, target, as_assembly):
        return [code_of(kernel, target) for kernel in kernels]

    monkeypatch.setattr(listings, "compile_kernels", compile_kernels)
    assert main(["profile", str(tiny_path), "--prompt-tokens", "0", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["n_tokens"], facts["no_fuse"]) == ({"decode": 128}, [])
    unfused = lab.profile(tiny_path, prompt_tokens=0, max_tokens=2, no_fuse="qkv", progress=False)
    assert all("fusions off: qkv" in each for each in (str(unfused), unfused.plot().get_suptitle()))
    assert main(["profile", str(tiny_path), "--asm", "matmul[f32,"]) == 0
    brief = capsys.readouterr().out
    assert "# matmul[f32, " in brief and "input rows at once: 1;" in brief
    assert len(brief.splitlines()) < 25 * brief.count("# matmul[")
    assert main(["profile", str(tiny_path), "--asm", brief.split("'")[-2]]) == 0
    assert "  # multiply" in capsys.readouterr().out
    assert main(["profile", str(tiny_path), "--assembly", brief.split("'")[-2]]) == 0
    whole = capsys.readouterr().out
    assert re.search(r"^> .*# multiply", whole, re.M) and re.search(r"^  ret", whole, re.M)
    assert main(["profile", str(tiny_path), "--asm", "matvec"]) == 2
    assert "there are embed[f32]" in capsys.readouterr().err


def test_every_constant_in_a_kernels_name_has_words(profile):
    kernels = [attention.attention_by_pages, attention.attention_by_rows, recurrent.recur]
    for kernel in *kernels, embed.embed, matmul.matmul, prepare.prepare, rope.rope:
        assert set(kernel.parameters) <= set(listings.PARAMETERS)
    assert "  matmul[weights' format; " in str(profile)
