"""Which models are in memory. Each comes when it is asked for, and leaves when it is idle for long
or its memory is needed.

Models come and go one at a time, in the order that they were asked for. One that must make room
finishes the requests that it has, and later ones wait for its return. So none starves.
"""

import asyncio
import contextlib
import gc
import logging
import math
import time
import weakref
from collections.abc import AsyncIterator, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

import psutil

from simdrt.background import finish_deferred
from simdrt.checkpoints.sources import open_model
from simdrt.engine import kv_cache
from simdrt.engine.quantized_copy import draft_copy_bytes
from simdrt.errors import NotEnoughMemory, SimdrtError
from simdrt.generation.generator import Generator
from simdrt.generation.prefix_cache import MEMORY_SHARE
from simdrt.model.loading import ModelSpec
from simdrt.model.vision import KEPT_BYTES, tower_of
from simdrt.runtime.team import Team
from simdrt.server.models import GENERATE, Served
from simdrt.server.request import Service
from simdrt.server.wire import ApiError
from simdrt.server.worker import Detached, Worker, in_thread
from simdrt.system import memory

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 300  # Ollama's

# What a model takes besides its weights: buffers and plans, and for each token of its vocabulary
# the tokenizer's tables and a form's trie.
BASE_BYTES, BYTES_PER_TOKEN = 20 * 10**6, 1200
USUAL_POSITIONS = 2048  # whose KV cache counts as the model's; more comes from what is spare
REQUEST_BYTES = 60 * 10**6  # of a budget, for requests and the libraries that they import

AVAILABLE_SHARE = 0.8  # of the machine's available memory, that a model may take beside others
LOW_BYTES = 300 * 10**6  # available, under which idle models leave
WATCH_SECONDS = 1
FREEING_SECONDS = 0, 0.05, 0.2, 0.5, 1, 2, 4  # between looks; a request may still hold the weights


class Footprint(NamedTuple):
    n_bytes: int
    kv_bytes: int  # among those

    @classmethod
    def of(cls, served: Served, spec: ModelSpec) -> "Footprint":
        config = spec.checkpoint.config
        n_bytes = spec.weight_bytes + BASE_BYTES + BYTES_PER_TOKEN * config.vocab_size
        if spec.is_encoder:
            return cls(n_bytes, 0)
        if served.flags.get("speculate") != "off":
            if draft := served.flags.get("draft"):
                n_bytes += sum(file.stat().st_size for file in open_model(draft, False).files)
            else:
                n_bytes += draft_copy_bytes(spec.checkpoint, spec.formats)
        if served.sees_pictures:
            with contextlib.suppress(SimdrtError, ValueError):  # a picture will be told why
                n_bytes += tower_of(spec)[1].weight_bytes + KEPT_BYTES
        kv_bytes = spec.layout.most_bytes(min(USUAL_POSITIONS, config.context_length))
        return cls(n_bytes + kv_bytes + kv_cache.BLOCK_BYTES, kv_bytes)  # a block is part empty


class Stay:
    """A model's time in memory, from when it is first asked for."""

    arrival: asyncio.Task[ApiError | None]

    def __init__(self, served: Served, keep_alive: float) -> None:
        self.served, self.keep_alive = served, keep_alive
        self.footprint, self.service = Footprint(0, 0), Service[Any](None, served.id, served.flags)
        self.n_users, self.last_used, self.is_leaving = 0, time.monotonic(), False

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.n_users else time.monotonic() - self.last_used)


