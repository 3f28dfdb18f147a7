"""The tools that a model is offered, and the calls of them that it writes."""

import contextlib
import hashlib
import inspect
import json
import logging
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from simdrt.chat.dialect import ID_LENGTH, CallStyle
from simdrt.chat.notations import without_start_of
from simdrt.checks import RepeatedKey, flag
from simdrt.errors import SimdrtError
from simdrt.generation.options import schema_text
from simdrt.generation.output import CallPart, ToolCall

if TYPE_CHECKING:
    from simdrt.constraints.forms import Form

logger = logging.getLogger(__name__)

MAX_TOOLS = 128  # OpenAI's
NAME = r"[\w.-]{1,128}"
KEYS = {"type", "name", "description", "parameters", "strict"}
KEYS |= {"allowed_callers", "async", "async_", "defer_loading", "output_schema"}  # change no call
OBJECT = {"type": "object"}  # which people also leave out, or call "dict"
OTHER_TYPES = "null", "boolean", "integer", "number", "string", "array"
REREAD = 1.03  # arguments that are not JSON are read again when they have grown so, for linear time
NO_PARAMETERS = OBJECT | {"properties": {}, "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    description: str
    schema: str  # of its arguments, as JSON
    is_strict: bool  # a schema that cannot be used in full is refused
    forms: dict[str, "Form"]  # by notation: a request compiles each once, before it is scheduled
    python_type: Any = None  # the function or class that it was made from

    def form(self, notation: str) -> "Form":
        """Of its arguments."""
        from simdrt.constraints.forms import arguments_form  # imports llguidance

        if notation not in self.forms:
            try:
                form = arguments_form(self.schema, notation, self.is_strict)
            except ValueError as error:
                raise ValueError(f"tools: {self.name}: {error}") from None
            self.forms[notation] = form._replace(python_type=self.python_type)
        return self.forms[notation]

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
            tool = _from_python(each) if callable(each) else _tool(each)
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
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):  # a chat completion nests it
                case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                    names = {chosen(tools, each)[0][0].name for each in allowed if names_one(each)}
                    if all(map(names_one, allowed)):
                        return chosen([tool for tool in tools if tool.name in names], mode)
            raise ValueError(
                'allowed_tools needs `tools` by name, and a mode, "auto" or "required"'
            )
        case str(name) | {"function": {"name": name}} | {"type": "function", "name": name}:
            if named := [tool for tool in tools if tool.name == name]:
                return named, True
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    raise ValueError('tool_choice must be "auto", "none", "required", or name one of the tools')


def names_one(choice: Any) -> bool:
    """Whether this `tool_choice` asks for one call of one tool."""
    if isinstance(choice, Mapping):
        return choice.get("type") != "allowed_tools"
    return choice not in ("auto", "none", "required")


def _from_python(function: Any) -> Tool:
    parameters = json.loads(schema_text(function))
    if parameters.get("type", "object") != "object":
        raise TypeError("it must take its arguments by name")
    for repeated in "title", "description":
        parameters.pop(repeated, None)
    described = {
        "name": getattr(function, "__name__", None),
        "description": inspect.cleandoc(function.__doc__ or ""),
        "parameters": parameters,
    }
    return _tool(described)._replace(python_type=function)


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
    if unknown := {key for key, value in function.items() if value is not None} - KEYS:
        raise ValueError(f"unknown key {unknown.pop()!r}; the arguments' schema is `parameters`")
    if "direct" not in (function.get("allowed_callers") or ["direct"]):
        raise ValueError('its allowed_callers must include "direct": no program is run here')
    if not isinstance(description, str):
        raise TypeError("its description must be a text")
    parameters = NO_PARAMETERS if parameters in (None, {}) else parameters
    if not isinstance(parameters, dict) or parameters.get("type") in OTHER_TYPES:
        raise ValueError('its parameters must be a schema of the type "object"')
    is_strict = flag("strict", function.get("strict") or given.get("strict") or False)
    return Tool(name, description, schema_text(OBJECT | parameters | OBJECT), is_strict, {})


