"""/v1/chat/completions: answer a conversation, through the model's chat template."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from simdrt.generation.results import Piece
from simdrt.server.fields import Fields, refuse_feature
from simdrt.server.request import MAX_TOP_LOGPROBS, TOO_LONG, ApiRequest
from simdrt.server.wire import ApiError, Json, blaming

# "developer" is OpenAI's newer name for "system"; chat templates know only the older one.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
MAX_TEMPLATE_CHARACTERS = 1024  # its variables are switches, and must not carry a second prompt
WHOLE_CONTEXT = 0  # as `steps`


class ChatRequest(ApiRequest):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _read(self, fields: Fields) -> None:
        self._messages = fields.take("messages")
        if not isinstance(self._messages, list) or not self._messages:
            raise ApiError(400, "messages must be a list of one message or more", param="messages")
        self._template_vars = fields.take("chat_template_kwargs", {})
        if not _is_flat_object(self._template_vars):
            message = "chat_template_kwargs must be an object of flags, numbers and short texts"
            raise ApiError(400, message, param="chat_template_kwargs")
        limits = fields.integer("max_completion_tokens", 0), fields.integer("max_tokens", 0)
        wants_logprobs = fields.flag("logprobs")
        n_top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS) or 0
        if n_top and not wants_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        self._options = replace(
            self._options,
            steps=WHOLE_CONTEXT,
            max_tokens=min((limit for limit in limits if limit is not None), default=None),
            logprobs=n_top if wants_logprobs else None,
        )

    def _encode(self) -> list[list[int]]:
        model = self._model
        messages = [_message(given, f"messages[{i}]") for i, given in enumerate(self._messages)]
        with blaming("messages", TOO_LONG):  # before the template and the tokenizer spend time
            model.short_text("".join(message["role"] + message["content"] for message in messages))
        with blaming("messages"):
            ids = model.tokenizer.apply_chat_template(messages, template_vars=self._template_vars)
        with blaming("messages", TOO_LONG if ids else None):
            return [model.prompt_ids(ids)]

    def whole_choice(self, index: int, pieces: Sequence[Piece]) -> Json:
        text = "".join(piece.text for piece in pieces)
        message = {"role": "assistant", "content": text, "refusal": None}
        return self._choice(index, pieces) | {"message": message}

    def opening_chunks(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self._choice(index, []) | {"delta": delta} for index in range(self.n_choices)]

    def chunk(self, index: int, piece: Piece) -> Json:
        delta = {} if piece.finish_reason and not piece.text else {"content": piece.text}
        return self._choice(index, [piece]) | {"delta": delta}

    def _choice(self, index: int, pieces: Sequence[Piece]) -> Json:
        return {
            "index": index,
            "logprobs": self._logprobs(pieces),
            "finish_reason": pieces[-1].finish_reason if pieces else None,
        }

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        if self._options.logprobs is None:
            return None
        content = [
            self._token(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._token(*alternative) for alternative in entry.top.items()]}
            for piece in pieces
            if (entry := piece.logprob)
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        piece = self._token_bytes(token)
        spelling = piece.decode(errors="backslashreplace")
        return {"token": spelling, "logprob": logprob, "bytes": list(piece)}


def _is_flat_object(given: Any) -> bool:
    is_flat = isinstance(given, dict) and not any(
        isinstance(v, dict | list) for v in given.values()
    )
    return is_flat and len(repr(given)) <= MAX_TEMPLATE_CHARACTERS


def _message(given: Any, path: str) -> dict[str, str]:
    """Other keys pass: clients send an answer back with all that some server once put in it."""
    if not isinstance(given, dict):
        raise ApiError(400, f"{path} must be an object", param=path)
    role = given.get("role")
    if role in ("tool", "function"):
        refuse_feature(f"tools, or the role {role}", param=f"{path}.role")
    if not isinstance(role, str) or role not in ROLES:
        raise ApiError(400, f"{path}.role must be one of {', '.join(ROLES)}", param=f"{path}.role")
    for feature in "tool_calls", "function_call", "audio":
        if given.get(feature):
            refuse_feature(feature, param=f"{path}.{feature}")
    return {"role": ROLES[role], "content": _text(given.get("content"), f"{path}.content")}


def _text(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for kind in (part.get("type") for part in content):
            if isinstance(kind, str) and kind != "text":
                refuse_feature(f"content of the type {kind}", param=path)
        if all(isinstance(part.get("text"), str) for part in content):
            return "\n".join(part["text"] for part in content)
    raise ApiError(400, f"{path} must be a text or a list of text parts", param=path)
