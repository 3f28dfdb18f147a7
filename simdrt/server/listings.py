"""What each dialect is told about the models. Only /tokenizer_info loads one."""

import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

from starlette.requests import Request

from simdrt.chat.dialect import reasoning_of
from simdrt.model.loading import ModelSpec
from simdrt.server.models import GENERATE, Models, Served
from simdrt.server.ollama import moment
from simdrt.server.residency import Residency
from simdrt.server.wire import ApiError, Fields, Json, read_object
from simdrt.server.worker import in_thread, thread_for_large
from simdrt.tokenizer.filling import Filler

Answer = Callable[[Models, Residency, Request], Awaitable[Json]]

OLLAMA_VERSION = "0.13.0"  # whose API this is: editors refuse a server that seems too old
FOR_EVER_SECONDS = 100 * 365 * 86400
STARTED = time.time()


def _card(served: Served, residency: Residency, http: Request) -> Json:
    if "anthropic-version" in http.headers:
        card: Json = {"type": "model", "display_name": served.id, "created_at": moment(STARTED)}
        card["max_input_tokens"] = served.facts.context_length
    else:
        card = {"object": "model", "created": int(STARTED), "owned_by": "simdrt"}
    return {
        "id": served.id,
        **card,
        "task": served.task,
        "max_model_len": served.facts.context_length,
        "sees_pictures": served.sees_pictures,
        "is_loaded": served in residency.loaded,
    }


async def _cards(models: Models, residency: Residency, http: Request) -> Json:
    cards = [_card(served, residency, http) for served in await models.all()]
    return {"object": "list", "data": cards, "has_more": False}


async def _one_card(models: Models, residency: Residency, http: Request) -> Json:
    return _card(await models.called(http.path_params["id"]), residency, http)


async def _tokenizer_info(models: Models, residency: Residency, http: Request) -> Json:
    """lm-eval names no model here, and would then score one model on another's tokens."""
    name, writers = http.query_params.get("model"), await models.able_to(GENERATE)
    if not name and len(writers) > 1:
        raise ApiError(400, "there are several models; serve one alone, or add ?model=NAME")
    async with residency.holding(await models.chosen(name or "", GENERATE)) as service:
        tokenizer = service.model.tokenizer
    tokens = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | dict(tokenizer.named_tokens)
    return tokens | {"chat_template": await in_thread(tokenizer.template)}


def _tag(served: Served) -> Json:
    facts = served.facts
    kind = "gguf" if facts.path.suffix == ".gguf" else "safetensors"
    return {
        "name": served.id,
        "model": served.id,
        "modified_at": moment(STARTED),
        "size": facts.n_bytes,
        "digest": hashlib.sha256(f"{served.id} {facts.n_bytes}".encode()).hexdigest(),
        "details": {"format": kind, "family": facts.architecture, "families": [facts.architecture]},
    }


async def _tags(models: Models, residency: Residency, http: Request) -> Json:
    return {"models": list(map(_tag, await models.all()))}


async def _running(models: Models, residency: Residency, http: Request) -> Json:
    def entry(served: Served, n_bytes: int, seconds_left: float) -> Json:
        expiry = moment(time.time() + min(seconds_left, FOR_EVER_SECONDS))
        sizes = {"size": n_bytes, "size_vram": 0, "context_length": served.facts.context_length}
        return _tag(served) | sizes | {"expires_at": expiry}

    stays = residency.loaded.values()
    return {"models": [entry(s.served, s.footprint.n_bytes, s.seconds_left) for s in stays]}


async def _show(models: Models, residency: Residency, http: Request) -> Json:
    fields = Fields(await read_object(http))
    served = await models.chosen(fields.take("model") or fields.take("name", ""), None)
    if not served.description:  # editors ask about every model, again and again
        served.description = await in_thread(lambda: _description(served), thread_for_large)
    return served.description


def _description(served: Served) -> Json:
    with served.failing_quietly():
        spec = served.resolve()
        template = spec.tokenizer.template() if served.task == GENERATE else ""
        abilities = _capabilities(served, spec)
    tag, config, family = _tag(served), spec.checkpoint.config, served.facts.architecture
    unit, letter = (1e9, "B") if spec.n_weights >= 1e9 else (1e6, "M")
    details = {"parameter_size": f"{spec.n_weights / unit:.1f}{letter}"}
    return {
        "modified_at": tag["modified_at"],
        "template": template,
        "details": tag["details"] | details | {"quantization_level": spec.main_format.upper()},
        "capabilities": abilities,
        "model_info": {
            "general.architecture": family,
            "general.basename": served.id,
            "general.parameter_count": spec.n_weights,
            f"{family}.context_length": config.context_length,
            f"{family}.embedding_length": config.dim,
            f"{family}.block_count": config.n_layers,
        },
    }


def _capabilities(served: Served, spec: ModelSpec) -> list[str]:
    if served.task != GENERATE:
        return ["embedding"] * (served.task == "embed")
    tokenizer = spec.tokenizer
    has = {"insert": Filler(tokenizer).can_fill, "vision": served.sees_pictures}
    has["thinking"] = bool(reasoning_of(tokenizer, tokenizer.template()))
    return ["completion", "tools", *filter(has.get, has)]  # any model can be made to call


async def _version(*_: object) -> Json:
    return {"version": OLLAMA_VERSION}


async def _refuse_changes(*_: object) -> NoReturn:
    message = "no request can download or delete a model; use `simdrt pull` or `simdrt rm`"
    raise ApiError(403, message)


ROUTES: list[tuple[str, str, Answer]] = [
    ("GET", "/v1/models", _cards),
    ("GET", "/v1/models/{id:path}", _one_card),
    ("GET", "/tokenizer_info", _tokenizer_info),
    ("GET", "/api/tags", _tags),
    ("GET", "/api/ps", _running),
    ("GET", "/api/version", _version),
    ("POST", "/api/show", _show),
    ("POST", "/api/pull", _refuse_changes),
    ("DELETE", "/api/delete", _refuse_changes),
]
