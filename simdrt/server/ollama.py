"""Ollama's /api/chat, generate, embed and embeddings."""

import contextlib
import math
import re
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from simdrt import checks
from simdrt.generation.generation import Generation
from simdrt.generation.generator import Generator
from simdrt.generation.options import CHAT_SAMPLING, Options
from simdrt.generation.output import Piece
from simdrt.model.encoder import Encoder, unit_length
from simdrt.server.request import SAMPLING, Service, TurnRequest
from simdrt.server.retrieval import EncoderRequest
from simdrt.server.wire import ApiError, Fields, Json, blaming, json_line, refuse_feature
from simdrt.server.worker import Updates

UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "": 1}
DURATION = r"(\d{1,12}(?:\.\d{1,12})?)(h|ms|m|s|us|ns|$)"

# A request that lacks this field only loads its model, or unloads it, and gets this.
EMPTY: dict[str, tuple[str, Json]] = {
    "/api/chat": ("messages", {"message": {"role": "assistant", "content": ""}}),
    "/api/generate": ("prompt", {"response": ""}),
}


def seconds(keep_alive: Any) -> float | None:
    """From a number, or a text such as 1h30m. Below zero is for ever."""
    if isinstance(keep_alive, str) and re.fullmatch(f"-?(?:{DURATION}){{1,6}}", keep_alive):
        length = sum(float(count) * UNITS[unit] for count, unit in re.findall(DURATION, keep_alive))
        keep_alive = -length if keep_alive.startswith("-") else length
    if keep_alive is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        length = checks.number("keep_alive", keep_alive, -math.inf, math.inf)
        return length if length >= 0 else math.inf
    raise ApiError(400, "keep_alive must be seconds, or a text such as 10m", param="keep_alive")


def empty_answer(path: str, fields: Fields) -> Json | None:
    if path not in EMPTY:
        return None
    name, answer = EMPTY[path]
    is_empty = all(fields.body.get(each) in (None, "", []) for each in (name, "suffix", "images"))
    return answer | {"done": True} if is_empty else None


def moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat().replace("+00:00", "Z")


def heading(model_id: str) -> Json:
    return {"model": model_id, "created_at": moment(time.time())}


def _take_options(fields: Fields) -> None:
    """They are named as llama.cpp's, and so as the fields are."""
    if not isinstance(options := fields.take("options", {}), dict):
        raise ApiError(400, "options must be an object", param="options")
    fields.add(options)


class OllamaRequest(TurnRequest):
    MEDIA_TYPE = "application/x-ndjson"

    def __init__(self, fields: Fields, service: Service[Generator]) -> None:
        self._start = time.perf_counter()
        _take_options(fields)
        fields.add({"stream": fields.flag("stream", default=True)})
        super().__init__(fields, service)

    def _read(self, fields: Fields) -> None:
        think = fields.take("think")
        fields.add({} if isinstance(think, str) else {"think": think})
        self._read_turn(fields, think if isinstance(think, str) else None, "think")
        self._truncates = fields.flag("truncate", default=True)
        limit, context = fields.integer("num_predict", -2), fields.integer("num_ctx", 0) or 0
        self._given |= {
            "max_tokens": limit if limit and limit > 0 else None,
            "steps": min(context, self._model.config.context_length),
            "streams_calls": False,  # its clients take a call whole
        }
        self._read_logprobs(fields)
        if form := fields.take("format"):
            if form != "json" and not isinstance(form, dict):
                raise ApiError(400, 'format must be "json" or a JSON schema', param="format")
            schema = {"type": "object"} if form == "json" else form
            self._set_format({"type": "json_schema", "schema": schema}, "format")

    def prepare(self) -> None:
        super().prepare()
        if 0 < (context := self._given["steps"]) < (n_tokens := self.usage().n_prompt):
            raise ApiError(400, f"the prompt has {n_tokens} tokens, and num_ctx is {context}")

    def whole(self) -> Json:
        return self._chunk(self.generations[0].pieces) | self._ending()

    async def stream(self, updates: Updates) -> AsyncIterator[str]:
        async for fresh in updates:
            news = [p for _, p in fresh if p.text or p.reasoning or p.tool_calls or p.logprob]
            yield "".join(json_line(self._chunk([piece])) for piece in news)
        yield json_line(self._chunk([]) | self._ending())

    def error_event(self, error: ApiError) -> str:
        return json_line(error.body("/api/"))

    @abstractmethod
    def _worded(self, text: str, thinking: Json, pieces: Sequence[Piece]) -> Json: ...

    def _chunk(self, pieces: Sequence[Piece]) -> Json:
        text, thoughts = "".join(p.text for p in pieces), "".join(p.reasoning for p in pieces)
        chunk = self._worded(text, {"thinking": thoughts} if thoughts else {}, pieces)
        if logprobs := self._described(pieces):
            chunk["logprobs"] = logprobs
        return heading(self._service.model_id) | chunk | {"done": False}

    def _ending(self) -> Json:
        [generation], usage = self.generations, self.usage()
        return {
            "done": True,
            "done_reason": "length" if generation.pieces[-1].finish_reason == "length" else "stop",
            "total_duration": _nanoseconds(time.perf_counter() - self._start),
            "load_duration": 0,
            "prompt_eval_count": usage.n_prompt,
            "prompt_eval_duration": _nanoseconds(generation.prefill_seconds),
            "eval_count": usage.n_new,
            "eval_duration": _nanoseconds(generation.decode_seconds),
        }


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


