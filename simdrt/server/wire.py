"""JSON in and out, and each dialect's error body. No field of a request is ignored by accident."""

import asyncio
import contextlib
import functools
import json
import logging
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from simdrt import checks
from simdrt.errors import NotEnoughMemory, SimdrtError, Unavailable, is_lack_of_memory
from simdrt.tokenizer.codec import checked_text

logger = logging.getLogger(__name__)

Json = dict[str, Any]

MAX_BODY_BYTES = 4 * 2**20  # a prompt of 128,000 tokens is about 1 MB, even written as ids
MAX_BODY_WITH_PICTURES = 32 * 2**20  # a phone's photo is up to 10 MB in base64
BASE64 = (string.ascii_letters + string.digits + "+/\\").encode()  # some writers escape a slash
BODY_SECONDS = 60  # so that a stalled upload holds up neither memory nor a shutdown for ever
BODY_BYTES = "simdrt.body_bytes"  # where its size is left, in the request's scope
MAX_MESSAGE_CHARACTERS = 400  # a message may quote what was sent

FOLDERS = re.compile(r"(?<!\S)(?:\w:)?[/\\](?:[^\s/\\]+[/\\])+")  # of paths, kept from clients

ANTHROPICS_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


@dataclass(eq=False)
class ApiError(Exception):
    """What the client is told. It is also the application that tells it."""

    status: int
    message: str
    param: str | None = None  # the field at fault
    code: str | None = None
    headers: Mapping[str, str] | None = None

    def __str__(self) -> str:
        is_long = len(self.message) > MAX_MESSAGE_CHARACTERS
        return self.message[:MAX_MESSAGE_CHARACTERS] + "..." * is_long

    def body(self, path: str = "") -> Json:
        """In the dialect that has this path."""
        if path.startswith("/api/"):
            return {"error": str(self)}
        if path.startswith("/v2/"):
            return {"message": str(self)}
        if path.startswith("/v1/messages"):
            kind = "api_error" if self.status >= 500 else "invalid_request_error"
            kind = ANTHROPICS_ERRORS.get(self.status, kind)
            error: Json = {"type": kind, "message": str(self), "details": {"error_code": self.code}}
            return {"type": "error", "error": error}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = json_response(self.body(scope["path"]), self.status, self.headers)
        await response(scope, receive, send)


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
            return ApiError(500, FOLDERS.sub("", str(error)))
    return ApiError(500, "the server failed on this request; its log says where")


