"""/v1/responses: a chat in OpenAI's newer form, with no state kept between requests."""

import time
import uuid
from dataclasses import replace
from typing import Any

from simdrt.generation.results import Piece
from simdrt.server.fields import Fields, refuse_feature
from simdrt.server.request import ApiRequest, Starter
from simdrt.server.response_output import Output
from simdrt.server.turns import TurnFields, message_of, text_of
from simdrt.server.wire import ApiError, Json, blaming, event

HARMLESS_INCLUDES = ["reasoning.encrypted_content"]  # the reasoning is given in the clear


class ResponseRequest(ApiRequest):
    def _read(self, fields: Fields) -> None:
        self._input, self._instructions = fields.take("input"), fields.take("instructions")
        text = fields.object("text", "format", "verbosity")
        reasoning = fields.object("reasoning", "effort", "summary", "generate_summary")
        if text.get("verbosity") not in (None, "medium"):
            refuse_feature("text.verbosity", param="text.verbosity")
        if fields.take("include", []) not in ([], HARMLESS_INCLUDES):
            refuse_feature("include", param="include")
        fields.take("stream_options")  # its one setting pads the events
        self._set_format(text.get("format"), "text.format")
        self._turn = TurnFields(fields, reasoning.get("effort"), "reasoning.effort", splits=True)
        limit = fields.token_limit("max_output_tokens")
        self._options = options = replace(self._options, max_tokens=limit)
        self._output, self._n_events = Output(), 0
        self._heading = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._service.model_id,
            "instructions": self._instructions,
            "max_output_tokens": limit,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "text": {"format": text.get("format") or {"type": "text"}},
            **{k: self._turn.settings[k] for k in ("tools", "tool_choice", "parallel_tool_calls")},
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "store": False,
        }
        with blaming(None):  # what is given back must be JSON, which 1e999 is no longer
            event(self._heading)

    def _starters(self) -> list[Starter]:
        messages = _messages(self._input)
        if self._instructions is not None:
            rules = text_of(self._instructions, "instructions")
            messages.insert(0, {"role": "system", "content": rules})
        while [message["role"] for message in messages[:2]] == ["system"] * 2:  # templates want one
            messages[0]["content"] += "\n\n" + messages.pop(1)["content"]
        return [self._turn.starter(self._model, messages, self._options, "input")]

    def whole(self) -> Json:
        for piece in self.generations[0].pieces:
            self._output.add(piece)
        return self._finished()

    def opening_events(self) -> str:
        begun = {"response": self._heading | {"status": "in_progress", "output": []}}
        return self._event("created", begun) + self._event("in_progress", begun)

    def events(self, index: int, piece: Piece) -> str:
        return "".join(self._event(*each) for each in self._output.add(piece))

    def closing_events(self) -> str:
        response = self._finished()
        return self._event(response["status"], {"response": response})

    def error_event(self, error: ApiError) -> str:
        failure = {"code": "server_error", "message": str(error)}
        response = self._heading | {"status": "failed", "output": [], "error": failure}
        return self._event("failed", {"response": response})

    def _event(self, kind: str, body: Json) -> str:
        self._n_events += 1
        heading = {"type": f"response.{kind}", "sequence_number": self._n_events - 1}
        return f"event: response.{kind}\n{event(heading | body)}"

    def _finished(self) -> Json:
        usage, pieces = self.usage(), self.generations[0].pieces
        is_cut = pieces[-1].finish_reason == "length"
        return self._heading | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output.items,
            "usage": {
                "input_tokens": usage.n_prompt,
                "input_tokens_details": {"cached_tokens": usage.n_cached, "cache_write_tokens": 0},
                "output_tokens": usage.n_new,
                "output_tokens_details": {"reasoning_tokens": _n_reasoning_tokens(pieces)},
                "total_tokens": usage.n_prompt + usage.n_new,
            },
        }


def _n_reasoning_tokens(pieces: list[Piece]) -> int:
    """It comes first."""
    return max((count for count, piece in enumerate(pieces, 1) if piece.reasoning), default=0)


def _messages(given: Any) -> list[Json]:
    """An assistant's turn may come as several items: its reasoning, its text and each call."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list) or not given or not all(isinstance(i, dict) for i in given):
        raise ApiError(400, "input must be a text, or a list of one item or more", param="input")
    messages, reasoning = list[Json](), ""
    for index, item in enumerate(given):
        path, id = f"input[{index}]", item.get("call_id")
        match item.get("type") or "message":
            case "message":
                messages.append(message_of(item, path))
            case "reasoning":
                reasoning = text_of(item.get("content") or "", f"{path}.content")
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                turn, function = messages[-1], {k: item.get(k) for k in ("name", "arguments")}
                earlier = turn["tool_calls"] if isinstance(turn.get("tool_calls"), list) else []
                turn["tool_calls"] = [*earlier, {"id": id, "function": function}]
                if reasoning:
                    turn["reasoning_content"], reasoning = reasoning, ""
            case "function_call_output":
                result = text_of(item.get("output"), f"{path}.output")
                messages.append({"role": "tool", "content": result, "tool_call_id": id})
            case other:
                refuse_feature(f"items of the type {other}", param=f"{path}.type")
        if messages and messages[-1]["role"] == "user" and item.get("type") != "reasoning":
            reasoning = ""
    return messages
