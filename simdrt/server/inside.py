"""What the Inside tab draws: a token's timeline, a race of fusions, and an answer's tokens."""

import asyncio
import math
import weakref
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from simdrt.engine.engine import Engine
from simdrt.graph.fusion import fusion_names
from simdrt.server.completions import ChatRequest
from simdrt.server.request import Service
from simdrt.server.wire import ApiError, Fields, Json, blaming, json_response
from simdrt.server.worker import Worker, in_thread
from simdrt.system import cpus
from simdrt.tokenizer.base import StreamDecoder

MAX_ANSWER_TOKENS, DEFAULT_ANSWER_TOKENS = 1024, 256  # it is not streamed, and each is drawn
N_ALTERNATIVES = 5

# Two measurements at once would hold twice the memory, and each would lose half of its rounds.
_locks = weakref.WeakKeyDictionary[Worker, asyncio.Lock]()


async def _measure(
    kind: str, service: Service, worker: Worker, fields: Fields, http: Request
) -> Response:
    """`kind` names a function of `lab.live`."""
    engine, no_fuse = service.model.engine, _fusions_to_turn_off(fields)
    fields.refuse_the_rest()
    async with _locks.setdefault(worker, asyncio.Lock()):
        await _require_client(http)
        slices = await in_thread(partial(_build, kind, engine, no_fuse))
        while (result := await worker.call(partial(_run_slice, slices))) is None:
            await _require_client(http)
    setting = {
        "model": service.model_id,
        "cpu": cpus.cpu_name(),
        "n_threads": engine.tuning.decode_threads,
        "no_fuse": sorted(no_fuse),
        "always_off": sorted(engine.no_fuse),
    }
    return await in_thread(lambda: json_response(setting | _as_json(result)))


def _fusions_to_turn_off(fields: Fields) -> frozenset[str]:
    with blaming("no_fuse"):
        names = fields.take("no_fuse", [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise TypeError("no_fuse must be a list of fusions' names")
        return fusion_names(names)


async def _require_client(http: Request) -> None:
    if await http.is_disconnected():
        raise ClientDisconnect


def _build(kind: str, engine: Engine, no_fuse: frozenset[str]) -> Generator[None, None, Any]:
    from simdrt.lab import live  # which a server that is never looked into need not import

    with blaming("no_fuse"):
        return getattr(live, kind)(engine, no_fuse)


def _run_slice(slices: Generator[None, None, Any]) -> Any:
    """Gives the result after the last one, and None before."""
    try:
        return next(slices)
    except StopIteration as end:
        return end.value


def _as_json(value: Any) -> Any:
    """Named tuples become objects."""
    if hasattr(value, "_asdict"):
        return {name: _as_json(each) for name, each in value._asdict().items()}
    return list(map(_as_json, value)) if isinstance(value, list) else value


ROUTES: dict[str, Callable[[Service, Worker, Fields, Request], Awaitable[Response]]] = {
    f"/inside/{kind}": partial(_measure, kind) for kind in ("timeline", "race")
}


class AnswerRequest(ChatRequest):
    """A chat like any other, whose answer says how likely each token was, and how it came."""

    def _read(self, fields: Fields) -> None:
        limit = fields.integer("max_tokens", 1, MAX_ANSWER_TOKENS)
        refused = [*fields.take_all(["max_completion_tokens", "n_predict"])]
        super()._read(fields)
        for name in refused + ["stream"] * self.is_streamed + ["n"] * (self._n > 1):
            message = f"this route gives one whole answer of up to max_tokens; leave out {name}"
            raise ApiError(400, message, param=name)
        self._given["max_tokens"] = limit or DEFAULT_ANSWER_TOKENS
        if self._given["logprobs"] is None:
            self._given["logprobs"] = N_ALTERNATIVES

    def whole(self) -> Json:
        [generation], tokenizer = self.generations, self._model.tokenizer
        # A form's token may have been drafted too, and would have come without that.
        origins = dict.fromkeys(generation.accepted_places, "drafted")
        origins |= dict.fromkeys(generation.forced_places, "forced")
        decoder, tokens = StreamDecoder(tokenizer, special=True), []
        entries = (piece.logprob for piece in generation.pieces if piece.logprob)
        for place, entry in enumerate(entries, len(generation.prompt_ids)):
            tokens.append(
                {
                    "id": entry.token_id,
                    "text": decoder.add(entry.token_id),  # empty while a character is incomplete
                    "probability": math.exp(entry.logprob),
                    "origin": origins.get(place, "chosen"),
                    "likeliest": [self._alternative(*each) for each in entry.top.items()],
                }
            )
        return {
            "model": self._service.model_id,
            "tokens": tokens,
            "finish_reason": generation.pieces[-1].finish_reason,
            "n_drafted": generation.n_drafted,
        }

    def _alternative(self, token: int, logprob: float) -> Json:
        text = self._token_bytes(token).decode(errors="backslashreplace")
        return {"id": token, "text": text, "probability": math.exp(logprob)}
