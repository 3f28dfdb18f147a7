"""What a forward pass is made of, and how that becomes a plan's steps.

A node declares the values that it reads and writes, and names the weights that it uses. Given a
`Frame`, which has memory for them, it gives its steps.
"""

from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from simdrt.graph.checking import check_epilogue, check_operation
from simdrt.graph.frame import Frame
from simdrt.graph.values import Cached, Choices, Hidden, Pooled, State, Value
from simdrt.graph.weights import NormNames
from simdrt.kernels.attention import attention_tasks
from simdrt.kernels.epilogues import Bias, Epilogue, Outlet, combine_task
from simdrt.kernels.experts import expert_steps
from simdrt.kernels.prepare import norm_task
from simdrt.kernels.projection import Product, projection_steps
from simdrt.kernels.rope import HeadArgs, rope_task
from simdrt.kernels.rows import Heads
from simdrt.runtime.plan import Step, Task

Values = tuple[Value, ...]

INPUT_SCALES = ".input_scales"  # after a matrix's name, the name of its `Product.input_scales`


def _values(*operands: object) -> Values:
    return tuple([each for each in operands if isinstance(each, Value)])


class Normalize(NamedTuple):
    x: Value
    norm: NormNames
    out: Value
    name: str = "norm"

    @property
    def gain(self) -> str:
        return self.norm.gain

    @property
    def bias(self) -> str | None:
        """A LayerNorm's."""
        return self.norm.bias

    @property
    def epsilon(self) -> float:
        return self.norm.epsilon

    @property
    def reads(self) -> Values:
        return (self.x,)

    @property
    def writes(self) -> Values:
        return (self.out,)

    def steps(self, frame: Frame) -> list[Step]:
        norm = frame.weights.norm(self.norm)
        task = norm_task(frame.launch, frame[self.x], norm, frame[self.out], frame.span)
        return [Step(self.name, [task])]


class Combine(NamedTuple):
    """out = epilogue(new + bias, other, constant)"""

    epilogue: Epilogue
    new: Value
    out: Value
    other: Value | None = None
    constant: float | str = 1.0  # or the name of a weight that holds it
    bias: str | Value | None = None  # only where its matrix does not add it

    @property
    def name(self) -> str:
        own = [] if self.epilogue is Epilogue.STORE else [self.epilogue.name]
        return " + ".join(["bias"] * bool(self.bias) + own)

    @property
    def reads(self) -> Values:
        return _values(self.other, self.new, self.bias)

    @property
    def writes(self) -> Values:
        return (self.out,)

    @property
    def is_gate(self) -> bool:
        return bool(self.other) and self.epilogue not in (Epilogue.RESIDUAL, Epilogue.MULTIPLY)

    def outlet(self, frame: Frame, bias: Bias) -> Outlet:
        constant = frame.weights.number(self.constant)
        if not self.epilogue.is_built_in:
            check_epilogue(self.epilogue, bool(self.other), constant, frame.launch.target)
        return Outlet(frame[self.out], bias, self.epilogue, frame[self.other or self.out], constant)

    def steps(self, frame: Frame) -> list[Step]:
        outlet = self.outlet(frame, frame.bias(self.bias))
        task = combine_task(frame.launch, frame[self.new], outlet, frame.span_of(self.new))
        return [Step(self.name, [task])]


class Output(NamedTuple):
    """One matrix's part in a projection."""

    matrix: str
    bias: str | Value | None  # a weight, or a value that has a row for each row
    value: Value
    then: Combine | None = None  # which takes the sums as they leave the tile

    @property
    def result(self) -> Value:
        return self.then.out if self.then else self.value

    def product(self, frame: Frame) -> Product:
        matrix, bias = frame.weights.matrices[self.matrix], frame.bias(self.bias)
        if choices := self.value.choices:
            matrix = matrix.first_of(choices.n_experts)
        outlet = self.then.outlet(frame, bias) if self.then else Outlet(frame[self.value], bias)
        return Product(matrix, *outlet, frame.weights.vectors.get(self.matrix + INPUT_SCALES))


