"""macOS, as far as another system can tell: its object code, and made-up answers of `sysctl`."""

import base64
import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import psutil
import pytest

import simdrt
from simdrt.codegen import targets
from simdrt.codegen.targets import NEON_DOT, X86_TARGETS, Target
from simdrt.formats import FORMATS
from simdrt.kernels.drafting import draft_loop
from simdrt.kernels.format_check import read_panels
from simdrt.kernels.packing import SOURCES, pack
from simdrt.kernels.patches import join_and_clamp
from simdrt.kernels.requantize import requantize
from simdrt.kernels.scatter import scatter
from simdrt.lab.probes import noop, products, read, stopwatch
from simdrt.runtime import linker
from simdrt.runtime.compiler import pickled
from simdrt.runtime.export import undefined_symbols
from simdrt.runtime.team import TEAM_KERNEL
from simdrt.runtime.user_code import user_code
from simdrt.system import cpus, macos, memory
from simdrt.system.process import child_environment
from tests.builders import TinyLlama
from tests.codegen import probes
from tests.families.configs import CONFIGS
from tests.families.random_models import save_model
from tests.model.tiny_encoders import ENCODERS, save_encoder

ARM, INTEL = "arm64-apple-darwin", "x86_64-apple-darwin"
MACH_O_CPUS = {ARM: 0x0100000C, INTEL: 0x01000007}
MACS = {"apple silicon": (ARM, NEON_DOT), "intel": (INTEL, X86_TARGETS[-1])}

# Every kernel takes a quarter of an hour. Otherwise, it is one of each kind.
IS_THOROUGH = bool(os.environ.get("SIMDRT_EVERY_KERNEL"))
if IS_THOROUGH:
    MACS["ice lake"] = INTEL, X86_TARGETS[0]
    MACS["rosetta"] = INTEL, Target("portable", "x86-64", frozenset(), 6)


def compile_for(triple, target, kernels):
    each = (pickled((kernel, {}, "kernel", target, False)) for kernel in kernels)
    requests = b"\n".join(map(base64.b64encode, each))
    settings = {"NUMBA_CPU_FEATURES": target.llvm_features, "NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("macos_compiler.py"), triple],
        input=requests,
        capture_output=True,
        env=child_environment() | settings | {"NUMBA_OPT": "0"},
    )
    assert done.returncode == 0, done.stderr[-500:].decode()
    return [base64.b64decode(line.split()[2]) for line in done.stdout.splitlines()]


class Collected(Exception):
    pass


def every_kernel(target, folder, monkeypatch):
    """What each family, format and cache type asks the compiler for, and the lab's own."""
    kernels = [TEAM_KERNEL, stopwatch, noop, read[2, True], products[4, True], user_code]
    kernels += [read_panels[FORMATS["q4_0"]]]
    kernels += [draft_loop, join_and_clamp, requantize[FORMATS["f32"], FORMATS["q5_0"]]]
    kernels += [scatter[adds] for adds in (False, True)]
    made = [format for format in FORMATS.values() if format.pack]
    kernels += [pack[format, source] for format in made for source in SOURCES.values()]

    def collect(wanted, target, progress):
        kernels.extend(wanted)
        raise Collected

    def ask(load, path, **options):
        with pytest.raises(Collected):
            load(path, **{"threads": 16, "progress": False} | options)

    monkeypatch.setattr(targets, "host_targets", lambda: [target])
    monkeypatch.setattr(linker, "load_kernels", collect)
    monkeypatch.setattr("simdrt.graph.operations.check_epilogue", lambda *_: None)  # it runs one
    monkeypatch.setattr("simdrt.model.loading.reading_weights", lambda *_: contextlib.nullcontext())
    wide = TinyLlama(hidden_size=256, intermediate_size=256)
    stems = "token_embd", "attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down"
    for name, format in reversed([*FORMATS.items()]):
        blocks = dict.fromkeys(stems, name) if format.is_quantized and format.ggml_type else {}
        path = wide.save_gguf(folder / f"{name}.gguf", blocks)
        ask(simdrt.load, path, quantize=None if blocks else name)
    for cache in "f32", "f16", "i16", "q8_0":
        ask(simdrt.load, path, kv_cache=cache, threads=2, no_fuse="all")
    for quantize in None, "q8_0":
        for name, config in CONFIGS.items():
            ask(simdrt.load, save_model(folder / name, config), quantize=quantize)
        for name in ENCODERS:
            ask(simdrt.load_encoder, save_encoder(folder / name, name), quantize=quantize)
    return list(dict.fromkeys(kernels))


