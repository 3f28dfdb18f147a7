"""The command line's grammar, its help, and what it says to a mistake."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import simdrt
from simdrt.cli import (
    ask,
    batch,
    bench,
    chat,
    completion,
    embed,
    fusion,
    generate,
    info,
    models,
    perplexity,
    profile,
    quantize,
    serve,
    tune,
)
from simdrt.cli.examples import EXAMPLES
from simdrt.cli.flags import PROMPT_ADVICE
from simdrt.cli.terminal import printable
from simdrt.spelling import did_you_mean

COMMANDS = (
    generate,
    ask,
    chat,
    batch,
    embed,
    serve,
    models,
    info,
    quantize,
    perplexity,
    bench,
    tune,
    fusion,
    profile,
    completion,
)
# What other runtimes call a command or a flag, where its spelling would not lead to ours.
SYNONYMS = {
    "run": "chat",
    "list": "models",
    "ls": "models",
    "version": "--version",
    "--ctx-size": "--context",
    "--n-predict": "--max-tokens",
    "--max-new-tokens": "--max-tokens",
}
MODEL_ADVICE = "; a model goes right after the command, with no flag"


class Parser(argparse.ArgumentParser):
    def __init__(self, examples: Sequence[str], **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.examples = examples

    def format_help(self) -> str:
        """Examples are not wrapped, so that they can be pasted."""
        return "\n  ".join([f"{super().format_help()}\nexamples:", *self.examples]) + "\n"

    def shorten_usage(self) -> None:
        """Listing every flag there would push their meanings off the screen."""
        words = ["%(prog)s"]
        for action in self._get_positional_actions():
            word = f"{action.metavar}{' ...' * (action.nargs == '*')}"
            words.append(word if action.required else f"[{word}]")
        self.usage = self.usage or " ".join([*words, "[options]"])

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A command refuses unknown words itself, since only it knows its flags."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._advice(unknown)}")
        return parsed, unknown

    def _advice(self, unknown: list[str]) -> str:
        known = self._option_string_actions
        flags = [word.partition("=")[0] for word in unknown if word[:1] == "-" and " " not in word]
        if not flags:
            return PROMPT_ADVICE if "--prompt" in known else ""
        if flags[0] in ("-m", "--model", "-hf"):
            return MODEL_ADVICE
        if (ours := SYNONYMS.get(flags[0])) in known:
            return f"; did you mean {ours}?"
        return did_you_mean(flags[0], known)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is None or value in action.choices:
            return
        if action.dest == "mode":  # llama.cpp's -m
            advice = did_you_mean(value, action.choices) or MODEL_ADVICE
        elif action.nargs == argparse.PARSER and value in SYNONYMS:
            advice = f"; did you mean {SYNONYMS[value]}?"
        else:
            advice = did_you_mean(value, action.choices)
        choices = f"; choose from {', '.join(action.choices)}"
        raise argparse.ArgumentError(action, f"invalid choice: {value!r}{advice or choices}")

    def error(self, message: str) -> NoReturn:
        if message.endswith("expected one argument"):
            message += "; write one that starts with a dash as --flag=value"
        elif message.startswith("argument -p/--top-p: invalid"):  # llama.cpp's -p
            message += PROMPT_ADVICE
        elif message.endswith("required: MODEL"):  # a flag may have taken it
            message += MODEL_ADVICE
        self.exit(2, printable(f"simdrt: error: {message} (see `{self.prog} --help`)\n"))


def build_parser() -> Parser:
    parser = Parser(
        EXAMPLES[""], prog="simdrt", description="Runs small language models on the CPU."
    )
    parser.add_argument("--version", action="version", version=f"simdrt {simdrt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        summary = (module.__doc__ or "").partition(": ")[2]
        command = commands.add_parser(
            name, help=summary, description=summary, examples=EXAMPLES[name]
        )
        module.add_arguments(command)
        command.shorten_usage()
        command.set_defaults(run=module.run)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    if completion.IN_PROGRESS in os.environ:
        completion.complete(parser)
    if words and words[0] == "help":
        words = [*(word for word in words[1:2] if word != "help"), "--help"]
    args = parser.parse_args(words)
    if "run" not in args:
        parser.print_help(sys.stderr)
        parser.exit(2)
    return args
