"""Compiles kernels in child processes.

Numba's target is fixed for a whole process, and importing it costs time and memory that a model
does not need afterwards. So the user's own process never does.
"""

import base64
import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from simdrt.codegen.targets import Target
from simdrt.errors import SimdrtError
from simdrt.runtime.cache import symbol_of
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.threads import machine_threads
from simdrt.system.children import child_environment

MAX_PROCESSES = 4  # each one imports Numba, which takes about as long as two kernels
ANSWER = "simdrt-kernel"  # starts a child's line of "symbol base64"; other lines are its remarks


def compile_kernels(
    kernels: Sequence[Kernel], target: Target, *, as_assembly: bool = False
) -> Iterator[bytes]:
    """Each kernel's object code, in order. The target need not be this CPU's."""
    n_processes = max(1, min(len(kernels), machine_threads().count, MAX_PROCESSES))
    idle = SimpleQueue[subprocess.Popen[bytes]]()

    def compile_one(kernel: Kernel) -> bytes:
        """In whichever child is free, since one kernel may take five times as long as another."""
        child = idle.get()
        try:
            _send(child, (kernel, target, as_assembly))
            return _receive(child, kernel, target)
        finally:
            idle.put(child)

    with contextlib.ExitStack() as cleanup:
        children = [cleanup.enter_context(_start(target)) for _ in range(n_processes)]
        pool = cleanup.enter_context(ThreadPoolExecutor(n_processes))
        for child in children:
            cleanup.callback(child.kill)  # first, so that no thread is left waiting for it
            idle.put(child)
        yield from pool.map(compile_one, kernels)


def _start(target: Target) -> subprocess.Popen[bytes]:
    environment = child_environment() | {
        "NUMBA_CPU_NAME": target.cpu,
        "NUMBA_CPU_FEATURES": target.llvm_features,
        "NUMBA_OPT": "0",  # `export` optimises each kernel once, whole
        "OPENBLAS_NUM_THREADS": "1",
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-Wignore", "-m", "simdrt.runtime.export"],
        cwd=Path(__file__).parent,  # Numba would read a .numba_config.yaml in the user's folder
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def _send(child: subprocess.Popen[bytes], request: object) -> None:
    assert child.stdin
    with contextlib.suppress(OSError):  # it has ended, and `_receive` will say why
        os.write(child.stdin.fileno(), base64.b64encode(pickle.dumps(request)) + b"\n")


def _receive(child: subprocess.Popen[bytes], kernel: Kernel, target: Target) -> bytes:
    remarks = []
    for line in child.stdout or ():
        remark, _, answer = line.decode(errors="replace").partition(f"{ANSWER} ")
        if answer.endswith("\n"):
            symbol, code = answer.split()
            if symbol != symbol_of(kernel, target):
                raise SimdrtError("simdrt changed on disk while it was running; start it again")
            return base64.b64decode(code)
        remarks.append(remark)
    reason = "".join(remarks).strip() or f"the compiler ended with code {child.wait()}"
    raise SimdrtError(f"could not compile the kernel {kernel}: {reason}")
