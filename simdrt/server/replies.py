"""From a request for new tokens to its reply, whole or streamed at the reader's pace."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simdrt.generation.generator import Generator
from simdrt.server.request import USAGE, ApiRequest, Service
from simdrt.server.wire import ApiError, Fields, api_error, json_response
from simdrt.server.worker import Job, Worker, guarded, in_thread, threads_to_tokenize

# A proxy must pass each event on at once. The second header is nginx's switch.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# A stream that waits this long for its reader leaves its rows of the passes to others.
SET_ASIDE_SECONDS = 1


async def generate(
    kind: type[ApiRequest],
    service: Service[Generator],
    worker: Worker,
    fields: Fields,
    http: Request,
) -> ASGIApp:
    """It gives an application, and not a response: a job outlasts its sending."""
    return partial(_queue_and_send, kind(fields, service), service.model, worker)


async def _queue_and_send(
    request: ApiRequest,
    model: Generator,
    worker: Worker,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    with worker.reserving(request.n_choices - 1):  # it has come with one place
        await in_thread(request.prepare, threads_to_tokenize(scope))
        job = Job(model, request.generations, request.is_streamed)
        watcher = asyncio.create_task(_fail_when_client_leaves(job, receive))
        worker.take_up(job)
        try:
            if request.is_streamed:
                await _stream(request, worker, job, send)
            else:
                await (await _whole(request, job))(scope, receive, send)
        finally:
            worker.set_aside(job)  # however it ended, what is left of it is dropped
            watcher.cancel()
            scope[USAGE] = request.usage()


async def _stream(request: ApiRequest, worker: Worker, job: Job, send: Send) -> None:
    async def send_at_readers_pace(message: Message) -> None:
        timer = asyncio.get_running_loop().call_later(SET_ASIDE_SECONDS, worker.set_aside, job)
        try:
            await send(message)
        finally:
            timer.cancel()
        if job.is_set_aside:
            worker.take_up(job)

    headers = STREAM_HEADERS | request.headers
    stream = StreamingResponse(_events(request, job), 200, headers, request.MEDIA_TYPE)
    await stream.stream_response(send_at_readers_pace)


async def _fail_when_client_leaves(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ClientDisconnect)


async def _whole(request: ApiRequest, job: Job) -> Response:
    async for _ in job.updates():
        pass

    def respond() -> Response:
        return json_response(request.whole(), headers=request.headers)

    is_small = job.generations[0].options.logprobs is None  # or else it can be megabytes
    return guarded(respond) if is_small else await in_thread(respond)


async def _events(request: ApiRequest, job: Job) -> AsyncIterator[str]:
    try:
        async for events in request.stream(job.updates()):
            yield events
    except (ApiError, MemoryError) as error:
        yield request.error_event(api_error(error))
    except ClientDisconnect:
        pass
