"""A plan: the steps that a team runs in order, each one finished before the next begins."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simdrt.codegen.structs import I64, Struct, address_of, scalar
from simdrt.codegen.targets import Target
from simdrt.runtime import linker
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.protocol import CALLER, DISMISSED, IDLE, Seat, StepEntry, TaskEntry
from simdrt.system import process


class Callee(NamedTuple):
    """A kernel that a task calls, and the word of its arguments that is to hold the address."""

    kernel: Kernel
    word: np.ndarray


class Failure(Struct):
    """What a user's code has raised, which must wait until the team's run is over."""

    code = scalar(I64)  # Numba's, or 0
    exception = scalar(I64)
    reraise: Callable[[int, int], None]

    def raise_if_any(self) -> None:
        if code := int(self.code):
            self.code = 0
            self.reraise(code, int(self.exception))


class Task(NamedTuple):
    """The calls `kernel(args, chunk, n_chunks, thread)`, one for each chunk, in any order.

    A team of one makes a single call, for chunk 0 of 1. So only `n_chunks` may cut up the work.
    """

    kernel: Kernel
    args: Struct
    n_chunks: int = 1
    callees: Sequence[Callee] = ()


class Step(NamedTuple):
    """Tasks that do not depend on each other."""

    name: str
    tasks: Sequence[Task]
    setup: Sequence[Task] = ()  # what each thread runs for itself, before its first chunk
    seat: Seat | None = None  # for a step of one chunk, which is lent the team's other threads
    failure: Failure | None = None


def kernels_of(steps: Iterable[Step]) -> Iterator[Kernel]:
    for task in (task for step in steps for task in (*step.setup, *step.tasks)):
        yield task.kernel
        for callee in task.callees:
            yield callee.kernel


class Plan:
    """Steps, as the tables that native code reads."""

    def __init__(self, steps: Sequence[Step], target: Target) -> None:
        linker.load_kernels(kernels_of(steps), target)
        self.steps = steps  # these keep every buffer alive
        self.failures = {step.failure for step in steps if step.failure}
        self._tasks = np.array(
            [
                (linker.entry_address(task.kernel, target), address_of(task.args), task.n_chunks)
                for step in steps
                for task in (*step.setup, *step.tasks)
            ],
            TaskEntry.dtype,
        )
        entries, first_task = [], address_of(self._tasks)
        for step in steps:
            n_chunks = sum(task.n_chunks for task in step.tasks)
            assert 0 < n_chunks < DISMISSED, "the state word cannot hold this step"
            sharing = (IDLE, address_of(step.seat)) if step.seat else (n_chunks, 0)
            entries.append((first_task, len(step.setup), *sharing))
            for kernel, word in (callee for task in step.tasks for callee in task.callees):
                word[0] = linker.entry_address(kernel, target)
            first_task += (len(step.setup) + len(step.tasks)) * TaskEntry.dtype.itemsize
        self._entries = np.array(entries, StepEntry.dtype)
        self.address = address_of(self._entries)

    def run_alone(self, target: Target) -> None:
        """As a team of one would, but from Python, and so with no kernel of the team's."""
        for task in (task for step in self.steps for task in (*step.setup, *step.tasks)):
            linker.entry_point(task.kernel, target, 3)(address_of(task.args), 0, 1, CALLER)

    def __getitem__(self, places: slice) -> "Plan":
        """Some consecutive steps, on the same tables."""
        part = copy.copy(self)
        part.steps, part._entries = self.steps[places], self._entries[places]
        part.address = address_of(part._entries)
        return part


_tallies: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()


def tallies(n_words: int) -> np.ndarray:
    """Words in which a step's chunks count their progress, and which the step leaves at zero."""
    words = np.zeros(n_words, np.int64)
    _tallies[id(words)] = words
    return words


def _clear_tallies() -> None:
    """Another thread may have been in mid-step at the fork."""
    for words in _tallies.values():
        words.fill(0)


process.after_fork(_clear_tallies)
