"""The experiments run whole. Their verdicts are tested on made-up times, never on real ones."""

import json
from dataclasses import replace

import numpy as np
import pytest

from simdrt import SimdrtError, lab
from simdrt.cli.main import main
from simdrt.lab.comparison import measurable_ratio
from simdrt.lab.lessons import ablation
from simdrt.lab.lessons.ladder import experiment, rungs, worker
from simdrt.lab.tables import Table


@pytest.fixture(scope="module")
def ladder():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experiment, "N_ROUNDS", 3)
        return lab.fusion(rows=50, cols=33, quantize="f32", threads=2, progress=False)


def line_of(report, start):
    return next(line for line in str(report).splitlines() if line.startswith(start))


def test_noise_is_seldom_called_a_difference_and_a_real_one_nearly_always():
    noise = np.random.default_rng(0).lognormal(0, 0.05, (500, 2, 15))
    assert sum(measurable_ratio(a, b) is not None for a, b in noise) <= 25
    assert sum(measurable_ratio(a * 1.15, b) is not None for a, b in noise) >= 495


def test_every_variant_is_timed_for_one_to_four_matrices(ladder):
    assert {row.layer for row in ladder.rows} >= {"workqueue"}
    first = [row for row in ladder.rows if row.layer == ladder.rows[0].layer]
    for variant in *rungs.RUNGS, rungs.BLAS_SEPARATE, rungs.BLAS_STACKED, rungs.TEAM_FUSED:
        assert [row.n_matrices for row in first if row.variant == variant] == [1, 2, 3, 4]
    assert all(len(row.samples_us) == 3 and min(row.samples_us) > 0 for row in ladder.rows)
    axes = ladder.plot().axes[0]
    assert "GB/s" in axes.get_ylabel() and len(axes.containers) == 10


def test_gains_losses_and_ties_are_named_with_their_reasons(ladder):
    times = {rungs.SEPARATE: 30, rungs.ONE_LAUNCH: 10, rungs.EMPTY_LAUNCH: 9, rungs.EMPTY_STEP: 1}
    times |= {rungs.ACCUMULATORS: 4}
    rows = [
        replace(r, median_us=times.get(r.variant, 2), samples_us=[times.get(r.variant, 2)] * 3)
        for r in ladder.rows
    ]
    made_up = replace(ladder, rows=rows)
    assert line_of(made_up, "one launch").endswith("3.00x; 2 launches fewer predict 2.80x")
    assert line_of(made_up, "persistent").endswith("5.00x; the cheaper launch predicts 5.00x")
    assert "no measurable difference; floats" in line_of(made_up, "input prepared")
    assert "0.50x, a loss" in line_of(made_up, "N accumulators")


@pytest.mark.parametrize("format", ["f32", "q4_k"])
def test_a_wrong_variant_is_never_timed(format, monkeypatch):
    steps_of_each, bench = rungs.steps_of_each, worker.Bench(2, 1)
    assert len(list(bench.timings(format, 20, 40))) >= 40

    def forgets_a_matrix(launch, x, products):
        steps = steps_of_each(launch, x, products)
        return steps | {rungs.ACCUMULATORS: steps[rungs.SEPARATE][:1]}

    monkeypatch.setattr(rungs, "steps_of_each", forgets_a_matrix)
    with pytest.raises(SimdrtError, match="'N accumulators' gave a wrong result"):
        list(bench.timings(format, 20, 40))


def test_each_of_a_models_fusions_is_turned_off(tiny_path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ablation, "SECONDS", dict.fromkeys(ablation.SECONDS, 0))
    assert main(["fusion", str(tiny_path), "--json", "--plot", str(tmp_path / "plot.png")]) == 0
    rows = {row["turned_off"]: row for row in json.loads(capsys.readouterr().out)["rows"]}
    assert [row["n_steps"] for row in rows.values()] == [12, 16, 14, 14, 16, 17, 14, 18, 31]
    # Two additions in each of two layers: a buffer of 64 floats is written, and read again.
    assert rows["residual"]["bytes_moved"] - rows[""]["bytes_moved"] == 4 * 2 * 64 * 4
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    result = lab.fusion(tiny_path, no_fuse="qkv", progress=False)
    assert [row.turned_off for row in result.rows[:2]] == ["qkv", "gate_up"] and len(
        result.rows
    ) == 7
    rows = [
        replace(row, decode_samples=[100 + 5 * (row.turned_off == "rope")] * 9)
        for row in result.rows
    ]
    assert "LOSES 4.8%" in line_of(replace(result, rows=rows), "rope")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rows 0", "rows must be from 1"),
        ("--rows 100000", "at most 268,435,456"),
        ("--no-fuse all", "for a model"),
        ("model.bin --cols 5", "takes no model"),
    ],
)
def test_what_makes_no_experiment_is_refused(flags, message, capsys):
    assert main(["fusion", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_users_text_stays_text_in_a_notebook():
    html = Table("<b>", [["<i>"], ["a & b"]], ["<script>"]).as_html()
    assert all(text in html for text in ("&lt;b&gt;", "&lt;i&gt;", "a &amp; b", "&lt;script&gt;"))
