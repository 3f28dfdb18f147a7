"""A picture's place in a sequence: tokens whose embeddings come from a vision tower.

A model may cut a picture into tiles. Each is read on its own, and only once a pass needs it.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

import numpy as np

from simdrt.background import in_background


@dataclass(eq=False)
class Tile:
    digest: bytes  # of its pixels and its tower
    n_tokens: int
    layout: object  # of the model that it is for. To a draft model, its tokens are plain ones
    read: Callable[[], np.ndarray] | None  # gives a row for each token; None once it has
    turn: AbstractContextManager[object]  # its tower's lock, which is re-entrant
    sees_ahead: bool = False  # its tokens attend to each other, so one pass must take them all
    places: np.ndarray | None = None  # for each token and pair of a head: RoPE's, from its start
    embeddings: np.ndarray | None = None

    def require_embeddings(self) -> np.ndarray:
        if self.read:
            with self.turn:
                if (read := self.read) is not None:  # another sequence may have come first
                    self.embeddings, self.read = read(), None  # and its pixels go
        assert self.embeddings is not None
        return self.embeddings

    def reading(self) -> Future[np.ndarray]:
        """In a thread, since it takes as long as hundreds of other sequences' tokens."""
        return in_background(self.require_embeddings, self.turn)


class PictureToken(int):
    """It is the id that stands for any picture's token, but equals only the same picture's.

    So all that compares tokens, such as the prefix cache, knows a picture by its content.
    """

    tile: Tile
    index: int

    def __new__(cls, id: int, tile: Tile, index: int) -> Self:
        token = super().__new__(cls, id)
        token.tile, token.index = tile, index
        return token

    def __eq__(self, other: object) -> bool:
        is_alike = type(other) is PictureToken and self.index == other.index
        return is_alike and self.tile.digest == other.tile.digest  # type: ignore[attr-defined]

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    @property
    def n_ahead(self) -> int:
        return self.tile.n_tokens - 1 - self.index if self.tile.sees_ahead else 0


def tokens_in(parts: Sequence[str | Tile]) -> int:
    """In a picture's tiles."""
    return sum(each.n_tokens for each in parts if isinstance(each, Tile))


def tiles_in(tokens: Sequence[int], start: int = 0) -> dict[int, Tile]:
    """By where each starts, if the first of these tokens is at `start`."""
    return {at - t.index: t.tile for at, t in enumerate(tokens, start) if type(t) is PictureToken}


def end_of_pass(tokens: Sequence[int], start: int, stop: int) -> int:
    """`stop`, unless that would split a tile that must be whole: then before it, or after it."""
    if type(last := tokens[stop - 1]) is not PictureToken or not last.n_ahead:
        return stop
    return before if (before := stop - 1 - last.index) > start else stop + last.n_ahead


def rope_places(tiles: Mapping[int, Tile], positions: np.ndarray) -> np.ndarray:
    """For each position and pair, where a tile's tokens lie in a plane, as in M-RoPE.

    The text after a tile goes on from its largest place.
    """
    places, lag = positions[:, np.newaxis], 0
    for start, tile in sorted(tiles.items(), key=lambda each: each[0]):
        assert tile.places is not None
        index = (positions - start)[:, np.newaxis]
        inside = start - lag + tile.places[index[:, 0].clip(0, tile.n_tokens - 1)]
        lag += tile.n_tokens - 1 - int(tile.places.max())
        after = positions[:, np.newaxis] - lag
        places = np.where(index < 0, places, np.where(index < tile.n_tokens, inside, after))
    return places
