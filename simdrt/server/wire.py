"""JSON in and out, and OpenAI's error body."""

import asyncio
import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from simdrt.checks import refuse_constant
from simdrt.errors import NotEnoughMemory, SimdrtError, Unavailable, is_lack_of_memory

Json = dict[str, Any]

MAX_BODY_BYTES = 4 * 2**20  # a prompt of 128,000 tokens is about 1 MB, even written as ids
BODY_SECONDS = 60  # so that a stalled upload holds up neither memory nor a shutdown for ever
BODY_BYTES = "simdrt.body_bytes"  # where its size is left, in the request's scope
MAX_MESSAGE_CHARACTERS = 400  # a message may quote what was sent


class ApiError(Exception):
    """What the client is told. `param` names the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        is_long = len(message) > MAX_MESSAGE_CHARACTERS
        super().__init__(message[:MAX_MESSAGE_CHARACTERS] + "..." * is_long)
        self.status, self._param, self._code, self._headers = status, param, code, headers

    def copy(self) -> "ApiError":
        return ApiError(
            self.status, str(self), param=self._param, code=self._code, headers=self._headers
        )

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status, self._headers)


def api_error(error: Exception) -> ApiError:
    """For any failure. A bug's own words may quote another client's text."""
    match error:
        case ApiError():
            return error
        case _ if is_lack_of_memory(error):
            cause = error if isinstance(error, NotEnoughMemory) else "not enough memory"
            return ApiError(503, str(cause), code="not_enough_memory", headers={"Retry-After": "1"})
        case Unavailable():
            return ApiError(503, str(error), code="unavailable", headers={"Retry-After": "1"})
        case SimdrtError():
            return ApiError(500, str(error))
    return ApiError(500, "the server failed on this request; its log says where")


@contextlib.contextmanager
def blaming(param: str | None, code: str | None = None) -> Iterator[None]:
    """Turns the library's complaint about an argument into a 400 that names the field."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:  # the last from quoting a deep value
        message = str(error) if not param or param in str(error) else f"{param}: {error}"
        raise ApiError(400, message, param=param, code=code) from None


async def read_object(request: Request) -> Json:
    try:
        async with asyncio.timeout(BODY_SECONDS):
            body = await _read_body(request)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    request.scope[BODY_BYTES] = len(body)
    try:
        value = json.loads(body, parse_constant=refuse_constant)
    except RecursionError:
        raise ApiError(400, "the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    return value


async def _read_body(request: Request) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():  # a chunked body declares no length
        body += chunk
        _check_size(len(body))
    return body


def _check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over {MAX_BODY_BYTES:,} bytes", code="body_too_large")


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_dumps(body), status, headers, media_type="application/json")


def event(body: Json) -> str:
    """One server-sent event."""
    return f"data: {_dumps(body)}\n\n"


def _dumps(body: Json) -> str:
    """In ASCII: some clients take U+2028 for a line's end, and UTF-8 has no lone surrogates."""
    return json.dumps(body, allow_nan=False, separators=(",", ":"))
