"""The routes, what guards them, and an error body for whatever goes wrong."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from simdrt.errors import SimdrtError, is_lack_of_memory
from simdrt.generation.generator import Generator
from simdrt.server import inside, page
from simdrt.server.access import HEALTH, KeyCheck, SiteCheck
from simdrt.server.completions import ChatRequest, TextRequest
from simdrt.server.monitoring import Metrics, Monitor
from simdrt.server.request import USAGE, ApiRequest, Service
from simdrt.server.responses import ResponseRequest
from simdrt.server.retrieval import EmbeddingRequest, RerankRequest, Served, encode
from simdrt.server.wire import (
    ApiError,
    Fields,
    Json,
    api_error,
    blaming,
    json_response,
    read_object,
)
from simdrt.server.worker import Job, Worker, guarded, in_thread, threads_to_tokenize
from simdrt.tokenizer.codec import checked_text

UNNAMED = "", "any", "default"

# A proxy must pass each event on at once. The second header is nginx's switch.
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

# A stream that waits this long for its reader leaves its rows of the passes to others.
SET_ASIDE_SECONDS = 1


class ModelNames:
    """The served models, and whether a request's `model` means the one on its route."""

    def __init__(self, ids: Iterable[str], paths: Mapping[str, str]) -> None:
        """`paths` has the ids of models that were given by a path. Clients may send that too."""
        card = {"object": "model", "created": int(time.time()), "owned_by": "simdrt"}
        self.cards = {each: {"id": each, **card} for each in ids}
        self._ids = {each: each for each in self.cards} | dict(paths)

    def card(self, name: str) -> Json:
        if name not in self.cards:
            raise self._not_found("there is no such model")
        return self.cards[name]

    def checked(self, fields: Fields, model_id: str) -> Fields:
        """Clients send names such as gpt-4o by default. A repository or a file is meant."""
        if not isinstance(name := fields.take("model", ""), str):
            raise ApiError(400, "model must be a text", param="model")
        name = name.lower()  # as Hugging Face and Windows ignore case
        named = {each for known, each in self._ids.items() if known.lower() == name}
        is_other = named or "/" in name or ".gguf" in name
        if is_other and model_id not in named and name not in UNNAMED:
            raise self._not_found(f"this route's model is {model_id}")
        return fields

    def _not_found(self, cause: str) -> ApiError:
        message = f"{cause}; this server has only {', '.join(self.cards)}"
        return ApiError(404, message, param="model", code="model_not_found")


def build_app(
    model: Generator | None,
    worker: Worker,
    *,
    model_id: str = "",
    embedder: Served | None = None,
    reranker: Served | None = None,
    paths: Mapping[str, str] | None = None,
    api_key: str | None = None,
    cors: Sequence[str] = (),
    hosts: Sequence[str] = (),
    **flags: Any,
) -> Starlette:
    """`flags` are options for each request that does not give its own."""
    ids = [model_id] * bool(model) + [each.model_id for each in (embedder, reranker) if each]
    names = ModelNames(ids, paths or {})
    service = Service(model, model_id, flags) if model else None
    metrics = Metrics(worker)

    def post(path: str, served: Any, needed: str, respond: Callable[..., Awaitable[Any]]) -> Route:
        async def endpoint(http: Request) -> Response:
            if not served:
                raise ApiError(404, f"this server has no model for {path}; start it with {needed}")
            fields = names.checked(Fields(await read_object(http)), served.model_id)
            return await respond(served, worker, fields, http)

        return Route(path, endpoint, methods=["POST"])

    def get(path: str, answer: Callable[..., Json]) -> Route:
        async def endpoint(http: Request) -> Response:
            return json_response(answer(*http.path_params.values()))

        return Route(path, endpoint)

    routes = [
        get(HEALTH, lambda: {"status": "ok"}),
        get("/v1/models", lambda: {"object": "list", "data": [*names.cards.values()]}),
        get("/v1/models/{id:path}", names.card),
        post("/v1/completions", service, "a MODEL", partial(_generate, TextRequest)),
        post("/v1/chat/completions", service, "a MODEL", partial(_generate, ChatRequest)),
        post("/v1/responses", service, "a MODEL", partial(_generate, ResponseRequest)),
        post("/v1/embeddings", embedder, "--embedder MODEL", partial(encode, EmbeddingRequest)),
        post("/v1/rerank", reranker, "--reranker MODEL", partial(encode, RerankRequest)),
        post("/rerank", reranker, "--reranker MODEL", partial(encode, RerankRequest)),
        post("/tokenize", service, "a MODEL", partial(_in_a_thread, _tokenize)),
        post("/detokenize", service, "a MODEL", partial(_in_a_thread, _detokenize)),
        post("/inside/answer", service, "a MODEL", partial(_generate, inside.AnswerRequest)),
        *(post(path, service, "a MODEL", respond) for path, respond in inside.ROUTES.items()),
        Route("/metrics", metrics.page),
        *page.ROUTES,
    ]
    layers = [Middleware(Monitor, metrics, routes), Middleware(SiteCheck, cors, hosts)]
    if cors:  # before the key, which a browser's preflight lacks
        layers.append(Middleware(CORSMiddleware, cors, allow_methods=["*"], allow_headers=["*"]))
    if api_key is not None:
        layers.append(Middleware(KeyCheck, api_key))
    # Starlette raises what it catches as `Exception` again, for the log; the others end here.
    errors = ApiError, HTTPException, SimdrtError, MemoryError, ClientDisconnect, Exception
    app = Starlette(
        routes=routes,
        middleware=layers,
        exception_handlers=dict.fromkeys(errors, partial(_error_response, worker)),
    )
    app.router.redirect_slashes = False  # a client would get an empty 307, and no error body
    return app


