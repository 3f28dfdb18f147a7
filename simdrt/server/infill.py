"""llama.cpp's /infill, through which code editors ask for what belongs at the cursor."""

import math
import time
from collections.abc import AsyncIterator
from typing import Any

from simdrt.generation.generation import Generation
from simdrt.generation.options import CHAT_SAMPLING, Options
from simdrt.generation.output import Piece, TextReader, TokenLogprob
from simdrt.server.request import ApiRequest
from simdrt.server.wire import ApiError, Fields, Json, blaming, event, refuse_feature
from simdrt.server.worker import Updates
from simdrt.tokenizer.base import StreamDecoder
from simdrt.tokenizer.codec import checked_text

# A sampler that `samplers` leaves out is off.
SAMPLERS: dict[str, Json] = {
    "penalties": {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}
ALWAYS_OFF = "dry", "top_n_sigma", "typ_p", "xtc"  # their own fields must say so


class InfillRequest(ApiRequest):
    def _read(self, fields: Fields) -> None:
        self._before = fields.text("input_prefix") + fields.text("prompt")
        self._given["suffix"] = fields.text("input_suffix")
        self._given["max_tokens"] = fields.token_limit("n_predict", "max_tokens")
        self._names["suffix"] = "input_suffix"
        with blaming("input_extra"):
            self._files = list(map(_file, _listed(fields, "input_extra", dict)))
        self._indent = fields.integer("n_indent", 0) or 0
        self._seconds = max(0, fields.integer("t_max_predict_ms", -1) or 0) / 1000 or math.inf
        self._wanted = _listed(fields, "response_fields", str)
        if "samplers" in fields.body:
            self._choose_samplers(_listed(fields, "samplers", str))
        if Options.among(self._given).form_kinds:
            refuse_feature("a form here; use /v1/completions with a suffix", param="grammar")

    def _choose_samplers(self, names: list[str]) -> None:
        for name in {*names} - {*SAMPLERS, *ALWAYS_OFF, "infill"}:
            refuse_feature(f"the sampler {name}", param="samplers")
        for name in SAMPLERS.keys() - names:
            self._given |= SAMPLERS[name]
        if "infill" in names:  # llama.cpp's leaves only tokens of 20% or more, and so mostly one
            self._given["temperature"] = 0

    def _generations(self) -> list[Generation]:
        model, options = self._model, Options.among(self._given, CHAT_SAMPLING)
        ids = model.prompt_ids(self._before, options.special, options.suffix, self._files)
        decoder = StreamDecoder(model.tokenizer, is_at_start=False)
        return [
            model.start(ids, options, Lines(decoder, options.stop, self._indent, self._seconds))
        ]

    def whole(self) -> Json:
        return self._last("".join(piece.text for piece in self.generations[0].pieces))

    async def stream(self, updates: Updates) -> AsyncIterator[str]:
        async for fresh in updates:
            yield "".join(event({"content": p.text, "stop": False}) for _, p in fresh if p.text)
        yield event(self._last(""))

    def error_event(self, error: ApiError) -> str:
        return event(error.body())

    def _last(self, content: str) -> Json:
        usage, timings = self.usage(), self.timings()
        is_cut = self.generations[0].pieces[-1].finish_reason == "length"
        answer = {
            "content": content,
            "model": self._service.model_id,
            "stop": True,
            "stop_type": "limit" if is_cut else "eos",
            "truncated": False,
            "tokens_evaluated": usage.n_prompt,
            "tokens_predicted": usage.n_new,
            "tokens_cached": usage.n_prompt + usage.n_new,
            "timings": timings,
        }
        paths = answer | {f"timings/{name}": value for name, value in timings.items()}
        return {path: paths[path] for path in self._wanted if path in paths} or answer


def _listed(fields: Fields, name: str, kind: type) -> list[Any]:
    given = fields.take(name, [])
    if not isinstance(given, list) or not all(isinstance(each, kind) for each in given):
        what = "texts" if kind is str else "objects"
        raise ApiError(400, f"{name} must be a list of {what}", param=name)
    return given


def _file(given: Json) -> tuple[str, str]:
    return checked_text(given.get("filename", "")), checked_text(given.get("text", ""))


class Lines(TextReader):
    """Ends before a line that is indented too little, or after one that took the time over."""

    def __init__(self, decoder: StreamDecoder, stops: Any, indent: int, seconds: float) -> None:
        super().__init__(decoder, stops, None)
        self._indent, self._seconds, self._deadline = indent, seconds, math.inf
        self._margin: int | None = None  # of the line so far, while that is all blank
        self._has_ended = False

    def add(self, token: int, logprob: TokenLogprob | None = None) -> Piece:
        piece, now = super().add(token, logprob), time.monotonic()
        self._deadline = min(self._deadline, now + self._seconds)
        for place, character in enumerate(piece.text):
            is_outdented = self._margin is not None and self._margin < self._indent
            if now > self._deadline if character == "\n" else is_outdented and character.strip():
                piece.text, self.has_stopped, self._has_ended = piece.text[:place], True, True
                break
            if character == "\n":
                self._margin = 0
            elif self._margin is not None:
                self._margin = self._margin + 1 if character.isspace() else None
        return piece

    def finish(self, reason: Any) -> Piece:
        return Piece("", None, finish_reason="stop") if self._has_ended else super().finish(reason)
