"""A soak of `simdrt serve`: many `openai` clients at once, some of which leave early.

Each answer is compared with what `generate` or `chat` gives alone, without speculation. The script
prints counts and the server's memory over time, and fails on a wrong answer or an error.
"""

import argparse
import asyncio
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import openai
import psutil
from common import SMOLLM2, alternate, print_header, print_row

from simdrt import load

N_REQUESTS, N_REPORTS, TURN_SECONDS = 96, 10, 3
LEAVING_SHARE, STREAMING_SHARE = 0.2, 0.6
PREFIXES = [  # the long ones fill pages of the KV cache, which requests can then share
    "",
    "You are a patient teacher. Use short words, and give one example. " * 6,
    "Lily and Tom live by the sea. They have a red boat and a small dog. " * 10,
]
TOPICS = ["the moon", "a lost cat", "rain", "prime numbers", "bread", "an old bridge", "bees"]
TASKS = ["Tell me about {}.", "Write a story about {}.", "Say this five times: I like {}."]
NO_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 0}  # so that every release does the same work
SAMPLINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 40, "min_p": 0.05, "repeat_penalty": 1.1},
    {"temperature": 0.8, "stop": ["\n\n", " because"]},
]
COUNTED = "equal", "different", "left", "failed", "tokens"


@dataclass(frozen=True)
class Request:
    body: dict[str, Any]
    expected: tuple[str, str, int]  # the text, the finish reason and the count of tokens


def solo_requests(name: str, quantize: str | None) -> list[Request]:
    model, rng, requests = load(name, quantize=quantize), random.Random(0), []
    for seed in range(N_REQUESTS):
        prefix, task = rng.choice(PREFIXES), rng.choice(TASKS).format(rng.choice(TOPICS))
        options = {"seed": seed, "max_tokens": rng.randint(8, 96)} | NO_DEFAULTS
        options |= rng.choice(SAMPLINGS)
        if seed % 2:
            prompt = f"{prefix}Task: {task}\nAnswer:"
            given = {"prompt": prompt}
            # Outside its template, a chat model would often end at once.
            options["logit_bias"] = dict.fromkeys(model.end_ids, -100)
            done = model.generate(prompt, speculate="off", **options)
        else:
            messages = [{"role": "system", "content": prefix}] if prefix else []
            messages.append({"role": "user", "content": task})
            given = {"messages": messages}
            done = model.chat(messages, speculate="off", **options)
        expected = done.text, done.finish_reason, len(done.token_ids)
        requests.append(Request(given | options, expected))
    return requests


def client_of(url: str) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0)


async def ask(
    client: openai.AsyncOpenAI, body: dict[str, Any], is_streamed: bool, n_chunks: int | None = None
) -> tuple[str, str, int] | None:
    """None if it left, which it does after `n_chunks`."""
    fields = {"model": "any", "extra_body": body, "stream": is_streamed}
    if is_streamed:
        fields["stream_options"] = {"include_usage": True}
    if is_chat := "messages" in body:
        answer = await client.chat.completions.create(messages=body["messages"], **fields)
    else:
        answer = await client.completions.create(prompt=body["prompt"], **fields)
    if not is_streamed:
        (choice,) = answer.choices
        text = choice.message.content if is_chat else choice.text
        return text, choice.finish_reason, answer.usage.completion_tokens
    texts = []
    async with answer:
        async for chunk in answer:
            for choice in chunk.choices:
                texts.append((choice.delta.content or "") if is_chat else choice.text)
            if len(texts) == n_chunks:
                return None
    return "".join(texts), choice.finish_reason, chunk.usage.completion_tokens


async def keep_asking(
    client: openai.AsyncOpenAI,
    requests: list[Request],
    seed: int,
    end: float,
    counts: Counter[str],
    is_checked: bool = True,
) -> None:
    rng = random.Random(seed)
    while time.monotonic() < end:
        request, is_streamed = rng.choice(requests), rng.random() < STREAMING_SHARE
        leaves = rng.random() < LEAVING_SHARE
        patience = rng.uniform(0, 2) if leaves and not is_streamed else None
        try:
            async with asyncio.timeout(patience):
                n_chunks = rng.randint(1, 8) if leaves else None
                answer = await ask(client, request.body, is_streamed, n_chunks)
        except TimeoutError:
            answer = None
        except openai.APIError as error:
            print(f"{error!r} for {request.body}", file=sys.stderr)
            counts["failed"] += 1
            continue
        if answer is None:
            counts["left"] += 1
        elif answer == request.expected or not is_checked:
            counts.update(equal=1, tokens=answer[2])
        else:
            print(f"{answer} for {request}", file=sys.stderr)
            counts["different"] += 1


