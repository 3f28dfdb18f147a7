"""A conversation's messages: as callers give them, and as a template can take them."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from simdrt.checks import is_deeper
from simdrt.generation.chat.dialect import (
    AFTER_RESULTS,
    INSTRUCTIONS,
    RESULT,
    CallStyle,
    Dialect,
    Message,
)

MAX_DEPTH = 40  # enough for the arguments of the deepest schema


def checked_messages(given: Any) -> list[Message]:
    """Copies. Each has a text for its content, and its calls' arguments are parsed."""
    if not isinstance(given, list | tuple) or not all(isinstance(m, Mapping) for m in given):
        raise TypeError("messages must be a list of dicts")
    if not given:
        raise ValueError("there must be messages, each with a text for its role and its content")
    messages, names = [], dict[str, str]()
    for index, each in enumerate(given):
        try:
            messages.append(message := _message(dict(each)))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"messages[{index}]: {error}") from None
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if isinstance(id := message.get("tool_call_id"), str) and id in names:
            message.setdefault("name", names[id])  # some templates want it
    return messages


def _message(message: Message) -> Message:
    role, content, calls = message.get("role"), message.get("content"), message.pop("tool_calls", 0)
    if role == "tool" and not isinstance(content, str) and "content" in message:
        message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif role == "assistant" and content is None:
        message["content"] = ""
    if not isinstance(role, str) or not isinstance(message.get("content"), str):
        raise ValueError("it must have a text for its role and its content")
    if calls:
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise ValueError("tool_calls must be a list, in a message of the assistant's")
        message["tool_calls"] = list(map(_call, calls))
    if is_deeper(message, MAX_DEPTH):
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
    return message


def _call(given: Any) -> Message:
    match given:
        case {"function": {"name": str(name), **rest}} if isinstance(given.get("id", ""), str):
            arguments = rest.get("arguments") or {}
        case _:
            raise ValueError(
                'a call must be {"id": ..., "function": {"name": ..., "arguments": ...}}'
            )
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"a call's arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be a JSON object")
    function = {"name": name, "arguments": arguments}
    return {"id": given.get("id", ""), "type": "function", "function": function}


def involve_tools(messages: Sequence[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def spelled_out(messages: list[Message], tools: list[Message], dialect: Dialect) -> list[Message]:
    """Writes into their text whatever the template would drop."""
    out = list[Message]()
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        if role == "tool" and not dialect.writes_results:  # as one turn, since turns must alternate
            results = [RESULT.substitute(result=message["content"]) for message in run]
            out.append({"role": "user", "content": "\n".join([*results, AFTER_RESULTS])})
        else:
            out += run if dialect.writes_calls else (_with_calls(m, dialect.style) for m in run)
    if tools and not dialect.lists_tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = INSTRUCTIONS.substitute(tools=listing)
        if out[0]["role"] == "system":
            out[0] = out[0] | {"content": f"{out[0]['content']}\n\n{instructions}"}
        elif dialect.has_system:
            out.insert(0, {"role": "system", "content": instructions})
        else:
            out[0] = out[0] | {"content": f"{instructions}\n\n{out[0]['content']}"}
    return out


def _with_calls(message: Message, style: CallStyle) -> Message:
    if "tool_calls" not in message:
        return message
    parts = message["content"], style.written(message["tool_calls"])
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}
