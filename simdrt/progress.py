"""Progress on stderr, for the few things that take long: downloading, compiling, packing."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

COUNT_ONLY = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
NO_TOTAL = "{desc}: {n_fmt} [{elapsed}]"
LOG_LINE = "{desc}: {percentage:.0f}% of {total_fmt} [{elapsed}]"
LOG_SECONDS = 60  # between the lines of a job that may take hours


@contextmanager
def progress_bar(
    title: str, total: int | None, *, shown: bool, in_bytes: bool = False, start: int = 0
) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each amount of work done. `start` was done before."""
    if not shown:
        yield lambda amount: None
        return
    with bar_class(shown)(
        desc=title,
        total=total,
        initial=start,
        unit="B",
        unit_scale=(total or 0) > 9999,
        bar_format=None if in_bytes else NO_TOTAL if total is None else COUNT_ONLY,
    ) as bar:
        yield bar.update


def bar_class(shown: bool) -> Any:
    """A `tqdm` that suits stderr. A log would keep every redrawn bar, so it gets plain lines."""
    from tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            options.pop("name", None)  # Hugging Face's own
            super().__init__(**options | {"disable": not shown})

    class Lines(Bar):
        def __init__(self, **options: Any) -> None:
            line = LOG_LINE if options.get("total") else NO_TOTAL
            options |= {"bar_format": line, "mininterval": LOG_SECONDS, "miniters": 1}
            super().__init__(**options | {"file": io.StringIO()})  # for what moves the cursor

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            with suppress(AttributeError, OSError):  # the work goes on if no one reads the log
                sys.stderr.write(f"{self}\n")

    can_redraw = sys.stderr and (sys.stderr.isatty() or "ipykernel" in sys.modules)  # a notebook
    return Bar if can_redraw else Lines
