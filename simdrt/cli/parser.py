"""The command line's grammar."""

import argparse
from typing import Any, NoReturn

import simdrt
from simdrt.cli import (
    ask,
    batch,
    bench,
    chat,
    embed,
    fusion,
    generate,
    info,
    perplexity,
    profile,
    quantize,
    serve,
    tune,
)
from simdrt.cli.terminal import printable

COMMANDS = (
    generate,
    ask,
    chat,
    batch,
    embed,
    serve,
    info,
    quantize,
    perplexity,
    bench,
    tune,
    fusion,
    profile,
)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: ") and " -" not in message:
            message += "; a prompt goes after -i, in quotes"
        elif message.endswith("expected one argument"):
            message += "; write one that starts with a dash as --flag=value"
        self.exit(2, printable(f"simdrt: error: {message} (see `{self.prog} --help`)\n"))


def build_parser() -> Parser:
    parser = Parser(prog="simdrt", description="Runs small language models on the CPU.")
    parser.add_argument("--version", action="version", version=f"simdrt {simdrt.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        summary = (module.__doc__ or "").partition(": ")[2]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
