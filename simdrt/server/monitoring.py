"""A log line for each request, and Prometheus's metrics."""

import logging
from collections.abc import Sequence
from http import HTTPMethod
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simdrt.server.request import Usage
from simdrt.server.worker import Worker

logger = logging.getLogger(__name__)

USAGE = "simdrt.usage"  # where an endpoint leaves it, in the request's scope
SECONDS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300
CLIENT_LEFT = 499  # nginx's status for it
OTHER = "other"  # for a method or a path that the server does not have

# For each of `Usage`'s fields.
TOKEN_COUNTERS = {
    "prompt_tokens": "In prompts.",
    "cached_tokens": "In prompts, and not computed again.",
    "generated_tokens": "In answers.",
    "forced_tokens": "In answers, and fixed by their form.",
}


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self._registry = ours = CollectorRegistry()
        self._requests = Counter("simdrt_requests", "Ended.", ["route", "status"], registry=ours)
        self._seconds = Histogram(
            "simdrt_request_seconds", "To the last byte.", ["route"], buckets=SECONDS, registry=ours
        )
        self._tokens = [Counter(f"simdrt_{k}", v, registry=ours) for k, v in TOKEN_COUNTERS.items()]
        sequences = Gauge("simdrt_sequences", "Running or waiting.", registry=ours)
        sequences.set_function(lambda: worker.n_reserved)

    def add(self, route: str, status: int, seconds: float, usage: Usage | None) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        for counter, count in zip(self._tokens, usage or (), strict=False):
            counter.inc(count)

    async def page(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


class Monitor:
    """The log and the metrics have only the server's own words: a path may hold anything too."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Sequence[Route]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = perf_counter(), 500  # an exception is answered further out
        has_answered = has_left = False

        async def receive_and_note() -> Message:
            nonlocal has_left
            message = await receive()
            has_left |= message["type"] == "http.disconnect" and not has_answered
            return message

        async def send_and_note(message: Message) -> None:
            nonlocal status, has_answered
            status = message.get("status", status)
            await send(message)
            has_answered = "status" not in message and not message.get("more_body")

        try:
            await self._app(scope, receive_and_note, send_and_note)
        finally:
            self._record(scope, CLIENT_LEFT if has_left else status, perf_counter() - start)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        usage = scope.get(USAGE)
        route = next((r.path for r in self._routes if r.path_regex.match(scope["path"])), OTHER)
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else OTHER
        self._metrics.add(route, status, seconds, usage)
        line = f"{method} {route} {status} in {seconds:.3f} s"
        if usage:
            line += (
                f"; tokens: {usage.n_prompt} prompt ({usage.n_cached} cached), {usage.n_new} new"
            )
        logger.info("%s", line)
