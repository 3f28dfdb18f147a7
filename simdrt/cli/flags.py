"""The groups of flags that commands share. Each is named as its Python argument."""

import argparse

from simdrt.formats import FORMATS
from simdrt.generation.loading import load
from simdrt.generation.model import Model
from simdrt.generation.options import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE, DEFAULT_TOP_P
from simdrt.transformer.fusion import FUSIONS

MODEL_HELP = "a file, a folder, a catalogue name such as stories15M, or a Hugging Face owner/repo"


def add_sampling(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", type=int, metavar="N", help=f"new tokens (default: {DEFAULT_MAX_TOKENS})")
    add(
        "-n",
        "--steps",
        type=int,
        metavar="N",
        help="positions to run, prompt included; 0 = the whole context",
    )
    add(
        "-t",
        "--temperature",
        type=float,
        default=DEFAULT_TEMPERATURE,
        metavar="T",
        help="0 = greedy (default: %(default)s)",
    )
    add(
        "-p",
        "--top-p",
        type=float,
        default=DEFAULT_TOP_P,
        metavar="P",
        help="0 or 1 = off (default: %(default)s)",
    )
    add("--top-k", type=int, default=0, metavar="K", help="keep the K likeliest tokens")
    add(
        "--min-p",
        type=float,
        default=0.0,
        metavar="P",
        help="drop tokens under P times the likeliest",
    )
    add(
        "--repeat-penalty",
        type=float,
        default=1.0,
        metavar="X",
        help="above 1, discourages repeats",
    )
    add("-s", "--seed", type=int, metavar="N", help="any value repeats (default: random, reported)")
    add("--stop", action="append", metavar="TEXT", help="end at this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past an end-of-text token")


def add_footprint(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The loading flags that decide memory and threads."""
    group = parser.add_argument_group("loading")
    add = group.add_argument
    add(
        "-q",
        "--quantize",
        type=str.lower,
        choices=FORMATS,
        help="the weights' format (default: as stored)",
    )
    add(
        "--pure",
        action="store_true",
        help="the classifier too; otherwise 4-bit models keep it in q8_0",
    )
    add("-j", "--threads", type=int, metavar="N", help="(default: chosen; `simdrt info` says why)")
    add("-c", "--context", type=int, metavar="N", help="the most positions (default: the model's)")
    return group


def add_loading(parser: argparse.ArgumentParser) -> None:
    add = add_footprint(parser).add_argument
    add(
        "-z",
        "--tokenizer",
        metavar="FILE",
        help="a tokenizer.bin or tokenizer.json (default: found)",
    )
    add(
        "--no-fuse",
        action="append",
        metavar="NAME[,NAME]",
        help=f"turn off {', '.join(FUSIONS)}, or all",
    )


def load_model(args: argparse.Namespace) -> Model:
    return load(
        args.model,
        quantize=args.quantize,
        pure=args.pure,
        threads=args.threads,
        tokenizer=args.tokenizer,
        context=args.context,
        no_fuse=",".join(args.no_fuse or ()),
    )
