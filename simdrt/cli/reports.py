"""Prints and draws what the lab gives."""

import argparse
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from simdrt.cli.terminal import printable


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


def check_output(args: argparse.Namespace) -> None:
    if args.plot:
        from simdrt.lab.plots import check_plot_file

        check_plot_file(args.plot)


def warn_if_busy(is_busy: bool) -> None:
    """Beside JSON. A table has the warning in it."""
    from simdrt.lab.tables import BUSY

    if is_busy:
        logging.getLogger(__name__).warning(BUSY)


def show(report: Any, args: argparse.Namespace) -> None:
    from simdrt.lab.plots import save_plot

    names = [field.name for field in dataclasses.fields(report) if not field.name.startswith("_")]
    facts = {name: getattr(report, name) for name in names}
    print(json.dumps(facts, default=dataclasses.asdict) if args.json else printable(str(report)))
    if args.json:
        warn_if_busy(facts.get("is_busy", False))
    if args.plot:
        save_plot(report.plot(), args.plot)
