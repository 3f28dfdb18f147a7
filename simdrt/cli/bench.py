"""simdrt bench: time a decoder or an encoder, alone or beside other runtimes."""

import argparse
from pathlib import Path

from simdrt.checkpoints.sources import DEFAULT_MODEL
from simdrt.checks import integer
from simdrt.cli import flags, reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = (
        f"{flags.MODEL_HELP} (default: {DEFAULT_MODEL}); -q may list several formats, as q4_0,q8_0"
    )
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL], metavar="MODEL", help=text)
    text = "an encoder's texts, as `embed` reads them (default: paragraphs of Python's help)"
    real = "to write after each real prompt, with default sampling and speculation; 0 = none"
    more = {"--generate-tokens N": f"{real} (default: 48)", "-f --file FILE": text}
    flags.add(parser, flags.WORK, more)
    flags.add(parser, {"--repeats N": "rounds (default: %(default)s)"}, default=5)
    text = (
        "llama.cpp, ik_llama.cpp, llama2.c, llama2.mojo, openvino, transformers or numpy; "
        "for an encoder, onnxruntime or sentence-transformers; "
        "PATH is your build, a Python that has the library, or onnxruntime's .onnx file"
    )
    flags.add(parser, {"--vs PEER[=PATH]": text}, action="extend", nargs="+")
    text = "instead, time this picture's way to the first token"
    flags.add(parser, {"--image FILE": text}, flags.PICTURES)
    parser.set_defaults(depth=0, vs=[])
    reports.add_output(parser)
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    from simdrt.cli.text_files import read_texts
    from simdrt.lab.benchmark import each_race
    from simdrt.lab.benchmark_report import Bench
    from simdrt.lab.reports import save_plot

    if args.image is not None:
        return _time_picture(args)
    reports.check_output(args)
    texts = None if args.file is None else list(read_texts(args.file))
    done = Bench([])
    try:
        for rows in each_race(vars(args) | {"texts": texts, "progress": True}):
            if not args.json:
                print(end="\n" * bool(done.rows))
                reports.print_tables(Bench(rows), args)
            done.rows.extend(rows)
    finally:  # what has been timed is kept, whatever happens to a later model
        if done.rows and args.json:
            reports.print_json(done.rows, done.is_busy)
        if done.rows and args.plot:
            save_plot(done.plot(), args.plot)


def _time_picture(args: argparse.Namespace) -> None:
    from simdrt.lab.picture_race import picture_race
    from simdrt.model.loading import LoadOptions

    others = "prompt_tokens", "max_tokens", "generate_tokens", "depth", "file", "plot"
    if given := [name for name in others if getattr(args, name)]:
        raise ValueError(f"--{given[0].replace('_', '-')} does not go with --image")
    for model in args.models:
        options, repeats = vars(args) | {"model": model}, integer("repeats", args.repeats, 1)
        race = picture_race(LoadOptions.among(options), Path(args.image), args.vs, repeats)
        reports.show(race, args)
