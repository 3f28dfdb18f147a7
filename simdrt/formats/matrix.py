"""A packed matrix."""

from dataclasses import dataclass, replace

import numpy as np

from simdrt.formats.format import Format


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    n_rows: int
    n_columns: int
    panels: np.ndarray  # bytes, shaped (panels of 16 rows, bytes a panel)

    @classmethod
    def inside(cls, memory: np.ndarray, format: Format, n_rows: int, n_columns: int) -> "Matrix":
        """A matrix, yet to be filled, at the start of `memory`."""
        panels = memory[: format.matrix_bytes(n_rows, n_columns)]
        return cls(format, n_rows, n_columns, panels.reshape(-1, format.panel_bytes(n_columns)))

    def first_of(self, n_matrices: int) -> "Matrix":
        """Where this one is a stack of so many, each of whole panels."""
        panels = self.panels[: len(self.panels) // n_matrices]
        return replace(self, n_rows=self.n_rows // n_matrices, panels=panels)

    @property
    def n_blocks(self) -> int:
        """In each panel."""
        return self.format.n_blocks(self.n_columns)
