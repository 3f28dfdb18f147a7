"""Vision towers, and the blocks that they share. Only a first picture imports them."""

from simdrt.families.blocks.tower import (
    BICUBIC,
    BILINEAR,
    LANCZOS,
    MAX_MERGE,
    AxialAttention,
    Grid,
    Tower,
    TowerGraph,
)

__all__ = [  # noqa: RUF022 (by subject)
    "Tower", "TowerGraph", "Grid", "AxialAttention", "MAX_MERGE", "BILINEAR", "BICUBIC", "LANCZOS",
]  # fmt: skip
