"""Embeddings as OpenAI has them, reranking as Jina, llama.cpp and Cohere do, and vLLM's labels."""

import base64
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from simdrt.checks import TooLong
from simdrt.engine.encoder_engine import Tokens, count_tokens
from simdrt.model.encoder import Encoder, as_pair
from simdrt.server.openai_ids import MODELS, texts_of
from simdrt.server.request import USAGE, Service, Usage
from simdrt.server.wire import ApiError, Fields, Json, blaming, json_response, refuse_feature
from simdrt.server.worker import Worker, in_thread, threads_to_tokenize
from simdrt.tokenizer.codec import checked_text

MAX_TEXTS = 2048  # OpenAI's limit

# A text cannot be split between passes. So a pass of more tokens runs beside the worker's.
LONG_PASS = 1024
_thread_for_long_passes = ThreadPoolExecutor(1, "simdrt-long-pass")


class EncoderRequest(ABC):
    """Reads its fields, and words its results."""

    param: str  # the field with the texts
    passes: Iterator[list[Tokens]]
    dimensions: int | None = None
    may_cut = True  # a text that is too long

    @abstractmethod
    def answer(self, results: np.ndarray, usage: Json) -> Json: ...

    def _checked(self, texts: object, check: Callable[[Any], Any] = checked_text) -> list[Any]:
        with blaming(self.param):
            if not isinstance(texts, list) or len(texts) > MAX_TEXTS:
                raise ValueError(f"{self.param} must be a list of up to {MAX_TEXTS} texts")
            return list(map(check, texts))


class EmbeddingRequest(EncoderRequest):
    param = "input"

    def __init__(self, fields: Fields, encoder: Encoder) -> None:
        given = fields.take("input")
        if isinstance(given, list) and any(isinstance(each, int | list) for each in given):
            if fields.body.get("model") not in MODELS:
                message = (
                    "input must be text, since a client's token ids are another model's. "
                    "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
                )
                raise ApiError(400, message, param="input")
            with blaming("input"):
                given = texts_of(given)
        if not (texts := self._checked([given] if isinstance(given, str) else given)):
            raise ApiError(400, "input has no texts", param="input")
        self._format = fields.take("encoding_format", "float")
        if self._format not in ("float", "base64"):
            raise ApiError(400, "encoding_format must be float or base64", param="encoding_format")
        with blaming("dimensions"):
            self.dimensions = encoder.checked_dimensions(fields.take("dimensions"))
        with blaming("prompt_name"):
            self.passes = encoder.passes(texts, fields.take("prompt_name"))

    def answer(self, results: np.ndarray, usage: Json) -> Json:
        def encoded(vector: np.ndarray) -> object:
            if self._format == "float":
                return vector.tolist()
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        rows = enumerate(map(encoded, results))
        data = [{"object": "embedding", "index": i, "embedding": row} for i, row in rows]
        return {"object": "list", "data": data, "usage": usage}


class RerankRequest(EncoderRequest):
    param = "documents"

    def __init__(self, fields: Fields, encoder: Encoder) -> None:
        with blaming("query"):
            query = checked_text(fields.take("query"))
        if isinstance(given := fields.take("documents"), list):
            if any(isinstance(each, dict) and each.get("image") for each in given):
                refuse_feature("images", param="documents")
            given = [d["text"] if isinstance(d, dict) and "text" in d else d for d in given]
        self._documents, self._top_n = self._checked(given), fields.integer("top_n", 1)
        self._returns_documents = fields.flag("return_documents")
        self.passes = encoder.passes(self._documents, query=query)

    def answer(self, results: np.ndarray, usage: Json) -> Json:
        ranked = list[Json]()
        for index in np.argsort(-results, kind="stable")[: self._top_n].tolist():
            ranked.append({"index": index, "relevance_score": float(results[index])})
            if self._returns_documents:
                ranked[-1]["document"] = {"text": self._documents[index]}
        return {"object": "list", "results": ranked, "usage": usage}


