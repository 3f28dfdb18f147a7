"""A model's sight: from a picture to its place in a prompt, and from its tiles to embeddings."""

import functools
import hashlib
import math
import os
import threading
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from simdrt.chat.pictures import Picture
from simdrt.checkpoints.towers import Found, open_tower
from simdrt.engine.engine import Engine
from simdrt.engine.pictures import PictureToken, Tile, tokens_in
from simdrt.engine.tower_engine import TowerEngine
from simdrt.errors import SimdrtError
from simdrt.families.blocks.tower import POSITIONS, Grid
from simdrt.files import versions_of
from simdrt.formats import FORMATS
from simdrt.graph.weights import choose_formats, packed_bytes
from simdrt.kernels.buffers import FEW_ROWS, MAX_ROWS
from simdrt.model.loading import ModelSpec, engine_on, with_weights
from simdrt.model.smoothing import smoothed
from simdrt.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

KEPT_BYTES = 10**8  # of pictures, so that a chat's later turns neither decode nor read them again


def tower_of(model: ModelSpec) -> tuple[Found, ModelSpec]:
    """From headers alone. A tower loses much in four bits and gains no speed, so it keeps eight."""
    options = model.options
    mmproj = None if options.mmproj is None else Path(options.mmproj)
    limit, name = options.image_tokens, os.fspath(options.model)
    found = open_tower(model.source, name, mmproj, limit, options.progress)
    checkpoint, asked = found.checkpoint, options.quantize
    formats = choose_formats(
        checkpoint.weights, "q8_0" if asked and FORMATS[asked].is_small else asked, pure=False
    )
    source = replace(
        model.source, checkpoint=checkpoint, files=found.files, versions=versions_of(found.files)
    )
    n_bytes = sum(packed_bytes(checkpoint.weights, formats).values())
    spec = replace(model, source=source, checkpoint=checkpoint, formats=formats, kv_cache=None)
    return found, replace(spec, weight_bytes=n_bytes)


class Vision:
    """Threads may share it. The tower's weights are read when a first tile is."""

    def __init__(self, model: ModelSpec, engine: Engine, tokenizer: Tokenizer) -> None:
        found, self._spec = tower_of(model)
        self._tower, self._layout, tags = found.tower, engine.layout, tokenizer.codec.tags
        self.marker = self._tower.marker
        if self.marker not in tags:
            raise SimdrtError(f"the vision tower is another model's: there is no {self.marker}")
        self.marker_id, own = tags[self.marker], tags.get(self._tower.token, math.inf)
        self._id = int(own) if own < engine.config.vocab_size else self.marker_id
        if self._tower.sees_ahead and self._tower.most_tokens > MAX_ROWS:
            raise ValueError(f"with this model, image_tokens may be at most {MAX_ROWS}")
        formats = [format.name for format in self._spec.formats.values()]
        self._name = repr((self._spec.source.versions, formats, self._tower.levels().tolist()))
        self._kept = OrderedDict[object, list[str | Tile]]()
        self._keeping, self._reading = threading.Lock(), threading.RLock()
        # A token's pixels until it is read, and then its embedding.
        n_bytes = max(3 * (self._tower.patch * self._tower.merge) ** 2, 4 * engine.config.dim)
        self._most_kept_tokens = KEPT_BYTES // n_bytes

    def parts(self, picture: Picture, salt: str | None, keeps: bool = True) -> list[str | Tile]:
        """Its tiles, among the prompt's texts. They are kept for those with the same salt."""
        key, kept = (picture.digest, salt), self._kept if keeps else OrderedDict()
        with self._keeping:  # one decoded picture at a time, since each may be 200 MB
            if (parts := kept.pop(key, None)) is None:
                cut = self._tower.cut(picture.decoded())
                parts = [each if isinstance(each, str) else self._tile(each) for each in cut]
            kept[key] = parts
            while sum(map(tokens_in, kept.values())) > self._most_kept_tokens:
                kept.popitem(last=False)
        return parts

    def tokens(self, tile: Tile) -> list[int]:
        return [PictureToken(self._id, tile, index) for index in range(tile.n_tokens)]

    def _tile(self, image: "Image") -> Tile:
        tower, pixels = self._tower, np.asarray(image)
        height, width = (side // tower.patch // tower.merge for side in pixels.shape[:2])
        if tower.sees_ahead and height * width <= FEW_ROWS:  # whose attention looks no page ahead
            raise ValueError(f"this model needs pictures of over {FEW_ROWS} tokens")
        digest = hashlib.sha256(f"{self._name} {pixels.shape}".encode() + pixels.tobytes()).digest()
        grid = Grid.of(height * tower.merge, width * tower.merge, tower.merge)
        read, places = (
            functools.partial(self._read, pixels, grid),
            tower.token_places(height, width),
        )
        common = digest, height * width, self._layout, read, self._reading
        return Tile(*common, tower.sees_ahead, places)

    @functools.cached_property
    def _engine(self) -> TowerEngine:
        spec = replace(self._spec, checkpoint=smoothed(self._spec.checkpoint, self._spec.formats))
        progress = spec.options.progress
        return with_weights(spec, lambda w: engine_on(w, TowerEngine, spec, progress=progress))

    def _read(self, pixels: np.ndarray, grid: Grid) -> np.ndarray:
        tower, engine, size = self._tower, self._engine, self._tower.patch
        squares = pixels[: grid.height * size, : grid.width * size]
        squares = squares.reshape(grid.height, size, grid.width, size, 3)[grid.y, :, grid.x]
        colours = [levels[squares[..., c]] for c, levels in enumerate(tower.levels().T)]
        positions = tower.position_embeddings(engine.weights.vectors[POSITIONS], grid)
        patches = np.hstack([*(each.reshape(len(each), -1) for each in colours), positions])
        places = tower.rope_places(grid)
        places = None if places is None else places.repeat(engine.config.head_dim // 4, axis=1)
        rows = engine.read(np.ascontiguousarray(patches, np.float32), tower.merge**2, places)
        if not np.isfinite(rows).all():
            raise SimdrtError("the vision tower gave NaN or infinite values; it may be damaged")
        return rows / np.float32(tower.scale)
