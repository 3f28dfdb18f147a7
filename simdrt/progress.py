"""Progress bars on stderr, for the few things that take long: downloading, compiling, packing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

COUNT_ONLY = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}]"


@contextmanager
def progress_bar(
    title: str, total: int, *, shown: bool, in_bytes: bool = False
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each amount of work done."""
    if not shown:
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=title,
        total=total,
        unit="B",
        unit_scale=total > 9999,
        bar_format=None if in_bytes else COUNT_ONLY,
        mininterval=0.1 if sys.stderr.isatty() else 5,  # a log file keeps every redrawn line
    ) as bar:
        yield bar.update
