"""How fast constrained answers come: beside free ones, and beside llama-server's.

python bench/forms.py MODEL.gguf [--llama-server "PROGRAM FLAGS"]
"""

import argparse
import contextlib
import itertools
import json
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import openai
from common import alternate, print_header, print_row

import simdrt

TEXT, INTEGER, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
ASK = "Extract the sender's {} from this email, as JSON.\n\n{}"
EMAILS = [
    "Hi, I am Maria Lopez from Acme in Madrid. We need 12 chairs, and it is urgent.",
    "Hello. Tom Baker here, of Northwind, Leeds. Please send 3 lamps whenever you can.",
    "Globex in Osaka would like 40 desks by tomorrow. Regards, Yuki Tanaka",
    "My name is Omar Haddad. I buy for Initech in Cairo, and want 7 printers. No hurry.",
    "This is Anna Berg at Volta, Oslo. Our 150 cables are late, and we cannot wait!",
    "Could Hooli get 25 screens at its Austin office next year? Thanks, Raj Patel",
]
FIELDS = {
    "name": TEXT,
    "company": TEXT,
    "city": TEXT,
    "quantity": INTEGER,
    "urgent": FLAG,
}
LONG_NAMES = "sender_name", "company_name", "office_city", "quantity_ordered", "is_urgent"
TOPICS = "the sea", "an old bridge", "bees", "a night train", "bread", "the moon"
N_FREE_TOKENS = 48


def record(fields: dict[str, Any]) -> dict[str, Any]:
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


RECORDS = {
    "short keys": record(FIELDS),
    "long keys": record(dict(zip(LONG_NAMES, FIELDS.values(), strict=True))),
}
EXTRACTIONS = [ASK.format("name, company, city, quantity and urgency", email) for email in EMAILS]
STORIES = [f"Write a long story about {topic}." for topic in TOPICS]


def said(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def decode(model: simdrt.Model, prompts: list[str], **options: Any) -> dict[str, float]:
    """As `decode_tps` counts: from the first token that is chosen."""
    replies = [model.chat(said(prompt), temperature=0, **options) for prompt in prompts]
    n_tokens = sum(len(reply.token_ids) for reply in replies)
    seconds = sum(len(reply.token_ids) / reply.decode_tps for reply in replies)
    n_forced = sum(reply.n_forced for reply in replies)
    return {"tps": n_tokens / seconds, "forced": n_forced / n_tokens}


def against_free(model: simdrt.Model, rounds: int) -> None:
    story = partial(decode, model, STORIES, max_tokens=N_FREE_TOKENS)
    sides = {
        "plain": story,
        "in a string": partial(story, json_schema={"type": "string", "pattern": "^[^\\n]{300,}$"}),
        **{
            f"record, {name}": partial(decode, model, EXTRACTIONS, json_schema=schema)
            for name, schema in RECORDS.items()
        },
        "record, short keys, --speculate off": partial(
            decode, model, EXTRACTIONS, json_schema=RECORDS["short keys"], speculate="off"
        ),
    }
    figures = alternate(sides, rounds)
    print_header("Answer", "tokens/s", "Over plain", "Forced")
    for name, each in figures.items():
        ratio = each["tps"] / figures["plain"]["tps"]
        print_row(name, f"{each['tps']:.0f}", f"{ratio:.2f}", f"{each['forced']:.0%}")


@contextlib.contextmanager
def served(command: list[str]) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--port", str(port)], stdout=quiet, stderr=quiet) as server:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            while server.poll() is None:
                with contextlib.suppress(openai.APIError):
                    client.chat.completions.create(model="", messages=said("Hi"), max_tokens=1)
                    break
            yield client
        finally:
            server.kill()


def extractor(client: openai.OpenAI, schema: dict[str, Any]) -> Callable[[], dict[str, float]]:
    format: Any = {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}
    numbers = itertools.count(100)  # so that no server has seen the email before

    def extract() -> dict[str, float]:
        time.sleep(0.2)  # the other server's threads stop spinning
        start, n_tokens = time.perf_counter(), 0
        for prompt in EXTRACTIONS:
            messages: Any = said(prompt.replace("\n\n", f"\n\n{next(numbers)}: "))
            answer = client.chat.completions.create(
                model="", messages=messages, temperature=0, response_format=format
            )
            assert json.loads(answer.choices[0].message.content).keys() == {*schema["required"]}
            n_tokens += answer.usage.completion_tokens
        return {"seconds": (time.perf_counter() - start) / len(EMAILS), "n": n_tokens / len(EMAILS)}

    return extract


def against_llama_server(path: str, program: str, n_threads: int, rounds: int) -> None:
    with (
        served([sys.executable, "-m", "simdrt", "serve", path]) as ours,
        served([*shlex.split(program), "-m", path, "-t", str(n_threads)]) as theirs,
    ):
        print_header(
            "Record", "simdrt, s (tokens)", "llama-server, s (tokens)", "Share of its time"
        )
        for name, schema in RECORDS.items():
            sides = {"ours": extractor(ours, schema), "theirs": extractor(theirs, schema)}
            a, b = alternate(sides, rounds).values()
            cells = (f"{each['seconds']:.3f} ({each['n']:.0f})" for each in (a, b))
            print_row(name, *cells, f"{a['seconds'] / b['seconds']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server", metavar="COMMAND")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    model = simdrt.load(args.model)
    against_free(model, args.rounds)
    if args.llama_server:
        against_llama_server(args.model, args.llama_server, model.n_threads, args.rounds)


if __name__ == "__main__":
    main()
