"""What one client's large or slow request costs the server, and the other clients.

Each case starts a server of its own. The script fails if a request gets a wrong status.
"""

import argparse
import contextlib
import json
import random
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from common import SMOLLM2, print_header, print_row
from serve import checked_out, serving

EMBEDDER, TOOL_CALLER = "sentence-transformers/all-MiniLM-L6-v2", "ibm-granite/granite-4.0-350m"
MEMORY_CAP, TEXT_BYTES = 2_500_000_000, 4_000_000
AMBIGUOUS = "start: e\ne: e e | /[a-z ]/"


def send(url: str, path: str, body: dict[str, Any]) -> HTTPConnection:
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", f"/v1/{path}", json.dumps(body, ensure_ascii=False).encode())
    return connection


def ask(url: str, path: str, *bodies: dict[str, Any], status: int = 200) -> float:
    """Sends them at once, and gives the seconds until the last answer."""

    def one(body: dict[str, Any]) -> None:
        with contextlib.closing(send(url, path, body)) as connection:
            answer = (response := connection.getresponse()).read()
        if response.status != status:
            sys.exit(f"{path} gave {response.status}: {answer[:300].decode()}")

    start = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(one, bodies))
    return time.perf_counter() - start


def embeddings(folder: str | None) -> None:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    rng = random.Random(0)
    units = {
        "CSV": "".join(f"{rng.randrange(999)},{rng.random():.3f}, " for _ in range(999)),
        "Chinese, with no spaces": "".join(chr(0x4E00 + rng.randrange(999)) for _ in range(999)),
        "one word": "0123456789abcdef",
    }
    with serving("--embedder", EMBEDDER, cwd=folder, preexec_fn=cap) as (url, server):
        for name, unit in units.items():
            text = unit * (TEXT_BYTES // len(unit.encode()))
            seconds = ask(url, "embeddings", *[{"input": text}] * 8)
            status = Path(f"/proc/{server.pid}/status").read_text().split()
            peak = int(status[status.index("VmHWM:") + 1]) * 1024 / 1e6
            result = f"all answered in {seconds:.1f} s; peak so far {peak:,.0f} MB"
            print_row(f"8 texts of 4 MB at once, under a cap of 2.5 GB: {name}", result)


def tools(folder: str | None) -> None:
    """The tools are tiny, since reading them is most of the time."""

    def request(client: int) -> dict[str, Any]:
        schemas = ({"properties": {f"a{client}_{n}": {"type": "integer"}}} for n in range(20))
        functions = [{"name": f"f{n}", "parameters": each} for n, each in enumerate(schemas)]
        return {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [{"type": "function", "function": each} for each in functions],
            "max_tokens": 2,
        }

    with serving(TOOL_CALLER, "-q", "q4_0", cwd=folder) as (url, _), contextlib.ExitStack() as busy:
        ask(url, "chat/completions", request(-1))  # which may compile kernels
        for _ in range(4):
            process = busy.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            busy.callback(process.kill)
        seconds = ask(url, "chat/completions", *map(request, range(32)))
    case = "32 clients with 20 new tools each, beside 4 busy processes"
    print_row(case, f"all answered in {seconds:.0f} s")


def grammar(folder: str | None) -> None:
    def latencies(seconds: float) -> str:
        end, times = time.monotonic() + seconds, []
        while time.monotonic() < end:
            times.append(ask(url, "completions", plain))
        return f"median {statistics.median(times):.2f} s, longest {max(times):.2f} s"

    plain = {"prompt": "Once upon a time", "max_tokens": 48, "seed": 1, "ignore_eos": True}
    slow = {"prompt": "Once", "grammar": AMBIGUOUS, "max_tokens": -1, "logit_bias": {"2": -100}}
    with serving(SMOLLM2.format(size="135M"), "-q", "q8_0", cwd=folder) as (url, _):
        ask(url, "completions", plain, slow | {"max_tokens": 1})
        print_row("48 tokens, alone", latencies(3))
        for n in 1, 32:
            with contextlib.closing(send(url, "completions", slow | {"n": n, "seed": 1})):
                print_row(f"the same, beside {n} with an ambiguous grammar", latencies(10))


def items(folder: str | None) -> None:
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    with serving(SMOLLM2.format(size="135M"), "-q", "q8_0", cwd=folder) as (url, _):
        for n in 5_500, 55_000:
            seconds = ask(url, "responses", {"input": [call] * n}, status=400)
            print_row(f"{n:,} `function_call` items", f"refused in {seconds:.2f} s")


def main() -> None:
    cases = {case.__name__: case for case in (embeddings, grammar, items, tools)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--commit", help="measure its server, and not this one")
    args = parser.parse_args()
    with checked_out(args.commit) if args.commit else contextlib.nullcontext() as folder:
        print_header("Case", "Result")
        for name in args.cases:
            cases[name](folder)


if __name__ == "__main__":
    main()
