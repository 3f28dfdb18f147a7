"""simdrt chat: talk with a model, through its own chat template."""

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator

from simdrt.cli import flags
from simdrt.cli.terminal import printable, show
from simdrt.generation.conversation import Conversation
from simdrt.generation.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_default_model(parser)
    flags.add_system(parser)
    parser.add_argument("-i", "--prompt", default="", metavar="TEXT", help="the first message")
    flags.add_sampling(parser)
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    options, is_live = Options.among(vars(args)), sys.stdin is not None and sys.stdin.isatty()
    model = flags.load_model(args)
    options.draft = flags.load_draft(args, model)
    conversation = Conversation(model, options, args.system)
    keys = "; Ctrl-C ends an answer, and Ctrl-D the chat" if is_live else ""
    print(f"seed {options.seed}{keys}", file=sys.stderr)
    for message in _messages(args.prompt, is_live):
        try:
            _answer(conversation, message)
        except (KeyboardInterrupt, ValueError) as error:  # a message too long, say; the next may do
            if not is_live:
                raise
            print(printable(str(error)), file=sys.stderr)


def _answer(conversation: Conversation, message: str) -> None:
    for text in conversation.answer(message):
        show(text)
    show("\n")
    if conversation.last.completion().finish_reason == "length":
        print("(cut short by --max-tokens, -n or the context)", file=sys.stderr)


def _messages(first: str, is_live: bool) -> Iterator[str]:
    """A line each. Blank lines are skipped."""
    if is_live:
        with contextlib.suppress(ImportError):  # Windows' console edits lines by itself
            import readline  # noqa: F401 (importing it gives `input` editing and history)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    message = first
    while True:
        if message.strip():
            yield message
        if sys.stdin is None:
            return
        try:
            message = input("\n> " if is_live else "")
        except EOFError:
            show("\n" * is_live)
            return
