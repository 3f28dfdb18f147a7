"""The one thread that runs the models, and how requests on the event loop hand it work."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from time import perf_counter
from typing import Any, TypeVar

from starlette.types import Scope

from simdrt.background import fulfil, in_background
from simdrt.errors import NotEnoughMemory
from simdrt.generation.generation import Generation
from simdrt.generation.generator import Generator
from simdrt.generation.output import Piece
from simdrt.server.wire import BODY_BYTES, ApiError, api_error

logger = logging.getLogger(__name__)

# Running or waiting. The last waits for 15 full batches; a longer queue only hides an overload.
MAX_SEQUENCES = 256

# A grammar whose mask takes longer goes on in another thread. A schema's takes under a tenth of it.
SLOW_MASK_SECONDS = 0.005

# A stream is written to at most this often, but for its end. A write for each of a small model's
# tokens costs more than the token does, and takes the GIL from the worker.
WRITE_SECONDS = 0.02

Result = TypeVar("Result")
Updates = AsyncIterator[list[tuple[int, Piece]]]  # new pieces, each with its generation's index

# A schema may take seconds to refuse, and a text to encode, so no small request waits for a thread.
_threads = ThreadPoolExecutor(MAX_SEQUENCES, "simdrt-request")

# Tokenising takes 300 bytes a character, and the library aborts if they are not there. So large
# requests take turns.
LARGE_BODY_BYTES = 2**17
thread_for_large = ThreadPoolExecutor(1, "simdrt-large-request")


class Detached(Executor):
    def submit(self, work: Callable[..., Result], /, *args: Any, **_: Any) -> Future[Result]:
        return in_background(functools.partial(work, *args))


def threads_to_tokenize(scope: Scope) -> Executor:
    return thread_for_large if scope[BODY_BYTES] > LARGE_BODY_BYTES else _threads


async def in_thread(work: Callable[[], Result], threads: Executor = _threads) -> Result:
    """For what would hold up the event loop, or the worker."""
    try:
        future = threads.submit(guarded, work)
    except RuntimeError:
        raise NotEnoughMemory("not enough memory to start a thread") from None
    return await asyncio.wrap_future(future)


def guarded(work: Callable[[], Result]) -> Result:
    """A Rust library's panic is no `Exception`, so it would pass every handler."""
    try:
        return work()
    except Exception:
        raise
    except BaseException as error:
        raise RuntimeError("a library panicked") from error


class Job:
    """One request's generations. The worker adds pieces to them, and the request reads those."""

    def __init__(self, model: Generator, generations: Sequence[Generation], streams: bool) -> None:
        self.model, self.generations, self.is_streamed = model, generations, streams
        self.is_set_aside = False
        self._loop, self._has_updates = asyncio.get_running_loop(), asyncio.Event()
        self._make_error: Callable[[], Exception] | None = None
        self._will_wake, self._next_write = False, 0.0

    def wake(self, is_urgent: bool = True) -> None:
        """From any thread."""
        if is_urgent or not self._will_wake:
            self._will_wake, when = True, 0 if is_urgent else self._next_write
            with contextlib.suppress(RuntimeError):  # after Ctrl-C the loop may have closed
                self._loop.call_soon_threadsafe(self._loop.call_at, when, self._has_updates.set)

    def fail(self, make_error: Callable[[], Exception]) -> None:
        """From any thread. `updates` will make the error and raise it.

        An error kept here would hold this job through its traceback, until a full collection.
        """
        self._make_error = make_error
        self.wake()

    async def updates(self) -> Updates:
        """Until all the generations have ended."""
        n_read = dict.fromkeys(range(len(self.generations)), 0)  # of the unfinished ones
        while n_read:
            await self._has_updates.wait()
            self._has_updates.clear()
            self._will_wake = False  # before reading, so that no piece is missed
            fresh = [(i, p) for i, n in n_read.items() for p in self.generations[i].pieces[n:]]
            for index, piece in fresh:
                n_read[index] += 1
                if piece.finish_reason:
                    del n_read[index]
            if fresh:
                self._next_write = self._loop.time() + WRITE_SECONDS
                yield fresh
            if self._make_error:
                raise self._make_error()
            for generation in self.generations:
                if generation.error:
                    raise api_error(generation.error)


class Lane:
    """One model's sequences."""

    def __init__(self, model: Generator) -> None:
        self.scheduler, self.jobs = model.scheduler(), dict[Generation, Job]()
        self.seconds = 0.0  # of its passes, against the other lanes'


