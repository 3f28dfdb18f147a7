import io
import re
import sys

import pytest

from simdrt import progress
from simdrt.cli.main import main
from simdrt.progress import bar_class, progress_bar


def count_to_four(total=4):
    with progress_bar("Work", total, shown=True) as advance:
        for _ in range(4):
            advance(1)


def lines(capsys):
    return re.sub(r" \[.*\]", "", capsys.readouterr().err).split("\n")[:-1]


def test_a_log_gets_the_start_the_end_and_a_line_now_and_then(capsys, monkeypatch):
    count_to_four(total=None)
    assert lines(capsys) == ["Work: 0", "Work: 4"]
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    count_to_four()
    assert lines(capsys) == [f"Work: {share}% of 4" for share in (0, 25, 50, 75, 100, 100)]


@pytest.mark.parametrize("shown", [True, False])
def test_two_bars_at_once_as_hugging_face_draws_them(shown, capsys):
    options = {"name": "download", "total": 2000, "unit": "B", "unit_scale": True}
    with bar_class(shown)(desc="a", **options), bar_class(shown)(desc="b", position=1, **options):
        pass
    assert lines(capsys) == [f"{name}: 0% of 2.00k" for name in "abba"] * shown


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_what_can_redraw_gets_a_bar(place, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    if place == "terminal":
        stream.isatty = lambda: True
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    count_to_four()
    assert "\rWork: 100%|" in stream.getvalue()


def test_work_goes_on_when_the_log_is_closed(monkeypatch):
    attempts = []

    def write(text):
        attempts.append(text)
        raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.write = write
    count_to_four()
    assert attempts[-1].startswith("Work: 100%")


def test_a_log_gets_plain_lines_and_no_bar(tiny, tiny_path, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "max_tokens": 1}\n' * 3)
    files = tiny_path, tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    assert main(["batch", *map(str, files)]) == 0
    log = capsys.readouterr().err
    assert "\r" not in log and "|" not in log and "batch: 100% of 3" in log
