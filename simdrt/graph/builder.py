"""The builder that a family writes its forward pass with.

It is a list with names, not a tensor compiler. Each method adds one operation and returns its
value. A weight is asked for where it is used, by its name in GGUF and its shape, so the pass is
also the list of the tensors that a model must have.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from simdrt.checks import integer
from simdrt.errors import SimdrtError
from simdrt.formats.format import round_up
from simdrt.graph.frame import Frame
from simdrt.graph.operations import (
    Call,
    Combine,
    Node,
    Normalize,
    Operation,
    Output,
    Project,
    name_of,
)
from simdrt.graph.tensors import LowRank, Role, Shape, Tensor, Tensors, Weight
from simdrt.graph.values import LIMITS, Choices, Config, Hidden, Pooling, Value, check_widths
from simdrt.graph.weights import NormNames
from simdrt.kernels.embed import embed_task
from simdrt.kernels.epilogues import Epilogue, scale_columns_task
from simdrt.kernels.gather import gather_task
from simdrt.kernels.vectors import read_vectors_task, write_vectors_task
from simdrt.runtime.plan import Task
from simdrt.settings import Settings
from simdrt.simd import WIDTH

GATES = Epilogue.SWIGLU, Epilogue.GEGLU, Epilogue.EXACT_GEGLU, Epilogue.GLU
BINARY = Epilogue.RESIDUAL, Epilogue.MULTIPLY, *GATES
LABELS_KEY = "classifier.output_labels"
MODELS_EMBEDDING = "model.embedding"  # the name that a draft head has for it


class Linear(NamedTuple):
    """A matrix and its bias, which the pass may cut up or reorder before it uses them."""

    label: str
    matrix: Weight
    bias: Weight | Value | None = None  # a value has a row for each row, and stays as it is

    def take(self, rows: np.ndarray, label: str | None = None) -> "Linear":
        bias = self.bias.take(rows) if isinstance(self.bias, Weight) else self.bias
        return Linear(label or self.label, self.matrix.take(rows), bias)

    def split(self, **heights: int) -> list["Linear"]:
        ends = np.cumsum([*heights.values()])
        return list(map(self.take, np.split(np.arange(ends[-1]), ends[:-1]), heights))


class Graph:
    def __init__(self, settings: Settings, tensors: Tensors) -> None:
        self.settings, self._tensors = settings, tensors
        self.operations: list[Node] = []
        self.weights: dict[str, Weight] = {}  # by our own short names, in the order of use
        self.dim = settings.count("embedding_length", LIMITS["dim"])
        self.vocab_size = settings.count("vocab_size", LIMITS["vocab_size"])
        self.n_layers = settings.count("block_count", LIMITS["n_layers"])
        self._stored_prefix = self._own_prefix = ""
        self._reordered: dict[tuple[Value, bytes], Value] = {}  # so that Q, K and V share one

    def layers(self) -> Iterator[Self]:
        """This graph as each layer sees it: with that layer's settings and tensors."""
        for index in range(self.n_layers):
            layer = copy.copy(self)
            layer.settings = self.settings.of_layer(index, self.n_layers)
            layer._stored_prefix, layer._own_prefix = f"blk.{index}.", f"{index}."
            yield layer

    def hidden_dim(self, key: str = "feed_forward_length") -> int:
        return self.settings.count(key, LIMITS["hidden_dim"])

    # Weights

    def has(self, stem: str, part: str = "weight") -> bool:
        return self._tensors.has(f"{self._stored_prefix}{stem}.{part}".removesuffix("."))

    def skip(self, *stems: str) -> None:
        for stem in stems:
            self._tensors.skip(self._stored_prefix + stem)

    def weight(self, name: str, shape: Shape, role: Role = Role.VECTOR) -> Weight:
        name = self._stored_prefix + name
        tensor = self._tensors.get(name, shape)
        return Weight(tensor, role, name, tensor)

    def use(self, label: str, weight: Weight) -> str:
        """Has it loaded, and gives the name by which operations know it."""
        name = self._own_prefix + label
        if weight.tensor.order is not None:
            raise SimdrtError(f"{weight.tensor.name} is a table, and cannot be in activation order")
        assert self.weights.setdefault(name, weight) is weight, f"two weights are called {name}"
        return name

    def vector(self, name: str, *shape: int) -> str:
        return self.use(name.removesuffix(".weight"), self.weight(name, shape))

    def matrix(
        self, stem: str, *shape: int, role: Role = Role.MATRIX, has_bias: bool = False
    ) -> Linear:
        """It has a bias if it must, or if the file holds one."""
        matrix, bias = self.weight(f"{stem}.weight", shape, role), None
        if has_bias or (len(shape) == 2 and self.has(stem, "bias")):
            bias = self.weight(f"{stem}.bias", shape[:1])
        return Linear(stem.removeprefix("attn_").removeprefix("ffn_"), matrix, bias)

    # Operations

    def add_operation(self, operation: Node) -> Any:
        """Gives its first value."""
        self.operations.append(operation)
        return operation.writes[0]

    def embed(
        self,
        stem: str = "token_embd",
        label: str = "embedding",
        width: int = 0,
        by: str = "token",
        n_rows: int = 0,
    ) -> Value:
        """Looks up each row's token, or else its position or segment in a table of `n_rows`."""
        role = Role.EXACT if n_rows else Role.VOCABULARY
        table = self.weight(f"{stem}.weight", (n_rows or self.vocab_size, width or self.dim), role)
        is_main = stem == "token_embd"  # in whose place a picture's rows have their own
        out = self._look_up(label, table, by, table.tensor.shape[1] if is_main else -1)
        if not (change := table.tensor.change):
            return out
        low = self._look_up(f"{label}.a", _factor(change.b), by, 0 if is_main else -1)
        return self._add_change(label, out, low, change._replace(b=change.a.transposed()))

    def _look_up(self, label: str, table: Weight, by: str, n_given: int) -> Value:
        out = Value(label, table.tensor.shape[1])
        return self._rows_of(self.use(label, table), out, by, n_given)

    def _rows_of(self, table: str, out: Value, by: str = "token", n_given: int = -1) -> Value:
        def task(frame: Frame) -> Task:
            matrix, launch = frame.weights.matrices[table], frame.launch
            return embed_task(launch, matrix, frame.rows, frame[out], frame.span, by, n_given)

        return self.add_operation(Call("embed", (), (out,), task))

    def head_inputs(self, width: int) -> tuple[Value, Value]:
        """A draft head's: its model's embedding of each row's token, and the row's vector."""
        vectors = Value("vector", width)

        def task(frame: Frame) -> Task:
            return read_vectors_task(frame.launch, frame.rows, frame[vectors], frame.span)

        embedded = self._rows_of(MODELS_EMBEDDING, Value("embedding", width))
        return embedded, self.add_operation(Call("vector", (), (vectors,), task))

    def keep(self, x: Value) -> Value:
        """Makes x the pass's hidden states, which a draft head takes for vectors. It gives x."""
        source, names, last = self.arranged(x), None, self.operations[-1]
        if isinstance(last, Normalize) and last.out is source and not last.bias:
            source, names = last.x, last.norm  # done again here, it can still fuse with a matmul

        def task(frame: Frame) -> Task:
            norm = frame.weights.norm(names) if names else None
            return write_vectors_task(frame.launch, frame[source], norm, frame.rows, frame.span)

        self.add_operation(Call("keep", (source,), (Hidden("hidden", x.width),), task))
        return x

    def classify(self, x: Value) -> Value:
        """With the embedding, unless the model has a classifier of its own."""
        if self.has("output"):
            own = self.matrix("output", self.vocab_size, x.width, role=Role.VOCABULARY)
            return self.project(x, own._replace(label="classifier"))
        if "embedding" not in self.weights:  # a draft head has looked its tokens up elsewhere
            shape = self.vocab_size, x.width
            self.use("embedding", self.weight("token_embd.weight", shape, Role.VOCABULARY))
        check_widths("the classifier's input", self.weights["embedding"].tensor.shape[1], x)
        tied = Output("embedding", None, Value("classifier", self.vocab_size))
        return self.add_operation(Project(self.arranged(x), (tied,)))

    def linear(self, x: Value, stem: str, width: int, has_bias: bool = False) -> Value:
        return self.project(x, self.matrix(stem, width, x.width, has_bias=has_bias))

    def project(self, x: Value, linear: Linear, choices: Choices | None = None) -> Value:
        """With `choices`, `linear` is a stack of experts, and each row meets its own choice."""
        x, (label, matrix, bias) = self.arranged(x), linear
        check_widths(f"the input of `{label}`", matrix.tensor.shape[-1], x)
        if not (change := matrix.tensor.change):
            return self._product(x, linear, choices)
        base = self._product(x, Linear(label, matrix, None if change.gains else bias), choices)
        low = self._product(x, Linear(f"{label}.a", _factor(change.a)), choices)
        out = self._add_change(label, base, low, change)
        if not (change.gains and isinstance(bias, Weight)):
            return out
        biased, name = Value(label, out.width), self.use(f"{label}.bias", bias)
        return self.add_operation(Combine(Epilogue.STORE, out, biased, bias=name))

    def _add_change(self, label: str, base: Value, low: Value, change: LowRank) -> Value:
        """gains * (base + scale * b @ low). The base's result is the bias of that product."""
        b = Linear(f"{label}.b", _factor(change.b), base)
        total = self._product(self.scale(low, change.scale), b, base.choices)
        if not change.gains:
            return total
        out = Value(label, total.width, total.choices)
        gains = self.use(f"{label}.gains", _factor(change.gains, Role.VECTOR))

        def task(frame: Frame) -> Task:
            factors = frame.weights.vectors[gains]
            return scale_columns_task(frame.launch, frame[total], factors, frame[out], frame.span)

        return self.add_operation(Call("gains", (total,), (out,), task))

    def _product(self, x: Value, linear: Linear, choices: Choices | None) -> Value:
        width = linear.matrix.tensor.n_rows // (choices.n_experts if choices else 1)
        if choices and width % WIDTH:
            # Each expert must start a panel, so its last row is repeated up to there. The copies'
            # results fall in padding, which the next matrix multiplies by zeros.
            rows = np.minimum(np.arange(round_up(width, WIDTH)), width - 1)
            linear = linear.take(np.add.outer(np.arange(choices.n_experts) * width, rows).ravel())
        elif choices:
            tensor = linear.matrix.tensor.as_one_matrix()
            linear = linear._replace(matrix=linear.matrix._replace(tensor=tensor))
        if (order := linear.matrix.tensor.order) is not None:  # the input takes its blocks' order
            if (key := (x, order.tobytes())) not in self._reordered:
                self._reordered[key] = self.gather(x, order)
            x, tensor = self._reordered[key], replace(linear.matrix.tensor, order=None)
            linear = linear._replace(matrix=linear.matrix._replace(tensor=tensor))
        matrix = self.use(linear.label, linear.matrix)
        bias = linear.bias
        added = self.use(f"{linear.label}.bias", bias) if isinstance(bias, Weight) else bias
        output = Output(matrix, added, Value(linear.label, width, choices))
        return self.add_operation(Project(x, (output,)))

    def rms_norm(self, x: Value, stem: str) -> Value:
        return self.normalize(x, self.vector(f"{stem}.weight", x.width))

    def layer_norm(self, x: Value, stem: str) -> Value:
        gain, bias = (self.vector(f"{stem}.{part}", x.width) for part in ("weight", "bias"))
        return self.normalize(x, gain, bias)

    def normalize(self, x: Value, gain: str, bias: str | None = None) -> Value:
        for name in filter(None, (gain, bias)):
            check_widths(f"the input of `{name}`", self.weights[name].tensor.shape[0], x)
        norm = NormNames(gain, self.epsilon, bias)
        return self.add_operation(Normalize(self.arranged(x), norm, Value("normed", x.width)))

    @property
    def epsilon(self) -> float:
        key = "attention.layer_norm_rms_epsilon"
        return float(self.settings.positive(key, self.settings.get("attention.layer_norm_epsilon")))

    def combine(
        self,
        epilogue: Epilogue,
        new: Value,
        other: Value | None = None,
        constant: float | str = 1.0,
    ) -> Value:
        """`epilogue(new, other, constant)`. The constant may be the name of a weight."""
        if not isinstance(epilogue, Epilogue):
            raise TypeError(f"expected an Epilogue(function, definition), not {epilogue!r:.60}")
        if not other and epilogue in BINARY:  # a user's is found out by its check
            raise TypeError(f"{epilogue.name} takes two values")
        name = "x" if epilogue is Epilogue.RESIDUAL else "gated" if other else new.name
        new, other = self.arranged(new), other and self.arranged(other)
        check_widths(f"what meets `{new.name}`", new.width, other or new)
        out = Value(name, new.width, new.choices)
        return self.add_operation(Combine(epilogue, new, out, other, constant))

    def apply(self, operation: Operation, *arguments: Any, width: int | Sequence[int] = 0) -> Any:
        """Its output is as wide as its first input, or `width`. Several widths give a tuple."""
        if not isinstance(operation, Operation):
            raise TypeError(f"expected an Operation(function, definition), not {operation!r:.60}")
        arguments = tuple(self.arranged(x) if isinstance(x, Value) else x for x in arguments)
        first, name = arguments[0], name_of(operation.function)
        widths = width if isinstance(width, Sequence) else [width or first.width]
        outs = [Value(name, integer("width", each, 1), first.choices) for each in widths]
        self.add_operation(operation(*arguments, out=outs))
        return tuple(outs) if isinstance(width, Sequence) else outs[0]

    def add(self, x: Value, delta: Value, scale: float = 1.0) -> Value:
        return self.combine(Epilogue.RESIDUAL, delta, x, scale)

    def scale(self, x: Value, factor: float | str) -> Value:
        return x if factor == 1 else self.combine(Epilogue.SCALE, x, constant=factor)

    def arranged(self, x: Value, order: np.ndarray | None = None) -> Value:
        """x with its columns in that order, or else in the model's. It costs a step to change."""
        if np.array_equal(x.order, order):  # type: ignore[arg-type]
            return x
        out = self.gather(x, np.arange(x.width) if order is None else order)
        out.order = order
        return out

    def gather(self, x: Value, columns: np.ndarray) -> Value:
        out, columns = Value(x.name, len(columns)), np.arange(x.width)[columns]  # or IndexError
        columns = columns if x.order is None else np.argsort(x.order)[columns]

        def task(frame: Frame) -> Task:
            return gather_task(frame.launch, frame[x], columns, frame[out], frame.span)

        return self.add_operation(Call("gather", (x,), (out,), task))

    def join(self, first: Value, second: Value) -> Value:
        """Side by side."""
        parts, out = (*map(self.arranged, (first, second)),), Value("x", first.width + second.width)

        def copy_of(x: Value, start: int, frame: Frame) -> Task:
            place = frame.columns(out, start, x.width)
            return gather_task(frame.launch, frame[x], np.arange(x.width), place, frame.span)

        def tasks(frame: Frame) -> list[Task]:
            return [copy_of(parts[0], 0, frame), copy_of(parts[1], first.width, frame)]

        return self.add_operation(Call("join", parts, (out,), tasks))


