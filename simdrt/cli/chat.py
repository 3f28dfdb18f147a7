"""simdrt chat: talk with a model, through its own chat template."""

import argparse
import contextlib
import io
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from simdrt.cli import flags
from simdrt.cli.terminal import END_KEYS, printable, show
from simdrt.cli.text_files import read_text
from simdrt.errors import SimdrtError
from simdrt.files.text import STDIN, decoding, without_nul
from simdrt.generation.output import Piece
from simdrt.spelling import did_you_mean
from simdrt.system.files import atomic_output

if TYPE_CHECKING:
    from simdrt.chat.turn import Conversation

QUOTES = '"""'
HOW_TO_END = f"/exit or {END_KEYS} ends the chat"
SIGNAL_SECONDS = 0.1  # on Windows, Ctrl-C may end the input a moment before its signal comes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_default_model(parser)
    flags.add(parser, flags.SYSTEM, flags.IMAGE, flags.PROMPT_CACHE)
    flags.add(parser, {"-i --prompt TEXT": "the first message"}, default="")
    flags.add_answering(parser, has_text=False)


def run(args: argparse.Namespace) -> None:
    from simdrt.chat.pictures import Picture
    from simdrt.chat.turn import Conversation  # imports Jinja

    given, is_live = flags.given(args), sys.stdin is not None and sys.stdin.isatty()
    pictures = [Picture.of_file(name) for name in vars(args).get("image") or ()]  # not generate's
    conversation = Conversation(flags.load_model(args), given, args.system)
    for picture in pictures:
        conversation.attach(picture)
    print(flags.described(conversation.options), file=sys.stderr)
    if is_live:
        print(f"/help lists the commands; {HOW_TO_END}", file=sys.stderr)
    for message in _messages(args.prompt, is_live):
        try:
            if is_live and (command := COMMAND.fullmatch(message.rstrip())):
                if command[1] in EXITS:
                    return
                outcome = run_command(conversation, command[1], _unquoted(command[2] or ""))
                print(printable(outcome), file=sys.stderr)
            else:
                show_reply(conversation.answer(_unquoted(message) if is_live else message))
        except (KeyboardInterrupt, ValueError, SimdrtError) as error:  # the next message may do
            if not is_live:
                raise
            print(printable(str(error)), file=sys.stderr)


def _messages(first: str, is_live: bool) -> Iterator[str]:
    """From a pipe, a line each. Blank ones are skipped."""
    if is_live:
        with contextlib.suppress(ImportError):  # Windows' console edits lines by itself
            import readline  # importing it gives `input` editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    message = first
    while True:
        if message.strip():
            yield message
        if sys.stdin is None:
            return
        try:
            message = _typed_message() if is_live else _piped_message()
        except EOFError:
            show("\n" * is_live)
            return


def _piped_message() -> str:
    with decoding(STDIN):
        return without_nul(input(""), STDIN)


def _typed_message() -> str:
    try:
        text = _typed_line("\n> ")
        while _is_open(text):
            text += "\n" + _typed_line(". ")
        while text.endswith("\\"):
            text = f"{text[:-1]}\n{_typed_line('. ')}"
        return text
    except KeyboardInterrupt:
        print(f"\n(cleared; {HOW_TO_END})", file=sys.stderr)
        return ""


def _typed_line(prompt: str) -> str:
    try:
        return input(prompt)
    except EOFError:
        time.sleep(SIGNAL_SECONDS)  # raises KeyboardInterrupt if it was that
        raise


def _is_open(text: str) -> bool:
    """Quotes on a line of their own are closed only by such a line, so code may have others."""
    first, *others = text.removeprefix("/system ").split("\n")
    if first.rstrip() == QUOTES:
        return not others or others[-1].rstrip() != QUOTES
    return first.startswith(QUOTES) and text.count(QUOTES) == 1


def _unquoted(text: str) -> str:
    found = re.fullmatch(rf"{QUOTES}(.*){QUOTES}\s*", text, re.DOTALL)
    return found[1].strip("\n") if found else text


def show_reply(pieces: Iterable[Piece]) -> None:
    """Only the answer goes to stdout. The reasoning goes to stderr."""
    is_reasoning = False
    for piece in pieces:
        if piece.reasoning:
            print(printable(piece.reasoning), end="", file=sys.stderr, flush=True)
            is_reasoning = True
        if is_reasoning and (piece.text or piece.finish_reason):
            print("\n", file=sys.stderr, flush=True)
            is_reasoning = False
        show(piece.text)
    show("\n")
    if piece.finish_reason == "length":
        print("(cut short by --max-tokens, -n or the context)", file=sys.stderr)


COMMAND = re.compile(r"/(\w+)(?:\s+(.*))?", re.DOTALL)  # so a path such as /usr/bin is a message
EXITS = "exit", "quit"

HELP = f'''\
/clear        forget the conversation, but not the system message
/system TEXT  set the system message; with no text, show it
/image FILE   put a picture before the next message
/save FILE    write the messages as a JSON list
/load FILE    go on from such a file
/help         this list
/exit         end the chat, as {END_KEYS} does
For several lines, put them between two lines of """, or end each but the last with \\.
Ctrl-C ends an answer or clears a line.'''


def run_command(conversation: "Conversation", name: str, argument: str) -> str:
    """Gives what to tell the user."""
    match name, argument:
        case "help", _:
            return HELP
        case "clear", "":
            conversation.clear()
            return "the conversation is cleared"
        case "clear", _:
            raise ValueError("/clear takes no text")
        case "system", "":
            return conversation.system or "there is no system message"
        case "system", text:
            conversation.system = text
            return "the system message is set"
        case "save" | "load" | "image", "":
            raise ValueError(f"/{name} needs a file's name")
        case "image", file:
            from simdrt.chat.pictures import Picture

            conversation.attach(Picture.of_file(_path(file)))
            return f"pictures for the next message: {len(conversation.pictures)}"
        case "save", file:
            return _save(conversation, _path(file))
        case "load", file:
            conversation.replace_messages(_read_messages(_path(file)))
            return f"messages loaded: {len(conversation.messages)}"
    guess = did_you_mean(name, re.findall(r"^/\w+", HELP, re.MULTILINE))
    raise ValueError(
        f"that is no command; /help lists them, and a space in front sends it as text{guess}"
    )


def _path(typed: str) -> Path:
    """A terminal quotes a dropped file."""
    return Path(os.path.expanduser(typed.strip("'\""))).absolute()


def _save(conversation: "Conversation", path: Path) -> str:
    from simdrt.chat.messages import for_saving

    if os.path.exists(path):
        try:
            _read_messages(path)
        except (ValueError, SimdrtError):
            raise ValueError(f"{path} is there, and is not a saved chat: it is kept") from None
    with atomic_output(path) as scratch:
        text = json.dumps([*map(for_saving, conversation.messages)], ensure_ascii=False, indent=2)
        scratch.write_text(text + "\n", "utf-8", "backslashreplace")
    return f"messages saved: {len(conversation.messages)}"


def _read_messages(path: Path) -> list[dict[str, object]]:
    from simdrt.chat.messages import checked_messages  # imports Jinja

    try:
        messages = json.loads(read_text(str(path)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    try:
        return [] if messages == [] else checked_messages(messages)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a list of messages: {error}") from None
