"""How a team of threads runs a plan, in native code, with no barrier.

A barrier waits for every thread, so one that loses its core stalls them all. Here nobody waits
for a thread, only for a chunk that it holds:

- Each thread has a queue: its share of the step's chunks. It takes its own from the front, and
  then other threads' from the back. Whoever finishes the last chunk opens the next step.
- A thread reads nothing of the plan until it holds a chunk, as only then can the step not end.
- Nothing is ever reset. Every word carries the epoch, which counts steps and may wrap.

    state:  | sleeper: 1 | n_chunks: 15     | n_done: 15        | epoch: 32 |
    queue:               | n_from_back: 15  | n_from_front: 15  | epoch: 32 |
"""

from collections.abc import Callable

from simdrt.runtime import system
from simdrt.vector import simd
from simdrt.vector.jit import inline, native
from simdrt.vector.structs import BYTE, I64, Pointer, Struct, pointer, scalar

EPOCH_MASK, COUNT_MASK = 2**32 - 1, 2**15 - 1
N_DONE, N_CHUNKS, SLEEPER = 32, 47, 1 << 62  # the state's fields, by their lowest bit
N_FROM_FRONT, N_FROM_BACK = 32, 47  # a queue's
IDLE, DISMISSED = 0, COUNT_MASK  # values of n_chunks that are no step
NO_CHUNK = -1

WORDS_PER_LINE = 16  # 128 bytes: cores fetch cache lines in pairs
SPINS_PER_CLOCK_READING = 16


class TaskEntry(Struct):
    kernel = scalar(I64)
    args = pointer(BYTE)
    n_chunks = scalar(I64)


class StepEntry(Struct):
    tasks = pointer(TaskEntry)  # the setup tasks, then the shared ones
    n_setup_tasks = scalar(I64)
    n_chunks = scalar(I64)


class Board(Struct):
    """All that the threads of a team share."""

    state = pointer(I64)
    queues = pointer(I64)  # WORDS_PER_LINE apart
    steps = pointer(StepEntry)
    n_steps = scalar(I64)
    first_epoch = scalar(I64)
    n_threads = scalar(I64)
    spin_ticks = scalar(I64)
    sleep = scalar(I64)  # the addresses of C functions
    wake = scalar(I64)
    clock = scalar(I64)
    hook = scalar(I64)


sleep_arguments = inline(system.SLEEP.arguments)
wake_arguments = inline(system.WAKE.arguments)
clock_arguments = inline(system.CLOCK.arguments)
clock_ticks = inline(system.clock_ticks)


@inline
def share(total: int, index: int, n_shares: int) -> tuple[int, int]:
    """Where share `index` of `total` items starts and stops."""
    return total * index // n_shares, total * (index + 1) // n_shares


@inline
def now(board: Board) -> int:
    time = simd.stack(I64, 2)
    simd.call(board.clock, clock_arguments(simd.address(time)))
    return clock_ticks(time[0], time[1])


@inline
def open_step(board: Board, epoch: int, n_chunks: int) -> None:
    before = simd.atomic_swap(board.state, n_chunks << N_CHUNKS | epoch & EPOCH_MASK)
    if before & SLEEPER:
        simd.call(board.wake, wake_arguments(simd.address(board.state)))


@inline
def run_chunk(step: StepEntry, chunk: int, thread: int, is_first: bool) -> None:
    for index in range(step.n_setup_tasks if is_first else 0):
        task = step.tasks + index
        simd.call(task.kernel, (simd.address(task.args), 0, 1, thread))
    task = step.tasks + step.n_setup_tasks
    while chunk >= task.n_chunks:
        chunk -= task.n_chunks
        task += 1
    simd.call(task.kernel, (simd.address(task.args), chunk, task.n_chunks, thread))


