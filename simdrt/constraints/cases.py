"""Takes a schema's `$ref`s, `allOf`s and choices apart, into cases that can be read directly."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from simdrt.constraints import schemas
from simdrt.constraints.schemas import Schema

Case = list[Schema]  # a value must fit the own keywords of them all

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
# The keywords that hold no schema, and so can judge a value apart from the rest of theirs.
SIFTING = re.compile(
    r"type|enum|const|required|pattern|format|multipleOf"
    r"|(m|exclusiveM)(in|ax)imum|(min|max)(Length|Items|Properties)"
)
MAX_STEPS = 100_000  # choices within choices multiply. The longest schema of fields takes a fifth
BASE = "https://schema.invalid/"  # for a schema with no `$id`; it is never fetched


class Cases:
    def __init__(self, root: Schema) -> None:
        self._named: dict[str, Schema] = {BASE: root}
        self._uris: dict[int, str] = {}  # of each part's `$ref`
        self._n_steps = 0
        self._index(root, BASE)

    def of(self, all_of: Iterable[Any]) -> list[Case]:
        """A value that fits all these schemas fits some case. `oneOf` counts as `anyOf`."""
        cases: list[Case] = [[]]
        for schema in all_of:
            cases = [longer for case in cases for longer in self._joined(case, schema)]
        return cases

    def _target(self, part: Schema) -> Any:
        """What its `$ref` refers to."""
        document, fragment = urldefrag(uri := self._uris.get(id(part), BASE + part["$ref"]))
        found: Any = self._named.get(document if fragment[:1] in "/" else uri, True)
        try:
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return True
        return found

    def _joined(self, case: Case, schema: Any) -> Iterator[Case]:
        """The case with this schema added, once for each way to make the schema's choices."""
        self._n_steps += 1 + len(case) // 8  # a long case takes longer to copy and to search
        if self._n_steps > MAX_STEPS:
            raise ValueError("it is too complex: its choices combine in too many ways")
        if not isinstance(schema, dict) or not schema or id(schema) in map(id, case):
            yield from [] if schema is False else [case]
            return
        if schema.get("not") in ({}, True):  # zod writes an optional value as this or the value
            return
        cases = [[*case, schema]]
        choices = [[each] for each in schema.get("allOf", ())]
        choices += [schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema]
        if "$ref" in schema:
            choices.insert(0, [self._target(schema)])
        for options in choices:
            cases = [c for case in cases for each in options for c in self._joined(case, each)]
        yield from filter(types_of, cases)

    def _index(self, part: Schema, base: str) -> None:
        if isinstance(name := part.get("$id"), str):
            self._named[urljoin(base, name).removesuffix("#")] = part
            base = urldefrag(urljoin(base, name)).url
        if isinstance(anchor := part.get("$anchor"), str):
            self._named[f"{base}#{anchor}"] = part
        if isinstance(ref := part.get("$ref"), str):
            self._uris[id(part)] = base + ref if ref[:1] in "#" else urljoin(base, ref)
        for inner in schemas.children(part):
            self._index(inner, base)


def types_of(case: Case) -> set[str]:
    """Where there are numbers there are integers."""
    types = {*TYPES}
    for given in (part["type"] for part in case if "type" in part):
        own = {given} if isinstance(given, str) else {*given}
        types &= own | {"integer"} if "number" in own else own
    return types


def constants_of(case: Case) -> list[Any] | None:
    """The values that it lists, if it lists them."""
    for part in case:
        if "const" in part or "enum" in part:
            return list(filter(_sieve(case), [part["const"]] if "const" in part else part["enum"]))
    return None


def may_be(cases: list[Case], value: Any) -> bool:
    """As far as can be told without looking at its members."""
    return any(_sieve(case)(value) for case in cases)


def _sieve(case: Case) -> Callable[[Any], bool]:
    own = [{key: value for key, value in part.items() if SIFTING.fullmatch(key)} for part in case]
    return schemas.validator_of({"allOf": [True, *own]}).is_valid


def schemas_at(case: Case, key: str) -> Iterator[Any]:
    """Those that a key's value must fit."""
    for part in case:
        own = [part["properties"][key]] if key in part.get("properties", ()) else []
        for pattern, schema in part.get("patternProperties", {}).items():
            if schemas.validator(json.dumps({"pattern": pattern})).is_valid(key):
                own.append(schema)
        yield from own or [part.get("additionalProperties", True)]