class Project(NamedTuple):
    """Multiplies x, normalised first if there is a norm, by each of the outputs' matrices."""

    x: Value
    outputs: tuple[Output, ...]
    norm: NormNames | None = None
    normed: Value | None = None  # the norm's result, where others read it too

    @property
    def name(self) -> str:
        epilogues = dict.fromkeys(each.then.name for each in self.outputs if each.then)
        matrices = dict.fromkeys(each.value.name for each in self.outputs)
        return " + ".join([*["norm"] * bool(self.norm), *matrices, *epilogues])

    @property
    def choices(self) -> Choices | None:
        return self.outputs[0].value.choices

    @property
    def reads(self) -> Values:
        others = [each.then.other for each in self.outputs if each.then]
        biases = [each.bias for each in self.outputs]
        return _values(self.x, self.choices, *others, *biases)

    @property
    def writes(self) -> Values:
        return _values(*[each.result for each in self.outputs], self.normed)

    def steps(self, frame: Frame) -> list[Step]:
        norm = frame.weights.norm(self.norm) if self.norm else None
        if norm and self.normed:
            norm = norm._replace(out=frame[self.normed])
        products = [each.product(frame) for each in self.outputs]
        common = frame.launch, self.name, frame[self.x], norm, products, frame.span_of(self.x)
        if choices := self.choices:
            return expert_steps(*common, frame[choices])
        return projection_steps(*common)


class Store(NamedTuple):
    """Rotates the keys, and puts them and the values in the cache. A gain is a norm's, by head."""

    k: Value
    v: Value
    cached: Cached
    k_gain: str | None = None
    v_gain: str | None = None
    name: str = "rope"

    @property
    def reads(self) -> Values:
        return self.k, self.v

    @property
    def writes(self) -> Values:
        return (self.cached,)

    def add_to(self, args: HeadArgs, frame: Frame) -> HeadArgs:
        args.k, args.k_gain = frame[self.k], frame.weights.vector(self.k_gain)
        args.v, args.v_gain = frame[self.v], frame.weights.vector(self.v_gain)
        return args

    def steps(self, frame: Frame) -> list[Step]:
        heads, args = frame.heads(self.cached)
        return [Step(self.name, [rope_task(frame.launch, heads, self.add_to(args, frame))])]


class Attend(NamedTuple):
    q: Value
    cached: Cached
    out: Value
    scale: float
    q_gain: str | None = None
    distance_bias: str | None = None
    store: Store | None = None  # which it does first
    function: Any = None  # a user's, in place of our kernel
    sinks: str | None = None
    is_causal: bool = False  # even among a picture's tokens

    @property
    def name(self) -> str:
        if self.function:
            return name_of(self.function)
        return "rope + attention" if self.store else "attention"

    @property
    def reads(self) -> Values:
        return self.q, *(self.store.reads if self.store else [self.cached])

    @property
    def writes(self) -> Values:
        return (self.out, self.cached) if self.store else (self.out,)

    def heads(self, frame: Frame) -> tuple[Heads, HeadArgs]:
        heads, args = frame.heads(self.cached)
        args.q, args.q_gain = frame[self.q], frame.weights.vector(self.q_gain)
        args.q_scale, args.sinks = self.scale, frame.weights.vector(self.sinks)
        if self.is_causal:
            args.window_ahead = 1
        if (table := frame.weights.vector(self.distance_bias)) is not None:
            args.distance_bias, args.reach = table, table.shape[1] // 2
        return heads, self.store.add_to(args, frame) if self.store else args

    def steps(self, frame: Frame) -> list[Step]:
        (heads, args), out, with_rope = self.heads(frame), frame[self.out], bool(self.store)
        if self.function:
            from simdrt.kernels.user_steps import attention_step

            common = frame.launch, self.name, self.function
            return [
                attention_step(*common, heads, args, frame.padded_rows(self.out), frame.failure)
            ]
        task, *merging = attention_tasks(frame.launch, heads, args, out, frame.span, with_rope)
        return [Step(self.name, [task]), *(Step("merge pages", [each]) for each in merging)]


class Call(NamedTuple):
    """A step of its own, for one kernel's task or for a list of them."""

    name: str
    reads: Values
    writes: Values
    task: Callable[[Frame], Task | list[Task]]

    def steps(self, frame: Frame) -> list[Step]:
        made = self.task(frame)
        return [Step(self.name, made if isinstance(made, list) else [made])] if made else []


