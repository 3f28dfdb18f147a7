"""The tools that a model is offered, checked."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from simdrt.generation.options import schema_text

MAX_TOOLS = 128  # OpenAI's
NAME = r"[\w.-]{1,128}"
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    description: str
    schema: str  # of its arguments, as JSON

    def for_template(self, shows_schemas: bool) -> dict[str, Any]:
        description = self.description
        if not shows_schemas and re.search(r'"(\$ref|anyOf|oneOf|allOf)":', self.schema):
            description += f"\nThe schema of its arguments: {self.schema}"
        function = {"name": self.name, "description": description}
        return {"type": "function", "function": function | {"parameters": json.loads(self.schema)}}


def checked_tools(given: Any) -> list[Tool]:
    """From functions, classes, or OpenAI's tool objects."""
    if not isinstance(given, list | tuple):
        raise TypeError(f"tools must be a list, not a {type(given).__name__}")
    if len(given) > MAX_TOOLS:
        raise ValueError(f"tools is over the limit of {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for index, each in enumerate(given):
        try:
            tool = _tool(_described(each) if callable(each) else each)
            if tools.setdefault(tool.name, tool) is not tool:
                raise ValueError(f"another tool is named {tool.name} too")
        except (TypeError, ValueError) as error:
            error.args = (f"tools[{index}]: {error}",)
            raise
    return list(tools.values())


def chosen(tools: list[Tool], choice: Any) -> tuple[list[Tool], bool]:
    """Those that may be called, and whether one must be."""
    match choice:
        case "auto":
            return tools, False
        case "none":
            return [], False
        case "required" if tools:
            return tools, True
        case "required":
            raise ValueError('tool_choice is "required", but there are no tools')
        case str(name) | {"function": {"name": name}} | {"type": "function", "name": name}:
            if named := [tool for tool in tools if tool.name == name]:
                return named, True
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    raise ValueError('tool_choice must be "auto", "none", "required", or name one of the tools')


def _described(function: Any) -> dict[str, Any]:
    parameters = json.loads(schema_text(function))
    if parameters.get("type", "object") != "object":
        raise TypeError("it must take its arguments by name")
    for repeated in "title", "description":
        parameters.pop(repeated, None)
    return {
        "name": getattr(function, "__name__", None),
        "description": inspect.cleandoc(function.__doc__ or ""),
        "parameters": parameters,
    }


def _tool(given: Any) -> Tool:
    if not isinstance(given, Mapping):
        raise TypeError(f"a tool must be a function or an object, not a {type(given).__name__}")
    if (kind := given.get("type", "function")) != "function":
        raise ValueError(f"only functions are supported, and not the type {kind!r}")
    match function := given.get("function", given):
        case {"name": str(name)} if re.fullmatch(NAME, name):
            description, parameters = function.get("description") or "", function.get("parameters")
        case _:
            raise ValueError("it needs a name, of up to 128 letters, digits, _, . and -")
    if function is not given and (misplaced := {*given} & {"description", "parameters"}):
        raise ValueError(f"its {misplaced.pop()} must be inside `function`")
    if unknown := {*function} - {"type", "name", "description", "parameters", "strict"}:
        raise ValueError(f"unknown key {unknown.pop()!r}; the arguments' schema is `parameters`")
    if not isinstance(description, str):
        raise TypeError("its description must be a text")
    parameters = NO_PARAMETERS if parameters in (None, {}) else parameters
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ValueError('its parameters must be a schema of the type "object"')
    return Tool(name, description, schema_text({"type": "object"} | parameters))
