"""/tokenize and /detokenize, as llama.cpp and vLLM have them."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response

from simdrt.generation.generator import Generator
from simdrt.server.request import Service
from simdrt.server.wire import ApiError, Fields, Json, blaming, json_response
from simdrt.server.worker import Worker, in_thread, threads_to_tokenize
from simdrt.tokenizer.codec import checked_text

Answer = Callable[[Fields, Service[Generator]], Json]


async def in_a_thread(
    answer: Answer, service: Service[Generator], worker: Worker, fields: Fields, http: Request
) -> Response:
    threads = threads_to_tokenize(http.scope)
    return await in_thread(lambda: json_response(answer(fields, service)), threads)


def tokenize(fields: Fields, service: Service[Generator]) -> Json:
    """llama.cpp calls the text `content`, and vLLM calls it `prompt`."""
    model, texts = service.model, fields.take_all(["content", "prompt"])
    if len(texts) != 1:
        raise ApiError(400, "give the text as content or as prompt", param="content")
    [(name, text)] = texts.items()
    # lm-eval asks in vLLM's words for the id of the end token, and for a template's ids.
    by_default = service.flags.get("special") or {"prompt", "add_special_tokens"} <= {*fields.body}
    adds_bos = fields.flag("add_special", fields.flag("add_special_tokens", name == "prompt"))
    special = fields.flag("special", fields.flag("parse_special", by_default))
    fields.refuse_the_rest()
    with blaming(name):
        model.short_text(checked_text(text))
    ids = model.tokenizer.encode(text, bos=None if adds_bos else False, special=special)
    return {"tokens": ids, "count": len(ids), "max_model_len": model.config.context_length}


def detokenize(fields: Fields, service: Service[Generator]) -> Json:
    ids, special = fields.take("tokens"), fields.flag("special", default=True)
    fields.refuse_the_rest()
    with blaming("tokens"):
        if not isinstance(ids, list):
            raise TypeError("tokens must be a list of token ids")
        text = service.model.tokenizer.decode(ids, special=special)
    return {"content": text, "prompt": text}
