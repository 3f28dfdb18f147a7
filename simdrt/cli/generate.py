"""simdrt generate: continue a prompt."""

import argparse
import dataclasses
import json
import sys

from simdrt.cli import flags
from simdrt.cli.terminal import printable
from simdrt.errors import SimdrtError
from simdrt.generation.model import Model
from simdrt.generation.options import Options
from simdrt.generation.results import Completion
from simdrt.loaders.files import reading
from simdrt.loaders.sources import DEFAULT_MODEL

MAX_PROMPT_CHARACTERS = 2**26  # far past any context; a file such as /dev/zero has no end


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_help = f"{flags.MODEL_HELP} (default: %(default)s)"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=model_help)
    prompt = parser.add_mutually_exclusive_group().add_argument
    prompt("-i", "--prompt", default="", metavar="TEXT", help="the text to continue")
    prompt(
        "-f",
        "--prompt-file",
        metavar="FILE",
        help="the same from a UTF-8 file, less its last newline; - is stdin",
    )
    parser.add_argument("-m", "--mode", choices=["generate"], help="accepted, as in llama2.c")
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object instead of the text"
    )
    flags.add_sampling(parser)
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    options = Options.among(vars(args))
    prompt = args.prompt if args.prompt_file is None else _read_prompt(args.prompt_file)
    model = flags.load_model(args)
    generation = model._start(prompt, options)
    if options.steps and options.steps < len(generation.prompt_ids):
        print(
            "-n counts the prompt, which is longer; --max-tokens counts new tokens", file=sys.stderr
        )
    pieces = []
    if args.json:
        pieces = list(generation.pieces())
    else:
        _show(prompt)
        for piece in generation.pieces():
            _show(piece.text)
            pieces.append(piece)
        _show("\n")
    done = generation.completion(pieces)
    if args.json:
        report = dataclasses.asdict(done) | {"n_threads": model.n_threads, "target": model.target}
        del report["logprobs"]
        print(json.dumps(report), flush=True)
    print(_statistics(model, done), file=sys.stderr)


def _read_prompt(name: str) -> str:
    source, label = (0, "stdin") if name == "-" else (name, repr(name))
    try:
        with reading(label), open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            text = file.read(MAX_PROMPT_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise SimdrtError(f"{label} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise SimdrtError(f"{label} is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")
    if "\0" in text:
        raise SimdrtError(f"{label} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return text.removesuffix("\n")  # editors add one, and it would change the story


def _show(text: str) -> None:
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def _statistics(model: Model, done: Completion) -> str:
    threads = f"{model.n_threads} thread{'s' * (model.n_threads > 1)}"
    return (
        f"{model.target}, {threads}, seed {done.seed}\n"
        f"prompt tokens: {len(done.prompt_ids)}, at {done.prefill_tps:.1f} tok/s; "
        f"new tokens: {len(done.token_ids)}, ended by {done.finish_reason}\n"
        f"achieved tok/s: {done.decode_tps:f}"
    )
