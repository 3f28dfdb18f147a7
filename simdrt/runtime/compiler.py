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
from pathlib import Path

from simdrt.errors import SimdrtError
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.threads import machine_threads
from simdrt.vector.targets import Target

MAX_PROCESSES = 4  # each one imports Numba, which takes about as long as two kernels


def compile_kernels(
    requests: Sequence[tuple[Kernel, str]], target: Target, *, as_assembly: bool = False
) -> Iterator[bytes]:
    """The object code of each (kernel, symbol), in order. The target need not be this CPU's."""
    n_processes = min(len(requests), machine_threads().count, MAX_PROCESSES)
    with contextlib.ExitStack() as cleanup:
        children = []
        for first in range(n_processes):
            child = cleanup.enter_context(_start(requests[first::n_processes], target, as_assembly))
            cleanup.callback(child.kill)
            children.append(child)
        for index, (kernel, _) in enumerate(requests):
            yield _receive(children[index % n_processes], kernel)


def _start(
    requests: Sequence[tuple[Kernel, str]], target: Target, as_assembly: bool
) -> subprocess.Popen[bytes]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")
    }
    environment |= {
        "NUMBA_CPU_NAME": target.cpu,
        "NUMBA_CPU_FEATURES": target.llvm_features,
        "NUMBA_OPT": "0",  # `export` optimises each kernel once, whole
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
    }
    message = base64.b64encode(pickle.dumps((requests, target, as_assembly))).decode()
    return subprocess.Popen(
        [sys.executable, "-P", "-Wignore", "-m", "simdrt.runtime.export", message],
        cwd=Path(__file__).parent,  # Numba would read a .numba_config.yaml in the user's folder
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def _receive(child: subprocess.Popen[bytes], kernel: Kernel) -> bytes:
    assert child.stdout and child.stderr
    try:
        answer = pickle.load(child.stdout)
    except (EOFError, pickle.UnpicklingError):
        child.kill()
        answer = child.stderr.read().decode(errors="replace") or "the compiler was stopped"
    if not isinstance(answer, bytes):
        raise SimdrtError(f"could not compile the kernel {kernel}:\n{answer.strip()}")
    return answer
