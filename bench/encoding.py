"""Encoding time for 100 kB and 1 MB of text, which should differ tenfold."""

import argparse
import time
from functools import partial
from pathlib import Path

from common import alternate, print_header, print_row

import simdrt

SIZES = 10**5, 10**6


def encode(tokenizer: simdrt.Tokenizer, text: str) -> dict[str, float]:
    start = time.perf_counter()
    tokenizer.encode(text)
    return {"seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="at least 1 MB of it")
    parser.add_argument("tokenizers", nargs="+", type=Path)
    args = parser.parse_args()
    text = args.text.read_text("utf-8")
    print_header("Tokenizer", "100 kB, s", "1 MB, s", "Ratio")
    for path in args.tokenizers:
        tokenizer = simdrt.load_tokenizer(path)
        medians = alternate({size: partial(encode, tokenizer, text[:size]) for size in SIZES}, 3)
        short, long = (figures["seconds"] for figures in medians.values())
        print_row(path.name, f"{short:.3f}", f"{long:.2f}", f"{long / short:.1f}")


if __name__ == "__main__":
    main()
