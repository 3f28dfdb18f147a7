"""The entry point: runs a command, and turns each ending into a message and an exit code."""

import functools
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from simdrt.cli.collector import paused_collector
from simdrt.cli.terminal import printable
from simdrt.errors import SimdrtError

FAILURE, USAGE, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    # Python leaves a closed stream as None, and then prints what was meant for stderr on stdout.
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
    try:
        return _run(argv)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # the reader has all it wants; keep Python's last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (SimdrtError, OSError) as error:
        return _report(error, FAILURE)
    except MemoryError:
        return _report("out of memory", FAILURE)
    except ValueError as error:
        return _report(error, USAGE)


def _run(argv: Sequence[str] | None) -> int:
    _import_commands()
    from simdrt.cli.parser import build_parser

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("simdrt")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    args = build_parser().parse_args(argv)
    args.run(args)
    sys.stdout.flush()
    return 0


@functools.cache
def _import_commands() -> None:
    # simdrt calls no BLAS, whose threads would spin beside ours for a while after NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with paused_collector():
        importlib.import_module("simdrt.cli.parser")
        gc.freeze()


def _report(problem: object, exit_code: int) -> int:
    print(printable(f"simdrt: error: {problem}"), file=sys.stderr)
    return exit_code
