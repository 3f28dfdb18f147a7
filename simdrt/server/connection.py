"""One client's connection, and how long the client may keep it waiting."""

import asyncio
import math
import sys
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

# For a request's headers, from the connection's start or from its last answer. Longer than clients
# and proxies keep an idle connection, or their next request races our close.
KEEP_ALIVE_SECONDS = 75

# For the socket to take a slice of an answer. TCP shows a reader's progress only in steps of about
# 100 KB, which are minutes of speech. So the short limit holds only while somebody is kept waiting.
STALL_SECONDS, URGENT_STALL_SECONDS = 300, 20
SLICE_BYTES = 2**14

MAX_CONNECTIONS = 500 if sys.platform == "win32" else math.inf  # its `select` takes 512 sockets


class Connection(H11Protocol):
    """Uvicorn alone would wait for ever, both for headers and for a reader."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that even an answer's last byte is timed
        self._idle = self.loop.call_later(KEEP_ALIVE_SECONDS, self._close_if_idle)
        self._stalled_since = math.inf
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle.cancel()

    def on_response_complete(self) -> None:
        self._idle.cancel()
        self._idle = self.loop.call_later(KEEP_ALIVE_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stalled_since = self.loop.time()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stalled_since = math.inf

    def drop_if_stalled(self, is_urgent: bool) -> None:
        limit = URGENT_STALL_SECONDS if is_urgent else STALL_SECONDS
        if self.loop.time() - self._stalled_since > limit:
            self.transport.abort()  # `close` would wait until all is sent

    def _close_if_idle(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.close()


@dataclass(frozen=True)
class InSlices:
    """Sends a large body bit by bit, so that a slow reader is seen to be alive."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_slices(message: Message) -> None:
            body, start = message.get("body", b""), 0
            while len(body) - start > SLICE_BYTES:
                part = body[start : start + SLICE_BYTES]
                await send({**message, "body": part, "more_body": True})
                await asyncio.sleep(0)  # the loop may have found that the client has gone
                start += SLICE_BYTES
            await send({**message, "body": body[start:]} if start else message)

        await self.app(scope, receive, send_in_slices)
