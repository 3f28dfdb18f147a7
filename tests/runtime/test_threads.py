import pytest

from simdrt import SimdrtError
from simdrt.runtime import system
from simdrt.runtime.threads import choose_threads

LARGE_STEP = 10**8


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(cores=32, allowed=64, groups="0::/pod/box\n", files=None):
        (tmp_path / "groups").write_text(groups)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(system, "CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(system, "OWN_CGROUPS", tmp_path / "groups")
        monkeypatch.setattr(system, "physical_cores", lambda: cores)
        monkeypatch.setattr(system, "allowed_cpus", lambda: allowed)

    return describe


VERSION_1 = {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("description", "count", "reason"),
    [
        ({}, 32, "physical core"),
        ({"allowed": 5}, 5, "may run on"),
        ({"files": {"pod/box/cpu.max": "max 100000"}}, 32, "physical core"),
        ({"files": {"pod/box/cpu.max": "200000 100000"}}, 2, "quota"),
        ({"files": {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}}, 1, "quota"),
        ({"groups": "3:cpu,cpuacct:/docker/1f\n", "files": VERSION_1}, 3, "quota"),
        (
            {"groups": "3:cpu:/\n", "files": VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1"}},
            32,
            "physical",
        ),
    ],
)
def test_the_tightest_limit_decides(description, count, reason, machine):
    machine(**description)
    choice = choose_threads(None, LARGE_STEP)
    assert choice.count == count and reason in choice.reason


def test_a_tiny_model_gets_one_thread_unless_more_are_requested(machine):
    machine()
    assert (choose_threads(None, 50_000).count, choose_threads(7, 50_000).count) == (1, 7)


def test_a_containers_memory_limit_counts(machine):
    usage = "anon 995000000\nfile 4000000"
    machine(
        files={
            "pod/box/memory.max": "max",
            "pod/memory.max": "1000000000",
            "pod/memory.stat": usage,
        }
    )
    system.require_memory(4_500_000, "it", "advice")
    with pytest.raises(SimdrtError, match="it needs 6 MB and 5 MB is available; advice"):
        system.require_memory(6_000_000, "it", "advice")