class Apply(NamedTuple):
    """A user's function, called on each row as `function(*reads, *weights, *writes)`."""

    function: Any
    reads: Values
    weights: tuple[Any, ...]  # numbers, and the names of weights
    writes: Values
    operation: "Operation | None" = None  # which has its definition
    packed: dict[str, Any] | None = None  # by those names, in place of the model's own

    @property
    def name(self) -> str:
        return name_of(self.function)

    def steps(self, frame: Frame) -> list[Step]:
        from simdrt.kernels.user_steps import operation_step  # and with it Numba

        array_of = self.packed.__getitem__ if self.packed else frame.weights.unpadded
        weights = [array_of(each) if isinstance(each, str) else each for each in self.weights]
        if self.operation:
            ins, outs = ([(v.name, v.width) for v in side] for side in (self.reads, self.writes))
            named = list(zip(map(str, self.weights), weights, strict=True))
            check_operation(self.name, *self.operation, ins, outs, named)
        inputs, outputs = ([*map(frame.padded_rows, side)] for side in (self.reads, self.writes))
        common, span = (frame.launch, self.name, self.function), frame.span_of(self.reads[0])
        return [operation_step(*common, inputs, weights, outputs, span, frame.failure)]


class Operation(NamedTuple):
    """function: `function(*inputs, *weights, *outputs)` fills one row's outputs. It is a
        `@simd.kernel` or a `@numba.njit` function.
    definition: `definition(*inputs, *weights)` gives the same in plain NumPy.
    tolerance: of the check of one against the other, as a share of an output's size.
    """

    function: Any
    definition: Callable[..., Any]
    tolerance: float = 1e-4

    def __call__(self, *arguments: Any, out: Value | Sequence[Value]) -> Apply:
        """A step. Its arguments are values, and then numbers and the names of weights."""
        reads, writes = _values(*arguments), (out,) if isinstance(out, Value) else tuple(out)
        weights, name = arguments[len(reads) :], name_of(self.function)
        if not (reads and writes and all(isinstance(each, str | Real) for each in weights)):
            raise TypeError(f"{name} takes values, then numbers and weights' names, and an output")
        for value in reads + writes:
            if type(value) is not Value or value.choices is not reads[0].choices:
                raise TypeError(f"{name} works on plain rows, and `{value.name}` has none for it")
        # Beside a Python float, a kernel's arithmetic would be in float64.
        weights = tuple(np.float32(each) if isinstance(each, float) else each for each in weights)
        return Apply(self.function, reads, weights, writes, self)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or getattr(function, "name", repr(function))


Node = Normalize | Combine | Project | Store | Attend | Call | Apply


def updates(operation: Node) -> dict[Value, Value]:
    """What it writes element by element from one of its inputs, and so could write in its place."""
    if isinstance(operation, Project):
        combines = [each.then for each in operation.outputs if each.then]
    else:
        combines = [operation] if isinstance(operation, Combine) else []
    return {each.out: each.other for each in combines if each.other}


def lower(operations: Sequence[Node], frame: Frame) -> Iterator[tuple[Node, list[Step]]]:
    """The last operation's value is the logits. `frame` has each one's buffers as it is given."""
    flows = [(operation.reads, operation.writes) for operation in operations]
    last_use: dict[Value, int] = {}
    last_of_every_row = last_of_hidden_rows = 0
    for index, (reads, writes) in enumerate(flows):
        for value in reads:
            last_use[value] = index
            if value.choices:  # they say which slot is which row's
                last_use[value.choices] = index
        if any(isinstance(value, Cached | State | Pooled) for value in writes):
            last_of_every_row = last_of_hidden_rows = index
        elif any(isinstance(value, Hidden) for value in writes):
            last_of_hidden_rows = index
    logits = operations[-1].writes[0]
    # A NaN would outlast its pass in padding that the next user of the buffer does not write.
    unshared = {
        value
        for operation, (_, writes) in zip(operations, flows, strict=True)
        for value in writes
        if value.is_padded and not isinstance(operation, Project | Combine)
    }

    for index, (operation, (reads, writes)) in enumerate(zip(operations, flows, strict=True)):
        in_place = updates(operation)
        for value in writes:
            old = in_place.get(value)
            # In place only if nothing later needs the old value, and no other thread reads it now.
            if value is logits:
                frame.live[value] = frame.buffers.logits
            elif old and old not in unshared and last_use[old] == index and reads.count(old) == 1:
                frame.live[value] = frame[old]
            else:
                frame.place(value, is_shared=value not in unshared)
        yield operation, operation.steps(frame)
        frame.live = {v: held for v, held in frame.live.items() if last_use.get(v, 0) > index}
        if index == last_of_hidden_rows:
            frame.span = frame.buffers.wanted_rows  # the other rows have no more to give
        elif index == last_of_every_row:
            frame.span = frame.buffers.hidden_rows
