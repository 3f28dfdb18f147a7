"""/v1/completions continues texts or token ids, and /v1/chat/completions answers a chat."""

import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from simdrt import checks
from simdrt.generation.generation import Generation
from simdrt.generation.options import Options
from simdrt.generation.output import CallPart, Piece, TokenLogprob
from simdrt.server.request import MAX_CHOICES, MAX_TOP_LOGPROBS, ApiRequest, TurnRequest
from simdrt.server.wire import ApiError, Fields, Json, blaming, event
from simdrt.server.worker import Updates
from simdrt.tokenizer.base import StreamDecoder

LAST_EVENT = "data: [DONE]\n\n"
DEFAULT_MAX_TOKENS, DEFAULTS = 16, {"temperature": 1, "top_p": 1}  # OpenAI's


class ChoicesRequest(ApiRequest):
    """What the two have in common: an answer is a list of choices."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def _read(self, fields: Fields) -> None:
        self._n = self._given["n"] = fields.integer("n", 1, MAX_CHOICES) or 1
        with blaming("stream_options"):
            if not isinstance(options := fields.take("stream_options", {}), dict):
                raise TypeError("stream_options must be an object")
            usage = options.get("include_usage")
            self._streams_usage = usage is not None and checks.flag("include_usage", usage)
        self._set_format(fields.take("response_format"), "response_format")
        self._heading = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if self.is_streamed else self.OBJECT,
            "created": int(time.time()),
            "model": self._service.model_id,
        }

    def whole(self) -> Json:
        choices = [self._whole_choice(index, g.pieces) for index, g in enumerate(self.generations)]
        return self._body(choices, self._usage())

    async def stream(self, updates: Updates) -> AsyncIterator[str]:
        yield self._events(self._opening_chunks())
        async for fresh in updates:
            yield self._events(chunk for each in fresh for chunk in self._chunks(*each))
        yield (event(self._body([], self._usage())) if self._streams_usage else "") + LAST_EVENT

    def error_event(self, error: ApiError) -> str:
        return event(error.body())

    @abstractmethod
    def _whole_choice(self, index: int, pieces: Sequence[Piece]) -> Json: ...

    @abstractmethod
    def _chunks(self, index: int, piece: Piece) -> list[Json]: ...

    def _opening_chunks(self) -> list[Json]:
        """The choices that a stream starts with, before any token."""
        return []

    def _events(self, choices: Iterable[Json]) -> str:
        return "".join(event(self._body([choice])) for choice in choices)

    def _body(self, choices: list[Json], usage: Json | None = None) -> Json:
        has_usage = usage or self._streams_usage  # null in all chunks but the last
        body = self._heading | {"choices": choices} | ({"usage": usage} if has_usage else {})
        return body | {"timings": self.timings()} if usage and self.is_streamed else body

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.n_prompt,
            "completion_tokens": usage.n_new,
            "total_tokens": usage.n_prompt + usage.n_new,
            "prompt_tokens_details": {"cached_tokens": usage.n_cached},
        }


class TextRequest(ChoicesRequest):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _read(self, fields: Fields) -> None:
        super()._read(fields)
        self._prompts, self._echoes = _prompts(fields.take("prompt")), fields.flag("echo")
        self._n_prompts = len(self._prompts)
        if self.n_choices > MAX_CHOICES:
            message = f"n times the number of prompts must be at most {MAX_CHOICES}"
            raise ApiError(400, message, param="prompt")
        logprobs = fields.integer("logprobs", 0, MAX_TOP_LOGPROBS)
        self._given |= {
            "max_tokens": fields.token_limit("max_tokens", "n_predict", default=DEFAULT_MAX_TOKENS),
            "logprobs": logprobs,
            "scores_prompt": self._echoes and logprobs is not None,
            "special": fields.flag("special", default=self._given.get("special")),
            "suffix": fields.text("suffix") or None,
        }
        if self._echoes and self._given["suffix"]:
            raise ApiError(400, "echo does not go with a suffix", param="echo")
        self._options = Options.among(self._given, DEFAULTS)
        self._unechoed = set(range(self.n_choices) if self._echoes else ())

    def _generations(self) -> list[Generation]:
        model, options, generations = self._model, self._options, list[Generation]()
        self._texts: list[str] = []  # like the offsets, one for each choice
        self._offsets: list[TextOffsets] = []
        for prompt in self._prompts:
            with blaming("prompt"):
                ids = model.prompt_ids(prompt, options.special, options.suffix)
            text = prompt
            if not isinstance(text, str):
                text = "".join(map(StreamDecoder(model.tokenizer).add, ids))
            for seed in range(options.seed, options.seed + self._n):
                generations.append(model.generation(ids, replace(options, seed=seed)))
                self._texts.append(text)
                decoder = StreamDecoder(model.tokenizer, after=ids)
                self._offsets.append(TextOffsets(decoder, len(text)))
        return generations

    def _whole_choice(self, index: int, pieces: Sequence[Piece]) -> Json:
        choice = self._choice(index, pieces)
        if self._echoes:
            echo = self._echo(index)
            choice["text"] = echo["text"] + choice["text"]
            for key, column in (echo["logprobs"] or {}).items():
                choice["logprobs"][key][:0] = column
        return choice

    def _chunks(self, index: int, piece: Piece) -> list[Json]:
        """The prompt's scores are known once there is a piece."""
        chunks = [self._echo(index)] if index in self._unechoed else []
        self._unechoed.discard(index)
        has_news = piece.text or piece.logprob or piece.finish_reason
        return [*chunks, self._choice(index, [piece])] if has_news else chunks

    def _choice(self, index: int, pieces: Sequence[Piece]) -> Json:
        entries, end = [p.logprob for p in pieces if p.logprob], self.generations[index].end_logprob
        # Whoever scores a prompt asks for one new token, and drops the last entry unseen.
        if end and pieces[-1].finish_reason and self._options.scores_prompt:
            entries.append(end)
        return {
            "index": index,
            "text": "".join(piece.text for piece in pieces),
            "logprobs": self._logprobs(entries, self._offsets[index]),
            "finish_reason": pieces[-1].finish_reason,
        }

    def _echo(self, index: int) -> Json:
        generation, text = self.generations[index], self._texts[index]
        tokenizer, first = self._model.tokenizer, generation.prompt_ids[0]
        shows_markers = self._options.special and isinstance(self._prompts[index // self._n], str)
        offsets = TextOffsets(StreamDecoder(tokenizer, special=shows_markers), 0)
        if first != tokenizer.bos_id or text.startswith(self._spelling(first)):
            offsets.add(first)
        if logprobs := self._logprobs(generation.prompt_logprobs, offsets):
            unscored = self._spelling(first), None, None, 0  # nothing came before it
            for column, value in zip(logprobs.values(), unscored, strict=True):
                column.insert(0, value)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, logprobs: Sequence[TokenLogprob], offsets: "TextOffsets") -> Json | None:
        if self._options.logprobs is None:
            return None
        return {
            "tokens": [self._spelling(entry.token_id) for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [self._alternatives(entry) for entry in logprobs],
            "text_offset": [offsets.add(entry.token_id) for entry in logprobs],
        }

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float]:
        """The chosen token is always among them. Of two that are spelled alike, the likelier."""
        alternatives: dict[str, float] = {}
        for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items():
            alternatives.setdefault(self._spelling(token), logprob)
        return alternatives

    def _spelling(self, token: int) -> str:
        piece = self._token_bytes(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class TextOffsets:
    """Where each token starts, in characters from the start of the prompt.

    The pieces cannot tell: they hold text back while it may be the start of a stop text.
    """

    def __init__(self, decoder: StreamDecoder, start: int) -> None:
        self._decoder, self._end = decoder, start

    def add(self, token: int) -> int:
        start = self._end
        self._end += len(self._decoder.add(token))
        return start


def _prompts(given: Any) -> list[str | list[int]]:
    if _is_prompt(given):
        return [given]
    if isinstance(given, list) and given and all(map(_is_prompt, given)):
        return given
    message = "prompt must be a text, a list of token ids, or a list of either"
    raise ApiError(400, message, param="prompt")


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})


