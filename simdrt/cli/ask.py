"""simdrt ask: put one message to a model, and print only its answer."""

import argparse
import sys
from collections.abc import Iterator

from simdrt.cli import flags
from simdrt.cli.chat import show_reply
from simdrt.cli.generate import print_json
from simdrt.cli.text_files import read_text
from simdrt.engine.engine import Engine
from simdrt.generation.output import Piece


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_default_model(parser)
    flags.add(parser, {"-i --prompt TEXT": "the message"}, default="")
    file = {"-f --prompt-file FILE": "text to put before it; or pipe it in"}
    flags.add(parser, file, flags.IMAGE, flags.SYSTEM, flags.JSON_FOR_TEXT, flags.PROMPT_CACHE)
    flags.add_answering(parser, has_text=False)


def run(args: argparse.Namespace) -> None:
    from simdrt.chat.pictures import Illustrated, Picture
    from simdrt.chat.turn import Turn, reply_of  # imports Jinja

    given = flags.given(args)
    messages = [{"role": "system", "content": args.system}] if args.system else []
    pictures, text = [Picture.of_file(name) for name in args.image or ()], _message(args)
    content = Illustrated.of([*pictures, text]) if pictures else text
    messages.append({"role": "user", "content": content})
    model = flags.load_model(args, quick_start=not args.json)
    turn = Turn(model, messages, given)
    generation = turn.generation()
    print(flags.described(turn.options), file=sys.stderr)
    if args.json:
        model.complete([generation])
        print_json(model, reply_of(generation))
    else:
        show_reply(_with_later_plans(model.engine, model.pieces(generation)))
        model.engine.add_plans(wait=True, progress=True)  # so that the next run has them
    if model.prompt_cache:
        counts = f"{generation.n_reused} of {len(generation.prompt_ids)}"
        print(f"prompt tokens from the cache: {counts}", file=sys.stderr)
        model.prompt_cache.wait()  # here, where Ctrl-C is handled


def _with_later_plans(engine: Engine, pieces: Iterator[Piece]) -> Iterator[Piece]:
    yield next(pieces)
    engine.add_plans(wait=False)
    yield from pieces


def _message(args: argparse.Namespace) -> str:
    """The question comes last, so that several about one text share its prefix."""
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    name = "-" if args.prompt_file is None and is_piped else args.prompt_file
    message = "\n\n".join(filter(None, ["" if name is None else read_text(name), args.prompt]))
    if not (message.strip() or args.image):
        raise ValueError("there is no message: give one with -i or -f, or through a pipe")
    return message
