"""simdrt perplexity: score a text, and compare with a reference model."""

import argparse
import json

from simdrt import lab
from simdrt.cli import flags
from simdrt.cli.text_files import read_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=flags.MODEL_HELP)
    add("text", metavar="TEXT_FILE", help="UTF-8; - is stdin")
    add(
        "--reference",
        metavar="MODEL",
        help="also report KL and top-1 agreement; -q and --kv-cache do not apply to it",
    )
    add("--window", type=int, metavar="N", help="tokens read at a time (default: 512)")
    add("--json", action="store_true", help="print one JSON object")
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    options = flags.loading_options(args) | {"reference": args.reference, "window": args.window}
    result = lab.perplexity(args.model, read_text(args.text), **options)
    print(json.dumps(result.figures()) if args.json else result)
