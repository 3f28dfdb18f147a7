"""Runs a vision tower's pass: a row for each patch of one tile in, and one for each token out."""

import numpy as np

from simdrt.codegen.structs import address_of
from simdrt.engine.encoder_engine import EncoderEngine
from simdrt.engine.engine import PROMPT_STEPS_PER_CALL
from simdrt.graph.frame import Places
from simdrt.kernels.buffers import MAX_ROWS
from simdrt.kernels.rows import PAGE, CacheFormat


class TowerEngine(EncoderEngine):
    """An encoder whose rows are vectors, and whose pooling takes each group of them."""

    def _lay_out(self, cache_type: CacheFormat) -> Places:
        places = super()._lay_out(cache_type)
        self.plan_sizes = (max(MAX_ROWS, self.checkpoint.config.context_length),)
        return places

    def read(self, patches: np.ndarray, group: int, rope_places: np.ndarray | None) -> np.ndarray:
        """Each `group` of rows gives a token. `rope_places` has each row's, for each pair."""
        n_rows, buffers = len(patches), self._buffers
        self._make_room(n_rows)
        rows, starts = buffers.rows[:n_rows], np.arange(0, n_rows, group)
        rows["position"], rows["n_ahead"] = np.arange(n_rows), np.arange(n_rows)[::-1]
        rows["pages"] = address_of(self._tables)
        rows["vector"] = address_of(patches) + np.arange(n_rows) * patches.strides[0]
        pooled = buffers.pooled_rows[: len(starts)]
        pooled["start"], pooled["stop"] = starts, starts + group
        buffers.every_row.stop, buffers.wanted_rows.stop = n_rows, len(starts)
        [pages], page_starts = self._pages, range(0, n_rows, PAGE)
        if rope_places is None:
            pages.deal([0] * len(page_starts))
        else:
            pages.turn([rope_places[start : start + PAGE] for start in page_starts])
        self.rows_team.run(self.plans[self.plan_sizes[0]], PROMPT_STEPS_PER_CALL)
        return buffers.logits.array[: len(starts), : self.width].copy()
