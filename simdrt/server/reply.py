"""A request from start to end: read it, queue it, and send the answer, whole or as it comes."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from simdrt.errors import SimdrtError
from simdrt.server.fields import Fields
from simdrt.server.request import ApiRequest
from simdrt.server.wire import ApiError, Json, event, json_response, read_object
from simdrt.server.worker import Job, Worker

# A proxy must pass each event on at once. The second header is nginx's switch.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
LAST_EVENT = "data: [DONE]\n\n"


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application, not a function that returns a response: a job outlasts its sending."""

    read_request: Callable[[Fields], ApiRequest]
    worker: Worker
    model_id: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self.read_request(Fields(await read_object(Request(scope, receive))))
        with self.worker.reserving(request.n_choices):
            job = Job(await asyncio.to_thread(request.generations), request.is_streamed)
            watcher = asyncio.create_task(_fail_when_client_leaves(job, receive))
            try:
                with self.worker.running(job):
                    await Reply(request, job, self.model_id).send(scope, receive, send)
            finally:
                watcher.cancel()


async def _fail_when_client_leaves(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ClientDisconnect)


class Reply:
    def __init__(self, request: ApiRequest, job: Job, model_id: str) -> None:
        self._request, self._job = request, job
        self._heading = {
            "id": f"{request.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": request.CHUNK_OBJECT if request.is_streamed else request.OBJECT,
            "created": int(time.time()),
            "model": model_id,
        }

    async def send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._request.is_streamed:
            stream = StreamingResponse(self._events(), 200, STREAM_HEADERS, "text/event-stream")
            await stream.stream_response(send)
            return
        async for _ in self._job.updates():
            pass
        response = await asyncio.to_thread(self._whole)  # with logprobs, it can be megabytes
        await response(scope, receive, send)

    def _whole(self) -> Response:
        request, generations = self._request, self._job.generations
        choices = [request.whole_choice(index, g.pieces) for index, g in enumerate(generations)]
        return json_response(self._body(choices, request.usage(generations)))

    async def _events(self) -> AsyncIterator[str]:
        request = self._request
        yield self._chunks(request.opening_chunks())
        try:
            async for updates in self._job.updates():
                yield self._chunks(
                    request.chunk(index, piece)
                    for index, piece in updates
                    if piece.text or piece.logprob or piece.finish_reason
                )
        except ClientDisconnect:
            return
        except (ApiError, SimdrtError) as error:  # too late for a status; clients look for this
            yield event(ApiError(500, str(error)).body())
            return
        if request.streams_usage:
            yield event(self._body([], request.usage(self._job.generations)))
        yield LAST_EVENT

    def _chunks(self, choices: Iterable[Json]) -> str:
        """An event each, sent in one write."""
        return "".join(event(self._body([choice])) for choice in choices)

    def _body(self, choices: list[Json], usage: Json | None = None) -> Json:
        has_usage = usage or self._request.streams_usage  # null in all chunks but the last
        return self._heading | {"choices": choices} | ({"usage": usage} if has_usage else {})