class Worker:
    """Owns the schedulers, which are not thread-safe, and sleeps while there is no work.

    Models that have work get equal time, so a large one does not set a small one's pace.
    """

    def __init__(self) -> None:
        self.n_reserved = 0  # the event loop's
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lanes: dict[Generator, Lane] = {}  # these two are the thread's
        self._budgets: Mapping[Generator, int] = {}
        self._thread = threading.Thread(target=self._run, name="simdrt-server", daemon=True)

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    @property
    def is_crowded(self) -> bool:
        return self.n_reserved > MAX_SEQUENCES // 2

    @contextlib.contextmanager
    def reserving(self, n_sequences: int) -> Iterator[None]:
        """Places in the queue, or a 429."""
        if self.n_reserved + n_sequences > MAX_SEQUENCES:
            message = f"the queue of {MAX_SEQUENCES} sequences is full; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self.n_reserved += n_sequences
        try:
            yield
        finally:
            self.n_reserved -= n_sequences

    async def serve(self, budgets: Mapping[Generator, int]) -> None:
        """From now on these models, each with so many bytes for its KV caches."""
        await self.call(lambda: self._set_lanes(budgets))

    def set_aside(self, job: Job) -> None:
        """Its sequences leave the scheduler. They keep their tokens, so they can go on later."""
        job.is_set_aside = True
        self._inbox.put(functools.partial(self._on_lane, job.model, self._drop, job))

    def take_up(self, job: Job) -> None:
        job.is_set_aside = False
        self._inbox.put(functools.partial(self._on_lane, job.model, self._add, job))

    def free_kept_caches(self) -> None:
        self._inbox.put(self._free_kept_caches)

    async def call(self, work: Callable[[], Result]) -> Result:
        """Has it done between two passes."""
        future: Future[Result] = Future()
        self._inbox.put(functools.partial(self._call, work, future))
        return await asyncio.wrap_future(future)

    def _call(self, work: Callable[[], Result], future: Future[Result]) -> None:
        fulfil(future, functools.partial(guarded, work))
        self._take_a_turn()  # or calls that keep coming would stop every chat

    def _run(self) -> None:
        while True:
            if self._inbox.empty() and self._take_a_turn():
                continue
            if (action := self._inbox.get()) is None:
                return
            action()
            del action  # or an idle server would hold on to its last job

    def _take_a_turn(self) -> bool:
        """A pass for the model that has had the least time, if any has work."""
        if busy := self._busy():
            self._on_lane(min(busy, key=busy.__getitem__), self._step)
        return bool(busy)

    def _busy(self) -> dict[Generator, float]:
        return {model: lane.seconds for model, lane in self._lanes.items() if len(lane.scheduler)}

    def _on_lane(self, model: Generator, action: Callable[..., None], *args: Job) -> None:
        """A scheduler that raised may be in any state, so it is not used again."""
        lane = self._lanes[model]
        try:
            guarded(lambda: action(lane, *args))
        except Exception as error:
            logger.exception("a forward pass failed, and so do that model's requests in progress")
            for job in {*lane.jobs.values(), *args}:
                job.fail(functools.partial(replace, api_error(error)))
            del self._lanes[model]
            self._set_lanes(self._budgets)

    def _set_lanes(self, budgets: Mapping[Generator, int]) -> None:
        self._lanes = {model: self._lanes.get(model) or Lane(model) for model in budgets}
        self._budgets = budgets
        for model, n_bytes in budgets.items():
            self._lanes[model].scheduler.limit_memory(n_bytes)

    def _free_kept_caches(self) -> None:
        for lane in self._lanes.values():
            lane.scheduler.free_kept_caches()

    def _add(self, lane: Lane, job: Job) -> None:
        if not len(lane.scheduler):  # it has earned nothing by being idle
            lane.seconds = min(self._busy().values(), default=0.0)
        lane.jobs |= dict.fromkeys(job.generations, job)
        for generation in job.generations:
            if generation.matcher:
                generation.matcher.slow_seconds = SLOW_MASK_SECONDS
            lane.scheduler.add(generation)

    def _drop(self, lane: Lane, job: Job) -> None:
        for generation in job.generations:
            if lane.jobs.pop(generation, None):
                lane.scheduler.cancel(generation)

    def _step(self, lane: Lane) -> None:
        start = perf_counter()
        # A request that is not streamed sleeps on, which leaves the GIL to this thread.
        for generation in lane.scheduler.step():
            if (job := lane.jobs[generation]).is_streamed or generation.is_done:
                job.wake(is_urgent=generation.is_done)
        lane.seconds += perf_counter() - start