Block = Callable[[Graph, Value], Value]  # a part of a layer, such as its MLP


def _factor(tensor: Tensor, role: Role = Role.FACTOR) -> Weight:
    """An adapter's, which no model's file has a name for."""
    return Weight(tensor, role, "", tensor)


@dataclass(frozen=True)
class Checkpoint:
    """A model that has been opened and checked, but not yet read."""

    architecture: str  # GGUF's name for its family
    settings: dict[str, Any]  # by GGUF's keys, less the architecture's name
    config: Config
    longest_context: int  # that may be asked for
    operations: list[Node]
    weights: dict[str, Weight]
    pooling: Pooling | None = None  # an encoder's
    is_causal: bool = True
    is_head: bool = False  # a draft head, which runs only beside its model
    # Opens and checks the draft head that its files hold, given itself. That waits for a need.
    open_head: Callable[["Checkpoint"], "Checkpoint"] | None = None

    @property
    def labels(self) -> Sequence[str]:
        """A classifier's, one for each of its results. A reranker is a classifier with one."""
        return self.settings.get(LABELS_KEY, ())

    @property
    def values(self) -> list[Value]:
        return [value for operation in self.operations for value in operation.writes]

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: weight.tensor for name, weight in self.weights.items()}

    def with_context(self, context: int) -> "Checkpoint":
        if context > self.longest_context:
            raise ValueError(
                f"context is {context}, and the model has {self.longest_context} positions"
            )
        return replace(self, config=replace(self.config, context_length=context))
