"""Serves a peer that is a Python library: its version, then rates for each line of JSON.

This is a script for the user's Python, which need not have simdrt. Its arguments are the model,
and a timer: a file that defines `VERSION` and `rates`.
"""

import json
import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def main(model: Path, timer_file: Path) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the libraries print, even from C++, is no answer
    spec = spec_from_file_location(timer_file.stem, timer_file)
    assert spec and spec.loader
    spec.loader.exec_module(timer := module_from_spec(spec))
    print(json.dumps(timer.VERSION), file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(timer.rates(model, *json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
