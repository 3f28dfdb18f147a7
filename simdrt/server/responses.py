"""/v1/responses: a chat in OpenAI's newer form, with no state kept between requests."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

from simdrt.chat.messages import checked_message, text_of
from simdrt.generation.generation import Generation
from simdrt.generation.output import CallPart, Piece
from simdrt.server.request import TurnRequest
from simdrt.server.wire import (
    ApiError,
    Fields,
    Json,
    blaming,
    event,
    named_event,
    notice_ignored,
    refuse_feature,
)
from simdrt.server.worker import Updates

LOGPROBS = "message.output_text.logprobs"  # the others to `include` are of what is never there


class ResponseRequest(TurnRequest):
    def _read(self, fields: Fields) -> None:
        self._input, self._instructions = fields.take("input"), fields.take("instructions")
        self._names["messages"] = "input"
        form = fields.object("text", "format").get("format")
        self._set_format(form, "text.format")
        if (effort := fields.object("reasoning", "effort").get("effort")) is not None:
            self._read_turn(fields, effort, "reasoning.effort")
        else:  # a chat completion's name for it
            self._read_turn(fields, fields.take("reasoning_effort"), "reasoning_effort")
        if included := fields.take("include"):
            if not isinstance(included, list) or LOGPROBS in included:
                refuse_feature("log-probabilities in a response", param="include")
            notice_ignored("include")
        self._given["max_tokens"] = fields.token_limit("max_output_tokens")
        self._output, self._n_events = Output(), 0
        self._heading = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._service.model_id,
            "instructions": self._instructions,
            "max_output_tokens": self._given["max_tokens"],
            "text": {"format": form or {"type": "text"}},
            "tools": self._given.get("tools", []),
            "tool_choice": self._given.get("tool_choice", "auto"),
            "parallel_tool_calls": self._given["parallel_tool_calls"],
            "truncation": "auto" if self._truncates else "disabled",
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "store": False,
        }
        with blaming(None):  # what is given back must be JSON, which 1e999 is no longer
            event(self._heading)

    def _generations(self) -> list[Generation]:
        self._messages = _messages(self._input)
        if self._instructions is not None:
            rules = text_of(self._instructions, "instructions")
            self._messages.insert(0, {"role": "system", "content": rules})
        [generation] = super()._generations()
        options = generation.options
        self._heading |= {"temperature": options.temperature, "top_p": options.top_p}
        return [generation]

    def whole(self) -> Json:
        for piece in self.generations[0].pieces:
            self._output.add(piece, self._call_parts(piece))
        return self._finished()

    async def stream(self, updates: Updates) -> AsyncIterator[str]:
        begun = {"response": self._heading | {"status": "in_progress", "output": []}}
        yield self._event("created", begun) + self._event("in_progress", begun)
        async for fresh in updates:
            events = (e for _, piece in fresh for e in self._output.add(piece, piece.call_parts))
            yield "".join(self._event(*each) for each in events)
        response = self._finished()
        yield self._event(response["status"], {"response": response})

    def error_event(self, error: ApiError) -> str:
        failure = {"code": "server_error", "message": str(error)}
        response = self._heading | {"status": "failed", "output": [], "error": failure}
        return self._event("failed", {"response": response})

    def _event(self, kind: str, body: Json) -> str:
        self._n_events += 1
        return named_event(f"response.{kind}", {"sequence_number": self._n_events - 1} | body)

    def _finished(self) -> Json:
        usage, pieces = self.usage(), self.generations[0].pieces
        is_cut = pieces[-1].finish_reason == "length"
        # The reasoning comes first.
        n_reasoning = max((n for n, piece in enumerate(pieces, 1) if piece.reasoning), default=0)
        return self._heading | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output.items,
            "usage": {
                "input_tokens": usage.n_prompt,
                "input_tokens_details": {"cached_tokens": usage.n_cached, "cache_write_tokens": 0},
                "output_tokens": usage.n_new,
                "output_tokens_details": {"reasoning_tokens": n_reasoning},
                "total_tokens": usage.n_prompt + usage.n_new,
            },
        }


def _messages(given: Any) -> list[Json]:
    """An assistant's turn may come as several items: its reasoning, its text and each call."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not given or not all(isinstance(i, dict) for i in given):
        raise ApiError(400, "input must be a text, or a list of one item or more", param="input")
    messages: list[Json] = []
    for index, item in enumerate(given):
        message, last = _message(item, f"input[{index}]"), messages[-1] if messages else {}
        if message == {"role": "assistant", "content": ""} and item.get("type") == "reasoning":
            continue  # another server's, which only that one can read
        parts = {key: part for key, part in message.items() if part and key != "role"}
        if message["role"] != "assistant" or last.get("role") != "assistant":
            messages.append(message)
        elif parts.keys() == {"tool_calls"}:
            last.setdefault("tool_calls", []).extend(parts["tool_calls"])
        elif last["content"] or any(map(last.get, parts)):
            messages.append(message)
        else:
            last |= parts
    return messages


