"""Starting another Python."""

import os
import sys


def child_environment() -> dict[str, str]:
    """For a Python that imports what this one does, and has none of the user's Numba settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    return kept | {"PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path)}
