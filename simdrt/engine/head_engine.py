"""A draft head's small pass, on its model's threads and with some of its weights or keys."""

from simdrt.engine.engine import Engine, layout_of
from simdrt.errors import SimdrtError
from simdrt.graph.builder import MODELS_EMBEDDING, Checkpoint
from simdrt.graph.frame import Place, Places
from simdrt.graph.fusion import BUILT_IN, FUSIONS
from simdrt.graph.values import Borrowed, Cached, Hidden
from simdrt.graph.weights import Weights
from simdrt.kernels.buffers import FEW_ROWS
from simdrt.kernels.rows import CacheFormat


class HeadEngine(Engine):
    """Each row needs a vector: the hidden state before its token."""

    plan_sizes = 1, FEW_ROWS

    def __init__(self, head: Checkpoint, weights: Weights, model: Engine) -> None:
        """`weights` are the head's own, already filled. It adds the model's that it needs."""
        self._borrowed, theirs = borrowed_places(head, model), model.weights
        shared = (head.weights.keys() - weights.formats) & theirs.formats.keys()
        weights.formats |= {name: theirs.formats[name] for name in shared}
        for own_name, name in [(MODELS_EMBEDDING, "embedding"), *zip(shared, shared, strict=True)]:
            weights.matrices[own_name] = theirs.matrices[name]
            weights.tensors[own_name] = theirs.tensors[name]
        weights.vectors = theirs.vectors | weights.vectors
        # The classifier must have a step to itself, to be cut short. No user's fusion was checked.
        no_fuse = {"shared_input", *(name for name in FUSIONS if FUSIONS[name] not in BUILT_IN)}
        cache_type = model.layout.cache_type
        super().__init__(head, weights, cache_type, model.target, model.tuning, no_fuse=no_fuse)
        self.team, self.rows_team = model.team, model.rows_team

    def _lay_out(self, cache_type: CacheFormat) -> Places:
        self.layout = layout_of(self.checkpoint, cache_type)
        return Places(self._borrowed, {}) if self._borrowed else self.layout.places

    def _make_buffers(self) -> None:
        super()._make_buffers()
        self._many.hidden_rows = self._many.wanted_rows  # only a draft's state is of any use


def borrowed_places(head: Checkpoint, model: Engine) -> dict[Cached, Place]:
    """Of the model's keys that the head reads. This refuses a head that is for another model."""
    width = next(value.width for value in head.values if isinstance(value, Hidden))
    _require("hidden states of width", width, model.layout.hidden_width)
    _require("a vocabulary of", head.config.vocab_size, model.config.vocab_size)
    latest = {bool(place.heads.window): place for place in model.layout.places.keys.values()}
    places = dict[Cached, Place]()
    for keys in (value for value in head.values if isinstance(value, Borrowed)):
        own, place = keys.config, latest.get(bool(keys.config.sliding_window))
        shape = place and f"{place.heads.n_kv_heads} x {place.heads.head_dim}"
        _require("a layer with keys of", f"{own.n_kv_heads} x {own.head_dim}", shape)
        assert place
        places[keys] = place._replace(heads=place.heads._replace(n_heads=own.n_heads))
    return places


def _require(what: str, wanted: object, found: object) -> None:
    if wanted != found:
        raise SimdrtError(
            f"the draft head is for another model: it needs {what} {wanted}, "
            f"and this one has {found or 'none for it'}"
        )
