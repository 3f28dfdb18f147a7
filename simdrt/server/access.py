"""Who may call the server. A request is refused before any of its body is read."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from simdrt.server import page
from simdrt.server.wire import ApiError

HEALTH = "/health"
KEYLESS = {HEALTH, *page.PATHS}  # a load balancer has no key, and the page asks for it
ANY = "*"
# No public DNS answers for these. The second is this machine, as its containers and VMs name it.
LOCAL_NAMES = re.compile(r"(.+\.)?localhost|host\.\w+\.internal")


class SiteCheck:
    """Keeps out the web pages that the user happens to visit.

    CORS only hides an answer: a page may still post a form, and the browser then names it in
    `Origin`. A page may also point its own name at this machine, which then shows in `Host`.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str], hosts: Collection[str]) -> None:
        self._app, self._origins = app, origins
        self._hosts = {*map(_name_in, [*hosts, socket.gethostname()])}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._refusal(scope)
        await (error or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        is_own_page = origin in (f"http://{host}", f"https://{host}")
        is_listed = origin in self._origins or ANY in self._origins
        if origin is not None and not is_listed and not is_own_page:
            message = f"pages from {origin!r:.100} may not call this server; --cors allows one"
            return ApiError(403, message, code="origin_not_allowed")
        # Programs on other machines may call this one by any name. They send no origin.
        must_know_host = _is_loopback(scope["server"][0]) or (is_own_page and not is_listed)
        if must_know_host and not self._is_ours(name := _name_in(host)):
            message = f"this server is not known as {name!r:.100}; --allow-host adds a name"
            return ApiError(403, message, code="host_not_allowed")
        return None

    def _is_ours(self, name: str) -> bool:
        if not name or name in self._hosts or ANY in self._hosts or LOCAL_NAMES.fullmatch(name):
            return True
        try:
            ipaddress.ip_address(name.strip("[]"))  # which no DNS can point elsewhere
        except ValueError:
            return False
        return True


def _name_in(host: str) -> str:
    """Without a port, or a final dot."""
    return re.sub(r"\.?(:\d*)?$", "", host.lower(), count=1)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


class KeyCheck:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app, self._key = app, api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in KEYLESS and not self._has_key(scope):
            message = "a wrong API key, or none; send it as `Authorization: Bearer KEY`"
            headers = {"WWW-Authenticate": "Bearer"}
            app = ApiError(401, message, code="invalid_api_key", headers=headers)
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        return any(hmac.compare_digest(key.strip().encode(), self._key) for key in keys)
