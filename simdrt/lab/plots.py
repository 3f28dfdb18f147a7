"""What every plot shares. matplotlib is an extra, and is imported only here."""

import io
from pathlib import Path
from typing import Any

from simdrt.errors import SimdrtError
from simdrt.system.files import atomic_output

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#F0E442"


def new_figure(width: float, height: float) -> Any:
    """In inches. It belongs to no window, so it needs no screen."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SimdrtError("plots need matplotlib: install simdrt's `plot` extra") from None

    class Plot(Figure):
        def _repr_png_(self) -> bytes:
            """A notebook shows plain figures only once pyplot has been imported."""
            self.savefig(image := io.BytesIO(), format="png")
            return image.getvalue()

    return Plot((width, height), dpi=110, layout="constrained")


def check_plot_file(path: Path) -> None:
    """Refuses, before any long work, what `save_plot` would."""
    types = new_figure(1, 1).canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in types:
        raise ValueError(f"{path.name!r} is no name for a plot; end it in .png, .svg or .pdf")
    check_output_file(path)


def check_output_file(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise SimdrtError(f"cannot write {path}: it is a folder, or its folder does not exist")


def save_plot(figure: Any, path: Path) -> None:
    for text in figure.findobj(lambda artist: hasattr(artist, "set_parse_math")):
        text.set_parse_math(False)  # a dollar sign in a model's name is no formula
    with atomic_output(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:].lower())
