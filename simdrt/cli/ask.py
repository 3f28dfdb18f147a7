"""simdrt ask: put one message to a model, and print only its answer."""

import argparse
import dataclasses
import json
import sys

from simdrt.cli import flags
from simdrt.cli.replies import show_reply
from simdrt.cli.text_files import read_text
from simdrt.generation.options import MAX_REPLY_TOKENS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_default_model(parser)
    add = parser.add_argument
    add("-i", "--prompt", default="", metavar="TEXT", help="the message")
    add("-f", "--prompt-file", metavar="FILE", help="more of it; piped text is read without this")
    flags.add_system(parser)
    add("--json", action="store_true", help="print one JSON object instead of the text")
    flags.add_chat(parser)
    flags.add_sampling(parser, MAX_REPLY_TOKENS, is_recommended=True)
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    from simdrt.generation.chat.turn import Turn, reply_of  # imports Jinja

    flags.options(args)  # so that a mistake waits for no input and no model
    messages = [{"role": "system", "content": args.system}] if args.system else []
    messages.append({"role": "user", "content": _message(args)})
    model = flags.load_model(args)
    limit = {"max_tokens": MAX_REPLY_TOKENS} if args.steps is None else {}
    options = flags.options(args, {**model.recommended_sampling, **limit})
    options.draft = flags.load_draft(args, model)
    generation = Turn(model, messages, options).generation(options)
    print(flags.described(options), file=sys.stderr)
    if not args.json:
        return show_reply(model.pieces(generation))
    model.complete([generation])
    report = dataclasses.asdict(reply_of(generation))
    del report["logprobs"], report["tool_calls"]
    print(json.dumps(report | {"n_threads": model.n_threads, "target": model.target}), flush=True)


def _message(args: argparse.Namespace) -> str:
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    name = "-" if args.prompt_file is None and is_piped else args.prompt_file
    message = "\n\n".join(filter(None, [args.prompt, "" if name is None else read_text(name)]))
    if not message.strip():
        raise ValueError("there is no message: give one with -i or -f, or through a pipe")
    return message
