import ctypes
import os
import platform
import re
import sys
from pathlib import Path

import pytest

from simdrt.codegen.structs import address_of
from simdrt.system import numa
from simdrt.system.memory import allocate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")

TWO_SOCKETS = {0: "0-3,8-11", 1: "4-7,12-15"}
PREFERRED = 1  # the policy of `numactl --preferred`


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def describe(nodes, allowed=range(16)):
        for node, cpus in nodes.items():
            (tmp_path / f"node{node}").mkdir()
            (tmp_path / f"node{node}" / "cpulist").write_text(f"{cpus}\n")
        if nodes:
            (tmp_path / "online").write_text(",".join(map(str, nodes)) + "\n")
        monkeypatch.setattr(numa, "NODES", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        numa._cpus_by_node.cache_clear()

    yield describe
    numa._cpus_by_node.cache_clear()


def pretend_calls(monkeypatch, policy):
    """Gives a list that takes the nodes of each mbind. A `policy` of None is a refusal to tell."""
    bound, (get_mempolicy, _) = [], numa.SYSTEM_CALLS[platform.machine()]

    def call(number, *arguments):
        if number != get_mempolicy:
            *_, address, n_bits, _ = arguments
            mask = int.from_bytes(ctypes.string_at(address, (n_bits - 1) // 8), "little")
            bound.append([node for node in range(n_bits) if mask >> node & 1])
        elif policy is not None:
            ctypes.c_int.from_address(arguments[0]).value = policy

    monkeypatch.setattr(numa, "_call", call)
    return bound


@pytest.mark.parametrize(
    ("nodes", "allowed", "policy", "expected"),
    [
        (TWO_SOCKETS, range(16), numa.DEFAULT, [[0, 1]]),
        (TWO_SOCKETS, {0, 1, 8}, numa.DEFAULT, []),
        (TWO_SOCKETS, range(16), PREFERRED, []),
        (TWO_SOCKETS, range(16), None, []),
        (
            {0: "0-3", 1: "4-7", 2: "", 63: "8-11", 64: "12"},
            range(4, 16),
            numa.DEFAULT,
            [[1, 63, 64]],
        ),
    ],
)
def test_memory_is_spread_over_the_nodes_in_use(
    nodes, allowed, policy, expected, machine, monkeypatch
):
    machine(nodes, allowed)
    bound = pretend_calls(monkeypatch, policy)
    allocate(numa.MIN_BYTES, huge_pages=True)
    allocate(numa.MIN_BYTES - 1, huge_pages=True)
    allocate(numa.MIN_BYTES)
    assert bound == expected


@pytest.mark.parametrize("nodes", [{0: "0-15"}, {}])
def test_one_node_costs_no_system_call(nodes, machine, monkeypatch):
    machine(nodes)
    monkeypatch.setattr(numa, "_call", lambda *arguments: pytest.fail("a call"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: pytest.fail("a call"))
    allocate(numa.MIN_BYTES, huge_pages=True)


@pytest.mark.parametrize(
    ("nodes", "policy"),
    [({0: "0", 1000: "1"}, "interleave:0"), ({999: "0", 1000: "1"}, "default")],
)
def test_linux_takes_the_nodes_that_it_has_or_refuses_harmlessly(nodes, policy, machine):
    maps = Path("/proc/self/numa_maps")
    if not maps.exists() or numa._policy() != numa.DEFAULT:
        pytest.skip("this process may not choose where its memory lies")
    machine(nodes)
    memory = allocate(numa.MIN_BYTES, huge_pages=True)
    memory[:] = 1
    regions = re.findall(r"^(\w+) (\S+)", maps.read_text(), re.MULTILINE)
    assert [kind for start, kind in regions if int(start, 16) <= address_of(memory)][-1] == policy