async def soak(
    url: str, server: psutil.Process, requests: list[Request], n_clients: int, seconds: float
) -> Counter[str]:
    counts, start = Counter[str](), time.monotonic()

    def report() -> None:
        elapsed, rss = time.monotonic() - start, server.memory_info().rss
        print_row(f"{elapsed:.0f}", *(f"{counts[key]:,}" for key in COUNTED), f"{rss / 1e6:.0f}")

    print_header("Seconds", *(key.capitalize() for key in COUNTED), "Server's RSS, MB")
    async with client_of(url) as client:
        end = start + seconds
        clients = asyncio.gather(
            *(keep_asking(client, requests, seed, end, counts) for seed in range(n_clients))
        )
        for _ in range(N_REPORTS):
            report()
            await asyncio.sleep(seconds / N_REPORTS)
        await clients
    report()
    return counts


@contextlib.contextmanager
def serving(*flags: str, **options: Any) -> Iterator[tuple[str, psutil.Popen]]:
    """Its URL and its process. Whatever it logs but a request's line goes to stderr."""

    def pass_on_log() -> None:
        sys.stderr.writelines(
            line for line in server.stderr if not line.startswith(("POST ", "GET "))
        )

    command = [sys.executable, "-m", "simdrt", "serve", *flags, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            for line in server.stderr:
                if line.startswith("serving at "):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("the server did not start")
            (reader := threading.Thread(target=pass_on_log)).start()
            yield line.split()[-1], server
        finally:
            if server.poll() is None:
                server.terminate()
        reader.join()


@contextlib.contextmanager
def checked_out(revision: str) -> Iterator[str]:
    """A folder with that commit's files. `python -m simdrt` there runs those."""
    archive = subprocess.check_output(["git", "archive", revision], cwd=Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        yield folder


def compare(
    flags: list[str], revisions: list[str], requests: list[Request], n_clients: int, seconds: float
) -> None:
    """Short turns, since a shared machine's speed drifts more than the servers differ."""

    async def turn(url: str) -> dict[str, float]:
        counts, end = Counter[str](), time.monotonic() + TURN_SECONDS
        async with client_of(url) as client:
            # An earlier release may word an answer otherwise.
            asking = partial(
                keep_asking, client, requests, end=end, counts=counts, is_checked=False
            )
            running = asyncio.gather(*map(asking, range(n_clients)))
            await asyncio.sleep(end - time.monotonic())
            in_time = counts["equal"]
            await running
        if counts["failed"]:
            sys.exit("the soak failed")
        return {"rate": in_time / TURN_SECONDS}

    with contextlib.ExitStack() as stack:
        folders = {each: stack.enter_context(checked_out(each)) for each in revisions}
        sides = {}
        for name, folder in (folders | {"this one": None}).items():
            url, _ = stack.enter_context(serving(*flags, cwd=folder))
            sides[name] = lambda url=url: asyncio.run(turn(url))
        rates = alternate(sides, rounds=max(1, round(seconds / TURN_SECONDS / len(sides))))
    print_header("Server", "Answers a second")
    for name, figures in rates.items():
        print_row(name, f"{figures['rate']:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2.format(size="135M"))
    parser.add_argument("-q", "--quantize")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--against", nargs="+", metavar="COMMIT", help="compare their speed")
    args = parser.parse_args()

    warnings.filterwarnings("ignore", "deprecated")  # the client's word on /v1/completions
    requests = solo_requests(args.model, args.quantize)
    flags = [os.path.abspath(args.model) if os.path.exists(args.model) else args.model]
    flags += ["-q", args.quantize] if args.quantize else []
    if args.against:
        return compare(flags, args.against, requests, args.clients, args.seconds)
    with serving(*flags) as (url, server):
        counts = asyncio.run(soak(url, server, requests, args.clients, args.seconds))
        print(f"\nCPU use once all have gone: {server.cpu_percent(interval=1):.0f}%")
    print(f"Exit code after SIGTERM: {server.returncode}")
    if counts["different"] or counts["failed"] or not counts["equal"] or server.returncode:
        sys.exit("the soak failed")


if __name__ == "__main__":
    main()
