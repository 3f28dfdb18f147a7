"""Finds the loops in which a kernel spends its time, in its assembly."""

import re
from collections import Counter
from collections.abc import Iterable

from simdrt.codegen.targets import Target
from simdrt.runtime.compiler import compile_kernels
from simdrt.runtime.kernel import Kernel

LABEL = re.compile(r"\.?LBB\d+_\d+")
VECTOR_MULTIPLY = re.compile(r"v?(fn?madd|pmadd|pdpbusd|p?mul.*[sdw]$)|sdot|fmla|fmul")
N_COUNTS_SHOWN = 8


def inner_loops_of(name: str, kernels: Iterable[Kernel], target: Target) -> str:
    kernels, start = list(dict.fromkeys(kernels)), name.replace(" ", "")
    chosen = [kernel for kernel in kernels if str(kernel).replace(" ", "").startswith(start)]
    if not (start and chosen):
        raise ValueError(
            f"no kernel's name starts with {name!r}; there are {'; '.join(map(str, kernels))}"
        )
    parts = []
    for kernel, code in zip(chosen, compile_kernels(chosen, target, as_assembly=True), strict=True):
        for loop in busiest_loops(code.decode()):
            counts = Counter(_mnemonics(loop))
            summary = ", ".join(f"{n} {op}" for op, n in counts.most_common(N_COUNTS_SHOWN))
            heading = f"# {kernel} on {target.name}: {counts.total()} instructions\n# {summary}"
            parts.append("\n".join([heading, *loop]))
    return "\n\n".join(parts)


def busiest_loops(assembly: str) -> list[list[str]]:
    """Of the loops that hold no other, those with at least half as many multiplies as any."""
    lines = [line.rstrip() for line in assembly.splitlines() if _is_code(line)]
    places = {line.rstrip(":"): index for index, line in enumerate(lines) if line.endswith(":")}
    jumps = [(places.get(line.split()[-1], index + 1), index) for index, line in enumerate(lines)]
    spans = [(start, stop) for start, stop in jumps if start < stop]
    loops = [
        lines[start : stop + 1]
        for start, stop in spans
        if not any(start <= a and b < stop for a, b in spans)
    ]
    weights = [sum(bool(VECTOR_MULTIPLY.match(op)) for op in _mnemonics(loop)) for loop in loops]
    return [loop for loop, weight in zip(loops, weights, strict=True) if 2 * weight >= max(weights)]


def _is_code(line: str) -> bool:
    """An instruction or a label, and no directive or comment."""
    return bool(LABEL.match(line) or re.match(r"\t[a-z{]", line))


def _mnemonics(loop: list[str]) -> list[str]:
    return [line.replace("{vex}", "").split()[0] for line in loop if line.startswith("\t")]
