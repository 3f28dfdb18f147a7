"""JSON schemas: how one is put to llguidance, and whether a value fits one."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from simdrt.checks import is_deeper, refuse_constant

Schema = dict[str, Any]

MAX_DEPTH = 32  # levels of objects and arrays, as it is written

# With one way to space it, all that stands between two values is forced. This is `json.dumps`'s.
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

MAPS_OF_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"
COMBINERS = "allOf", "anyOf", "oneOf"
HOLDERS_OF_SCHEMAS = "items", "prefixItems", "additionalProperties", *COMBINERS
SHAPING = {"properties", "required", "items", "prefixItems", "minProperties", "enum", "const"}
OPENING = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}
KEYWORD = re.compile(r"type|enum|const|required|properties|items|pattern|format|m[iau]|[a-z]+[A-Z]")

# What libraries write and llguidance refuses, though it asks for nothing.
IDLE_FORMATS = "password", "binary", "path", "file-path", "directory-path"
IDLE = [("uniqueItems", False), ("propertyNames", {"type": "string"})]
IDLE += [("format", name) for name in IDLE_FORMATS]
MAX_EXACT = 2**53  # llguidance holds numbers as floats


def parse(text: str) -> Schema:
    try:
        schema = json.loads(text, parse_constant=refuse_constant)
    except json.JSONDecodeError as error:
        raise ValueError(f"it must be the schema itself, and is not JSON: {error}") from None
    except RecursionError:
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep") from None
    if is_deeper(schema, MAX_DEPTH):
        raise ValueError(f"it is nested over {MAX_DEPTH} levels deep")
    if isinstance(schema, bool):
        return {"allOf": [schema]}
    if not isinstance(schema, dict):
        raise ValueError('it must be a JSON object, such as {"type": "string"}')
    if "x-guidance" in schema:  # it could tell llguidance to pass over keywords
        raise ValueError("the keyword x-guidance is not supported")
    if isinstance(draft := schema.get("$schema"), str):  # as people spell the two that they know
        schema["$schema"] = re.sub(r"^https(?=://json-schema.org/draft-0)", "http", draft)
        if re.fullmatch(r"https?://json-schema.org/schema#?", draft):
            del schema["$schema"]
    return schema


def is_mistaken(schema: Schema) -> bool:
    """Whether it seems to be something else, such as an example of the answer."""
    words = [key for key in schema if key[:1] != "$" and key not in ("title", "description")]
    return bool(words) and "$ref" not in schema and not any(map(KEYWORD.match, words))


def lark_of(schema: Schema) -> str:
    return f"start: %json {json.dumps(schema | {'x-guidance': SPACING})}"


def simplified(schema: Schema) -> Schema:
    """A copy that llguidance can take. Whatever fits it fits the original."""
    copy = json.loads(json.dumps(schema))
    parts = list(_parts(copy))
    tags = [part["discriminator"] for part in parts if isinstance(part.get("discriminator"), dict)]
    for part in parts:
        for key, _ in [each for each in IDLE if each in part.items()]:
            del part[key]
        if (
            version := re.fullmatch(r"uuid(\d)", str(part.get("format")))
        ) and "pattern" not in part:
            part |= {"format": "uuid", "pattern": f"^.{{14}}{version[1]}.{{4}}[89ab]"}
        for value in part["enum"] if isinstance(part.get("enum"), list) else [part.get("const")]:
            if isinstance(value, int) and abs(value) > MAX_EXACT and value != float(str(value)):
                raise ValueError(f"the constant {value} has more digits than a float")
        for key, sign in {"minimum": -1, "maximum": 1}.items():  # of an int64 or a double
            if isinstance(part.get(key), int | float) and sign * part[key] > MAX_EXACT:
                part[key] = sign * MAX_EXACT
        match part.get("properties"), part.get("required", []):
            case dict(listed), list(required):  # a tag with a default would let cases overlap
                missing = [k for k in listed if k not in required]
                if names := [k for k in missing if any(k == t.get("propertyName") for t in tags)]:
                    part["required"] = required + names
    return copy


def closed(schema: Schema) -> Schema:
    """Objects that list their properties get no others, which a small model would go on making up.

    That only narrows what fits. But where two schemas describe one object, it would shut out the
    properties of both.
    """
    copy = json.loads(json.dumps(schema))
    parts = list(_parts(copy))
    if not any(map(_is_intersection, parts)):
        for part in parts:
            match part.get("properties"), part.get("required", []):
                case dict(listed), list(required) if listed and not OPENING & part.keys():
                    if all(isinstance(name, str) and name in listed for name in required):
                        part["additionalProperties"] = False
            if "properties" in part and not {"type", "enum", "const"} & part.keys():
                part["type"] = "object"  # which whoever left it out meant
    return copy


def _parts(schema: Any) -> Iterator[Schema]:
    """It and the schemas inside it. It has not been checked yet, so anything may stand anywhere."""
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in MAPS_OF_SCHEMAS and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif key in HOLDERS_OF_SCHEMAS:
                yield from _parts(value)


def _is_intersection(schema: Schema) -> bool:
    n_sources = sum(key in schema for key in ("$ref", *COMBINERS)) + bool(SHAPING & schema.keys())
    return n_sources > 1 or (isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1)


def misfit(schema: str, value: Any) -> str | None:
    """What is wrong with the value, if anything."""
    try:
        validator(schema).validate(value)
    except ValueError as error:
        return explained(error)
    return None


@functools.lru_cache(64)
def validator(schema: str) -> Any:
    """It fetches no `$ref`, and its patterns take linear time."""
    patterns = jsonschema_rs.RegexOptions()
    return jsonschema_rs.validator_for(
        parse(schema), offline=True, validate_formats=False, pattern_options=patterns
    )


def explained(error: ValueError) -> str:
    path = "/".join(map(str, getattr(error, "instance_path", ())))
    return getattr(error, "message", str(error)) + (f" (at {path})" if path else "")
