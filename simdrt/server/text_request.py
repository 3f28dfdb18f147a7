"""/v1/completions: continue texts or token ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from simdrt.generation.results import Piece, TokenLogprob
from simdrt.server.fields import Fields, refuse_feature
from simdrt.server.request import MAX_CHOICES, MAX_TOP_LOGPROBS, TOO_LONG, ApiRequest
from simdrt.server.wire import ApiError, Json, blaming
from simdrt.tokenizer.base import StreamDecoder, Tokenizer, checked_ids, checked_text

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class TextRequest(ApiRequest):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def _read(self, fields: Fields) -> None:
        self._prompts, self._echoes = _prompts(fields.take("prompt")), fields.flag("echo")
        self._n_prompts = len(self._prompts)
        if self.n_choices > MAX_CHOICES:
            message = f"n times the number of prompts must be at most {MAX_CHOICES}"
            raise ApiError(400, message, param="prompt")
        max_tokens = fields.integer("max_tokens", 0)
        self._options = replace(
            self._options,
            max_tokens=DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens,
            logprobs=fields.integer("logprobs", 0, MAX_TOP_LOGPROBS),
        )
        if self._echoes and self._options.logprobs is not None:
            refuse_feature("echo together with logprobs", param="echo")

    def _encode(self) -> list[list[int]]:
        model, encoded = self._model, []
        self._texts: list[str] = []  # like the offsets, one for each choice
        self._offsets: list[TextOffsets] = []
        for prompt in self._prompts:
            with blaming("prompt"):
                if isinstance(prompt, str):
                    checked_text(prompt)
                else:
                    checked_ids(prompt, model.config.vocab_size)
            with blaming("prompt", TOO_LONG if prompt else None):
                ids = model.prompt_ids(prompt)
            text = prompt
            if not isinstance(text, str):
                text = "".join(map(StreamDecoder(model.tokenizer).add, ids))
            encoded.append(ids)
            self._texts += [text] * self._n
            self._offsets += [TextOffsets(model.tokenizer, ids, len(text)) for _ in range(self._n)]
        return encoded

    def whole_choice(self, index: int, pieces: Sequence[Piece]) -> Json:
        return self._choice(index, pieces, self._texts[index] if self._echoes else "")

    def opening_chunks(self) -> list[Json]:
        echoed = self._texts if self._echoes else []
        return [self._choice(index, [], text) for index, text in enumerate(echoed)]

    def chunk(self, index: int, piece: Piece) -> Json:
        return self._choice(index, [piece])

    def _choice(self, index: int, pieces: Sequence[Piece], echo: str = "") -> Json:
        return {
            "index": index,
            "text": echo + "".join(piece.text for piece in pieces),
            "logprobs": self._logprobs(index, [p.logprob for p in pieces if p.logprob]),
            "finish_reason": pieces[-1].finish_reason if pieces else None,
        }

    def _logprobs(self, index: int, logprobs: Sequence[TokenLogprob]) -> Json | None:
        if self._options.logprobs is None:
            return None
        return {
            "tokens": [self._spelling(entry.token_id) for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [self._alternatives(entry) for entry in logprobs],
            "text_offset": [self._offsets[index].add(entry.token_id) for entry in logprobs],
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
    """Where each new token starts, in characters from the start of the prompt.

    The pieces cannot tell: they hold text back while it may be the start of a stop text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: list[int], start: int) -> None:
        self._decoder, self._end = StreamDecoder(tokenizer, after=prompt_ids), start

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
