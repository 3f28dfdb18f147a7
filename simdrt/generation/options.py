"""The options of one generation: what the caller gave, checked, and defaults for the rest."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, get_origin

from simdrt.checks import about, flag, integer, number
from simdrt.tokenizer.codec import checked_text

if TYPE_CHECKING:
    from simdrt.constraints.forms import Form

DEFAULT_MAX_TOKENS = 256
MAX_REPLY_TOKENS = 4096  # room to reason, and an end to a small model's loop
DEFAULT_TEMPERATURE, DEFAULT_TOP_P = 1.0, 0.9  # llama2.c's
CHAT_SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}  # unless the model has its own
REPEAT_WINDOW = 64  # the tokens that `repeat_penalty` sees, as in llama.cpp
SPECULATE_CHOICES = "auto", "off"
MAX_FACTOR = 1e30  # anything larger would overflow a float32 logit
MAX_PENALTY = 2  # OpenAI's
FORM_KINDS = "json_schema", "regex", "choices", "grammar"
PENALTIES = "frequency_penalty", "presence_penalty"
DRAW_OPTIONS = "seed", "temperature", "top_p", "top_k", "min_p", "repeat_penalty", *PENALTIES

Given = Mapping[str, Any]  # a call's arguments, flags or fields, by name; None is not given


def schema_text(schema: Any) -> str:
    """Of a JSON value, or of a type that Pydantic can describe."""
    if not isinstance(schema, dict | bool):
        if not callable(schema) and not get_origin(schema):
            kind = type(schema).__name__
            raise TypeError(f"json_schema must be a JSON object or a Pydantic class, not a {kind}")
        from simdrt.constraints.python_types import schema_of  # imports Pydantic

        schema = schema_of(schema)
    try:
        return checked_text(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema cannot be written as JSON: {error}") from None


def _schema(name: str, given: Any) -> str:
    return checked_text(given) if isinstance(given, str) else schema_text(given)


def _text(name: str, given: Any) -> str:
    if not isinstance(given, str):
        raise TypeError(f"{name} must be a text, not a {type(given).__name__}")
    return checked_text(given)


def _choices(name: str, given: Any) -> tuple[str, ...]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list of texts, not a {type(given).__name__}")
    if not (texts := tuple(map(checked_text, given))):
        raise ValueError(f"{name} must have at least one text")
    return texts


def _stop_texts(name: str, given: str | Iterable[str]) -> tuple[str, ...]:
    texts = tuple(map(checked_text, [given] if isinstance(given, str) else given or ()))
    if "" in texts:
        raise ValueError("a stop text must not be empty")
    return texts


def _logprobs(name: str, given: Any) -> int | None:
    if isinstance(given, bool):  # a natural way to ask for no alternatives
        return 0 if given else None
    return integer(name, given, low=0)


def _biases(name: str, given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must map token ids to numbers, not be a {type(given).__name__}")
    return {
        integer(f"a token id in {name}", token): number("a bias", bias, -math.inf, MAX_FACTOR)
        for token, bias in given.items()
    }


def _speculate(name: str, given: Any) -> str:
    if given not in SPECULATE_CHOICES:
        raise ValueError(f"{name} must be 'auto' or 'off', not {given!r}")
    return given


_count, _share = partial(integer, low=0), partial(number, low=0, high=1)
_penalty = partial(number, low=-MAX_PENALTY, high=MAX_PENALTY)


@dataclass(kw_only=True)
class Options:
    """`Model.generate` documents these. A check takes a name and what was given, to a value."""

    max_tokens: Annotated[int | None, _count] = None
    steps: Annotated[int | None, _count] = None
    temperature: Annotated[float, partial(number, low=0, high=MAX_FACTOR)] = DEFAULT_TEMPERATURE
    top_p: Annotated[float, _share] = DEFAULT_TOP_P
    top_k: Annotated[int, _count] = 0
    min_p: Annotated[float, _share] = 0.0
    repeat_penalty: Annotated[float, partial(number, low=0.01, high=100)] = 1.0
    frequency_penalty: Annotated[float, _penalty] = 0.0
    presence_penalty: Annotated[float, _penalty] = 0.0
    seed: Annotated[Any, integer] = None
    stop: Annotated[Any, _stop_texts] = ()
    ignore_eos: Annotated[bool, flag] = False
    logprobs: Annotated[int | None, _logprobs] = None
    logit_bias: Annotated[Any, _biases] = None
    speculate: Annotated[str, _speculate] = "auto"
    draft: Any = None
    special: Annotated[bool, flag] = False
    suffix: Annotated[str | None, _text] = None
    json_schema: Annotated[Any, _schema] = None  # as JSON text, which keeps the keys' order
    python_type: Any = None  # that `json_schema` was, which has the last word on an answer
    regex: Annotated[str | None, _text] = None
    choices: Annotated[Any, _choices] = None
    grammar: Annotated[str | None, _text] = None
    think: Annotated[bool | None, flag] = None  # for a chat
    scores_prompt: bool = False  # with `logprobs`; only the server asks for it
    repeat_last_n: Annotated[int, partial(integer, low=-1)] = REPEAT_WINDOW  # -1 is all
    rules: Callable[..., None] | None = None  # the `TokenRules` that the model recommends
    cache_salt: str | None = None  # sequences with different salts share no cached prefix
    cache_prompt: bool = True  # if not, it takes no cached prefix and leaves none

    @classmethod
    def among(
        cls, given: Given, defaults: Given | None = None, has_right_answer: bool | None = None
    ) -> "Options":
        """The options that are `given`, and `defaults` for the rest.

        What has a right answer, as `choices` have, is left to chance only on request.
        """
        if has_right_answer is None:
            has_right_answer = given.get("choices") is not None
        wants_draw = given.get("n", 1) > 1 or any(given.get(k) is not None for k in DRAW_OPTIONS)
        greedy = {"temperature": 0} if has_right_answer and not wants_draw else {}
        return cls(**{**(defaults or {}), **greedy, **_options_in(given)})

    def __post_init__(self) -> None:
        given = {k: v for k, v in vars(self).items() if v is not getattr(Options, k)}
        vars(self).update(checked_options(given))  # the defaults need no check
        self.seed = random_seed() if self.seed is None else self.seed
        self.stop, self.logit_bias = self.stop or (), self.logit_bias or {}

    @property
    def form_kinds(self) -> list[str]:
        return [kind for kind in FORM_KINDS if getattr(self, kind) is not None]

    def form(self) -> "Form | None":
        """A new one takes time to check, so a server calls this in a thread."""
        for kind in self.form_kinds:
            from simdrt.constraints.forms import form_of  # imports llguidance

            with about(kind):
                try:
                    return form_of(kind, getattr(self, kind), self.python_type)
                except ValueError as error:
                    raise ValueError(f"{kind}: {error}") from None
        return None

    def token_limit(self, n_prompt: int, context_length: int) -> int:
        """How many new tokens there may be. The last one is never fed, so it needs no position."""
        limits = [min(self.steps or context_length, context_length) - n_prompt + 1]
        if self.max_tokens is not None:
            limits.append(self.max_tokens)
        elif self.steps is None:
            limits.append(DEFAULT_MAX_TOKENS)
        return max(0, min(limits))


NAMES = {field.name for field in fields(Options)}
CHECKS = {f.name: check for f in fields(Options) for check in getattr(f.type, "__metadata__", ())}


def checked_options(given: Given) -> dict[str, Any]:
    """Only those that are given, as `Options` holds them, so they can be used more than once."""
    options = _options_in(given)
    for name, value in options.items():
        try:
            options[name] = CHECKS[name](name, value) if name in CHECKS else value
        except (TypeError, ValueError):
            with about(name):
                raise
    if kinds := [kind for kind in FORM_KINDS if kind in options]:
        with about(kinds[-1]):
            if len(kinds) > 1:
                raise ValueError(f"an answer has one form: give {kinds[0]} or {kinds[1]}, not both")
            if options.get("ignore_eos"):
                raise ValueError(f"ignore_eos does not go with {kinds[0]}: a form has an end")
    if not isinstance(schema := given.get("json_schema"), str | dict | bool | None):
        options["python_type"] = schema
    return options


def _options_in(given: Given) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None and name in NAMES}


def random_seed() -> int:
    """One that llama2.c accepts too: a positive C int."""
    return int.from_bytes(os.urandom(4)) % (2**31 - 1) + 1