@pytest.mark.other_target
@pytest.mark.parametrize("mac", MACS)
def test_kernels_compile_to_mach_o_that_needs_only_the_c_library(mac, tmp_path, monkeypatch):
    triple, target = MACS[mac]
    kernels = every_kernel(target, tmp_path, monkeypatch)
    source = "".join(f.read_text("utf-8") for f in Path(simdrt.__file__).parent.rglob("*.py"))
    one_of_each = {kernel.name: kernel for kernel in reversed(kernels)}
    defined = set(re.findall(r"^@(?:simd\.)?kernel.*\ndef (\w+)", source, re.M))
    assert one_of_each.keys() == defined - {"attention_inputs"}  # which Python calls
    kernels = kernels if IS_THOROUGH else list(one_of_each.values())
    objects = []
    for first in range(0, len(kernels), 50):  # a compiler frees no memory
        objects += compile_for(triple, target, kernels[first : first + 50])
    cpu_types = [int.from_bytes(code[4:8], "little") for code in objects]
    assert cpu_types == [MACH_O_CPUS[triple]] * len(kernels)
    needed = set().union(*map(undefined_symbols, objects))
    print(len(kernels), "kernels need", needed)
    assert needed <= {"memcpy", "memmove", "memset", "memset_pattern16", "bzero", "__bzero"}


@pytest.mark.other_target
def test_mach_o_that_needs_another_library_is_refused():
    with pytest.raises(AssertionError, match=r"needs erff?, and a model's kernel cannot"):
        compile_for(ARM, NEON_DOT, [probes.needs_the_maths_library])


@pytest.mark.parametrize("triple", [ARM, INTEL, "aarch64-linux-gnu", "x86_64-pc-windows-msvc-elf"])
def test_a_call_that_only_the_code_generator_adds_is_seen(triple):
    if sys.platform == "win32" and "apple" in triple:
        pytest.skip("on Windows, llvmlite makes ELF of every triple")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine()
    module = llvm.parse_assembly(
        f"""target datalayout = "{machine.target_data}"
        @outside = external global float
        @inside = global float 3.0
        define float @remainder_of() {{
          %x = load float, ptr @outside
          %y = load float, ptr @inside
          %z = frem float %x, %y
          ret float %z
        }}"""
    )
    assert undefined_symbols(machine.emit_object(module)) == {"fmodf", "outside"}


def levels(**counts):
    settings = {"hw.nperflevels": len(counts), "hw.logicalcpu": sum(counts.values())}
    for level, (name, count) in enumerate(counts.items()):
        settings |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": count}
    return settings


@pytest.mark.parametrize(
    ("settings", "cores"),
    [
        (levels(Performance=8, Efficiency=2), (10, 10, 8, 8)),
        (levels(Super=6, Performance=12), (18, 18, 6, 18)),
        (levels(Standard=4) | {"hw.logicalcpu": 8}, (8, 4, 4, 4)),
        ({"hw.logicalcpu": 8, "hw.physicalcpu": 4}, (8, 4, 4, 4)),
    ],
)
def test_efficiency_cores_are_left_out(settings, cores, monkeypatch):
    def sysctl(name):
        value = settings.get(name)
        return (
            f"{value}\0".encode()
            if type(value) is str
            else value.to_bytes(4, "little")
            if value
            else b""
        )

    monkeypatch.setattr(macos, "sysctl", sysctl)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        found = cpus.cores()
    assert found == cpus.Cores(*cores)


def test_a_model_is_refused_only_if_compressing_other_programs_would_not_make_room(monkeypatch):
    counts = SimpleNamespace(total=16 * 10**9, available=4 * 10**9, wired=3 * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: counts)
    monkeypatch.setattr(memory, "sys", SimpleNamespace(platform="darwin"))
    memory.require_memory(12 * 10**9, "it", "advice")
    with pytest.raises(simdrt.SimdrtError, match="14,000 MB and 13,000 MB is available"):
        memory.require_memory(14 * 10**9, "it", "advice")
