"""What a chat completion and a response have in common: they ask for the assistant's next turn."""

from dataclasses import replace
from typing import Any

from simdrt.generation.chat.tools import checked_tools, chosen
from simdrt.generation.chat.turn import Turn
from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.options import Options
from simdrt.server.fields import Fields, refuse_feature
from simdrt.server.request import TOO_LONG, Starter
from simdrt.server.wire import ApiError, Json, blaming

# "developer" is OpenAI's newer name for "system"; chat templates know only the older one.
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text"
EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh"  # a model reasons or does not
MAX_TEMPLATE_CHARACTERS = 1024  # its variables are switches, and must not carry a second prompt


class TurnFields:
    def __init__(self, fields: Fields, effort: Any, effort_param: str, splits: bool) -> None:
        template_vars = fields.take("chat_template_kwargs", {})
        if not _is_flat_object(template_vars):
            message = "chat_template_kwargs must be an object of flags, numbers and short texts"
            raise ApiError(400, message, param="chat_template_kwargs")
        if effort is not None and effort not in EFFORTS:
            message = f"{effort_param} must be one of {', '.join(EFFORTS)}"
            raise ApiError(400, message, param=effort_param)
        self._think = fields.flag("think", default=None if effort is None else effort != "none")
        if effort is not None and self._think != (effort != "none"):
            raise ApiError(400, f"think contradicts {effort_param}", param="think")
        self._think_param = "think" if effort is None else effort_param
        self.settings = {
            "tools": fields.take("tools", []),
            "tool_choice": fields.take("tool_choice", "auto"),
            "parallel_tool_calls": fields.flag("parallel_tool_calls", default=True),
            "continue_final_message": fields.flag("continue_final_message"),
            "template_vars": template_vars,
            "splits": splits,
        }

    def starter(
        self, model: LoadedModel, messages: list[Json], options: Options, param: str
    ) -> Starter:
        """Each check is made apart first, to name the field at fault."""
        with blaming(param, TOO_LONG):  # before the template and the tokenizer spend time
            model.short_text("".join(message["role"] + message["content"] for message in messages))
        with blaming("tools"):
            tools = checked_tools(self.settings["tools"])
        with blaming("tool_choice"):
            chosen(tools, self.settings["tool_choice"])
        with blaming(param, also={"tools": "tools", "reasoning": self._think_param}):
            options = options if self._think is None else replace(options, think=self._think)
            turn = Turn(model, messages, options, **self.settings)
        with blaming(param, TOO_LONG if turn.prompt_ids else None):
            model.prompt_ids(turn.prompt_ids)
        return turn.generation


def _is_flat_object(given: Any) -> bool:
    is_flat = isinstance(given, dict) and not any(
        isinstance(v, dict | list) for v in given.values()
    )
    return is_flat and len(repr(given)) <= MAX_TEMPLATE_CHARACTERS


def message_of(given: Any, path: str) -> Json:
    """Other keys pass: clients send an answer back with all that some server once put in it."""
    if not isinstance(given, dict):
        raise ApiError(400, f"{path} must be an object", param=path)
    role, content = given.get("role"), given.get("content")
    if role == "function":
        refuse_feature("the role function; use tools", param=f"{path}.role")
    if not isinstance(role, str) or role not in ROLES:
        raise ApiError(400, f"{path}.role must be one of {', '.join(ROLES)}", param=f"{path}.role")
    for feature in "function_call", "audio":
        if given.get(feature):
            refuse_feature(feature, param=f"{path}.{feature}")
    if content is None and ("content" in given or role == "assistant"):  # else it may be mistyped
        content = ""
    kept = {key: given[key] for key in ("tool_calls", "tool_call_id") if given.get(key)}
    if "tool_calls" in kept and isinstance(given.get("reasoning_content"), str):
        kept["reasoning_content"] = given["reasoning_content"]  # it goes on after the results
    return {"role": ROLES[role], "content": text_of(content, f"{path}.content"), **kept}


def text_of(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for kind in (part.get("type") for part in content):
            if isinstance(kind, str) and kind not in TEXT_PARTS:
                refuse_feature(f"content of the type {kind}", param=path)
        if all(isinstance(part.get("text"), str) for part in content):
            return "\n".join(part["text"] for part in content)
    raise ApiError(400, f"{path} must be a text or a list of text parts", param=path)
