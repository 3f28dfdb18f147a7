"""Progress bars on stderr, for the few things that take long: downloading, compiling, packing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

COUNT_ONLY = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
NO_TOTAL = "{desc}: {n_fmt} [{elapsed}]"


@contextmanager
def progress_bar(
    title: str, total: int | None, *, shown: bool, in_bytes: bool = False, start: int = 0
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each amount of work done. `start` was done before."""
    if not shown:
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=title,
        total=total,
        initial=start,
        unit="B",
        unit_scale=(total or 0) > 9999,
        bar_format=None if in_bytes else NO_TOTAL if total is None else COUNT_ONLY,
        mininterval=0.1 if sys.stderr.isatty() else 5,  # a log file keeps every redrawn line
    ) as bar:
        yield bar.update
