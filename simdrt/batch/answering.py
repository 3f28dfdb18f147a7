"""Turns lines into records, in order, while keeping the model's batch full."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from simdrt.batch import records, request
from simdrt.batch.input_file import Line
from simdrt.batch.job import Job
from simdrt.batch.records import Record
from simdrt.errors import NotEnoughMemory, SimdrtError
from simdrt.generation.generation import Generation
from simdrt.generation.model import Model
from simdrt.generation.scheduler import MAX_RUNNING

# Records that are ready wait behind a slow line. With this many, the batch stays full beside a
# line 64 times as long as the others; and a kill costs no more work than this.
MAX_LINES_AHEAD = 64 * MAX_RUNNING


@dataclass
class _Slot:
    """A line's place in the output. Once it is filled, the line and its generation are freed."""

    record: Record | None = None


def answer(model: Model, draft: Model | None, job: Job, lines: Iterable[Line]) -> Iterator[Record]:
    defaults, unread = replace(job.options, draft=draft), iter(lines)
    scheduler, slots = model._scheduler(), deque[_Slot]()
    running: dict[Generation, tuple[_Slot, Line, request.Id | None]] = {}

    def start(line: Line) -> _Slot:
        slot, id = _Slot(), None
        try:
            asked = request.parse(line)
            id = request.id_of(asked)
            options = request.options_of(asked, defaults, job.seed_for(line))
            generation = model._generation(request.prompt_of(asked, model), options)
        except (ValueError, TypeError, OverflowError, SimdrtError) as error:
            return _Slot(records.failure(job, line, id, error))
        scheduler.add(generation)
        running[generation] = slot, line, id
        return slot

    def finish(generation: Generation) -> None:
        slot, line, id = running.pop(generation)
        if isinstance(generation.error, NotEnoughMemory):
            raise generation.error  # a record is for good, so the job stops and can be resumed
        if generation.error:
            slot.record = records.failure(job, line, id, generation.error)
        else:
            slot.record = records.success(job, line, id, generation.completion())

    while True:
        has_room = len(running) < MAX_RUNNING and len(slots) < MAX_LINES_AHEAD
        if slots and (record := slots[0].record):
            slots.popleft()
            yield record
        elif has_room and (line := next(unread, None)):
            slots.append(start(line))
        elif running:
            for generation in scheduler.step():
                if generation.is_done:
                    finish(generation)
        else:
            return
