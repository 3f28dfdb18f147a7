"""Anthropic's /v1/messages, and its count_tokens."""

import json
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

from simdrt.chat.messages import text_of
from simdrt.generation.generation import Generation
from simdrt.generation.generator import Generator
from simdrt.generation.output import CallPart, Piece
from simdrt.server.request import Service, TurnRequest
from simdrt.server.wire import ApiError, Fields, Json, named_event, refuse_feature
from simdrt.server.worker import Updates

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
TOOL_HINTS = "cache_control", "eager_input_streaming", "defer_loading", "allowed_callers"

# Each kind of block: its delta's type, and the key of the text in that.
DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}

Event = tuple[str, Json]


class MessageRequest(TurnRequest):
    def __init__(self, fields: Fields, service: Service[Generator]) -> None:
        fields.add({"stop": fields.take("stop_sequences")})
        super().__init__(fields, service)

    def _read(self, fields: Fields) -> None:
        if fields.take("thread"):  # by this code, a client knows to send the whole chat each time
            message = "the server stores no chats, so it has no threads"
            raise ApiError(400, message, code="thread_unsupported_request")
        self._system, self._turns = fields.take("system"), fields.take("messages")
        fields.add(_tool_fields(fields.take("tools", []), fields.take("tool_choice")))
        thinking = fields.object("thinking", "type", "budget_tokens", "display")
        if (kind := thinking.get("type", "disabled")) not in ("enabled", "adaptive", "disabled"):
            refuse_feature(f"thinking of the type {kind}", param="thinking.type")
        fields.add({"think": True} if kind == "enabled" else {})
        self._read_turn(fields, "none" if kind == "disabled" else "medium", "thinking")
        config = fields.object("output_config", "format", "effort")
        self._set_format(config.get("format") or fields.take("output_format"), "output_config")
        fields.add({"budget_tokens": thinking.get("budget_tokens")})
        self._given |= {
            "max_tokens": fields.integer("max_tokens", 0),
            "max_reasoning_tokens": fields.integer("budget_tokens", 0),
            "continue_final_message": "auto",
        }
        self._names["think"] = "thinking"
        self._blocks = Blocks(shows_thinking=thinking.get("display") != "omitted")
        self._id = f"msg_{uuid.uuid4().hex}"

    def _generations(self) -> list[Generation]:
        self._messages = _messages(self._turns)
        if self._system:
            self._messages.insert(0, {"role": "system", "content": text_of(self._system, "system")})
        return super()._generations()

    def whole(self) -> Json:
        for piece in self.generations[0].pieces:
            self._blocks.add(piece, self._call_parts(piece))
        return self._message(self._blocks.content(), self._ending())

    async def stream(self, updates: Updates) -> AsyncIterator[str]:
        message = self._message([], {"stop_reason": None, "stop_sequence": None})
        message["usage"]["output_tokens"] = 0
        yield named_event("message_start", {"message": message})
        async for fresh in updates:
            events = (e for _, piece in fresh for e in self._blocks.add(piece, piece.call_parts))
            yield "".join(named_event(*each) for each in events)
        last = {"delta": self._ending(), "usage": self._usage()}
        yield named_event("message_delta", last) + named_event("message_stop", {})

    def error_event(self, error: ApiError) -> str:
        return named_event("error", error.body("/v1/messages"))

    def _message(self, content: list[Json], ending: Json) -> Json:
        heading = {"id": self._id, "type": "message", "model": self._service.model_id}
        return heading | {"role": "assistant", "content": content, **ending, "usage": self._usage()}

    def _ending(self) -> Json:
        last = self.generations[0].pieces[-1]
        reason = STOP_REASONS[last.finish_reason or "stop"]
        if reason == "max_tokens" and self.usage().n_new != self._given["max_tokens"]:
            reason = "model_context_window_exceeded"
        stop_text = last.stop_text if reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if stop_text else reason, "stop_sequence": stop_text}

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.n_prompt - usage.n_cached,
            "cache_read_input_tokens": usage.n_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.n_new,
        }


def count_tokens(fields: Fields, service: Service[Generator]) -> Json:
    (request := MessageRequest(fields, service)).prepare()
    return {"input_tokens": request.usage().n_prompt}


