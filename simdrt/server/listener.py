"""The socket, Uvicorn, and what the signals do."""

import ipaddress
import logging
import signal
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from simdrt.errors import SimdrtError

logger = logging.getLogger(__name__)

BACKLOG = 2048  # connections that may wait while the model loads; Uvicorn's own figure
# Longer than clients and proxies keep an idle connection, or their next request races our close.
KEEP_ALIVE_SECONDS = 75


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
    # Connections inherit this. Without it, a token may wait 40 ms for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class Server(uvicorn.Server):
    """SIGTERM finishes the requests in progress and returns. Ctrl-C drops them and raises."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener

    def run_until_stopped(self) -> None:
        self.run([self._listener])
        if self.force_exit:
            raise KeyboardInterrupt

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        logger.info("serving at %s", base_url(self._listener))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        if sig != signal.SIGTERM:
            self.force_exit = True
            logging.getLogger("uvicorn.error").disabled = True  # a traceback for each one dropped
