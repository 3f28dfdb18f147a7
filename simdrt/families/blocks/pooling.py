"""An encoder's head: from a text's rows to its vector, or to a score for each label."""

import itertools
from collections.abc import Callable

from simdrt.errors import SimdrtError
from simdrt.graph.builder import LABELS_KEY, Graph
from simdrt.graph.frame import Frame
from simdrt.graph.operations import Attend, Call, Store
from simdrt.graph.tensors import Role, Tensors
from simdrt.graph.values import LIMITS, Pooled, Pooling, State, Value
from simdrt.kernels.epilogues import Epilogue
from simdrt.kernels.pool import pool_task
from simdrt.runtime.plan import Task
from simdrt.settings import Settings

FIRST_DENSE = 2  # GGUF numbers them as sentence-transformers does, after the model and its pooling
CLASSIFIER_POOLINGS = Pooling.MEAN, Pooling.CLS, Pooling.LAST


def encoder_graph(
    forward: Callable[[Graph], Value],
    pooler: Callable[[Graph, Value], Value],
    settings: Settings,
    tensors: Tensors,
    pooling: Pooling,
) -> tuple[Graph, Pooling]:
    """Also gives the pooling, which for RANK is the classifier's own."""
    g, latest = HeadlessGraph(settings, tensors), None
    own = settings.get(key := "classifier.pooling_type", Pooling.LAST)
    if pooling is Pooling.RANK:
        if own not in CLASSIFIER_POOLINGS:
            settings.require({key: Pooling.LAST})
        x = pooler(g, g.pooled(forward(g), pooling := Pooling(own)))
        g.linear(x, "cls.output", len(settings[LABELS_KEY]))
    else:
        settings.get("classifier.activation")  # an embedder's file may have it, to no effect
        g.add_dense_layers(g.pooled(forward(g), pooling))
    for each in g.operations:  # an encoder's engine keeps nothing but the latest layer's keys
        latest = each.cached if isinstance(each, Store) else latest
        reads_older_keys = isinstance(each, Attend) and each.cached is not latest
        if reads_older_keys or any(isinstance(value, State) for value in each.writes):
            raise SimdrtError("an encoder with recurrent layers or shared keys is not supported")
    return g, pooling


class HeadlessGraph(Graph):
    """For any family's pass, a decoder's too. It ends where the classifier would begin."""

    hidden: Value | None = None
    _role = Role.MATRIX

    def keep(self, x: Value) -> Value:
        return x

    def classify(self, x: Value) -> Value:
        self.skip("output")
        self.hidden = x
        return x

    def linear(self, x: Value, stem: str, width: int, has_bias: bool = False) -> Value:
        matrix = self.matrix(stem, width, x.width, role=self._role, has_bias=has_bias)
        return self.project(x, matrix)

    def pooled(self, last: Value, pooling: Pooling) -> Value:
        x = self.hidden or last
        while x not in self.operations[-1].writes:  # what a family does to its logits
            self.operations.pop()
        self._role = Role.EXACT  # what follows sees one row a text, so quantising saves nothing
        # With the other poolings, the engine wants one row of each text, as it does for logits.
        return self._pool(x, pooling is Pooling.MAX) if pooling.takes_every_row else x

    def add_dense_layers(self, x: Value) -> None:
        for stem in (f"dense_{n}" for n in itertools.count(FIRST_DENSE)):
            if not (width := self.settings.count(f"{stem}_feat_out", LIMITS["hidden_dim"], 0)):
                return
            x = self.linear(x, stem, width)
            x = self.combine(Epilogue.SOFTCAP, x) if self.settings.get(f"{stem}_tanh") else x

    def _pool(self, x: Value, takes_largest: bool) -> Value:
        x, out = self.arranged(x), Pooled("pooled", x.width)

        def task(frame: Frame) -> Task:
            sources, span = frame.buffers.pooled_rows, frame.buffers.wanted_rows
            return pool_task(frame.launch, frame[x], sources, takes_largest, frame[out], span)

        return self.add_operation(Call("pool", (x,), (out,), task))
