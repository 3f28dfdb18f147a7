"""Work that is begun before it is needed, or put off until nobody waits for it."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import TypeVar

from simdrt.errors import SimdrtError

Result = TypeVar("Result")

OPTIONAL = "simdrt-optional"
DEFERRED_SECONDS = 20  # most commands have ended by then, and a server may never end well

# A thread or a pool that cannot start, as when Python is ending, raises RuntimeError.
_FAILURES = SimdrtError, OSError, RuntimeError, ValueError

_FOREVER = threading.Event()  # an owner that is never freed
_deferred: dict[weakref.finalize, object] = {}  # with their subjects


def ahead_of_need(work: Callable[[], object], *, is_optional: bool = False) -> threading.Thread:
    """Starts it in a thread. It may fail in silence: whoever needs it will do it, and report.

    The process waits for it before it ends, unless it is optional.
    """

    def run() -> None:
        with contextlib.suppress(*_FAILURES):
            work()

    name = OPTIONAL if is_optional else "simdrt-ahead"
    (thread := threading.Thread(target=run, name=name, daemon=is_optional)).start()
    return thread


def in_background(
    work: Callable[[], Result], turn: AbstractContextManager[object] | None = None
) -> Future[Result]:
    """For work so long that Ctrl-C must not wait for it. Until its `turn`, it can be cancelled."""
    future: Future[Result] = Future()

    def run() -> None:
        with turn or contextlib.nullcontext():
            fulfil(future, work)

    threading.Thread(target=run, name="simdrt-long", daemon=True).start()
    return future


def fulfil(future: Future[Result], work: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def is_optional() -> bool:
    """Whether this thread's work is. Then it must take one core, and never hold up an exit."""
    return threading.current_thread().name == OPTIONAL


def defer(work: Callable[[], object], subject: object = None, owner: object = _FOREVER) -> None:
    """For work that only a later run needs, and that must not slow this one's first answer.

    It is done once, at the first of these: the process ends, `finish_deferred` is called, the
    `owner` is freed, or DEFERRED_SECONDS pass. It may fail in silence.
    """

    def run() -> None:
        _deferred.pop(job, None)
        timer.cancel()
        with contextlib.suppress(*_FAILURES):
            work()

    _deferred[job := weakref.finalize(owner, run)] = subject
    timer = threading.Timer(DEFERRED_SECONDS, ahead_of_need, [job])
    timer.daemon = True
    with contextlib.suppress(RuntimeError):
        timer.start()


def finish_deferred(subject: object = None) -> None:
    """All of it, or only that on one subject."""
    for job, its_subject in _deferred.copy().items():
        if subject in (None, its_subject):
            job()


def drop_deferred() -> None:
    for job in _deferred.copy():
        _deferred.pop(job, None)
        job.detach()