class ChatRequest(ChoicesRequest, TurnRequest):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _read(self, fields: Fields) -> None:
        super()._read(fields)
        self._messages = fields.take("messages")
        for message in self._messages if isinstance(self._messages, list) else ():
            match message:  # some clients write an empty text so
                case {"role": "system" | "developer" | "user", "content": None}:
                    message["content"] = ""
        self._read_turn(fields, fields.take("reasoning_effort"), "reasoning_effort")
        self._read_logprobs(fields)
        limits = "max_completion_tokens", "max_tokens", "n_predict"
        self._given["max_tokens"] = fields.token_limit(*limits)

    def _whole_choice(self, index: int, pieces: Sequence[Piece]) -> Json:
        message = (pieces[-1].message or {}) | {"refusal": None}
        text = "".join(piece.text for piece in pieces)  # without what it continues
        message["content"] = text if text or "tool_calls" not in message else None
        return self._choice(index, pieces) | {"message": message}

    def _opening_chunks(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._choice(index, []) | {"delta": delta} for index in range(self.n_choices)]

    def _chunks(self, index: int, piece: Piece) -> list[Json]:
        calls = list(map(_call_delta, piece.call_parts))
        parts = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
        delta = {key: part for key, part in parts.items() if part}
        if not delta and piece.logprob:
            delta = {"content": ""}
        has_news = delta or piece.finish_reason
        return [self._choice(index, [piece]) | {"delta": delta}] if has_news else []

    def _choice(self, index: int, pieces: Sequence[Piece]) -> Json:
        return {
            "index": index,
            "logprobs": self._logprobs(pieces),
            "finish_reason": pieces[-1].finish_reason if pieces else None,
        }

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        if self._given["logprobs"] is None:
            return None
        return {"content": self._described(pieces), "refusal": None}


def _call_delta(part: CallPart) -> Json:
    delta = {"index": part.place, "function": (function := {"arguments": part.arguments})}
    if part.is_first:
        delta |= {"id": part.id, "type": "function", "function": {"name": part.name} | function}
    return delta
