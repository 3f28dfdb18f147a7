"""A soak of `simdrt serve`: many `openai` clients at once, some of which leave early.

Each answer is compared with what `generate` or `chat` gives alone, without speculation. The script
prints counts and the server's memory over time, and fails on a wrong answer or an error.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import openai
import psutil
from common import SMOLLM2, print_header, print_row

import simdrt
from simdrt.generation.loading import load_model

N_REQUESTS, N_REPORTS = 96, 10
LEAVING_SHARE, STREAMING_SHARE = 0.2, 0.6
PREFIXES = [  # the long ones fill pages of the KV cache, which requests can then share
    "",
    "You are a patient teacher. Use short words, and give one example. " * 6,
    "Lily and Tom live by the sea. They have a red boat and a small dog. " * 10,
]
TOPICS = ["the moon", "a lost cat", "rain", "prime numbers", "bread", "an old bridge", "bees"]
TASKS = ["Tell me about {}.", "Write a story about {}.", "Say this five times: I like {}."]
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
    loaded = load_model(name, quantize=quantize)
    model, rng, requests = simdrt.Model(loaded), random.Random(0), []
    for seed in range(N_REQUESTS):
        prefix, task = rng.choice(PREFIXES), rng.choice(TASKS).format(rng.choice(TOPICS))
        options = {"seed": seed, "top_p": 1, "max_tokens": rng.randint(8, 96)}
        options |= rng.choice(SAMPLINGS)
        if seed % 2:
            prompt = f"{prefix}Task: {task}\nAnswer:"
            given = {"prompt": prompt}
            # Outside its template, a chat model would often end at once.
            options["logit_bias"] = dict.fromkeys(loaded.end_ids, -100)
            done = model.generate(prompt, speculate="off", **options)
        else:
            messages = [{"role": "system", "content": prefix}] if prefix else []
            messages.append({"role": "user", "content": task})
            given = {"messages": messages}
            done = model.chat(messages, speculate="off", **options)
        expected = done.text, done.finish_reason, len(done.token_ids)
        requests.append(Request(given | options, expected))
    return requests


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
    client: openai.AsyncOpenAI, requests: list[Request], seed: int, end: float, counts: Counter[str]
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
        elif answer == request.expected:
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
    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2.format(size="135M"))
    parser.add_argument("-q", "--quantize")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    args = parser.parse_args()

    warnings.filterwarnings("ignore", "deprecated")  # the client's word on /v1/completions
    requests = solo_requests(args.model, args.quantize)
    command = [sys.executable, "-m", "simdrt", "serve", args.model, "--port", "0"]
    command += ["-q", args.quantize] if args.quantize else []
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if line.startswith("serving at "):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr]).start()
            counts = asyncio.run(
                soak(line.split()[-1], server, requests, args.clients, args.seconds)
            )
            print(f"\nCPU use once all have gone: {server.cpu_percent(interval=1):.0f}%")
        finally:
            if server.poll() is None:
                server.terminate()
        print(f"Exit code after SIGTERM: {server.wait()}")
    if counts["different"] or counts["failed"] or not counts["equal"] or server.returncode:
        sys.exit("the soak failed")


if __name__ == "__main__":
    main()
