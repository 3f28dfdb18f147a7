"""simdrt embed: turn texts into vectors, score them against a query, or classify them."""

import argparse
import contextlib
import io
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TextIO

import numpy as np

from simdrt.cli import flags
from simdrt.cli.terminal import show
from simdrt.cli.text_files import announce_typing, count_texts, read_texts
from simdrt.files import is_same_file
from simdrt.progress import progress_bar
from simdrt.system.files import atomic_output

if TYPE_CHECKING:
    from simdrt.model.encoder import Encoder

MIN_TEXTS_FOR_BAR = 100
KEYS = {"embed": "embeddings", "rerank": "scores", "classify": "probabilities"}  # with --json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an encoder, such as sentence-transformers/all-MiniLM-L6-v2")
    add_input = parser.add_mutually_exclusive_group().add_argument
    text = "may be several, or repeated"
    add_input("-i", "--input", action="extend", nargs="+", metavar="TEXT", help=text)
    text = 'a text on each line, or JSON Lines with a "text"; - = stdin, as is a pipe'
    add_input("-f", "--file", metavar="FILE", help=text)
    add("--out", type=Path, metavar="FILE", help="a .npy or a .json (default: JSON on stdout)")
    add_task = parser.add_mutually_exclusive_group().add_argument
    text = "score each text with a cross-encoder; prints best first"
    add_task("--rerank", metavar="QUERY", help=text)
    text = "give each text's labels and their probabilities, with a classifier"
    add_task("--classify", action="store_true", help=text)
    add("--prompt-name", metavar="NAME", help="one of the model's prompts, such as query")
    add("--dimensions", type=int, metavar="N", help="keep each vector's first N numbers")
    add("--json", action="store_true", help="print one JSON object, with the counts")
    flags.add_loading(parser)


def run(args: argparse.Namespace) -> None:
    from simdrt.model.encoder import cut_notice, load_encoder

    _check(args)
    name = "-" if args.file is None else args.file
    texts, total = (args.input, len(args.input)) if args.input else (read_texts(name), None)
    total = total or count_texts(name)
    # The output is opened first, so that a bad name fails before a download.
    with atomic_output(args.out) if args.out else contextlib.nullcontext() as scratch:
        with flags.paused_collector():
            encoder = load_encoder(args.model, **flags.loading_options(args))
        announce_typing(args.file)
        if is_listing := args.rerank is not None and not (args.out or args.json):
            texts = list(texts)
        counts, start = Counter(n_texts=0, n_tokens=0, n_truncated=0), time.perf_counter()
        blocks = _results(encoder, texts, total, counts, args)
        if is_listing:
            scored = zip([score for block in blocks for score in block], texts, strict=True)
            for score, text in sorted(scored, key=lambda pair: -pair[0]):
                show(f"{score:.4f}\t{' '.join(text.splitlines())}\n")
        else:
            _write(blocks, encoder, scratch, args)
    seconds = time.perf_counter() - start
    if args.json:
        facts: dict[str, object] = {
            **counts,
            "context_length": encoder.context_length,
            "seconds": seconds,
        }
        facts |= {"labels": encoder.labels} if args.classify else {}
        print(json.dumps(facts)[0 if args.out else 1 :])
    sizes = {noun: counts[f"n_{noun}s"] for noun in ("text", "token")}
    summary = ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in sizes.items())
    print(f"{summary} in {seconds:.2f} s", file=sys.stderr)
    if n_cut := counts["n_truncated"]:
        print(cut_notice(n_cut, counts["n_texts"], encoder.context_length), file=sys.stderr)


def _task(args: argparse.Namespace) -> str:
    return "classify" if args.classify else "embed" if args.rerank is None else "rerank"


def _check(args: argparse.Namespace) -> None:
    if args.input is None and args.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("there are no texts: give them with -i or -f, or through a pipe")
    if (task := _task(args)) != "embed" and args.dimensions is not None:
        raise ValueError(f"--dimensions is for vectors, and --{task} gives {KEYS[task]}")
    if args.out and args.out.suffix.lower() not in (".npy", ".json"):
        raise ValueError("--out must end in .npy or .json")
    if args.out and args.out.exists():
        source = 0 if args.file in (None, "-") else Path(args.file)
        if (not args.input and is_same_file(source, args.out)) or not args.out.is_file():
            raise ValueError(f"--out {args.out} is the input, or not a file at all")


def _results(
    encoder: "Encoder",
    texts: Iterable[str],
    total: int | None,
    counts: Counter[str],
    args: argparse.Namespace,
) -> Iterator[np.ndarray]:
    """Checks at once, and works as it is read."""
    passes = encoder.passes(texts, args.prompt_name, args.rerank, _task(args))
    dimensions = encoder.checked_dimensions(args.dimensions)
    is_long = sys.stderr.isatty() if total is None else total >= MIN_TEXTS_FOR_BAR
    is_in_the_way = sys.stdout.isatty() and not args.out

    def blocks() -> Iterator[np.ndarray]:
        with progress_bar("Texts", total, shown=is_long and not is_in_the_way) as advance:
            for batch in passes:
                results = encoder.run(batch, dimensions)
                yield encoder.probabilities(results) if args.classify else results
                for each in batch:
                    counts.update(n_texts=1, n_tokens=len(each.ids), n_truncated=int(each.is_cut))
                advance(len(batch))

    return blocks()


def _write(
    blocks: Iterable[np.ndarray], encoder: "Encoder", scratch: Path | None, args: argparse.Namespace
) -> None:
    """As results come. What is cut short is neither valid JSON nor a valid `.npy` file."""

    def spelled(row: np.ndarray) -> str:
        return json.dumps(encoder.labelled(row)) if args.classify else _numbers(row)

    if scratch is None:
        print(f'{{"{KEYS[_task(args)]}": ' if args.json else "", end="")
        _write_json(sys.stdout, blocks, spelled)
        print(", " if args.json else "\n", end="")  # the counts will close the object
    elif args.out.suffix.lower() == ".json":
        with scratch.open("w", encoding="ascii") as file:
            _write_json(file, blocks, spelled)
    else:
        with scratch.open("wb") as binary:
            width = len(encoder.labels) or args.dimensions or encoder.dim
            _write_npy(binary, blocks, (width,) if args.rerank is None else ())


def _write_npy(file: BinaryIO, blocks: Iterable[np.ndarray], row_shape: tuple[int, ...]) -> None:
    """The header goes in last. NumPy leaves room in it for any number of rows."""

    def header(n_rows: int) -> bytes:
        fields = {"descr": "<f4", "fortran_order": False, "shape": (n_rows, *row_shape)}
        np.lib.format.write_array_header_1_0(memory := io.BytesIO(), fields)
        return memory.getvalue()

    file.write(bytes(len(header(0))))
    n_rows = 0
    for block in blocks:
        file.write(block.astype("<f4").tobytes())
        n_rows += len(block)
    file.seek(0)
    file.write(header(n_rows))


def _numbers(row: np.ndarray) -> str:
    """Nine digits give a float32 back exactly."""
    numbers = ", ".join(map("{:.9g}".format, row.ravel().tolist()))
    return f"[{numbers}]" if row.ndim else numbers


def _write_json(
    file: TextIO, blocks: Iterable[np.ndarray], spelled: Callable[[np.ndarray], str]
) -> None:
    """An array, with a line for each text."""
    separator = "\n"
    file.write("[")
    for block in blocks:
        for row in block:
            file.write(separator + spelled(row))
            separator = ",\n"
        file.flush()
    file.write("\n]")
