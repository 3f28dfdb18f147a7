"""The groups of flags that commands share, and what they give. Each is named as in Python."""

import argparse
import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from simdrt import registry
from simdrt.checkpoints.sources import DEFAULT_MODEL
from simdrt.cli.text_files import read_text
from simdrt.errors import SimdrtError
from simdrt.formats import packable
from simdrt.generation.options import (
    CHAT_SAMPLING,
    DEFAULT_MAX_TOKENS,
    DEFAULT_TEMPERATURE,
    DEFAULT_TOP_P,
    MAX_REPLY_TOKENS,
    SPECULATE_CHOICES,
    Options,
    checked_options,
)
from simdrt.graph.fusion import FUSIONS
from simdrt.kernels.cache_formats import CACHE_FORMATS
from simdrt.model import model as models
from simdrt.model.loading import LOAD_OPTIONS, LoadOptions

PROMPT_ADVICE = "; a prompt goes after -i, in quotes"
MODEL_HELP = "a file, a folder, a name such as stories15M, or a Hugging Face owner/repo[:Q4_K_M]"

# The flags that take plug-ins' names too. Help and completion ask once those have been loaded.
REGISTERED: dict[str, Callable[[], list[str]]] = {
    "quantize": packable,
    "no_fuse": lambda: [*FUSIONS, "all"],
}


# A flag is listed as help shows it: its names, then a word for its value unless it is a switch.
# These words are for numbers. With "..." it may be repeated, and gives a list.
TYPES = {"N": int, "K": int, "P": float, "T": float, "X": float}

PLUGIN = {"--plugin FILE.py ...": "run this first, to register formats, families or fusions"}
JSON = {"--json": "print one JSON object"}
JSON_FOR_TEXT = {"--json": "print one JSON object instead of the text"}
SYSTEM = {"-y --system TEXT": "a chat's system message"}
SPECIAL = {"--special": "control markers in a text prompt, such as <|im_end|>, are tokens"}
THREADS = {"-j --threads N": "(default: chosen; `simdrt info` says why)"}
CONTEXT = {"-c --context N": "the most positions (default: the model's)"}
LORA = {"--lora PATH": "a PEFT or GGUF adapter; only `quantize` merges it into the weights"}
PROMPT_CACHE = {
    "--prompt-cache DIR": "keep long prompts' state in this folder, so that no later run reads "
    "them again"
}
TOKENIZER = {
    "-z --tokenizer FILE": "a tokenizer.bin, a tokenizer.json or a GGUF file (default: found)"
}
PICTURES = {
    "--mmproj FILE": "a GGUF model's vision tower (default: found beside it)",
    "--image-tokens N": "the most for a picture; fewer are faster (default: the model's)",
}
IMAGE = {"--image FILE ...": "a picture to put before the message"}
WORK = {
    "--prompt-tokens N": "to read; 0 = none (default: 512)",
    "--max-tokens N": "to decode; 0 = none (default: 128)",
    "--depth N": "positions in the context beforehand",
}


def add(parser: Any, *tables: dict[str, str], **settings: Any) -> None:
    """To a parser or a group of one. `settings` are argparse's, for each of the flags."""
    for usage, text in (each for table in tables for each in table.items()):
        names, own = usage.removesuffix(" ...").split(), dict[str, Any](action="store_true")
        if not names[-1].startswith("-"):
            own = {"metavar": (word := names.pop()), "type": TYPES.get(word)}
        if usage.endswith("..."):
            own["action"], text = "append", f"{text}; may be repeated"
        parser.add_argument(*names, help=text, **own | settings)


def add_default_model(parser: argparse.ArgumentParser) -> None:
    text = f"{MODEL_HELP} (default: %(default)s)"
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=text)


