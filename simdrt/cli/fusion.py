"""simdrt fusion: show where fusion gains and why, in kernels alone or in a model."""

import argparse

from simdrt import lab
from simdrt.cli import flags, reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"{flags.MODEL_HELP} (default: kernels alone)")
    add("--rows", type=int, metavar="N", help="of each matrix (default: from 32 to 4096)")
    add("--cols", type=int, metavar="N", help="likewise; one of the two alone makes a square")
    reports.add_output(parser)
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    reports.check_output(args)
    reports.show(
        lab.fusion(args.model, rows=args.rows, cols=args.cols, **flags.loading_options(args)), args
    )
