"""simdrt pull: download a model, so that it later runs with no network."""

import argparse

from simdrt.cli import flags
from simdrt.cli.terminal import printable
from simdrt.model.storage import pull


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    flags.add(parser, {"--lora PATH": "also get this adapter for it"}, flags.TOKENIZER)


def run(args: argparse.Namespace) -> None:
    print(printable(str(pull(args.model, args.lora, args.tokenizer, progress=True).path)))