def add_answering(parser: argparse.ArgumentParser, has_text: bool = True) -> None:
    """A sampling flag that is left out is None: its default depends on the model and message."""
    chat = ", ".join(f"{name.replace('_', '-')} {value}" for name, value in CHAT_SAMPLING.items())
    note = (
        f"A chat's defaults are what the model recommends, or else {chat}; "
        f"and {MAX_REPLY_TOKENS} tokens. With a form, it is greedy unless a flag asks for a draw."
    )
    default = " (default for a prompt: {})" if has_text else ""
    sampling = {
        "--max-tokens N": "new tokens" + default.format(DEFAULT_MAX_TOKENS),
        "-n --steps N": "positions to run, prompt included; 0 = the whole context",
        "-t --temperature T": "0 = greedy" + default.format(DEFAULT_TEMPERATURE),
        "-p --top-p P": "0 or 1 = off" + default.format(DEFAULT_TOP_P),
        "--top-k K": "keep the K likeliest tokens",
        "--min-p P": "drop tokens under P times the likeliest",
        "--repeat-penalty X": "above 1, discourages repeats",
        "--frequency-penalty X": "subtracted from a logit for each time that its token was "
        "written; -2 to 2",
        "--presence-penalty X": "the same, but only once",
        "-s --seed N": "any value repeats (default: random, reported)",
        "--stop TEXT ...": "end at this text",
        "--ignore-eos": "go on past an end-of-text token",
    }
    add(parser.add_argument_group("sampling", note), sampling)
    forms = parser.add_argument_group("the answer's form").add_mutually_exclusive_group()
    add(forms, {"--json-schema FILE_OR_JSON": "JSON that fits this schema"}, type=_schema_text)
    add(forms, {"--regex R": "text that matches this, as a whole"})
    add(forms, {"--choice TEXT ...": "exactly one of these texts"}, dest="choices")
    add(forms, {"--grammar FILE": "text in this grammar, Lark or GBNF"}, type=read_text)
    add_decoder(parser)


def add_decoder(parser: argparse.ArgumentParser) -> None:
    """How it chats, speculates and is loaded."""
    text = "a Jinja file, or a name such as chatml (default: the model's own)"
    add(parser, {"--chat-template NAME_OR_FILE": text})
    add(parser, PICTURES)
    text = "answer with no reasoning first"
    add(parser, {"--no-think": text}, action="store_false", dest="think", default=None)
    group = parser.add_argument_group("speculation, which never changes the output")
    text = "draft tokens and check them, where that is faster; a float model may make a quantised "
    text += "copy of itself for that (default: %(default)s)"
    group.add_argument("--speculate", choices=SPECULATE_CHOICES, default="auto", help=text)
    add(group, {"--draft MODEL": "a smaller model with the same vocabulary, or a draft head"})
    add_loading(parser)


def add_format(parser: Any, default: str | None = None) -> None:
    text = f"the weights' format: {{names}} (default: {default or 'as stored'})"
    add(parser, {"-q --quantize FORMAT": text}, type=str.lower, default=default)
    add(parser, {"--pure": "the classifier too; otherwise a coarser format leaves it in q8_0"})


def add_loading(parser: argparse.ArgumentParser, has_tokenizer: bool = True) -> None:
    add_format(group := parser.add_argument_group("loading"))
    add(group, THREADS, CONTEXT, LORA)
    text = "the KV cache's type (default: i16 for quantised weights, else f32)"
    group.add_argument("--kv-cache", type=str.lower, choices=CACHE_FORMATS, help=text)
    add(group, TOKENIZER if has_tokenizer else {})
    add(group, {"--no-fuse NAME[,NAME]": "turn off any of {names}"}, action="extend", type=_names)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def load_plugins(args: argparse.Namespace) -> None:
    for path in getattr(args, "plugin", None) or ():
        registry.load_file(path)


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The options that flags give. Call it first, so that a mistake waits for no model."""
    Options(**(options := checked_options(vars(args)))).form()
    return options


def _schema_text(given: str) -> str:
    return given if given.lstrip().startswith("{") else read_text(given)


def described(options: Options) -> str:
    draw = {"top_p": None, "top_k": 0, "min_p": 0} if options.temperature else {}
    settings = [f"seed {options.seed}"] if draw else []
    for name, off in ({"temperature": None} | draw | {"repeat_penalty": 1}).items():
        if (value := getattr(options, name)) != off:
            settings.append(f"{name.replace('_', '-')} {value:g}")
    return ", ".join(settings)


def loading_options(args: argparse.Namespace) -> dict[str, Any]:
    """As keywords, for a function that takes the model apart."""
    return {k: v for k, v in vars(args).items() if k in LOAD_OPTIONS and k != "model"}


def load_model(args: argparse.Namespace, **start: Any) -> models.Model:
    try:
        with paused_collector():
            model = models.load_model(LoadOptions.among(vars(args)), **start)
    except SimdrtError as error:
        # MODEL may be a prompt with no -i, or the second word of an unquoted one.
        is_prose = "prompt" in args and (
            " " in args.model or (args.prompt and args.model.isalpha())
        )
        if is_prose and str(error).startswith(repr(args.model)):  # it was not found
            raise SimdrtError(f"{error}{PROMPT_ADVICE}") from error
        raise
    model.load_draft(vars(args))
    return model


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Loading makes many objects and few cycles, so looking for garbage only takes time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
