"""The JSON schema of a class, or of a function's arguments."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.errors import PydanticUserError
from pydantic.json_schema import GenerateJsonSchema


class _Untitled(GenerateJsonSchema):
    """A field's title only repeats its name, and a model would have to read it."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(described: Any) -> dict[str, Any]:
    try:
        return TypeAdapter(described).json_schema(schema_generator=_Untitled)
    except (PydanticUserError, NameError) as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(f"{described!r} has no JSON schema: {reason}") from None
