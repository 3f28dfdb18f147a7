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
from simdrt.server.order import Order
from simdrt.server.wire import ApiError, Json, event, json_response, read_object
from simdrt.server.worker import Job, Worker

# A proxy must pass each event on at once. The second header is nginx's switch.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
LAST_EVENT = "data: [DONE]\n\n"


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application, not a function that returns a response: a job outlasts its sending."""

    read_order: Callable[[Fields], Order]
    worker: Worker
    model_id: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        order = self.read_order(Fields(await read_object(Request(scope, receive))))
        with self.worker.reserving(order.n_choices):
            job = Job(await asyncio.to_thread(order.generations), order.is_streamed)
            watcher = asyncio.create_task(_fail_when_client_leaves(job, receive))
            try:
                with self.worker.running(job):
                    await Reply(order, job, self.model_id).send(scope, receive, send)
            finally:
                watcher.cancel()


async def _fail_when_client_leaves(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ClientDisconnect)


class Reply:
    def __init__(self, order: Order, job: Job, model_id: str) -> None:
        self._order, self._job = order, job
        self._heading = {
            "id": f"{order.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": order.CHUNK_OBJECT if order.is_streamed else order.OBJECT,
            "created": int(time.time()),
            "model": model_id,
        }

    async def send(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._order.is_streamed:
            stream = StreamingResponse(self._events(), 200, STREAM_HEADERS, "text/event-stream")
            await stream.stream_response(send)
            return
        async for _ in self._job.news():
            pass
        response = await asyncio.to_thread(self._whole)  # with logprobs, it can be megabytes
        await response(scope, receive, send)

    def _whole(self) -> Response:
        order, generations = self._order, self._job.generations
        choices = [order.whole_choice(index, g.pieces) for index, g in enumerate(generations)]
        return json_response(self._body(choices, order.usage(generations)))

    async def _events(self) -> AsyncIterator[str]:
        order = self._order
        yield self._chunks(order.opening_chunks())
        try:
            async for news in self._job.news():
                yield self._chunks(
                    order.chunk(index, piece)
                    for index, piece in news
                    if piece.text or piece.logprob or piece.finish_reason
                )
        except ClientDisconnect:
            return
        except (ApiError, SimdrtError) as error:  # too late for a status; clients look for this
            yield event(ApiError(500, str(error)).body())
            return
        if order.streams_usage:
            yield event(self._body([], order.usage(self._job.generations)))
        yield LAST_EVENT

    def _chunks(self, choices: Iterable[Json]) -> str:
        """An event each, sent in one write."""
        return "".join(event(self._body([choice])) for choice in choices)

    def _body(self, choices: list[Json], usage: Json | None = None) -> Json:
        has_usage = usage or self._order.streams_usage  # then it is null in all chunks but the last
        return self._heading | {"choices": choices} | ({"usage": usage} if has_usage else {})
