"""simdrt rm: delete a downloaded model and its packed weights."""

import argparse
import os
import sys
from collections.abc import Iterator

from simdrt.cli import flags
from simdrt.cli.models import megabytes
from simdrt.cli.terminal import printable
from simdrt.errors import SimdrtError
from simdrt.model.storage import Removal, removal_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a name that `simdrt models` lists; of a path, only the packed weights go"
    parser.add_argument("model", metavar="MODEL", help=text)
    flags.add(parser, {"--yes": "do not ask first"})


def run(args: argparse.Namespace) -> None:
    removal = removal_of(args.model)
    # Beside the question, wherever stdout goes.
    print(printable("\n".join(_listing(removal))), file=sys.stderr)
    total = megabytes(sum((removal.shared | removal.downloaded | removal.packed).values()))
    if not args.yes:
        _ask(f"Delete {total}?")
        if removal_of(args.model) != removal:
            raise SimdrtError("its files have changed meanwhile, so nothing was deleted")
    removal.run()
    print(f"deleted {total}")


def _listing(removal: Removal) -> Iterator[str]:
    sections = {
        "From Hugging Face's cache, which other programs share": removal.shared,
        "From simdrt's downloads": removal.downloaded,
        "Packed weights": removal.packed,
    }
    for title, files in sections.items():
        if files:
            folder = os.path.commonpath([path.parent for path in files])
            yield f"{title}, in {folder}:"
            yield from (f"{megabytes(n):>13}  {p.relative_to(folder)}" for p, n in files.items())


def _ask(question: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ValueError("there is no terminal to ask at, so nothing was deleted; give --yes")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SimdrtError("nothing was deleted")
