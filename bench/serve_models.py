"""A soak of `simdrt serve` with more models than its memory holds, in three dialects.

Each answer is compared with what Python gives alone. The script prints each model's counts and
longest wait, and the server's peak memory. It fails on a wrong answer, an error, or a peak past the
budget. One more model is damaged, and must be the only one that fails.
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import anthropic
import numpy as np
import ollama
import openai
from common import SMOLLM2, print_header, print_row
from serve import PREFIXES, TASKS, TOPICS, serving

import simdrt
from simdrt.checkpoints.encoders import DEFAULT_ENCODER

WRITERS = SMOLLM2.format(size="135M"), SMOLLM2.format(size="360M"), "ibm-granite/granite-4.0-350m"
FORMAT, DAMAGED, N_REQUESTS = "q8_0", "damaged.gguf", 16
Case = tuple[Any, Any]  # what is asked, and the answer


def lone_answers() -> dict[str, list[Case]]:
    rng, cases = random.Random(0), defaultdict(list)
    for name in WRITERS:
        model = simdrt.load(name, quantize=FORMAT)
        for seed in range(N_REQUESTS):
            text = rng.choice(PREFIXES) + rng.choice(TASKS).format(rng.choice(TOPICS))
            asked = {"messages": [{"role": "user", "content": text}], "seed": seed}
            asked["max_tokens"] = rng.randint(8, 48)
            cases[name].append((asked, model.chat(**asked, speculate="off").text))
    encoder = simdrt.load_encoder(DEFAULT_ENCODER)
    cases[DEFAULT_ENCODER] = [(text, encoder.embed(text)) for text in [*TOPICS, *PREFIXES[1:]]]
    return cases


class Clients:
    def __init__(self, url: str) -> None:
        root, patient = url.removesuffix("/v1"), {"api_key": "none", "max_retries": 0}
        self.openai, self.ollama = (
            openai.AsyncOpenAI(base_url=url, **patient),
            ollama.AsyncClient(root),
        )
        self.anthropic = anthropic.AsyncAnthropic(base_url=root, **patient)

    async def embed(self, dialect: int, model: str, text: str) -> list[float]:
        if dialect:
            return (await self.ollama.embeddings(model, text)).embedding
        return (await self.openai.embeddings.create(model=model, input=text)).data[0].embedding

    async def chat(
        self, dialect: int, model: str, messages: Any, seed: int, max_tokens: int
    ) -> str:
        given = {"model": model, "messages": messages}
        if dialect == 0:
            answer = await self.openai.chat.completions.create(
                **given, seed=seed, max_tokens=max_tokens
            )
            return answer.choices[0].message.content
        if dialect == 1:
            options = {"seed": seed, "num_predict": max_tokens}
            chunks = await self.ollama.chat(**given, options=options, stream=True)
            return "".join([chunk.message.content async for chunk in chunks])
        given |= {"max_tokens": max_tokens, "extra_body": {"seed": seed}}
        async with self.anthropic.messages.stream(**given) as stream:
            return "".join([text async for text in stream.text_stream])


async def soak(url: str, cases: dict[str, list[Case]], n_clients: int, seconds: float) -> bool:
    clients, end = Clients(url), time.monotonic() + seconds
    counts, waits = defaultdict(Counter), defaultdict(list)

    async def timed(name: str, asking: Any, is_right: Any) -> None:
        start = time.monotonic()
        try:
            counts[name]["equal" if is_right(await asking) else "different"] += 1
        except (openai.APIError, anthropic.APIError, ollama.ResponseError):
            counts[name]["failed"] += 1
        waits[name].append(time.monotonic() - start)

    async def keep_asking(seed: int) -> None:
        rng, dialect = random.Random(seed), seed % 3
        while time.monotonic() < end:
            asked, expected = rng.choice(cases[name := rng.choice([*cases])])
            is_text = name in WRITERS
            asking = (
                clients.chat(dialect, name, **asked)
                if is_text
                else clients.embed(dialect, name, asked)
            )
            await timed(name, asking, lambda got, expected=expected: np.array_equal(got, expected))

    async def now_and_then(name: str, ask: Any, pause: float) -> None:
        while time.monotonic() < end:
            await timed(name, ask(), bool)
            await asyncio.sleep(pause)

    health = url.removesuffix("/v1") + "/health"
    await asyncio.gather(
        *map(keep_asking, range(n_clients)),
        now_and_then(DAMAGED, lambda: clients.chat(0, DAMAGED, **cases[WRITERS[0]][0][0]), 10),
        now_and_then("/health", lambda: clients.openai.get(health, cast_to=object), 0.1),
    )
    print_header("Model", "Equal", "Different", "Failed", "Median seconds", "Longest")
    for name, each in counts.items():
        times = (f"{figure(waits[name]):.3f}" for figure in (statistics.median, max))
        print_row(name, each["equal"], each["different"], each["failed"], *times)
    return all(
        {*each} == {"failed" if name == DAMAGED else "equal"} for name, each in counts.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--memory", type=float, default=1.5, help="GB, for two of the chat models")
    args, cases = parser.parse_args(), lone_answers()
    with tempfile.TemporaryDirectory() as folder:
        (damaged := Path(folder, DAMAGED)).write_bytes(b"GGUF" + bytes(99))
        flags = *cases, str(damaged), "-q", FORMAT, "--memory", str(args.memory)
        with serving(*flags) as (url, server):
            is_right = asyncio.run(soak(url, cases, args.clients, args.seconds))
            status = Path(f"/proc/{server.pid}/status").read_text().split()
            peak = int(status[status.index("VmHWM:") + 1]) * 1024 / 1e9
    print(f"\nPeak memory: {peak:.3f} of {args.memory} GB")
    if not is_right or peak > args.memory:
        sys.exit("the soak failed")


if __name__ == "__main__":
    main()
