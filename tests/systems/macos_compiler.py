"""simdrt's compiler, told that it runs on macOS: `python macos_compiler.py TRIPLE`.

Numba's IR knows no processor, so LLVM can make Apple's code from it anywhere.
"""

import platform
import sys
from unittest import mock

import llvmlite.binding as llvm
from numba.core import registry

triple = sys.argv[1]
registry.cpu_target.target_context.refresh()  # Numba's own code is for this machine
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.get_process_triple = lambda: triple

with (
    mock.patch.object(sys, "platform", "darwin"),
    mock.patch.object(platform, "machine", lambda: triple.partition("-")[0]),
):
    import simdrt.system.libc  # noqa: F401

from simdrt.runtime import export  # noqa: E402


def optimise(module, machine, optimise=export.optimise):
    module.triple, module.data_layout = triple, str(machine.target_data)
    optimise(module, machine)


export.optimise = optimise
export.main()
