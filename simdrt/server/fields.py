"""Reads a request's fields, so that none is ignored by accident."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from simdrt import checks
from simdrt.server.wire import ApiError, Json, blaming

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
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "store": [False],
    "suffix": [""],
    "best_of": [1],
    "previous_response_id": [],
    "conversation": [],
    "background": [False],
    "truncation": ["disabled"],
    "top_logprobs": [0],
    # vLLM's
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "use_beam_search": [False],
    "length_penalty": [1],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    # llama.cpp's
    "typical_p": [1],
    "mirostat": [0],
    "n_probs": [0],
}

# Requests that differ in any of these share no cached prefix.
CACHE_OWNERS = "user", "safety_identifier", "prompt_cache_key", "cache_salt"

# Labels and hints on speed, which could not change an answer.
IGNORED = (
    "model",
    "metadata",
    "service_tier",
    "prediction",
    "parallel_tool_calls",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",  # these two, on the routes that keep no cache
    *CACHE_OWNERS,
    "id_slot",
)


def refuse_feature(feature: str, param: str) -> NoReturn:
    message = f"simdrt does not support {feature}"
    raise ApiError(400, message, param=param, code="unsupported_parameter")


class Fields:
    """A JSON object whose fields are taken out one by one. A null counts as left out."""

    def __init__(self, body: Json) -> None:
        self._left = {name: value for name, value in body.items() if value is not None}

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def take_all(self, names: Iterable[str]) -> Json:
        return {name: self._left.pop(name) for name in names if name in self._left}

    def flag(self, name: str, default: Any = False) -> Any:
        with blaming(name):
            return checks.flag(name, self.take(name)) if name in self._left else default

    def object(self, name: str, *keys: str) -> Json:
        if not isinstance(value := self.take(name, {}), dict):
            raise ApiError(400, f"{name} must be an object", param=name)
        Fields({f"{name}.{k}": v for k, v in value.items() if k not in keys}).refuse_the_rest()
        return value

    def integer(self, name: str, low: int, high: float = float("inf")) -> int | None:
        if (value := self.take(name)) is None:
            return None
        with blaming(name):
            return checks.integer(name, value, low, high)

    def token_limit(self, *names: str, default: int | None = None) -> int | None:
        """The least that is given. None is no limit, which llama.cpp's clients write as -1."""
        limits = [limit for name in names if (limit := self.integer(name, -1)) is not None]
        return min((limit for limit in limits if limit >= 0), default=None if limits else default)

    def refuse_the_rest(self) -> None:
        for name, value in self._left.items():
            if name in LACKING:
                if value not in LACKING[name]:
                    refuse_feature(name, param=name)
            elif name not in IGNORED:
                message = f"unknown parameter {name}"
                raise ApiError(400, message, param=name, code="unknown_parameter")
