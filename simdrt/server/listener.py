"""The socket, how long a client may keep its connection waiting, and what the signals do."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import signal
import socket
import sys
from dataclasses import dataclass
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from simdrt.errors import SimdrtError
from simdrt.server.app import App
from simdrt.server.wire import ApiError

logger = logging.getLogger(__name__)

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


BACKLOG = 2048  # connections that may wait while the models download; Uvicorn's own figure
POLL_SECONDS = 0.1
MAX_UNSENT_BYTES = 4 * SLICE_BYTES


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SimdrtError(
            f"cannot listen on {host} port {port}: {reason}; choose another --host or --port"
        ) from None
    # Connections inherit both options. Without this one, a token may wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _limit_unsent_bytes(listener)
    return listener


def _limit_unsent_bytes(listener: socket.socket) -> None:
    """Or the system would take megabytes for a client that has stopped reading."""
    if sys.platform == "linux":  # macOS has the option too, but is untested with it
        with contextlib.suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
            return
    # This counts the bytes in flight too, so it slows a long link.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_UNSENT_BYTES)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class Server(uvicorn.Server):
    """SIGTERM, or Ctrl-Break on Windows, finishes the requests in progress and returns.

    Ctrl-C drops them and raises.
    """

    _has_failed = False

    def __init__(self, app: App, listener: socket.socket) -> None:
        config = uvicorn.Config(
            InSlices(app),
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._listener, self._app = listener, app

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        # Windows' own loop stops accepting for good if one client resets at the wrong moment.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self.serve(sockets))

    def run_until_stopped(self) -> None:
        self.run([self._listener])
        if self.force_exit:
            raise KeyboardInterrupt
        if self._has_failed:
            raise SimdrtError("there is no model to serve")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        logger.info("serving at %s", base_url(self._listener))
        self._loading = asyncio.create_task(self._load_first_model())

    async def _load_first_model(self) -> None:
        models = self._app.models
        try:
            async with self._app.residency.holding((await models.all())[0]):
                pass
        except ApiError:
            self._has_failed = models.is_one
            self.should_exit |= self._has_failed

    async def on_tick(self, counter: int) -> bool:
        self._drop_connections()
        self._app.residency.tidy()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(super().shutdown(sockets))
        while (await asyncio.wait([ending], timeout=POLL_SECONDS))[1]:
            self._drop_connections()
        await ending

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            assert isinstance(connection, Connection)
            if self.force_exit:  # from Python 3.12 on, Uvicorn would wait for it even so
                connection.transport.abort()
            else:
                connection.drop_if_stalled(is_urgent=self.should_exit or self._app.is_crowded)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        if sig == signal.SIGINT:
            self.force_exit = True
            logging.getLogger("uvicorn.error").disabled = True  # a traceback for each one dropped
