"""simdrt generate: continue a prompt."""

import argparse
import json
import sys
from dataclasses import asdict
from typing import Any

from simdrt.cli import chat, flags
from simdrt.cli.terminal import is_stdin_fed, show
from simdrt.cli.text_files import read_text
from simdrt.generation.generation import Generation
from simdrt.generation.generator import Generator
from simdrt.generation.options import Options
from simdrt.generation.output import Completion
from simdrt.kernels.buffers import PASS_ROWS
from simdrt.kernels.sampling import sample
from simdrt.runtime.protocol import team_loop

MAX_SOLO_CHARACTERS = 100  # one thread reads such a prompt sooner than the team's kernel compiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_default_model(parser)
    prompt = parser.add_mutually_exclusive_group()
    flags.add(prompt, {"-i --prompt TEXT": "the text to continue"}, default="")
    text = "the same from a UTF-8 file, less its last newline; - is stdin"
    flags.add(prompt, {"-f --prompt-file FILE": text})
    flags.add(parser, {"--suffix TEXT": "the text after a gap, which a code model fills in"})
    parser.add_argument("-m", "--mode", choices=["generate", "chat"], help="as in llama2.c")
    flags.add(parser, flags.SYSTEM, flags.JSON_FOR_TEXT, flags.SPECIAL)
    flags.add_answering(parser)


def run(args: argparse.Namespace) -> None:
    if args.prompt_file is not None:
        args.prompt = read_text(args.prompt_file)
    if args.mode == "chat":
        if args.json:
            raise ValueError("--json does not go with -m chat")
        if args.special:
            raise ValueError("--special does not go with -m chat: markers in messages stay text")
        if args.suffix is not None:
            raise ValueError("--suffix does not go with -m chat")
        return chat.run(args)
    for_chat = {"-y": args.system, "--chat-template": args.chat_template, "--no-think": args.think}
    for flag, value in for_chat.items():
        if value is not None:
            raise ValueError(f"{flag} is for -m chat")
    options, prompt = Options.among(flags.given(args)), args.prompt
    # Reading it could block, or take a shell loop's lines. Beside a prompt, it is not meant for us.
    if not prompt and args.prompt_file is None and is_stdin_fed():
        print("stdin is not read: to take the prompt from it, use `-f -`", file=sys.stderr)
    model = flags.load_model(args, **{} if args.json else _quick_start(prompt, options))
    generation = model.generation(prompt, options)
    if options.steps and options.steps < len(generation.prompt_ids):
        notice = "-n counts the prompt, which is longer; --max-tokens counts new tokens"
        print(notice, file=sys.stderr)
    if args.json:
        print_json(model, *model.complete([generation]))
    else:
        _write(model, prompt, generation)
    print(_statistics(model, generation.completion()), file=sys.stderr)


def _quick_start(prompt: str, options: Options) -> dict[str, Any]:
    """A first run compiles only what its first token needs."""
    n_characters = len(prompt) + len(options.suffix or "")
    is_brief = n_characters <= MAX_SOLO_CHARACTERS and not options.form()  # which a team shares out
    needless = {team_loop: is_brief, sample: not options.temperature}
    return {"quick_start": True, "postponed": [kernel for kernel in needless if needless[kernel]]}


def print_json(model: Generator, done: Completion) -> None:
    """No flag asks for log-probabilities or for tools."""
    report = {k: v for k, v in asdict(done).items() if k not in ("logprobs", "tool_calls")}
    print(json.dumps(report | {"n_threads": model.n_threads, "target": model.target}), flush=True)


def _write(model: Generator, prompt: str, generation: Generation) -> None:
    """A first run writes while most of its kernels compile, at a fraction of its speed."""
    engine, cache = model.engine, model.engine.new_cache()
    is_slowed, n_slowed, slow_seconds = False, 0, 0.0
    show(prompt)
    for index, piece in enumerate(model.pieces(generation, cache)):
        show(piece.text)
        if index == 0:
            engine.add_plans(wait=False)
        if is_slowed or not engine.has_all_plans:  # before this piece's pass, or after it
            n_slowed, slow_seconds = generation.n_chosen, generation.decode_seconds
            is_slowed = not engine.has_all_plans
    show(f"{generation.options.suffix or ''}\n")
    engine.add_plans(wait=True, progress=True)  # so that the next run compiles nothing
    if n_slowed:
        # The seed gives the same tokens again, in less time than the compiling took.
        again = model.generation(generation.prompt_ids, generation.options)
        rereads = len(generation.prompt_ids) <= PASS_ROWS  # a long prompt is not worth the wait
        for _ in model.pieces(again, None if rereads else cache):
            if again.n_chosen >= n_slowed:
                break
        generation.decode_seconds += again.decode_seconds - slow_seconds
        if rereads:
            generation.prefill_seconds = again.prefill_seconds


def _statistics(model: Generator, done: Completion) -> str:
    threads = f"{model.n_threads} thread{'s' * (model.n_threads > 1)}"
    drafted = f"draft tokens: {done.n_drafted}, of which {done.n_accepted} were right\n"
    forced = f"tokens that the form fixed: {done.n_forced}\n"
    return (
        f"{model.target}, {threads}, seed {done.seed}\n"
        f"prompt tokens: {len(done.prompt_ids)}, at {done.prefill_tps:.1f} tok/s; "
        f"new tokens: {len(done.token_ids)}, ended by {done.finish_reason}\n"
        f"{drafted if done.n_drafted else ''}"
        f"{forced if done.n_forced else ''}"
        f"achieved tok/s: {done.decode_tps:f}"
    )
