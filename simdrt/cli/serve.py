"""simdrt serve: answer OpenAI's, Anthropic's and Ollama's clients, and a browser."""

import argparse
import gc
import importlib.util
import math
import os
import re
import sys

from simdrt.checkpoints.sources import DEFAULT_MODEL
from simdrt.checks import integer, number
from simdrt.cli import flags
from simdrt.cli.terminal import PrintableFormatter
from simdrt.errors import SimdrtError

MAX_PORT = 65535
KEY_VARIABLE = "SIMDRT_API_KEY"
USUAL_PORTS = {"http": ":80", "https": ":443"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = f"each {flags.MODEL_HELP} (default: {DEFAULT_MODEL}, and on loopback every "
    add("models", nargs="*", metavar="MODEL", help=f"{text}downloaded one)")
    add("--embedder", metavar="MODEL", help="an encoder for /v1/embeddings")
    add("--reranker", metavar="MODEL", help="a cross-encoder for /v1/rerank")
    text = "the address to listen on (default: %(default)s, this machine only)"
    add("--host", default="127.0.0.1", metavar="H", help=text)
    add("--port", type=int, default=8000, metavar="P", help="0 = any free one (default: 8000)")
    text = f"refuse requests that lack this key (default: ${KEY_VARIABLE}, which ps does not show)"
    add("--api-key", metavar="KEY", help=text)
    text = "let web pages from this origin call it, or * for all; may be repeated"
    add("--cors", action="append", default=[], metavar="ORIGIN", help=text)
    text = "answer to this host name too, as behind a proxy, or * for all; may be repeated"
    add("--allow-host", action="append", default=[], metavar="NAME", help=text)
    text = "unload a model that is idle so long; -1 = never (default: 300, or never for one model)"
    add("--keep-alive", type=float, metavar="SECONDS", help=text)
    text = "the most for the whole server (default: what the machine has available)"
    add("--memory", type=float, metavar="GB", help=text)
    flags.add(parser, flags.SPECIAL, flags.PROMPT_CACHE)
    flags.add_decoder(parser)


def run(args: argparse.Namespace) -> None:
    integer("--port", args.port, 0, MAX_PORT)
    api_key = _api_key(args)
    origins = list(map(_origin, args.cors))
    if not all(re.fullmatch(r"\*|[\w.-]+(:\d+)?", name, re.ASCII) for name in args.allow_host):
        raise ValueError("--allow-host takes * or one name in ASCII, such as llm.example.com")
    if args.keep_alive is not None:
        number("--keep-alive", args.keep_alive, -math.inf, math.inf)
    max_bytes = math.inf if args.memory is None else 1e9 * number("--memory", args.memory, 0, 1e9)
    if not all(map(importlib.util.find_spec, ["starlette", "uvicorn", "prometheus_client"])):
        raise SimdrtError("the server needs more libraries: install simdrt's `serve` extra")

    from simdrt.hub import downloads
    from simdrt.server.app import App
    from simdrt.server.listener import Server, is_loopback, listen
    from simdrt.server.monitoring import unblocked_log
    from simdrt.server.residency import KEEP_ALIVE_SECONDS, Residency
    from simdrt.server.startup import chosen_models
    from simdrt.server.worker import Worker

    with listen(args.host, args.port) as listener:  # first: downloading may take minutes
        if api_key is None and not is_loopback(listener):
            warning = "anyone who can reach this port can use the model; --api-key prevents that"
            print(f"simdrt: warning: {warning}", file=sys.stderr)
        roles = {"embed": args.embedder, "rerank": args.reranker}
        models = chosen_models(args.models, roles, vars(args), may_find=is_loopback(listener))
        if (keep_alive := args.keep_alive) is None:
            keep_alive = -1 if models.is_one else KEEP_ALIVE_SECONDS
        with Worker() as worker, downloads.forbidden():
            residency = Residency(worker, keep_alive if keep_alive >= 0 else math.inf, max_bytes)
            hosts = [args.host, *args.allow_host]
            app = App(models, worker, residency, api_key=api_key, cors=origins, hosts=hosts)
            gc.freeze()  # or each full collection would stop every request to look through it all
            with unblocked_log(PrintableFormatter()):
                Server(app, listener).run_until_stopped()


def _origin(given: str) -> str:
    """As a browser sends it."""
    if (given := given.lower()) in ("*", "null", "file://"):  # the last is an Electron app's
        return given
    if not (match := re.fullmatch(r"(([a-z][\w+.-]*)://[^/*,\s]+)/?", given)):
        raise ValueError("--cors takes * or one origin with no path, such as http://localhost:3000")
    return match[1].removesuffix(USUAL_PORTS.get(match[2], ""))


def _api_key(args: argparse.Namespace) -> str | None:
    for name, key in ("--api-key", args.api_key), (KEY_VARIABLE, os.environ.get(KEY_VARIABLE)):
        if key is not None:
            # An unset shell variable gives an empty key, which must not mean an open server.
            if not re.fullmatch("[!-~]+", key):
                raise ValueError(f"{name} must be printable ASCII with no spaces, and not empty")
            return key
    return None