def _tool_fields(tools: Any, choice: Any) -> Json:
    """In OpenAI's words."""
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ApiError(400, "tools must be a list of objects", param="tools")
    functions = []
    for index, tool in enumerate(tools):
        function = {k: v for k, v in tool.items() if k not in TOOL_HINTS and v is not None}
        if (kind := function.pop("type", "custom")) != "custom":
            refuse_feature(f"tools of the type {kind}", param=f"tools[{index}].type")
        function["parameters"] = function.pop("input_schema", None)
        functions.append({"type": "function", "function": function})
    match choice := choice or {"type": "auto"}:
        case {"type": "auto" | "none" | "any" as kind}:
            chosen: Any = "required" if kind == "any" else kind
        case {"type": "tool", "name": str(name)}:
            chosen = {"type": "function", "name": name}
        case _:
            message = "tool_choice's type must be auto, any, none, or tool with a name"
            raise ApiError(400, message, param="tool_choice")
    is_parallel = not choice.get("disable_parallel_tool_use")
    return {"tools": functions, "tool_choice": chosen, "parallel_tool_calls": is_parallel}


def _messages(given: Any) -> list[Json]:
    """In OpenAI's form, where each result of a call is a message."""
    if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
        raise ApiError(400, "messages must be a list of objects", param="messages")
    messages: list[Json] = []
    for index, turn in enumerate(given):
        if not isinstance(blocks := turn.get("content"), list):
            messages.append({"role": turn.get("role"), "content": blocks})
            continue
        message: Json = {"role": turn.get("role"), "content": []}
        for block in blocks:
            match block:
                case {"type": "thinking", "thinking": str(thoughts)}:
                    message.setdefault("reasoning", []).append({"type": "text", "text": thoughts})
                case {"type": "redacted_thinking"}:  # another server's, which only that can read
                    pass
                case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                    call = {"id": id, "function": {"name": name, "arguments": arguments}}
                    message.setdefault("tool_calls", []).append(call)
                case {"type": "tool_result", "tool_use_id": id}:
                    result = block.get("content") or ""
                    if block.get("is_error"):
                        result = f"Error: {text_of(result, f'messages[{index}].content')}"
                    messages.append({"role": "tool", "content": result, "tool_call_id": id})
                case _:
                    message["content"].append(block)
        if message["content"] or message["role"] != "user" or not blocks:
            messages.append(message)
    return messages


class Blocks:
    """A message's content, and the events that tell a stream of it."""

    def __init__(self, shows_thinking: bool) -> None:
        self._blocks: list[tuple[Json, list[str]]] = []  # each as it began, with its texts
        self._shows_thinking = shows_thinking

    def add(self, piece: Piece, call_parts: Iterable[CallPart]) -> list[Event]:
        events = []
        if piece.reasoning:
            events += self._go_on({"type": "thinking", "thinking": "", "signature": ""})
            events += self._write(piece.reasoning) if self._shows_thinking else []
        if piece.text:
            events += self._go_on({"type": "text", "text": ""}) + self._write(piece.text)
        for part in call_parts:
            block = {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            events += self._go_on(block) + self._write(part.arguments)
        return events + self._close() if piece.finish_reason else events

    def content(self) -> list[Json]:
        def whole(block: Json, text: str) -> Json:
            is_call = block["type"] == "tool_use"
            return block | ({"input": json.loads(text)} if is_call else {block["type"]: text})

        return [whole(block, "".join(texts)) for block, texts in self._blocks]

    def _go_on(self, block: Json) -> list[Event]:
        """With that block, which may be the last one."""
        if self._blocks and self._blocks[-1][0] == block:
            return []
        events = self._close()
        self._blocks.append((block, []))
        return [*events, self._event("start", {"content_block": block})]

    def _write(self, text: str) -> list[Event]:
        block, texts = self._blocks[-1]
        texts.append(text)
        kind, key = DELTAS[block["type"]]
        return [self._event("delta", {"delta": {"type": kind, key: text}})]

    def _close(self) -> list[Event]:
        return [self._event("stop", {})] if self._blocks else []

    def _event(self, kind: str, body: Json) -> Event:
        return f"content_block_{kind}", {"index": len(self._blocks) - 1} | body