class Residency:
    """For the event loop alone."""

    def __init__(self, worker: Worker, keep_alive: float, max_bytes: float = math.inf) -> None:
        """`max_bytes` is for the whole process."""
        self._worker, self._keep_alive, self._max_bytes = worker, keep_alive, max_bytes
        self._process, self._next_watch = psutil.Process(), 0.0
        self._budget = max_bytes - self._process.memory_info().rss - REQUEST_BYTES
        self._stays: dict[Served, Stay] = {}  # each one's latest
        self._resident: list[Stay] = []  # the oldest first
        self._turn, self._has_fewer_users = asyncio.Lock(), asyncio.Event()
        self._teams: dict[int, Team] = {}  # by size
        self._tasks = set[asyncio.Task[Any]]()  # the loop would not keep them alive

    @property
    def loaded(self) -> dict[Served, Stay]:
        return {stay.served: stay for stay in self._resident if not stay.is_leaving}

    @property
    def waits_for_users(self) -> bool:
        return any(stay.is_leaving and stay.n_users for stay in self._resident)

    @contextlib.asynccontextmanager
    async def holding(
        self, served: Served, keep_alive: float | None = None
    ) -> AsyncIterator[Service[Any]]:
        """Meanwhile it is in memory."""
        if not (stay := self._stays.get(served)) or stay.is_leaving:
            stay = self._stays[served] = Stay(served, self._keep_alive)
            stay.arrival = self._start(self._bring_in(stay))
        stay.n_users += 1
        stay.keep_alive = stay.keep_alive if keep_alive is None else keep_alive
        try:
            if error := await asyncio.shield(stay.arrival):
                raise replace(error)
            yield stay.service
        finally:
            stay.n_users, stay.last_used = stay.n_users - 1, time.monotonic()
            self._has_fewer_users.set()
            if stay.keep_alive == 0:
                self.tidy()

    def dismiss(self, served: Served) -> None:
        """Once it has finished its requests."""
        if stay := self._stays.get(served):
            stay.keep_alive = 0
            self.tidy()

    def tidy(self) -> None:
        """Call it often."""
        idle = sorted((s for s in self.loaded.values() if not s.n_users), key=_last_use)
        leavers = [stay for stay in idle if stay.seconds_left <= 0]
        if not leavers and idle and len(self._resident) > 1 and self._is_short():
            leavers = idle[:1]
        for stay in leavers:
            stay.is_leaving = True
            self._start(self._see_off(stay))

    def _require_room(self, served: Served, footprint: Footprint) -> None:
        if footprint.n_bytes > self._budget:
            n_bytes = footprint.n_bytes + self._max_bytes - self._budget
            raise NotEnoughMemory(
                f"not enough memory: {served.id} needs --memory {n_bytes / 1e9 + 0.005:.2f}, "
                "or less with -q q4_0 or a smaller -c"
            )

    def _is_short(self) -> bool:
        """A long sequence may take more than its model's share, and other programs grow too."""
        if self._turn.locked() or (now := time.monotonic()) < self._next_watch:
            return False
        self._next_watch = now + WATCH_SECONDS
        is_over = self._process.memory_info().rss > self._max_bytes
        return is_over or memory.available_memory() < LOW_BYTES

    def _start(self, work: Coroutine[None, None, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _bring_in(self, stay: Stay) -> ApiError | None:
        served = stay.served
        try:
            with served.failing_quietly():
                # What is plainly wrong waits for no turn, and no other model leaves for it.
                spec = await in_thread(served.resolve, Detached())
                stay.footprint = await in_thread(lambda: Footprint.of(served, spec))
                self._require_room(served, stay.footprint)
                async with self._turn:
                    try:
                        await self._load(stay, spec)
                    finally:
                        await self._share_memory()
        except ApiError as error:
            stay.is_leaving = True  # so the next request tries again
            return replace(error)  # without its traceback, which holds what was loaded
        return None

    async def _load(self, stay: Stay, spec: ModelSpec) -> None:
        served = stay.served
        await self._make_room(stay, spec.weight_bytes)
        await self._share_memory(n_coming=stay.footprint.n_bytes)
        start = time.monotonic()
        model = await in_thread(lambda: served.load(spec), Detached())
        engine = model.engine  # its own teams have started no threads, or end with this
        engine.team, engine.rows_team = (
            self._teams.setdefault(team.n_threads, team) for team in (engine.team, engine.rows_team)
        )
        stay.service, stay.last_used = stay.service._replace(model=model), time.monotonic()
        self._resident.append(stay)
        logger.info("loaded %s in %.1f s", served.id, stay.last_used - start)

    async def _make_room(self, newcomer: Stay, weight_bytes: int) -> None:
        """Busy ones take no more requests, until enough have none, whichever those are."""
        asked = set[Stay]()
        while True:
            leavers = self._in_the_way(newcomer, weight_bytes)
            if not any(stay.n_users for stay in leavers):
                break
            for stay in leavers:
                asked |= set() if stay.is_leaving else {stay}
                stay.is_leaving = True
            self._has_fewer_users.clear()
            await self._has_fewer_users.wait()
        for stay in asked:  # it may stay after all, unless a request waits for its return
            stay.is_leaving = self._stays[stay.served] is not stay
        await self._unload(leavers)

    def _in_the_way(self, newcomer: Stay, weight_bytes: int) -> list[Stay]:
        """Idle ones before busy ones, and of those the ones that have had the longest turn."""
        held, available = _n_bytes(self._resident), memory.available_memory()
        n_short = newcomer.footprint.n_bytes - min(self._budget - held, AVAILABLE_SHARE * available)
        if weight_bytes > available + held:  # its load will refuse, with the figures
            n_short = 0
        idle = sorted((stay for stay in self._resident if not stay.n_users), key=_last_use)
        leavers = [*idle, *(stay for stay in self._resident if stay.n_users)]
        for stay in reversed(leavers.copy()):  # it stays if the others make enough room
            is_replaced = stay.served is newcomer.served
            if not is_replaced and _n_bytes(leavers) - stay.footprint.n_bytes >= n_short:
                leavers.remove(stay)
        return leavers

    async def _see_off(self, stay: Stay) -> None:
        async with self._turn:
            await self._unload([stay] if stay in self._resident else [])

    async def _unload(self, leavers: list[Stay]) -> None:
        """They have no users."""
        for stay in leavers:
            stay.is_leaving = True
        for stay in leavers:
            self._resident.remove(stay)
            await self._share_memory()
            await in_thread(finish_deferred)  # or freeing the weights would write their cache here
            while stay.served.task == GENERATE and stay.service.model.is_making_a_draft:
                await asyncio.sleep(FREEING_SECONDS[1])
            weights = weakref.ref(stay.service.model.engine.weights.memory)
            stay.service = stay.service._replace(model=None)
            for seconds in FREEING_SECONDS:
                await asyncio.sleep(seconds)
                await in_thread(gc.collect)
                if weights() is None:
                    break
            memory.release_freed()
            logger.info("unloaded %s", stay.served.id)

    async def _share_memory(self, n_coming: int = 0) -> None:
        """What the models leave spare goes to their KV caches, in equal parts."""
        writers = [stay for stay in self._resident if isinstance(stay.service.model, Generator)]
        room = self._budget - _n_bytes(self._resident), MEMORY_SHARE * memory.available_memory()
        share = max(0, min(room) - n_coming) / max(1, len(writers))
        budgets = {stay.service.model: int(stay.footprint.kv_bytes + share) for stay in writers}
        await self._worker.serve(budgets)


def _last_use(stay: Stay) -> float:
    return stay.last_used


def _n_bytes(stays: list[Stay]) -> int:
    return sum(stay.footprint.n_bytes for stay in stays)
