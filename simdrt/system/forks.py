"""What to do when the process forks."""

import os
import sys
from collections.abc import Callable


def after_fork(in_child: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=in_child)


def around_fork(before: Callable[[], object], after: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)