@contextlib.contextmanager
def blaming(param: str | None, names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns the library's complaint into a 400 that names `param`, or what it says it is `about`.

    `names` has the fields that this request calls otherwise than the library does.
    """
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:  # the last from quoting a deep value
        if argument := vars(error).get("argument"):
            param = (names or {}).get(re.split(r"\W", argument)[0], argument)
        message = str(error) if not param or param in str(error) else f"{param}: {error}"
        raise ApiError(400, message, param=param, code=CODES.get(type(error))) from None


async def read_object(request: Request, takes_pictures: bool = False) -> Json:
    """Parsing takes time and memory for each value, so only texts may make a body large."""
    limit, body = MAX_BODY_WITH_PICTURES if takes_pictures else MAX_BODY_BYTES, bytearray()
    _check_size(int(request.headers.get("content-length", 0)), limit)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():  # a chunked body declares no length
                body += chunk
                _check_size(len(body), limit)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    if len(body) > MAX_BODY_BYTES:
        _check_size(len(body.translate(None, BASE64)), MAX_BODY_BYTES)
    request.scope[BODY_BYTES] = len(body)
    try:
        value = json.loads(body, parse_constant=checks.refuse_constant)
    except RecursionError:
        raise ApiError(400, "the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    return value


def _check_size(n_bytes: int, limit: int) -> None:
    if n_bytes > limit:
        raise ApiError(413, f"the body is over {limit:,} bytes", code="body_too_large")


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_dumps(body), status, headers, media_type="application/json")


def event(body: Json) -> str:
    """One server-sent event."""
    return f"data: {_dumps(body)}\n\n"


def named_event(kind: str, body: Json) -> str:
    return f"event: {kind}\n{event({'type': kind} | body)}"


def json_line(body: Json) -> str:
    return _dumps(body) + "\n"


def _dumps(body: Json) -> str:
    """In ASCII: some clients take U+2028 for a line's end, and UTF-8 has no lone surrogates."""
    return json.dumps(body, allow_nan=False, separators=(",", ":"))


CODES: Mapping[type, str] = {
    checks.TooLong: "context_length_exceeded",  # on which clients shorten a conversation
    checks.Unsupported: "unsupported_parameter",
}

# Features that simdrt, or a route, lacks, each with the values that do not ask for it.
LACKING: Mapping[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    "moderation": [],
    "suffix": [""],
    "best_of": [1],
    "previous_response_id": [],
    "conversation": [],
    "context_management": [[]],
    "background": [False],
    "top_logprobs": [0],
    "reasoning.context": ["auto"],
    "reasoning.mode": ["standard"],
    # vLLM's
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "length_penalty": [1],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "add_generation_prompt": [True],
    # llama.cpp's
    "typical_p": [1],
    "mirostat": [0],
    "n_probs": [0],
    "dry_multiplier": [0],
    "xtc_probability": [0],
    "dynatemp_range": [0],
    "top_n_sigma": [-1, 0],
    "min_keep": [0, 1],
    "lora": [[]],
    "tfs_z": [1],
    # Ollama's
    "penalize_newline": [True],
    "template": [""],
    "context": [[]],
    # Anthropic's
    "container": [],
    "mcp_servers": [[]],
    "compaction": [],
    "resumption": [],
    "fallbacks": [[]],
}

# Requests that differ in any of these share no cached prefix.
CACHE_OWNERS = "user", "safety_identifier", "prompt_cache_key", "cache_salt"

# What could not change an answer.
IGNORED = (
    # Labels, and hints on speed, storage and progress
    *("metadata", "request_id", "service_tier", "priority"),
    *("prediction", "store", "stream_options"),
    *("prompt_cache_options", "prompt_cache_retention", "id_slot", "n_cache_reuse"),
    *("timings_per_token", "return_progress", "sse_ping_interval", "backend_sampling"),
    *("cache_control", "inference_geo", "speed", "diagnostics", "t_max_prompt_ms"),
    # For a route with no cache or no tools, or a model with no reasoning
    *(*CACHE_OWNERS, "cache_prompt", "parallel_tool_calls", "reasoning_effort"),
    # For OpenAI's own models and built-in tools
    *("verbosity", "text.verbosity", "max_tool_calls", "include"),
    # Reasoning is always whole, and apart from the answer
    *("reasoning_format", "reasoning.summary", "reasoning.generate_summary"),
    # Only a chat's whole turns are ever left out, and an answer ends with the context
    *("truncation", "n_keep", "num_keep", "shift"),
    # How Ollama would load the model
    *("numa", "num_batch", "num_gpu", "main_gpu", "low_vram", "f16_kv", "logits_all", "use_mmap"),
    *("use_mlock", "num_thread", "vocab_only", "embedding_only"),
    # The details of samplers that must be off
    *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "dry_base"),
    *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
)


@functools.cache
def notice_ignored(name: str) -> None:
    logger.info("the field %s is ignored, since it cannot change an answer here", name)


def refuse_feature(feature: str, param: str) -> NoReturn:
    message = f"simdrt does not support {feature}"
    raise ApiError(400, message, param=param, code=CODES[checks.Unsupported])


class Fields:
    """A JSON object whose fields are taken out one by one. A null counts as left out."""

    def __init__(self, body: Json) -> None:
        self.body, self._left = body, Json()
        self.add(body)

    def add(self, more: Json) -> None:
        """As a dialect does, once it has put some in OpenAI's words."""
        self._left |= {k: checks.whole_if_exact(v) for k, v in more.items() if v is not None}

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def take_all(self, names: Iterable[str]) -> Json:
        return {name: self._left.pop(name) for name in names if name in self._left}

    def flag(self, name: str, default: Any = False) -> Any:
        with blaming(name):
            return checks.flag(name, self.take(name)) if name in self._left else default

    def text(self, name: str, default: Any = "") -> Any:
        with blaming(name):
            return checked_text(self.take(name)) if name in self._left else default

    def object(self, name: str, *keys: str) -> Json:
        if not isinstance(value := self.take(name, {}), dict):
            raise ApiError(400, f"{name} must be an object", param=name)
        Fields({f"{name}.{k}": v for k, v in value.items() if k not in keys}).refuse_the_rest()
        return value

    def integer(self, name: str, low: int, high: float = float("inf")) -> int | None:
        with blaming(name):
            return checks.integer(name, self.take(name), low, high) if name in self._left else None

    def token_limit(self, *names: str, default: int | None = None) -> int | None:
        """The least that is given. None is no limit, which llama.cpp's clients write as -1."""
        limits = [limit for name in names if (limit := self.integer(name, -1)) is not None]
        return min((limit for limit in limits if limit >= 0), default=None if limits else default)

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name in LACKING:
                if value not in LACKING[name]:
                    refuse_feature(name, param=name)
            elif name in IGNORED:
                notice_ignored(name)
            else:
                message = f"unknown parameter {name}"
                raise ApiError(400, message, param=name, code="unknown_parameter")
