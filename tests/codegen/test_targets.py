import re

import pytest

from simdrt import SimdrtError
from simdrt.codegen import targets
from simdrt.codegen.targets import X86_TARGETS, choose_target, host_targets, is_x86, targets_within
from simdrt.engine.engine import Engine
from simdrt.formats import FORMATS
from simdrt.graph.weights import Weights
from simdrt.kernels.matmul import matmul
from simdrt.kernels.sampling import sample
from simdrt.model.loading import LoadOptions, resolve
from simdrt.runtime import compiler, linker

HASWELL = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "sse4.2"}
SKYLAKE = HASWELL | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

BYTE_PRODUCTS = {
    "avx512vnni": r"\tvpdpbusd\t.*%zmm",
    "avx512": r"\tvpmaddubsw\t.*%zmm",
    "avxvnni": r"\{vex\}\s+vpdpbusd\t.*%ymm",
    "avx2": r"\tvpmaddubsw\t.*%ymm",
}


@pytest.mark.parametrize(
    ("features", "names"),
    [
        (set(), "portable"),
        (HASWELL - {"fma"}, "portable"),
        ({"dotprod"}, "neon_dot portable"),
        (HASWELL, "avx2 portable"),
        (HASWELL | {"avxvnni"}, "avxvnni avx2 portable"),
        (HASWELL | {"avx512f", "avx512cd"}, "avx2 portable"),
        (SKYLAKE, "avx512 avx2 portable"),
        (SKYLAKE | {"avx512vnni", "avxvnni"}, "avx512vnni avx512 avxvnni avx2 portable"),
    ],
)
def test_targets_follow_the_features(features, names):
    assert [target.name for target in targets_within(features)] == names.split()


def test_a_target_is_chosen_by_argument_then_environment_then_cpu(monkeypatch):
    monkeypatch.setattr(targets, "host_features", lambda: HASWELL)
    assert choose_target().name == "avx2"
    monkeypatch.setenv("SIMDRT_TARGET", "portable")
    assert (choose_target().name, choose_target("avx2").name) == ("portable", "avx2")
    with pytest.raises(SimdrtError, match="cannot run the avx512 target; it runs avx2, portable"):
        choose_target("avx512")
    with pytest.raises(ValueError, match="unknown target 'sse'"):
        choose_target("sse")


def assembly_of(kernel, target):
    (code,) = compiler.compile_kernels([kernel], target, as_assembly=True)
    return code.decode()


class Collected(Exception):
    pass


def kernels_for(path, format, target, monkeypatch):
    """All that loading this model asks the compiler for."""

    def collect(kernels, target, progress):
        raise Collected(list(dict.fromkeys(kernels)))

    monkeypatch.setattr(linker, "load_kernels", collect)
    plan = resolve(LoadOptions(path, quantize=format, pure=False, threads=2, progress=False))
    weights = Weights(plan.checkpoint.weights, plan.formats)
    with pytest.raises(Collected) as collected:
        Engine(
            plan.checkpoint,
            weights,
            plan.cache_type,
            target,
            plan.tuning,
            other_kernels=[sample[False], sample[True]],
        )
    return collected.value.args[0]


@pytest.mark.other_target
@pytest.mark.skipif(not is_x86(), reason="Numba compiles only for this machine's architecture")
@pytest.mark.parametrize("x86", X86_TARGETS, ids=lambda target: target.name)
def test_each_way_of_unpacking_compiles_to_the_targets_byte_product(x86):
    names = "q5_0", "q2_k", "q3_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4", "iq2_xxs"
    kernels = [matmul[FORMATS[name], 2, 1, 0, "inline", 0] for name in names]
    for kernel in kernels:
        assert re.search(BYTE_PRODUCTS[x86.name], assembly_of(kernel, x86)), kernel


@pytest.mark.other_target
@pytest.mark.skipif(not is_x86(), reason="Numba compiles only for this machine's architecture")
@pytest.mark.parametrize("x86", X86_TARGETS, ids=lambda target: target.name)
def test_every_target_compiles_to_its_own_instructions(x86, tiny_path, monkeypatch):
    kernels = {
        k for format in ("f32", "q4_0") for k in kernels_for(tiny_path, format, x86, monkeypatch)
    }
    if x86 not in host_targets():  # the other tests build the rest as objects
        assert all(compiler.compile_kernels(list(kernels), x86))
    matmuls = [kernel for kernel in kernels if kernel.name == "matmul"]
    assert {kernel.constants["format"].name for kernel in matmuls} == {"f32", "q8_0", "q4_0"}
    register = "zmm" if "512" in x86.name else "ymm"
    for kernel in matmuls:
        assembly = assembly_of(kernel, x86)
        assert re.search(rf"vfmadd\d+ps\t.*%{register}", assembly), kernel
        assert kernel.constants["format"].name == "f32" or re.search(
            BYTE_PRODUCTS[x86.name], assembly
        ), kernel
        assert register == "zmm" or "zmm" not in assembly, kernel
        assert "vnni" in x86.name or "vpdpbusd" not in assembly, kernel
