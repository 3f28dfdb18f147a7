"""simdrt quantize: write a model as a GGUF file."""

import argparse
import sys
from pathlib import Path

from simdrt.cli import flags
from simdrt.cli.terminal import printable
from simdrt.cli.text_files import read_text
from simdrt.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL_HELP)
    parser.add_argument("out", type=Path, metavar="OUT.gguf")
    flags.add_format(parser, default="q4_0")
    parser.add_argument(
        "--calibrate", metavar="TEXT_FILE", help="spare the weights that this text relies on"
    )
    flags.add_tokenizer(parser)
    flags.add_threads(parser)
    flags.add_lora(parser)


def run(args: argparse.Namespace) -> None:
    from simdrt.lab.quantization.quantize import quantize  # imports `gguf` and `tokenizers`

    if args.calibrate is not None and not FORMATS[args.quantize].is_quantized:
        raise ValueError(f"--calibrate does nothing for {args.quantize}")
    bits_per_weight = quantize(
        args.model,
        args.out,
        format=args.quantize,
        pure=args.pure,
        calibration_text=None if args.calibrate is None else read_text(args.calibrate),
        tokenizer=args.tokenizer,
        threads=args.threads,
        lora=args.lora,
    )
    size = f"{args.out.stat().st_size / 1e6:,.1f} MB, {bits_per_weight:.2f} bits a weight"
    print(printable(f"wrote {args.out}: {size}"), file=sys.stderr)
