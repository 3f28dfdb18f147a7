"""An output file that is padded, lost or on an odd file system, and a job that must stop."""

import itertools
import json
import os
import sys

import pytest

from simdrt.cli.main import main
from simdrt.generation.scheduler import Scheduler
from tests.builders import TinyLlama

# The command under `ulimit -v`, with room for one block of KV pages and not for two.
LIMITED = """
import resource, sys, psutil
from simdrt.cli.main import main
from simdrt.generation.scheduler import Scheduler
start = Scheduler.__init__
def start_and_limit(*args):
    start(*args)
    limit = psutil.Process().memory_info().vms + 28 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
Scheduler.__init__ = start_and_limit
sys.exit(main())
"""


@pytest.fixture
def job(tiny_path, tmp_path):
    """The command, the output's path, and what an undisturbed run wrote there."""
    lines = [json.dumps({"prompt": "a", "max_tokens": n}) for n in range(1, 7)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines), "ascii")
    command = ["batch", str(tiny_path), str(source), str(output := tmp_path / "out.jsonl"), "-s=7"]
    assert main(command) == 0
    return command, output, output.read_bytes()


@pytest.mark.parametrize("ending", [bytes(4096), b"\n"], ids=["NUL bytes", "a blank line"])
def test_an_output_with_padding_at_its_end_resumes(ending, job, capsys):
    command, output, whole = job
    output.write_bytes(b"".join(whole.splitlines(True)[:4]) + ending)
    assert main(command) == 0
    assert "of which 2 new" in capsys.readouterr().err and output.read_bytes() == whole


def replace(path):
    path.with_suffix(".new").write_bytes(path.read_bytes())
    path.with_suffix(".new").replace(path)


open_files_move = pytest.mark.skipif(sys.platform == "win32", reason="Windows itself forbids it")


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        pytest.param(lambda path: path.unlink(), "deleted", marks=open_files_move),
        pytest.param(lambda p: p.rename(p.with_suffix(".old")), "moved", marks=open_files_move),
        pytest.param(replace, "replaced", marks=open_files_move),
        (lambda path: path.write_bytes(b""), "cut short"),
    ],
)
def test_an_output_that_is_lost_while_the_job_runs(meddle, cause, job, monkeypatch, capsys):
    (command, output, whole), step = job, Scheduler.step

    def meddle_once(scheduler):
        if output.stat().st_size:
            meddle(output)
            monkeypatch.undo()
        return step(scheduler)

    output.unlink()
    monkeypatch.setattr(Scheduler, "step", meddle_once)
    assert main(command) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert main(command) == 0 and output.read_bytes() == whole


@pytest.mark.parametrize("step", [0, 1], ids=["all 0", "always new"])
def test_a_file_system_with_no_true_inode_numbers(step, job, monkeypatch):
    (command, output, whole), numbers, stat = job, itertools.count(0, step), os.stat

    def stat_with_another_number(path, **options):
        found = stat(path, **options)
        if not str(path).endswith(".jsonl"):
            return found
        return os.stat_result([found.st_mode, next(numbers), *found[2:]])

    output.write_bytes(whole[: len(whole) // 2])
    monkeypatch.setattr(os, "stat", stat_with_another_number)
    assert main(command) == 0 and output.read_bytes() == whole


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_lack_of_address_space_stops_the_job_and_spoils_no_record(tmp_path, python):
    large_pages = TinyLlama(num_hidden_layers=16, head_dim=512)
    model, source = large_pages.save_hugging_face(tmp_path / "model"), tmp_path / "in.jsonl"
    source.write_text("\n".join(json.dumps({"prompt": [5] * n}) for n in (3, 260, 4)), "ascii")
    command = ["batch", "-s=7", "--max-tokens=2", "-j=1", str(model), str(source)]
    assert main([*command, str(whole := tmp_path / "whole.jsonl")]) == 0
    stopped = python("-c", LIMITED, *command, output := tmp_path / "out.jsonl")
    assert stopped.returncode == 1 and b'"error"' not in output.read_bytes()
    assert "not enough memory" in stopped.stderr.splitlines()[-1]
    assert main([*command, str(output)]) == 0 and output.read_bytes() == whole.read_bytes()
