"""The command line's grammar, its help, and what it says to a mistake."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import simdrt
from simdrt.checkpoints.encoders import DEFAULT_ENCODER
from simdrt.cli import flags
from simdrt.cli.flags import PROMPT_ADVICE
from simdrt.cli.terminal import printable
from simdrt.spelling import did_you_mean

# What `--help` shows last, by command. The quotes suit every shell, Windows' too.
EXAMPLES = {
    "": [
        'simdrt ask -i "Why is the sky blue?"',
        "simdrt chat",
        "simdrt models",
        "simdrt help generate",
    ],
    "generate": [
        'simdrt generate -i "Once upon a time"',
        'simdrt generate stories15M -t 0.8 -n 256 -i "One day, Lily"',
        "simdrt generate model.gguf -f prompt.txt --max-tokens 50 --json",
    ],
    "ask": [
        'simdrt ask -i "Why is the sky blue?"',
        'git log -5 | simdrt ask -i "Sum this up in a sentence."',
        'simdrt ask -i "Is 7 a prime?" --choice yes --choice no',
    ],
    "chat": [
        "simdrt chat",
        'simdrt chat HuggingFaceTB/SmolLM2-360M-Instruct -q q4_0 -y "Be brief."',
    ],
    "batch": [
        "simdrt batch stories15M prompts.jsonl stories.jsonl",
        "simdrt batch model.gguf reviews.jsonl labels.jsonl --choice good --choice bad",
    ],
    "embed": [
        f'simdrt embed {DEFAULT_ENCODER} -i "A cat" "A dog"',
        f"simdrt embed {DEFAULT_ENCODER} -f texts.txt --out vectors.npy",
        'simdrt embed cross-encoder/ms-marco-MiniLM-L6-v2 -f texts.txt --rerank "pets"',
        "simdrt embed distilbert/distilbert-base-uncased-finetuned-sst-2-english --classify -i Fun",
    ],
    "serve": [
        "simdrt serve",
        "simdrt serve model.gguf --port 8080",
        f"simdrt serve --embedder {DEFAULT_ENCODER}",
    ],
    "models": ["simdrt models", "simdrt models --json"],
    "pull": [
        "simdrt pull HuggingFaceTB/SmolLM2-360M-Instruct",
        "simdrt pull bartowski/SmolLM2-360M-Instruct-GGUF:Q4_K_M",
    ],
    "rm": [
        "simdrt rm HuggingFaceTB/SmolLM2-360M-Instruct",
        "simdrt rm bartowski/SmolLM2-360M-Instruct-GGUF:Q4_K_M --yes",
        "simdrt rm model.gguf  # only its packed weights",
    ],
    "info": [
        "simdrt info",
        "simdrt info --check",
        "simdrt info HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "simdrt info model.gguf -c 4096",
        "simdrt info stories260K --plan",
    ],
    "quantize": [
        "simdrt quantize HuggingFaceTB/SmolLM2-135M-Instruct",
        "simdrt quantize stories15M small.gguf -q q4_0 --calibrate notes.txt",
    ],
    "perplexity": [
        "simdrt perplexity stories15M text.txt",
        "simdrt perplexity stories15M text.txt -q q4_0 --reference stories15M",
    ],
    "bench": [
        "simdrt bench -q q4_0",
        "simdrt bench model.gguf --vs llama.cpp=~/llama.cpp --plot speed.png",
    ],
    "tune": ["simdrt tune -q q4_0", "simdrt tune model.gguf --reset"],
    "fusion": ["simdrt fusion --rows 288,4096 -q f32", "simdrt fusion stories15M"],
    "profile": ["simdrt profile -q q4_0", "simdrt profile stories15M --asm matmul"],
    "completion": [
        'eval "$(simdrt completion bash)"  # in ~/.bashrc',
        'eval "$(simdrt completion zsh)"  # in ~/.zshrc, after compinit',
        "simdrt completion fish > ~/.config/fish/completions/simdrt.fish",
        "simdrt completion powershell | Out-String | Invoke-Expression  # in $PROFILE",
    ],
}


COMMANDS = [name for name in EXAMPLES if name]  # each is a module, in the order of the help
IN_PROGRESS = "_ARGCOMPLETE"  # a shell runs simdrt with this variable set, at each Tab

# What other runtimes call a command or a flag, where its spelling would not lead to ours.
SYNONYMS = {
    "run": "chat",
    "list": "models",
    "ls": "models",
    "download": "pull",
    "remove": "rm",
    "delete": "rm",
    "show": "info",
    "version": "--version",
    "--ctx-size": "--context",
    "--n-predict": "--max-tokens",
    "--max-new-tokens": "--max-tokens",
}
MODEL_ADVICE = "; a model goes right after the command, with no flag"


class Parser(argparse.ArgumentParser):
    def __init__(self, examples: Sequence[str], **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self.examples, self._parsed = examples, argparse.Namespace()

    def format_help(self) -> str:
        """Examples are not wrapped, so that they can be pasted."""
        flags.load_plugins(self._parsed)  # those before --help
        for action in self._actions:
            if action.dest in flags.REGISTERED and action.help:
                action.help = action.help.format(names=", ".join(flags.REGISTERED[action.dest]()))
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
        self._parsed = namespace or argparse.Namespace()
        parsed, unknown = super().parse_known_args(args, self._parsed)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}{self._advice(unknown)}")
        return parsed, unknown

    def _advice(self, unknown: list[str]) -> str:
        known = self._option_string_actions
        typed = [word.partition("=")[0] for word in unknown if word[:1] == "-" and " " not in word]
        if not typed:
            return PROMPT_ADVICE if "--prompt" in known else ""
        if typed[0] in ("-m", "--model", "-hf"):
            return MODEL_ADVICE
        if (ours := SYNONYMS.get(typed[0])) in known:
            return f"; did you mean {ours}?"
        return did_you_mean(typed[0], known)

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


def build_parser(only: str | None = None) -> Parser:
    """With `only` one command, a start imports no other."""
    parser = Parser(
        EXAMPLES[""], prog="simdrt", description="Runs small language models on the CPU."
    )
    parser.add_argument("--version", action="version", version=f"simdrt {simdrt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in [only] if only in COMMANDS else COMMANDS:
        module = importlib.import_module(f"simdrt.cli.{name}")
        summary = (module.__doc__ or "").partition(": ")[2]
        command = commands.add_parser(
            name, help=summary, description=summary, examples=EXAMPLES[name]
        )
        module.add_arguments(command)
        if name != "completion":
            flags.add(command, flags.PLUGIN)
        command.shorten_usage()
        command.set_defaults(run=module.run)
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    """It also runs the plug-ins, once the whole line has proved right."""
    if IN_PROGRESS in os.environ:
        from simdrt.cli.completion import complete

        complete(build_parser())
    if words and words[0] == "help":
        words = [*(word for word in words[1:] if word != "help"), "--help"]
    parser = build_parser(only=words[0] if words else None)
    args = parser.parse_args(words)
    if "run" not in args:
        parser.print_help(sys.stderr)
        parser.exit(2)
    flags.load_plugins(args)
    return args