async def _error_response(worker: Worker, request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # the router's 404 and 405
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        return ApiError(error.status_code, message, headers=error.headers).response()
    if is_lack_of_memory(error):  # or what is only kept could fail every later request too
        worker.free_kept_caches()
    return api_error(error).response()


async def _in_a_thread(
    answer: Callable[..., Json], service: Service, worker: Worker, fields: Fields, http: Request
) -> Response:
    threads = threads_to_tokenize(http.scope)
    with worker.reserving(1):  # which also bounds the threads in use
        return await in_thread(lambda: json_response(answer(fields, service)), threads)


def _tokenize(fields: Fields, service: Service) -> Json:
    """llama.cpp calls the text `content`, and vLLM calls it `prompt`."""
    model, texts = service.model, fields.take_all(["content", "prompt"])
    if len(texts) != 1:
        raise ApiError(400, "give the text as content or as prompt", param="content")
    [(name, text)] = texts.items()
    adds_bos = fields.flag("add_special", fields.flag("add_special_tokens", name == "prompt"))
    by_default = service.flags.get("special", False)
    special = fields.flag("special", fields.flag("parse_special", by_default))
    fields.refuse_the_rest()
    with blaming(name):
        model.short_text(checked_text(text))
    ids = model.tokenizer.encode(text, bos=None if adds_bos else False, special=special)
    return {"tokens": ids, "count": len(ids), "max_model_len": model.config.context_length}


def _detokenize(fields: Fields, service: Service) -> Json:
    ids, special = fields.take("tokens"), fields.flag("special", default=True)
    fields.refuse_the_rest()
    with blaming("tokens"):
        if not isinstance(ids, list):
            raise TypeError("tokens must be a list of token ids")
        text = service.model.tokenizer.decode(ids, special=special)
    return {"content": text, "prompt": text}


async def _generate(
    kind: type[ApiRequest], service: Service, worker: Worker, fields: Fields, http: Request
) -> ASGIApp:
    """It gives an application, and not a response: a job outlasts its sending."""
    return partial(_queue_and_send, kind(fields, service), worker)


async def _queue_and_send(
    request: ApiRequest, worker: Worker, scope: Scope, receive: Receive, send: Send
) -> None:
    with worker.reserving(request.n_choices):
        await in_thread(request.prepare, threads_to_tokenize(scope))
        job = Job(request.generations, request.is_streamed)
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

    stream = StreamingResponse(_events(request, job), 200, STREAM_HEADERS, "text/event-stream")
    await stream.stream_response(send_at_readers_pace)


async def _fail_when_client_leaves(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ClientDisconnect)


async def _whole(request: ApiRequest, job: Job) -> Response:
    async for _ in job.updates():
        pass

    def respond() -> Response:
        return json_response(request.whole())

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
