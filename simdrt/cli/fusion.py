"""simdrt fusion: show where fusion gains and why, in kernels alone or in a model."""

import argparse
import contextlib
import re
from typing import Any

from simdrt import lab
from simdrt.cli import flags, reports


def _sizes(text: str) -> list[int]:
    """4,096 would be 4 and 96, so no size after a comma may start with 0."""
    with contextlib.suppress(ValueError):
        if not re.search(r",0\d", text):
            return [int(part) for part in text.split(",")]
    raise argparse.ArgumentTypeError(f"expected sizes such as 288 or 96,288,4096, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help=f"{flags.MODEL_HELP} (default: kernels alone)")
    sizes: dict[str, Any] = {"type": _sizes, "metavar": "N[,N...]"}
    add("--rows", **sizes, help="of each matrix (default: from 32 to 4096)")
    add("--cols", **sizes, help="likewise; one of the two alone makes squares")
    reports.add_output(parser)
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    reports.check_output(args)
    reports.show(
        lab.fusion(args.model, rows=args.rows, cols=args.cols, **flags.loading_options(args)), args
    )
