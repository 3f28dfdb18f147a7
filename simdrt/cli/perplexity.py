"""simdrt perplexity: score a text, and compare with a reference model."""

import argparse
import dataclasses
import json

from simdrt.cli import flags
from simdrt.cli.text_files import read_text
from simdrt.generation.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("text", metavar="TEXT_FILE", help="UTF-8; - is stdin")
    add(
        "--reference",
        metavar="MODEL",
        help="also report KL and top-1 agreement; -q does not apply to it",
    )
    add("--window", type=int, metavar="N", help="tokens read at a time (default: 512)")
    add("--json", action="store_true", help="print one JSON object")
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    from simdrt.lab.perplexity import perplexity

    text, model, reference = read_text(args.text), flags.load_model(args), None
    if args.reference is not None:
        reference = load(args.reference, threads=args.threads, tokenizer=args.tokenizer)
    result = perplexity(model, text, reference=reference, window=args.window)
    figures = {
        name: value for name, value in dataclasses.asdict(result).items() if value is not None
    }
    if args.json:
        print(json.dumps(figures))
    else:
        print("\n".join(f"{name:<16}{round(value, 4)}" for name, value in figures.items()))
