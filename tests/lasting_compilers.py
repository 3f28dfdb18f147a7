"""Keeps a compiler running for each target, from one test to the next.

The tests ask for kernels a few at a time, hundreds of times, and a new compiler costs more than a
kernel does. Tests that start a process of their own still use the real `compile_kernels`.
"""

import contextlib
import sys

from simdrt.runtime.compiler import Compiler

KERNELS_PER_COMPILER = 25  # it frees no memory, and grows by about 20 MB a kernel


class LastingCompilers:
    def __init__(self):
        self._running = {}

    def compile_kernels(self, kernels, target, *, as_assembly=False):
        key = target, *sys.path  # a child imports what its parent could when it started
        for kernel in kernels:
            child, n_done = self._running.pop(key, None) or (Compiler(target), 0)
            with contextlib.ExitStack() as ending:
                ending.callback(end, child)
                code = child.compile(kernel, as_assembly)
                if n_done < KERNELS_PER_COMPILER:
                    self._running[key] = child, n_done + 1
                    ending.pop_all()
            yield code

    def close(self):
        for child, _ in self._running.values():
            end(child)


def end(child):
    with child:
        child.kill()