class CohereRerankRequest(RerankRequest):
    """Its scores are from 0 to 1."""

    def __init__(self, fields: Fields, encoder: Encoder) -> None:
        super().__init__(fields, encoder)
        if (fields.integer("max_tokens_per_doc", 1) or np.inf) < encoder.context_length:
            refuse_feature("a limit under the model's context", param="max_tokens_per_doc")

    def answer(self, results: np.ndarray, usage: Json) -> Json:
        ranked = super().answer(results, usage)["results"]
        for result in ranked:
            result["relevance_score"] = float(np.exp(-np.logaddexp(0, -result["relevance_score"])))
        meta = {"api_version": {"version": "2"}, "tokens": {"input_tokens": usage["total_tokens"]}}
        return {"id": str(uuid.uuid4()), "results": ranked, "meta": meta}


class ClassifyRequest(EncoderRequest):
    param = "input"

    def __init__(self, fields: Fields, encoder: Encoder) -> None:
        given, self._encoder = fields.take("input"), encoder
        if not (
            texts := self._checked([given] if isinstance(given, str) else given, _text_or_pair)
        ):
            raise ApiError(400, "input has no texts", param="input")
        self._is_raw = not fields.flag("use_activation", True)
        if not fields.flag("add_special_tokens", True):
            refuse_feature("a text without the model's markers", param="add_special_tokens")
        if fields.integer("truncate_prompt_tokens", -1) not in (None, -1, encoder.context_length):
            refuse_feature("a limit other than the model's context", param="truncate_prompt_tokens")
        self.passes = encoder.passes(texts, task="classify")

    def answer(self, results: np.ndarray, usage: Json) -> Json:
        labels, scores = self._encoder.labels, results.reshape(len(results), -1)
        rows = (scores if self._is_raw else self._encoder.probabilities(scores)).tolist()
        data = [
            {"index": index, "label": labels[best], "probs": row, "num_classes": len(labels)}
            for index, (best, row) in enumerate(zip(scores.argmax(axis=1), rows, strict=True))
        ]
        heading = {"id": f"classify-{uuid.uuid4().hex}", "object": "list"}
        usage |= {"completion_tokens": 0}
        return heading | {"created": int(time.time()), "data": data, "usage": usage}


def _text_or_pair(given: object) -> object:
    as_pair(given)
    return given


async def encode(
    kind: Any, service: Service[Encoder], worker: Worker, fields: Fields, http: Request
) -> Response:
    """It asks for one pass at a time, so requests take turns with each other and with chats."""
    encoder, threads = service.model, threads_to_tokenize(http.scope)
    request: EncoderRequest = await in_thread(lambda: kind(fields, encoder))
    fields.refuse_the_rest()
    blocks, n_tokens, n_cut = list[np.ndarray](), 0, 0
    while True:
        with blaming(request.param):
            if not (batch := await in_thread(lambda: next(request.passes, None), threads)):
                break
            if (n_cut := n_cut + sum(each.is_cut for each in batch)) and not request.may_cut:
                raise TooLong(f"a text is over the context of {encoder.context_length} tokens")
        if await http.is_disconnected():
            raise ClientDisconnect
        run = partial(encoder.run, batch, request.dimensions)
        if count_tokens(batch) > LONG_PASS:
            blocks.append(await in_thread(partial(run, aside=True), _thread_for_long_passes))
        else:
            blocks.append(await worker.call(run))
        n_tokens += count_tokens(batch)
    http.scope[USAGE] = Usage(n_tokens, 0, 0, 0)
    usage = {"prompt_tokens": n_tokens, "total_tokens": n_tokens, "truncated_texts": n_cut}
    heading, results = {"model": service.model_id}, np.concatenate(blocks or [np.empty(0)])
    return await in_thread(lambda: json_response(heading | request.answer(results, usage)))
