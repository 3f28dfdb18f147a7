"""A request from start to end: read it, queue it, and send the answer, whole or as it comes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from simdrt.server.fields import Fields
from simdrt.server.monitoring import USAGE
from simdrt.server.request import ApiRequest
from simdrt.server.wire import ApiError, api_error, json_response, read_object
from simdrt.server.worker import Job, Worker, guarded, in_thread, threads_to_tokenize

# A proxy must pass each event on at once. The second header is nginx's switch.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# A stream that waits this long for its reader leaves its rows of the passes to others.
SET_ASIDE_SECONDS = 1


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application, not a function that returns a response: a job outlasts its sending."""

    read_request: Callable[[Fields], ApiRequest]
    worker: Worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self.read_request(Fields(await read_object(Request(scope, receive))))
        with self.worker.reserving(request.n_choices):
            await in_thread(request.prepare, threads_to_tokenize(scope))
            job = Job(request.generations, request.is_streamed)
            watcher = asyncio.create_task(_fail_when_client_leaves(job, receive))
            try:
                with self.worker.running(job):
                    if request.is_streamed:
                        await self._stream(request, job, send)
                    else:
                        await (await _whole(request, job))(scope, receive, send)
            finally:
                watcher.cancel()
                scope[USAGE] = request.usage()

    async def _stream(self, request: ApiRequest, job: Job, send: Send) -> None:
        async def send_at_readers_pace(message: Message) -> None:
            timer = loop.call_later(SET_ASIDE_SECONDS, self.worker.set_aside, job)
            try:
                await send(message)
            finally:
                timer.cancel()
            if job.is_set_aside:
                self.worker.take_up(job)

        loop = asyncio.get_running_loop()
        stream = StreamingResponse(_events(request, job), 200, STREAM_HEADERS, "text/event-stream")
        await stream.stream_response(send_at_readers_pace)


async def _fail_when_client_leaves(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ClientDisconnect)


async def _whole(request: ApiRequest, job: Job) -> Response:
    async for _ in job.updates():
        pass

    def respond() -> Response:
        return json_response(request.whole())

    is_small = job.generations[0].options.logprobs is None  # or else it can be megabytes
    return guarded(respond) if is_small else await in_thread(respond)


async def _events(request: ApiRequest, job: Job) -> AsyncIterator[str]:
    """The events that are ready are sent in one write."""
    yield request.opening_events()
    try:
        async for updates in job.updates():
            yield "".join(request.events(index, piece) for index, piece in updates)
    except ClientDisconnect:
        return
    except (ApiError, MemoryError) as error:
        yield request.error_event(api_error(error))
        return
    yield request.closing_events()
