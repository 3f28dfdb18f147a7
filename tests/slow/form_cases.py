"""Texts to extract from, and requests that need a call."""

import json

TEXT, WHOLE, REAL, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
DATE, EMAIL = (TEXT | {"format": name} for name in ("date", "email"))


def listing(items):
    return {"type": "array", "items": items}


def one_of(*values):
    return TEXT | {"enum": list(values)}


def record(required=None, /, **fields):
    """All are required, unless `required` names some."""
    names = list(fields) if required is None else required.split()
    return {"type": "object", "properties": fields, "required": names}


PERSON = {"age": WHOLE, "city": TEXT, "name": TEXT}
EXTRACTIONS = [
    ("Maria, 31, lives in Oslo", record("", **PERSON)),
    ("José Müller, 58, lives in München", record(**PERSON)),
    ("Give the name first, then the city and the age. Tom, 7, is from Leeds.", record(**PERSON)),
    ("Dvořák, aged 62, of Praha", record("age", **PERSON)),
    ('{"who": "Zo\\u00eb", "where": "K\\u00f6ln", "years": 19}', record("name", **PERSON)),
    ("田中 lives in 大阪 and is 44.", record("", **PERSON)),
    ("We need 12 chairs by 2024-02-29.", record(due=DATE, item=TEXT, quantity=WHOLE)),
    ("Write to ann.lee@example.org, says Ann Lee.", record("email", email=EMAIL, name=TEXT)),
    ("The lamp costs 19.99 EUR.", record(currency=one_of("USD", "EUR"), item=TEXT, price=REAL)),
    ("Tweet 1234567890123456789 has 42 likes.", record(likes=WHOLE, id=WHOLE | {"maximum": 2**63})),
    (
        "We used a learning rate of 3e-4 for 10 epochs.",
        record(epochs=WHOLE, rate=REAL | {"minimum": 0}),
    ),
    ("Buy milk, eggs and olive oil.", record(items=listing(TEXT) | {"uniqueItems": True})),
    (
        "Dune, by Frank Herbert, came out in 1965.",
        record("title", year=WHOLE, author=TEXT, title=TEXT),
    ),
    ("The hotel was awful and dirty.", record(sentiment=one_of("positive", "neutral", "negative"))),
    (
        "Flight LH-400 goes from Frankfurt to New York.",
        record(destination=TEXT, flight=TEXT | {"pattern": r"^[A-Z]{2}-\d+$"}, origin=TEXT),
    ),
    (
        "The server at 192.168.0.17 listens on port 8080.",
        record(port=WHOLE, ip=TEXT | {"format": "ipv4"}),
    ),
    (
        "It was -3.5 degrees in Tromsø, and snowing.",
        record("", snowing=FLAG, degrees=REAL, place=TEXT),
    ),
    ("Ada is 36 and Alan is 41.", record(people=listing(record("", age=WHOLE, name=TEXT)))),
    (
        "Acme is at 5 Rue de l'Église, Lyon.",
        record(address=record("", city=TEXT, street=TEXT), company=TEXT),
    ),
    ("Stock: 3 apples, 5 pears.", record(stock={"type": "object", "additionalProperties": WHOLE})),
    ("Bob gave no phone number.", record(phone={"type": ["string", "null"]}, name=TEXT)),
    (
        "See https://example.org/a?b=1 for the Guide.",
        record(title=TEXT, url=TEXT | {"format": "uri"}),
    ),
    (
        "Real Madrid beat Bayern 2 to 1.",
        record(loser=TEXT, loser_goals=WHOLE, winner=TEXT, winner_goals=WHOLE),
    ),
    (
        "Marie Curie was born in Warsaw in 1867.",
        record(born=WHOLE, last_name=TEXT, first_name=TEXT, place=TEXT),
    ),
]


def tool(name, description, parameters):
    return {"name": name, "description": description, "parameters": parameters}


TOOLS = {
    "weather": (
        "The weather in a city.",
        record("city", unit=one_of("celsius", "fahrenheit"), days=WHOLE, city=TEXT),
    ),
    "email": ("Sends an email.", record(body=TEXT, subject=TEXT, to=TEXT)),
    "convert": ("Converts money.", record(target=TEXT, source=TEXT, amount=REAL)),
    "search": ("Searches products.", record("", max_price=REAL, color=TEXT, query=TEXT)),
    "book": ("Books a flight.", record(date=DATE, destination=TEXT, origin=TEXT, passengers=WHOLE)),
    "contact": ("Saves a contact.", record("", **PERSON)),
    "translate": ("Translates a text.", record(language=TEXT, text=TEXT)),
    "remind": ("Sets a reminder.", record("text", minutes=WHOLE, tags=listing(TEXT), text=TEXT)),
}
REQUESTS = [
    ("weather", "What is the weather in São Paulo for 3 days, in celsius?"),
    ("weather", "Weather in Zürich?"),
    ("email", "Email bob@example.org with the subject Lunch and say: see you at noon."),
    ("email", "Tell ann@example.org that the report is late. Subject: Report."),
    ("convert", "Convert 250 USD to JPY."),
    ("convert", "How many GBP is 19.5 EUR?"),
    ("search", "Find red shoes under 80 dollars."),
    ("search", "Search for a desk lamp."),
    ("book", "Book a flight from Oslo to Rome on 2025-03-14 for 2 people."),
    ("contact", "Save Maria, 31, who lives in Oslo."),
    ("contact", 'Save this contact: {"name": "Jos\\u00e9 M\\u00fcller", "city": "M\\u00fcnchen"}'),
    ("translate", "Translate 'Où est la gare ?' into German."),
    ("translate", 'Translate into French: She said "no".'),
    ("remind", "Remind me to call Mum in 20 minutes."),
]


def said(text):
    return [{"role": "user", "content": text}]


def after_a_result():
    call = {"id": "a" * 9, "function": {"name": "locate", "arguments": "{}"}}
    return [
        *said("Find out which city I am in, then get its weather."),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"city": "München"})},
    ]


def cases():
    """Messages, the options of a chat, and the schema of the answer or of the arguments."""
    for text, schema in EXTRACTIONS:
        yield said(f"Extract the data from this text.\n\n{text}"), {"json_schema": schema}, schema
    for name, messages in [
        *((n, said(text)) for n, text in REQUESTS),
        ("weather", after_a_result()),
    ]:
        yield messages, {"tools": [tool(name, *TOOLS[name])]}, TOOLS[name][1]