def team_loop(with_hook: bool) -> Callable[..., None]:
    """`with_hook` calls the board's hook wherever a delay matters, so that tests can sleep there."""

    @inline
    def hook(board: Board) -> None:
        if with_hook:
            simd.call(board.hook, (0,))

    @inline
    def next_state(board: Board, seen: int) -> int:
        """Waits for an epoch other than `seen`: spinning at first, then asleep."""
        word, spins, deadline = board.state, 0, 0
        while True:
            state = simd.atomic_load(word)
            if state & EPOCH_MASK != seen:
                return state
            simd.pause()
            spins += 1
            if spins == SPINS_PER_CLOCK_READING:
                deadline = now(board) + board.spin_ticks
            elif spins % SPINS_PER_CLOCK_READING == 0 and now(board) > deadline:
                hook(board)
                if simd.compare_and_swap(word, state, state | SLEEPER):
                    hook(board)
                    copy = simd.stack(I64, 1)
                    copy[0] = seen
                    simd.call(
                        board.sleep, sleep_arguments(simd.address(word), seen, simd.address(copy))
                    )

    @inline
    def claim(board: Board, queue: Pointer, epoch: int, size: int, is_own: bool) -> int:
        """Takes one of a queue's `size` chunks."""
        while True:
            old = taken = simd.atomic_load(queue)
            hook(board)
            if old & EPOCH_MASK != epoch:
                # The queue is untouched in this step, unless the step is over. If it ends after
                # this test, someone has emptied the queue, and the swap below fails.
                if simd.atomic_load(board.state) & EPOCH_MASK != epoch:
                    return NO_CHUNK
                taken = epoch
            n_front, n_back = taken >> N_FROM_FRONT & COUNT_MASK, taken >> N_FROM_BACK
            if n_front + n_back >= size:
                return NO_CHUNK
            hook(board)
            if simd.compare_and_swap(
                queue, old, taken + (1 << (N_FROM_FRONT if is_own else N_FROM_BACK))
            ):
                return n_front if is_own else size - 1 - n_back

    @inline
    def report(board: Board, n_done: int, n_chunks: int) -> bool:
        """Counts finished chunks, and says whether they were the step's last.

        Each write takes the word from every waiting core. So a thread reports once a queue, and
        not at all when it can see that it is the last.
        """
        before = simd.atomic_load(board.state)
        hook(board)
        if (before >> N_DONE & COUNT_MASK) + n_done < n_chunks:
            before = simd.atomic_add(board.state, n_done << N_DONE)
            hook(board)
        return (before >> N_DONE & COUNT_MASK) + n_done == n_chunks

    @inline
    def work(board: Board, thread: int, epoch: int, n_chunks: int) -> None:
        n_workers, is_first = min(board.n_threads, n_chunks), True
        for turn in range(n_workers if thread < n_workers else 0):
            owner = (thread + turn) % n_workers
            queue = board.queues + owner * WORDS_PER_LINE
            start, stop = share(n_chunks, owner, n_workers)
            index, n_done = 0, 0
            while True:
                chunk = claim(board, queue, epoch, stop - start, turn == 0)
                if chunk == NO_CHUNK:
                    break
                hook(board)
                index = (epoch - board.first_epoch) & EPOCH_MASK
                run_chunk(board.steps + index, start + chunk, thread, is_first)
                is_first = False
                n_done += 1
            if n_done > 0 and report(board, n_done, n_chunks):
                is_last = index + 1 == board.n_steps
                open_step(board, epoch + 1, IDLE if is_last else (board.steps + index + 1).n_chunks)
                return

    @native
    def serve(board: Board, thread: int, steps: int, n_steps: int) -> None:
        """Thread 0 runs the steps at an address and returns; given none, it dismisses the rest."""
        if thread == 0:
            epoch = (simd.atomic_load(board.state) + 1) & EPOCH_MASK
            board.steps = simd.at(steps, StepEntry)
            board.n_steps, board.first_epoch = n_steps, epoch
            open_step(board, epoch, board.steps.n_chunks if n_steps else DISMISSED)
        seen = -1
        while True:
            state = next_state(board, seen)
            seen, n_chunks = state & EPOCH_MASK, state >> N_CHUNKS & COUNT_MASK
            if n_chunks == DISMISSED or (n_chunks == IDLE and thread == 0):
                return
            hook(board)
            work(board, thread, seen, n_chunks)

    return serve
