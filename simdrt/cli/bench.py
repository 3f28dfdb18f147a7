"""simdrt bench: time prefill and decode, alone or beside other runtimes."""

import argparse
import dataclasses
import json
from pathlib import Path

from simdrt.cli import flags
from simdrt.cli.terminal import printable
from simdrt.loaders.sources import DEFAULT_MODEL, open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = f"{flags.MODEL_HELP} (default: {DEFAULT_MODEL})"
    add("models", nargs="*", default=[DEFAULT_MODEL], metavar="MODEL", help=text)
    add("--prompt-tokens", type=int, metavar="N", help="to read; 0 = none (default: 512)")
    add("--max-tokens", type=int, metavar="N", help="to decode; 0 = none (default: 128)")
    add("--depth", type=int, default=0, metavar="N", help="positions in the context beforehand")
    add("--repeats", type=int, default=5, metavar="N", help="rounds (default: %(default)s)")
    text = (
        "llama.cpp, ik_llama.cpp, llama2.c, llama2.mojo, transformers or numpy; PATH is your build"
    )
    add("--vs", action="extend", nargs="+", default=[], metavar="PEER[=PATH]", help=text)
    add("--json", action="store_true", help="print one JSON list")
    add("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    from simdrt.lab import plots
    from simdrt.lab.benchmark import Speed, bench
    from simdrt.lab.speed_report import speed_plot, speed_table

    if args.plot:
        plots.check_plot_file(args.plot)
    if len(args.models) > 1:
        for model in args.models:  # a mistyped name is refused before the others are timed
            open_model(model, progress=True)
    options = {
        name: getattr(args, name)
        for name in ("prompt_tokens", "max_tokens", "depth", "repeats", "vs")
    }
    groups: list[list[Speed]] = []
    try:
        for model in args.models:
            groups.append(bench(model, **options, **flags.loading_options(args)))
            if not args.json:
                print("\n" * (len(groups) > 1) + printable(speed_table(groups[-1])), flush=True)
    finally:  # what has been timed is kept, whatever happens to a later model
        if groups and args.json:
            print(json.dumps([dataclasses.asdict(row) for rows in groups for row in rows]))
        if groups and args.plot:
            plots.save_plot(speed_plot(groups), args.plot)
