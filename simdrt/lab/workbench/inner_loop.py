"""What the CPU really runs for an `njit` function."""

from typing import Any

import llvmlite.binding as llvm
from numba.core.registry import cpu_target
from numba.extending import is_jitted

from simdrt.lab.assembly import annotated, busiest_loops


class Listing(str):
    """A notebook shows it as it prints."""

    def __repr__(self) -> str:
        return str(self)


def hot_loop(function: Any) -> str:
    """The inner loop with the most arithmetic, annotated, for the types last compiled."""
    if not is_jitted(function):
        raise TypeError(f"hot_loop takes a @numba.njit function, not {function!r}")
    if not function.signatures:
        raise ValueError(f"{function.__name__} has no code yet: call it once, and it is compiled")
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)
    machine.set_asm_verbosity(True)
    module = llvm.parse_assembly(function.inspect_llvm(function.signatures[-1]))
    if not (loops := busiest_loops(machine.emit_assembly(module))):
        raise ValueError(f"{function.__name__} has no loop, or one that Numba read from its cache")
    heading = f"# {function.__name__}: {len(loops[0])} instructions in each turn of its hot loop"
    return Listing(f"{heading}\n{annotated(loops[0])}")
