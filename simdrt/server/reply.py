"""A request from start to end: read it, queue it, and send the answer, whole or as it comes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from simdrt.errors import SimdrtError
from simdrt.server.fields import Fields
from simdrt.server.monitoring import USAGE
from simdrt.server.request import ApiRequest
from simdrt.server.wire import ApiError, json_response, read_object
from simdrt.server.worker import MAX_SEQUENCES, Job, Worker

# A proxy must pass each event on at once. The second header is nginx's switch.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# A schema may take seconds to refuse, so no request waits for another's thread.
_preparers = ThreadPoolExecutor(MAX_SEQUENCES, "simdrt-request")


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application, not a function that returns a response: a job outlasts its sending."""

    read_request: Callable[[Fields], ApiRequest]
    worker: Worker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self.read_request(Fields(await read_object(Request(scope, receive))))
        with self.worker.reserving(request.n_choices):
            await asyncio.wrap_future(_preparers.submit(request.prepare))
            job = Job(request.generations, request.is_streamed)
            watcher = asyncio.create_task(_fail_when_client_leaves(job, receive))
            try:
                with self.worker.running(job):
                    await _answer(request, job, scope, receive, send)
            finally:
                watcher.cancel()
                scope[USAGE] = request.usage()


async def _fail_when_client_leaves(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ClientDisconnect)


async def _answer(
    request: ApiRequest, job: Job, scope: Scope, receive: Receive, send: Send
) -> None:
    if request.is_streamed:
        stream = StreamingResponse(_events(request, job), 200, STREAM_HEADERS, "text/event-stream")
        await stream.stream_response(send)
        return
    async for _ in job.updates():
        pass
    # With logprobs, it can be megabytes.
    response = await asyncio.to_thread(lambda: json_response(request.whole()))
    await response(scope, receive, send)


async def _events(request: ApiRequest, job: Job) -> AsyncIterator[str]:
    """The events of one pass are sent in one write."""
    yield request.opening_events()
    try:
        async for updates in job.updates():
            yield "".join(request.events(index, piece) for index, piece in updates)
    except ClientDisconnect:
        return
    except (ApiError, SimdrtError) as error:
        yield request.error_event(ApiError(500, str(error)))
        return
    yield request.closing_events()
