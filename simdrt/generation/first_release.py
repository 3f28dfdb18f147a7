"""How the first release rounded, for the batch jobs that it began. It cannot change."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from simdrt.formats.format import Format
from simdrt.formats.q4_0 import FINE_Q4_0, Q4_0
from simdrt.transformer.graph import Checkpoint
from simdrt.transformer.weight_loading import FOUR_BIT_FORMATS


def first_formats(formats: Mapping[str, Format]) -> dict[str, Format]:
    return {name: FINE_Q4_0 if format is Q4_0 else format for name, format in formats.items()}


def _guessed_matrices(checkpoint: Checkpoint, formats: Mapping[str, Format]) -> list[str]:
    """Those whose bits depend on a guess: they are rounded to four bits, and are no experts."""
    return [
        name
        for name, format in formats.items()
        if format.name in FOUR_BIT_FORMATS
        and format.name != checkpoint.tensors[name].format
        and len(checkpoint.weights[name].stored.shape) == 2
    ]


def first_importances(
    checkpoint: Checkpoint, formats: Mapping[str, Format], n_threads: int
) -> dict[str, np.ndarray]:
    """A column of small weights is taken to have a large input."""

    @np.errstate(all="ignore")  # a damaged weight is reported when its rows are packed
    def guess(name: str) -> np.ndarray:
        tensor = checkpoint.tensors[name]
        sizes = np.sqrt(np.square(tensor.as_float32(0, min(tensor.n_rows, 512))).mean(0))
        return np.nan_to_num(sizes.mean() / sizes, nan=1).clip(1 / 8, 8)

    names = _guessed_matrices(checkpoint, formats)
    with ThreadPoolExecutor(n_threads) as pool:
        return dict(zip(names, pool.map(guess, names), strict=True))
