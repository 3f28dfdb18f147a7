"""Seeded JSON schemas that a model can finish in a few hundred tokens."""

import json

import jsonschema

KEYS = "name", "age", "città", "名前", "a b", 'say "hi"', "tags", "größe", "id", "🙂", "x\\y"
WORDS = "red", "green", "né", "日本", "re", 'a"b', "", "<|im_end|>", "e\N{COMBINING ACUTE ACCENT}"
PATTERNS = r"^[A-Z]{2}-\d{3}$", r"^(yes|no)$", r"^[а-я]{1,5}$", r"^\w{1,6}@[a-z]{1,4}\.org$"  # noqa: RUF001


def random_schema(rng):
    definitions = {}

    def scalar():
        low = rng.randint(-50, 50)
        return rng.choice(
            [
                {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 12)},
                {"type": "string", "pattern": rng.choice(PATTERNS)},
                {"type": "string", "format": rng.choice(["date", "ipv4"])},
                {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 999)},
                {"type": "integer", "exclusiveMinimum": 0, "maximum": 500, "multipleOf": 7},
                {"type": "number", "minimum": low + 0.5, "exclusiveMaximum": low + 9.25},
                {"type": ["boolean", "null"]},
                {"enum": [*rng.sample(WORDS, 3), rng.choice([1, None, 2.5, [1]])]},
                {"const": rng.choice(WORDS)},
            ]
        )

    def record(depth):
        keys = rng.sample(KEYS, rng.randint(1, 4))
        schema = {"type": "object", "properties": {key: value(depth - 1) for key in keys}}
        schema["required"] = [key for key in keys if rng.random() < 0.7]
        return schema | rng.choice([{}, {"additionalProperties": False}])

    def value(depth):
        match rng.randrange(8) if depth else None:
            case 0:
                return record(depth)
            case 1:
                bounds = {"minItems": rng.randint(0, 2), "maxItems": 3}
                return {"type": "array", "items": value(depth - 1)} | bounds
            case 2:
                return {"anyOf": [value(depth - 1), {"type": "null"}]}
            case 3:
                part = value(depth - 1)
                definitions[name := f"part{len(definitions)}"] = part
                return {"$ref": f"#/$defs/{name}"}
        return scalar()

    return record(3) | {"$defs": definitions}


def check(schema, done):
    """With a validator that simdrt does not use."""
    assert done.finish_reason in ("stop", "length")
    if done.finish_reason == "stop":
        jsonschema.validate(json.loads(done.text), schema)