def _message(item: Json, path: str) -> Json:
    id = item.get("call_id")
    match item.get("type") or "message":
        case "message":
            message = {k: v for k, v in item.items() if k not in ("type", "id", "status")}
        case "reasoning":
            reasoning = text_of(item.get("content") or "", f"{path}.content")
            message = {"role": "assistant", "reasoning_content": reasoning}
        case "function_call":
            message = {"role": "assistant", "tool_calls": [{"id": id, "function": item}]}
        case "function_call_output":
            result = item.get("output")  # whose parts may be pictures
            if not (isinstance(result, list) and result):
                result = text_of(result, f"{path}.output")
            message = {"role": "tool", "content": result, "tool_call_id": id}
        case other:
            refuse_feature(f"items of the type {other}", param=f"{path}.type")
    return checked_message(message, path)


Event = tuple[str, Json]

# The two kinds of text, each with its item's id prefix and fields.
ITEMS: dict[str, tuple[str, Json]] = {
    "reasoning_text": ("rs", {"type": "reasoning", "summary": []}),
    "output_text": ("msg", {"type": "message", "role": "assistant"}),
}
CALL = "function_call_arguments"  # the third kind


class Output:
    """A response's items, and the events that tell a stream of them."""

    def __init__(self) -> None:
        self.items: list[Json] = []  # those that are done
        self._open: Json = {}
        self._kind = self._text = ""

    def add(self, piece: Piece, call_parts: Iterable[CallPart]) -> list[Event]:
        events = []
        for kind, text in ("reasoning_text", piece.reasoning), ("output_text", piece.text):
            if text:
                events += self._switch_to(kind)
                self._text += text
                events.append((f"{kind}.delta", self._place() | {"delta": text, "logprobs": []}))
        for part in call_parts:
            events += self._begin_call(part) if part.is_first else []
            self._text += part.arguments
            events.append((f"{CALL}.delta", self._place() | {"delta": part.arguments}))
        if piece.tool_calls:
            events += self._close("completed")
        if piece.finish_reason:
            events += [] if self.items or self._kind else self._switch_to("output_text")
            events += self._close("incomplete" if piece.finish_reason == "length" else "completed")
        return events

    def _switch_to(self, kind: str) -> list[Event]:
        if kind == self._kind:
            return []
        events, (prefix, fields) = self._close("completed"), ITEMS[kind]
        events.append(self._begin(prefix, fields | {"content": []}))
        self._kind, self._text = kind, ""
        return [*events, ("content_part.added", self._place() | {"part": self._part()})]

    def _close(self, status: str) -> list[Event]:
        if not self._kind:
            return []
        place, part, kind, self._kind = self._place(), self._part(), self._kind, ""
        if kind == CALL:
            function = {"name": self._open["name"], "arguments": self._text}
            return [(f"{CALL}.done", place | function), self._end({"status": status} | function)]
        return [
            (f"{kind}.done", place | {"text": self._text, "logprobs": []}),
            ("content_part.done", place | {"part": part}),
            self._end({"status": status, "content": [part]}),
        ]

    def _begin_call(self, part: CallPart) -> list[Event]:
        fields = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": ""}
        events = [*self._close("completed"), self._begin("fc", fields)]
        self._kind, self._text = CALL, ""
        return events

    def _begin(self, prefix: str, fields: Json) -> Event:
        self._open = {"id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress"} | fields
        return "output_item.added", {"output_index": len(self.items), "item": self._open}

    def _end(self, fields: Json) -> Event:
        self.items.append(self._open | fields)
        return "output_item.done", {"output_index": len(self.items) - 1, "item": self.items[-1]}

    def _place(self) -> Json:
        return {"item_id": self._open["id"], "output_index": len(self.items), "content_index": 0}

    def _part(self) -> Json:
        notes: Json = {"annotations": []} if self._kind == "output_text" else {}
        return {"type": self._kind, "text": self._text} | notes
