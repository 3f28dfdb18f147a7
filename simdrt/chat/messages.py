"""A conversation's messages, from OpenAI's form as any caller gives it to one plain form."""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from simdrt.chat.dialect import Message
from simdrt.chat.pictures import MAX_PICTURES, PARTS, Illustrated, Picture
from simdrt.checks import TooLong, Unsupported, about, is_deeper
from simdrt.tokenizer.chat_template import REASONING_KEYS

# "developer" is OpenAI's newer name for "system"; chat templates know only the older one.
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text"
MEDIA_PARTS = *PARTS, "input_audio", "input_file"
MAX_DEPTH = 40  # enough for the arguments of the deepest schema


def checked_messages(given: Any) -> list[Message]:
    """Copies, in which system messages that stand together are one."""
    if not isinstance(given, list | tuple):
        raise TypeError("messages must be a list of dicts")
    if not given:
        raise ValueError("there must be messages, each with a text for its role and its content")
    checked = [checked_message(each, f"messages[{index}]") for index, each in enumerate(given)]
    messages, names = with_runs_joined(checked, "system"), dict[str, str]()
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if isinstance(id := message.get("tool_call_id"), str) and id in names:
            message.setdefault("name", names[id])  # some templates want it
    return messages


def checked_message(given: Any, path: str) -> Message:
    """Its content is a text, and its calls' arguments are parsed.

    Other keys are the template's to use or drop: clients send an answer back with all that some
    server once put in it.
    """
    with about(path):
        if not isinstance(given, Mapping):
            raise TypeError(f"{path} must be an object, with a role and a content")
        if is_deeper(message := {k: v for k, v in given.items() if v is not None}, MAX_DEPTH):
            raise ValueError(f"{path} is nested over {MAX_DEPTH} levels deep")
    with about(f"{path}.role"):
        if (role := given.get("role")) == "function":
            raise Unsupported("simdrt does not support the role function; use tools")
        if not isinstance(role, str) or role not in ROLES:
            raise ValueError(f"{path}.role must be one of {', '.join(ROLES)}")
    for feature in filter(message.get, ["function_call", "audio"]):
        with about(f"{path}.{feature}"):
            raise Unsupported(f"simdrt does not support {feature}")
    for key in REASONING_KEYS:
        if reasoning := message.pop(key, None):
            message.setdefault("reasoning_content", text_of(reasoning, f"{path}.{key}"))
    if calls := message.pop("tool_calls", None):
        with about(path):
            if role != "assistant" or not isinstance(calls, list | tuple):
                raise ValueError(f"{path}: tool_calls must be a list, in the assistant's message")
            message["tool_calls"] = [_call(call, path) for call in calls]
    return message | {"role": ROLES[role], "content": _content(given, f"{path}.content")}


def text_of(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    with about(path):
        if isinstance(content, list | tuple) and all(isinstance(p, Mapping) for p in content):
            for kind in (part.get("type") for part in content):
                if isinstance(kind, str) and kind not in TEXT_PARTS:
                    where = " here, but only in a user's or a tool's message" * (kind in PARTS)
                    raise Unsupported(f"simdrt does not support content of the type {kind}{where}")
            if all(isinstance(part.get("text"), str) for part in content):
                return "\n".join(part["text"] for part in content)
        raise ValueError(f"{path} must be a text or a list of text parts")


def joined(messages: Sequence[Message]) -> Message:
    """The last, with the texts of all."""
    return messages[-1] | {"content": "\n\n".join(m["content"] for m in messages if m["content"])}


def with_runs_joined(messages: Sequence[Message], *roles: str) -> list[Message]:
    """Those of one of these roles that stand together become one, unless that would lose calls."""
    out = list[Message]()
    for role, run in itertools.groupby(messages, key=lambda message: message["role"]):
        together = list(run)
        is_text = role in roles and not any("tool_calls" in each for each in together[:-1])
        out += [joined(together)] if is_text else together
    return out


def involve_tools(messages: Sequence[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def _content(message: Mapping[str, Any], path: str) -> str:
    match message:
        case {"role": "tool", "content": str(content)}:
            return content
        case {"role": "tool", "content": result} if not _is_parts(result):
            return json.dumps(result, ensure_ascii=False, default=str)
        case {"role": "assistant"} if message.get("content") is None:
            return ""
        case {"role": "user" | "tool", "content": [*parts]} if any(map(_is_picture, parts)):
            with about(path):
                if sum(map(_is_picture, parts)) > MAX_PICTURES:
                    raise too_many_pictures()
                return Illustrated.of(
                    Picture.of_part(each) if _is_picture(each) else text_of([each], path)
                    for each in parts
                )
    return text_of(message.get("content"), path)


def _is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PARTS


def pictures_in(messages: Sequence[Message]) -> dict[str, Picture]:
    """By their places in the texts."""
    texts = [text for each in messages if isinstance(text := each["content"], Illustrated)]
    if sum(text.count(place) for text in texts for place in text.pictures) > MAX_PICTURES:
        raise too_many_pictures()
    return {place: picture for text in texts for place, picture in text.pictures.items()}


def too_many_pictures() -> TooLong:
    return TooLong(f"a chat may have up to {MAX_PICTURES} pictures")


def for_saving(message: Message) -> Message:
    is_illustrated = isinstance(content := message["content"], Illustrated)
    return message | {"content": content.as_parts()} if is_illustrated else message


def _is_parts(result: Any) -> bool:
    """A tool's own list of objects may have a `type` too."""
    return bool(isinstance(result, list) and result) and all(
        isinstance(part, Mapping)
        and part.get("type") in (TEXT_PARTS if "text" in part else MEDIA_PARTS)
        for part in result
    )


def _call(given: Any, path: str) -> Message:
    match given:
        case {"function": {"name": str(name), **rest}} if isinstance(given.get("id", ""), str):
            arguments = rest.get("arguments") or {}
        case _:
            shape = '{"id": ..., "function": {"name": ..., "arguments": ...}}'
            raise ValueError(f"{path}: a call must be {shape}")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: a call's arguments are not JSON: {error}") from None
    if not isinstance(arguments, dict) or is_deeper(arguments, MAX_DEPTH):
        raise ValueError(
            f"{path}: a call's arguments must be an object of up to {MAX_DEPTH} levels"
        )
    function = {"name": name, "arguments": arguments}
    return {"id": given.get("id", ""), "type": "function", "function": function}
