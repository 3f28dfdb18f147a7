"""The JSON schema of a class or of a function's arguments, and whether a class takes a value."""

import json
import re
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.errors import PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

INTEGER = "-?(0|[1-9][0-9]*)"
KEY_PATTERNS = {"integer": INTEGER, "number": rf"{INTEGER}(\.[0-9]+)?", "boolean": "true|false"}
ZONES = {"naive": "{}-local", None: "iso-{}"}  # the formats with no offset, and with or without


class _Exact(GenerateJsonSchema):
    """Pydantic's own schemas for these types let through what it refuses, or the reverse."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it only repeats the field's name, and a model would have to read it

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _moment("date-time", schema)

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _moment("time", schema)

    def timedelta_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string", "format": "iso-duration"}

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        number = super().decimal_schema(schema)["anyOf"][0]
        sign = "" if number.get("minimum", number.get("exclusiveMinimum", -1)) >= 0 else "-?"
        whole, fraction = "[0-9]+", r"(\.[0-9]+)?"
        if (places := schema.get("decimal_places")) is not None:
            fraction = rf"(\.[0-9]{{1,{places}}})?" if places else ""
            number.setdefault("multipleOf", float(f"1e-{places}"))
            if (n_whole := schema.get("max_digits", 0) - places) > 0:
                whole = f"[0-9]{{1,{n_whole}}}"
                number = {
                    "exclusiveMinimum": -(10**n_whole),
                    "exclusiveMaximum": 10**n_whole,
                } | number
        return {"anyOf": [number, {"type": "string", "pattern": f"^{sign}{whole}{fraction}$"}]}

    def url_schema(self, schema: Any) -> dict[str, Any]:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        return super().url_schema(schema) | ({"pattern": f"^({schemes}):."} if schemes else {})

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        described = super().dict_schema(schema)
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        if "patternProperties" in described:
            described["additionalProperties"] = False
        elif (kind := str(keys.get("type"))) in KEY_PATTERNS:
            values = keys.get("enum", [keys["const"]] if "const" in keys else [])
            listed, pattern = list(map(json.dumps, values)), f"^({KEY_PATTERNS[kind]})$"
            described["propertyNames"] = {"enum": listed} if listed else {"pattern": pattern}
        return described


def _moment(name: str, schema: Any) -> dict[str, Any]:
    return {"type": "string", "format": ZONES.get(schema.get("tz_constraint"), "{}").format(name)}


def schema_of(described: Any) -> dict[str, Any]:
    try:
        return TypeAdapter(described).json_schema(schema_generator=_Exact)
    except (PydanticUserError, NameError) as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(f"{described!r} has no JSON schema: {reason}") from None


def misfit(described: Any, value: Any) -> str | None:
    """The field and the kind of its error. A validator's own message might quote the value."""
    try:
        TypeAdapter(described).validate_json(json.dumps(value))
    except ValidationError as error:
        first = error.errors()[0]
        fields = [
            step for step in first["loc"] if step in getattr(described, "__annotations__", ())
        ]
        return f"its class refuses {fields[0] if fields else 'it'} ({first['type']})"
    return None
