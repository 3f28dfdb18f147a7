"""Measures how much each column of each matrix matters on a text."""

import numpy as np

from simdrt.generation.loaded_model import LoadedModel
from simdrt.generation.sampler import finite
from simdrt.lab.quantization.windows import DEFAULT_WINDOW, windows_of
from simdrt.progress import progress_bar

# No column is worth nothing just because this text never used it. A share of the mean.
FLOOR = 1e-3


def importances(model: LoadedModel, text: str, progress: bool) -> dict[str, np.ndarray]:
    """The mean square of the input that each column multiplies, relative to the matrix's mean."""
    engine, size = model.engine, min(DEFAULT_WINDOW, model.config.context_length)
    squares = {name: np.zeros(m.n_columns) for name, m in engine.weights.matrices.items()}
    windows = windows_of(model, text, size, keep_rest=True)
    with progress_bar("Calibrating", len(windows), shown=progress) as advance, engine.team.lock:
        for ids in windows:
            for name, rows in engine.feed_for_inputs(engine.new_cache(), ids):
                squares[name] += np.square(rows, dtype=float).sum(0)
            advance(1)
    return {
        name: finite(sums) / sums.mean() + FLOOR for name, sums in squares.items() if sums.any()
    }