class CallParser:
    """Reads calls as their text comes. One that fails a check past any grammar stays text."""

    def __init__(self, style: CallStyle, tools: list[Tool], salt: str) -> None:
        """`salt` makes the ids: they differ from turn to turn, and repeat with the seed."""
        head, self._tail = style.call.split("$arguments")
        pattern = re.escape(head).replace(r"\$name", f"({NAME})").replace(r"\$id", r"\w+")
        self._head, self._style, self._salt = re.compile(pattern), style, salt
        self._forms = {tool.name: tool.form(style.notation) for tool in tools}
        self._unparsed, self._refused, self.problem = "", "", "it cannot be read"
        self.calls: list[ToolCall] = []

    def add(self, text: str) -> tuple[ToolCall, ...]:
        n_before = len(self.calls)
        for character in text:
            self._unparsed += character
            if self._unparsed.endswith(self._tail):  # which may also stand inside a string
                with contextlib.suppress(ValueError, RecursionError):
                    self._parse()
        return tuple(self.calls[n_before:])

    def parts(self) -> tuple[CallPart, ...]:
        """For a `CallStreamer`."""
        return ()

    def leftovers(self, is_cut: bool) -> str:
        """The text of calls that were refused or cut short."""
        is_all_parsed = self.calls and self._style.layout[-1].startswith(self._unparsed)
        return self._refused + ("" if is_all_parsed and not self._refused else self._unparsed)

    def _parse(self) -> None:
        text = self._unparsed
        if not (head := self._head.search(text)) or head[1] not in self._forms:
            return
        name, written = head[1], text[head.end() : len(text) - len(self._tail)]
        if (arguments := self._fitting(written, self._forms[name])) is None:
            self._refuse(text)
        else:
            self._accept(ToolCall(id=self._next_id(), name=name, arguments=arguments), written)
        self._unparsed = ""

    def _next_id(self) -> str:
        return hashlib.sha256(f"{self._salt} {len(self.calls)}".encode()).hexdigest()[:ID_LENGTH]

    def _accept(self, call: ToolCall, written: str) -> None:
        self.calls.append(call)

    def _refuse(self, text: str) -> None:
        logger.warning("a call stays text, since it does not fit its tool's schema")
        self._refused += text

    def _fitting(self, written: str, form: "Form") -> dict[str, Any] | None:
        """The first reading of the arguments that fits."""
        try:
            for arguments in self._style.arguments.read(written, form.schema):
                if not (problem := form.misfit(arguments)):
                    return arguments
                self.problem = problem
        except RepeatedKey as error:
            self.problem = str(error)
        return None


class CallStreamer(CallParser):
    """Also gives each call's arguments as they are written. What is sent cannot become text
    again, so a call that then misfits is an error."""

    def __init__(self, style: CallStyle, tools: list[Tool], salt: str) -> None:
        super().__init__(style, tools, salt)
        self._parts: list[CallPart] = []
        self._sent: str | None = None  # of the call that has begun
        self._next_reading = 0

    def parts(self) -> tuple[CallPart, ...]:
        """Those that are new."""
        head, notation = self._head.search(self._unparsed), self._style.arguments
        if head and head[1] in self._forms and len(self._unparsed) >= self._next_reading:
            written = without_start_of(self._tail, self._unparsed[head.end() :])
            self._send(head[1], notation.begun(written, self._forms[head[1]].schema))
            self._next_reading = int(len(self._unparsed) * (REREAD if notation.text_ends else 1))
        parts, self._parts = tuple(self._parts), []
        return parts

    def leftovers(self, is_cut: bool) -> str:
        if self._sent is None:
            return super().leftovers(is_cut)
        if not is_cut:
            self._refuse(self._unparsed)
        return ""

    def _send(self, name: str, so_far: str) -> None:
        new, is_first = so_far[len(self._sent or "") :], self._sent is None
        if new or is_first:
            self._parts.append(CallPart(len(self.calls), self._next_id(), name, new, is_first))
            self._sent = (self._sent or "") + new

    def _accept(self, call: ToolCall, written: str) -> None:
        whole = self._style.arguments.whole(written, call.arguments)
        if not whole.startswith(self._sent or ""):
            self._refuse(written)
        self._send(call.name, whole)
        self._sent, self._next_reading = None, 0
        super()._accept(call, written)

    def _refuse(self, text: str) -> None:
        raise SimdrtError(f"the model's call does not fit its tool: {self.problem}")


def in_openai_form(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