class ChatRequest(OllamaRequest):
    def _read(self, fields: Fields) -> None:
        super()._read(fields)
        self._turns = fields.take("messages")
        self._given["continue_final_message"] = "auto"
        for tool in tools if isinstance(tools := self._given.get("tools"), list) else ():
            match tool:
                case {"function": {"parameters": {"properties": dict(properties)}}}:
                    _split_types(properties)

    def _generations(self) -> list[Generation]:
        self._messages = _messages(self._turns)
        return super()._generations()

    def _worded(self, text: str, thinking: Json, pieces: Sequence[Piece]) -> Json:
        message: Json = {"role": "assistant", "content": text} | thinking
        for call in (call for piece in pieces for call in piece.tool_calls):
            function = {"name": call.name, "arguments": call.arguments}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {"message": message}


def _split_types(properties: Json) -> None:
    """Ollama's Python client writes a union as "integer, string"."""
    for schema in properties.values():
        if isinstance(schema, dict) and isinstance(kind := schema.get("type"), str) and "," in kind:
            schema["type"] = [each.strip() for each in kind.split(",")]


def _messages(given: Any) -> Any:
    """In OpenAI's form. Calls need have no ids here: results follow in the calls' order."""
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        return given  # which a `Turn` refuses
    messages, unanswered, n_calls = [], deque[str](), 0
    for each in given:
        message = {"content": ""} | {k: v for k, v in each.items() if v not in (None, [])}
        message["content"] = _with_images(message["content"], message.pop("images", []))
        for theirs, ours in ("thinking", "reasoning_content"), ("tool_name", "name"):
            if theirs in message:
                message[ours] = message.pop(theirs)
        if isinstance(calls := message.get("tool_calls"), list):
            unanswered.clear()
            for call in (call for call in calls if isinstance(call, dict)):
                call["id"] = call.get("id") or f"call{(n_calls := n_calls + 1):05}"
                unanswered.append(call["id"])
        elif message.get("role") == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.popleft())
        messages.append(message)
    return messages


def _with_images(text: Any, images: Any) -> Any:
    """Each is in base64, and they come first."""
    if not isinstance(images, list):
        raise ApiError(400, "images must be a list of texts in base64", param="images")
    parts = [{"type": "image", "source": {"type": "base64", "data": each}} for each in images]
    return [*parts, {"type": "text", "text": text}] if parts else text


class GenerateRequest(OllamaRequest):
    """A chat of one question. With `raw` or a `suffix`, or with no template, a plain prompt."""

    def _read(self, fields: Fields) -> None:
        super()._read(fields)
        self._prompt, system = fields.text("prompt"), fields.text("system")
        images = fields.take("images", [])
        self._messages = [{"role": "system", "content": system}] * bool(system)
        self._messages.append({"role": "user", "content": _with_images(self._prompt, images)})
        self._names["messages"], tokenizer = "prompt", self._model.tokenizer
        is_raw, suffix = fields.flag("raw"), fields.text("suffix") or None
        can_chat = (
            tokenizer.chat_template or tokenizer.other_templates or tokenizer.guessed_template
        )
        self._is_plain = is_raw or suffix or not (can_chat or system)
        if self._is_plain:
            if system or images or self._given.get("think") or self._given.get("tools"):
                raise ApiError(400, "system, images, think and tools are only for a chat")
            self._given |= {"suffix": suffix, "special": is_raw or self._given.get("special")}

    def _generations(self) -> list[Generation]:
        if not self._is_plain:
            return super()._generations()
        return [self._model.generation(self._prompt, Options.among(self._given, CHAT_SAMPLING))]

    def _worded(self, text: str, thinking: Json, pieces: Sequence[Piece]) -> Json:
        return {"response": text} | thinking


class EmbedRequest(EncoderRequest):
    param = "input"

    def __init__(self, fields: Fields, encoder: Encoder) -> None:
        _take_options(fields)
        if (fields.integer("num_ctx", 0) or math.inf) < encoder.context_length:
            refuse_feature("a num_ctx under the model's; start the server with -c", "num_ctx")
        fields.take_all(SAMPLING)  # LangChain sends them all, and no vector is drawn
        given = fields.take(self.param, [])
        self.may_cut = fields.flag("truncate", default=True)
        with blaming("dimensions"):
            self.dimensions = encoder.checked_dimensions(fields.take("dimensions"))
        texts = [given] * bool(given) if isinstance(given, str) else given
        self.passes = encoder.passes(self._checked(texts))

    def answer(self, results: np.ndarray, usage: Json) -> Json:
        vectors = unit_length(results).tolist() if len(results) else []
        return {"embeddings": vectors, "prompt_eval_count": usage["prompt_tokens"]}


class OneEmbeddingRequest(EmbedRequest):
    """The older route, whose vector is as the model leaves it."""

    param = "prompt"

    def __init__(self, fields: Fields, encoder: Encoder) -> None:
        fields.add({"prompt": fields.text("prompt")})
        super().__init__(fields, encoder)

    def answer(self, results: np.ndarray, usage: Json) -> Json:
        return {"embedding": results.ravel().tolist()}
