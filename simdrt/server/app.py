"""The routes, what guards them, and an error body for whatever goes wrong."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from simdrt.errors import SimdrtError, is_lack_of_memory
from simdrt.server import inside, listings, ollama, page, retrieval, tokens
from simdrt.server.access import HEALTH, KeyCheck, SiteCheck
from simdrt.server.anthropic import MessageRequest, count_tokens
from simdrt.server.completions import ChatRequest, TextRequest
from simdrt.server.infill import InfillRequest
from simdrt.server.models import CLASSIFY, EMBED, GENERATE, RERANK, Models
from simdrt.server.monitoring import Metrics, Monitor
from simdrt.server.replies import generate
from simdrt.server.request import DROPPED, Service
from simdrt.server.residency import Residency
from simdrt.server.responses import ResponseRequest
from simdrt.server.retrieval import encode
from simdrt.server.wire import ApiError, Fields, Json, api_error, json_response, read_object
from simdrt.server.worker import Worker

Respond = Callable[[Service[Any], Worker, Fields, Request], Awaitable[ASGIApp]]

# The routes that need a model in memory, by its task.
POSTS: dict[str, dict[str, Respond]] = {
    GENERATE: {
        "/v1/completions": partial(generate, TextRequest),
        "/v1/chat/completions": partial(generate, ChatRequest),
        "/v1/responses": partial(generate, ResponseRequest),
        "/v1/messages": partial(generate, MessageRequest),
        "/v1/messages/count_tokens": partial(tokens.in_a_thread, count_tokens),
        "/api/chat": partial(generate, ollama.ChatRequest),
        "/api/generate": partial(generate, ollama.GenerateRequest),
        "/infill": partial(generate, InfillRequest),
        "/tokenize": partial(tokens.in_a_thread, tokens.tokenize),
        "/detokenize": partial(tokens.in_a_thread, tokens.detokenize),
        "/inside/answer": partial(generate, inside.AnswerRequest),
        **inside.ROUTES,
    },
    EMBED: {
        "/v1/embeddings": partial(encode, retrieval.EmbeddingRequest),
        "/api/embed": partial(encode, ollama.EmbedRequest),
        "/api/embeddings": partial(encode, ollama.OneEmbeddingRequest),
    },
    RERANK: {
        "/v1/rerank": partial(encode, retrieval.RerankRequest),
        "/rerank": partial(encode, retrieval.RerankRequest),
        "/v2/rerank": partial(encode, retrieval.CohereRerankRequest),
    },
    CLASSIFY: {"/classify": partial(encode, retrieval.ClassifyRequest)},
}
CHATS = {  # which take pictures
    *("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/api/chat", "/api/generate"),
}


class App(Starlette):
    def __init__(
        self,
        models: Models,
        worker: Worker,
        residency: Residency,
        *,
        api_key: str | None = None,
        cors: Sequence[str] = (),
        hosts: Sequence[str] = (),
    ) -> None:
        self.models, self.worker, self.residency = models, worker, residency
        metrics = Metrics(worker)
        routes = [
            Route(HEALTH, _health),
            *(self._post(task, *each) for task, posts in POSTS.items() for each in posts.items()),
            *(self._listing(*each) for each in listings.ROUTES),
            Route("/metrics", metrics.page),
            *page.ROUTES,
        ]
        layers = [Middleware(Monitor, metrics, routes), Middleware(SiteCheck, cors, hosts)]
        if cors:  # before the key, which a browser's preflight lacks
            allowed: Json = {"allow_methods": ["*"], "allow_headers": ["*"]}
            layers.append(Middleware(CORSMiddleware, cors, expose_headers=[DROPPED], **allowed))
        if api_key is not None:
            layers.append(Middleware(KeyCheck, api_key))
        # Starlette raises what it catches as `Exception` again, for the log; the others end here.
        errors = ApiError, HTTPException, SimdrtError, MemoryError, ClientDisconnect, Exception
        handlers: dict[Any, Any] = dict.fromkeys(errors, self._error)
        super().__init__(routes=routes, middleware=layers, exception_handlers=handlers)
        self.router.redirect_slashes = False  # a client would get an empty 307, and no error body

    @property
    def is_crowded(self) -> bool:
        """Whether a client that reads nothing keeps others waiting."""
        return self.worker.is_crowded or self.residency.waits_for_users

    def _post(self, task: str, path: str, respond: Respond) -> Route:
        async def endpoint(http: Request) -> ASGIApp:
            return partial(answer, http, Fields(await read_object(http, path in CHATS)))

        async def answer(http: Request, fields: Fields, *asgi: Any) -> None:
            name, keep_alive = fields.take("model", ""), ollama.seconds(fields.take("keep_alive"))
            with self.worker.reserving(1):
                if empty := ollama.empty_answer(path, fields):
                    response: ASGIApp = await self._load_or_unload(name, keep_alive, empty)
                else:
                    served = await self.models.chosen(name, task)
                    async with self.residency.holding(served, keep_alive) as service:
                        response = await respond(service, self.worker, fields, http)
                        if not isinstance(response, Response):  # which needs the model no longer
                            return await response(*asgi)
                    del service
            await response(*asgi)

        return Route(path, endpoint, methods=["POST"])

    async def _load_or_unload(self, name: Any, keep_alive: float | None, body: Json) -> Response:
        served = await self.models.chosen(name, None)
        if keep_alive == 0:
            self.residency.dismiss(served)
        else:
            async with self.residency.holding(served, keep_alive):
                pass
        reason = "unload" if keep_alive == 0 else "load"
        return json_response(ollama.heading(served.id) | body | {"done_reason": reason})

    def _listing(self, method: str, path: str, answer: listings.Answer) -> Route:
        async def endpoint(http: Request) -> Response:
            with self.worker.reserving(method == "POST"):
                return json_response(await answer(self.models, self.residency, http))

        return Route(path, endpoint, methods=[method])

    async def _error(self, request: Request, error: Exception) -> ASGIApp:
        if isinstance(error, HTTPException):  # the router's 404 and 405
            message = f"{error.detail}: {request.method} {request.scope['path']}"
            return ApiError(error.status_code, message, headers=error.headers)
        if is_lack_of_memory(error):  # or what is only kept could fail every later request too
            self.worker.free_kept_caches()
        return api_error(error)


async def _health(_: Request) -> Response:
    return json_response({"status": "ok"})
