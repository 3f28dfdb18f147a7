"""Simulates a team: the rules of `runtime/protocol.py`, on recorded costs and any number of cores.

Each thread is a generator, which yields the seconds that its next action takes. Three things are
shared. A cache line passes from one writer to the next in turn. Data that another core wrote is
fetched before the chunk that needs it, with no overlap. And while the running chunks ask for more
than memory's bandwidth, all of them slow down alike.
"""

import heapq
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from simdrt.runtime.protocol import CALLER, MAX_EMPTY_QUEUES
from simdrt.runtime.team import SMALL_TEAM, SPIN_SECONDS


class Machine(NamedTuple):
    bandwidth: float  # of memory, in bytes a second
    line_seconds: float = 0  # to read a line that another core wrote, or write one that it read
    byte_seconds: float = 0  # for each byte of many that pass between cores
    waking_seconds: float = 0  # that it takes a thread to wake one other
    woken_seconds: float = 0  # from then until that one runs


class Chunk(NamedTuple):
    seconds: float  # on a core that has the machine to itself
    memory_bytes: float = 0
    shared: Mapping[Hashable, float] = {}  # the bytes of each thing that a core fetches once a step


class Step(NamedTuple):
    name: str
    chunks: Sequence[Chunk]
    setups: Sequence[Sequence[Chunk]] = ()  # for each thread
    python_seconds: float = 0  # before it, in which the team is idle


@dataclass
class Line:
    holders: set[int] = field(default_factory=set)
    free_at: float = 0


Actions = Iterator[float | Chunk | None]  # None waits for the next step


def share(total: int, index: int, n_shares: int) -> range:
    return range(total * index // n_shares, total * (index + 1) // n_shares)


def replay(
    steps: Sequence[Step], machine: Machine, speeds: Sequence[float]
) -> list[tuple[str, float]]:
    """How long each step lasts, and each stay in Python, with a thread at each of the speeds."""
    program = []
    for step in steps:
        if step.python_seconds or not program:
            program.append(Step("Python", [], python_seconds=step.python_seconds))
        program.append(step)
    starts = _Team([*program, Step("end", [])], machine, speeds).run()
    return [(step.name, starts[i + 1] - starts[i]) for i, step in enumerate(program)]


class _Team:
    def __init__(self, steps: list[Step], machine: Machine, speeds: Sequence[float]) -> None:
        self.steps, self.machine, self.speeds, self.size = steps, machine, speeds, len(speeds)
        self.state_line, self.queue_lines = Line(), [Line() for _ in speeds]
        self.count_line = self.state_line if self.size <= SMALL_TEAM else Line()
        self.now, self.epoch, self.starts = 0.0, 0, [0.0]
        self.queues, self.n_done = list[deque[Chunk]](), 0
        self.waiting_since: dict[int, float] = {}
        self.alarms = [(0.0, thread) for thread in range(self.size)]

    def run(self) -> list[float]:
        """When each step opens. Chunks run by a clock of their own, which memory may hold back."""
        threads = [self.serve(thread) for thread in range(self.size)]
        running, chunk_clock = list[tuple[float, int, float]](), 0.0  # end, thread, bytes a second
        while self.epoch < len(self.steps) - 1:
            slowdown = max(1, sum(demand for *_, demand in running) / self.machine.bandwidth)
            chunk_end = self.now + (running[0][0] - chunk_clock) * slowdown if running else None
            if chunk_end is None or (self.alarms and self.alarms[0][0] < chunk_end):
                time, thread = heapq.heappop(self.alarms)
            else:
                time, thread = chunk_end, heapq.heappop(running)[1]
            chunk_clock, self.now = chunk_clock + (time - self.now) / slowdown, time
            action = next(threads[thread])
            if isinstance(action, Chunk):
                seconds = action.seconds / self.speeds[thread]
                demand = action.memory_bytes and action.memory_bytes / seconds
                heapq.heappush(running, (chunk_clock + seconds, thread, demand))
            elif action is None:
                self.waiting_since[thread] = self.now
            else:
                heapq.heappush(self.alarms, (self.now + action, thread))
        return self.starts

    def serve(self, thread: int) -> Actions:
        seen = -1
        while True:
            if self.epoch == seen:
                yield None
            yield from self.read(self.state_line, thread)
            seen, step = self.epoch, self.steps[self.epoch]
            if step.chunks:
                yield from self.work(thread, seen)
            elif thread == CALLER:
                yield step.python_seconds / self.speeds[thread]
                yield from self.open_step(thread)

    def work(self, thread: int, epoch: int) -> Actions:
        step, queues, fetched, n_empty = self.steps[epoch], self.queues, set(), 0
        setup = list(step.setups[thread]) if step.setups else []
        for turn in range(len(queues) if thread < len(queues) else 0):
            owner, n_done = (thread + turn) % len(queues), 0
            while chunk := (yield from self.claim(queues[owner], owner, thread)):
                for each in *setup, chunk:
                    yield from self.run_chunk(each, fetched)
                setup, n_done = [], n_done + 1
            if n_done and (yield from self.report(thread, n_done, len(step.chunks))):
                yield from self.open_step(thread)
                return
            n_empty += n_done == 0
            if (n_empty == MAX_EMPTY_QUEUES and thread != CALLER) or self.epoch != epoch:
                return

    def claim(self, queue: deque[Chunk], owner: int, thread: int) -> Actions:
        yield from self.read(self.queue_lines[owner], thread)
        while n_left := len(queue):
            yield from self.write(self.queue_lines[owner], thread)
            if len(queue) == n_left:  # or the swap fails
                return queue.popleft() if owner == thread else queue.pop()
        return None

    def run_chunk(self, chunk: Chunk, fetched: set[Hashable]) -> Actions:
        n_bytes = sum(size for name, size in chunk.shared.items() if name not in fetched)
        fetched.update(chunk.shared)
        if foreign_bytes := n_bytes * (self.size - 1) / self.size:
            yield self.machine.line_seconds + foreign_bytes * self.machine.byte_seconds
        yield chunk

    def report(self, thread: int, n_done: int, n_chunks: int) -> Actions:
        yield from self.read(self.count_line, thread)
        if self.n_done + n_done < n_chunks:
            yield from self.write(self.count_line, thread)
        self.n_done += n_done
        return self.n_done == n_chunks

    def open_step(self, thread: int) -> Actions:
        yield from self.write(self.count_line, thread)
        yield from self.write(self.state_line, thread)
        self.epoch, self.n_done, machine = self.epoch + 1, 0, self.machine
        self.starts.append(self.now)
        chunks, waking = self.steps[self.epoch].chunks, 0.0
        n_workers = min(self.size, len(chunks))
        shares = (share(len(chunks), owner, n_workers) for owner in range(n_workers))
        self.queues = [deque(chunks[index] for index in each) for each in shares]
        for other, since in self.waiting_since.items():
            delay = 0.0
            if self.now - since > SPIN_SECONDS:  # the system wakes sleepers one by one
                delay, waking = waking + machine.woken_seconds, waking + machine.waking_seconds
            heapq.heappush(self.alarms, (self.now + delay, other))
        self.waiting_since.clear()
        self.state_line.holders = {thread}
        yield waking

    def read(self, line: Line, thread: int) -> Actions:
        if thread not in line.holders and self.size > 1:
            line.holders.add(thread)
            yield max(0, line.free_at - self.now) + self.machine.line_seconds

    def write(self, line: Line, thread: int) -> Actions:
        if line.holders != {thread} and self.size > 1:
            line.holders = {thread}
            line.free_at = max(line.free_at, self.now) + self.machine.line_seconds
            yield line.free_at - self.now
