"""Seeded schemas such as people write, a value for each, and the ways in which models spell it.

The writers use nothing of simdrt's.
"""

import datetime
import ipaddress
import json
import string
import uuid

KEYS = "name", "age", "città", "名前", "olive oil", "text/html", "id", "🙂", "$ref", "xml:lang", "n"
TEXTS = "München", "José Müller", "", "a/b", 'say "hi"', "it's", "x\\y", "a\nb\tc", "😀 ", "}), ]"
TEXTS += "\x00\x7f\x1b", "<b>&", "a: 1, b=2", "\u2028", "[unclosed"
MATCHES = {
    r"^[A-Z]{2}-\d{3}$": ["AB-123"],
    r"^(yes|né|a/b)$": ["né", "a/b"],
    r"^[^,]+, [^,]+$": ["Müller, José", '😀, "x"'],
    r"^[😀-😎à-ÿ]{1,3}$": ["😃é", "😎"],
    r"ü\w": ["München", "a\nüb\n"],
    r"^https?://|\.pdf$": ["https://a.b/c", "é.pdf"],
    r"^(?!ab)[a-zé]+$": ["bé"],
}
FORMATS = {
    "date": lambda rng: str(datetime.date.fromordinal(rng.randint(1, 3_000_000))),
    "date-time": lambda rng: rng.choice(["2024-02-29T23:59:59.5+01:00", "2000-02-29T00:00:00Z"]),
    "email": lambda rng: "o'neil+a/b@example.org",
    "uri": lambda rng: "https://example.org/a%20b?c=d&e#f",
    "uuid": lambda rng: str(uuid.UUID(int=rng.getrandbits(128))),
    "ipv6": lambda rng: str(ipaddress.IPv6Address(rng.getrandbits(128) & ~(2**80 - 2**32))),
    "byte": lambda rng: "a/8+Yg==",
}


def random_case(rng):
    """A schema of an object, and a value that fits it."""
    definitions = {}

    def text():
        said, pattern, name = rng.choice(TEXTS), rng.choice([*MATCHES]), rng.choice([*FORMATS])
        bounds = {"minLength": rng.randint(0, len(said)), "maxLength": len(said) + rng.randrange(2)}
        more, said = rng.choice(
            [
                ({}, said),
                (bounds, said),
                ({"enum": list({said: 0, "Munich": 0, "a": 0})}, said),
                ({"pattern": pattern}, rng.choice(MATCHES[pattern])),
                ({"format": name}, FORMATS[name](rng)),
            ]
        )
        return {"type": "string"} | more, said

    def scalar():
        whole, real = rng.randint(-(10 ** rng.randrange(20)), 2**63 - 1), rng.uniform(-9, 9)
        near = {"minimum": whole - rng.randrange(3), "exclusiveMaximum": whole + 1}
        return rng.choice(
            [
                ({"type": "integer"} | near, whole),
                ({"type": "integer", "multipleOf": 7, "minimum": -70}, 7 * rng.randint(-10, 99)),
                ({"type": "number", "minimum": real, "maximum": real + 0.25}, real),
                ({"type": "number", "exclusiveMinimum": 0}, rng.choice([2.5e-7, 1e21, 3, 0.5])),
                ({"type": "number"}, rng.choice([-0.0, -1.5e-300, whole])),
                ({"type": ["boolean", "null"]}, rng.choice([True, False, None])),
                ({"enum": ["a", 1, 1.5, None, [1]]}, rng.choice([1, 1.5, None, [1]])),
                ({}, rng.choice([{"olive oil": [1, None]}, [], 7, "text"])),
            ]
        )

    def record(depth):
        fields = {key: value(depth - 1) for key in rng.sample(KEYS, rng.randint(1, 5))}
        required = [key for key in fields if rng.random() < 0.4]
        given = {key: v for key, (_, v) in fields.items() if key in required or rng.random() < 0.8}
        listed = [{key: schema} for key, (schema, _) in fields.items()]
        schema = {"type": "object", "required": required}
        if rng.random() < 0.2:
            return schema | {"allOf": [{"properties": each} for each in listed]}, given
        schema["properties"] = {key: schema for key, (schema, _) in fields.items()}
        if rng.random() < 0.2:
            schema["additionalProperties"], given["one more"] = value(depth - 1)
        return schema | rng.choice([{}, {}, {"maxProperties": len(given)}]), given

    def mapping(depth):
        schema, each = value(depth - 1)
        given = dict.fromkeys(rng.sample(KEYS[:-2], rng.randrange(3)), each)
        return {"type": "object", "additionalProperties": schema}, given

    def referred(schema, given):
        definitions[name := f"part{len(definitions)}"] = schema
        return {"$ref": f"#/$defs/{name}"}, given

    def value(depth):
        match rng.randrange(10) if depth > 0 else None:
            case 0:
                return record(depth)
            case 1:
                return mapping(depth)
            case 2:
                (schema, each), count = value(depth - 1), rng.randrange(3)
                bounds = rng.choice([{}, {"minItems": count, "maxItems": 2}])
                return {"type": "array", "items": schema} | bounds, [each] * count
            case 3:
                schemas, values = zip(value(depth - 1), value(depth - 1), strict=True)
                return {"type": "array", "prefixItems": list(schemas)}, list(values)
            case 4:
                options = [value(depth - 1), value(depth - 1), ({"type": "null"}, None)]
                return {"anyOf": [schema for schema, _ in options]}, rng.choice(options)[1]
            case 5:
                return referred(*value(depth - 1))
        return rng.choice([text, scalar])()

    schema, given = rng.choice([record, record, record, mapping])(3)
    schema, given = referred(schema, given) if rng.random() < 0.2 else (schema, given)
    return schema | {"$defs": definitions}, given


class Writer:
    """Shuffles keys, and escapes characters at random, but for those that no encoder escapes."""

    def __init__(self, rng):
        self.rng = rng

    def entries(self, value):
        return self.rng.sample(list(value.items()), len(value))

    def escaped(self, character):
        if character in string.ascii_letters + string.digits + " _-.:":
            return character
        units = character.encode("utf-16-be").hex(" ", 2).split()
        codes = ("".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper))
        usual = json.dumps(character, ensure_ascii=False)[1:-1]
        return self.rng.choice([usual, usual.replace("/", "\\/"), *codes])

    def json(self, value, other=None):
        inner = other or self.json
        if isinstance(value, dict):
            return "{" + ", ".join(f"{inner(k)}: {inner(v)}" for k, v in self.entries(value)) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(inner, value))}]"
        if isinstance(value, str):
            return f'"{"".join(map(self.escaped, value))}"'
        return json.dumps(value)

    def python_value(self, value):
        if isinstance(value, dict | list):
            return self.json(value, self.python_value)
        return self.rng.choice([repr, ascii, self.json])(value)

    def python(self, value):
        return ", ".join(f"{key}={self.python_value(v)}" for key, v in self.entries(value))

    def gemma_value(self, value):
        if isinstance(value, dict):
            return f"{{{self.bare_keys(value)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self.gemma_value, value))}]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    def bare_keys(self, value):
        key = self.rng.choice([str, str, self.gemma_value])
        return ",".join(f"{key(k)}:{self.gemma_value(v)}" for k, v in self.entries(value))

    def xml(self, value):
        written = self.rng.choice([self.json, self.python_value])
        texts = {k: v if isinstance(v, str) else written(v) for k, v in self.entries(value)}
        return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
