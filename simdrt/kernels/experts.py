"""A mixture of experts, around the ordinary matmul.

Each of a row's choices gets a *slot*, and slots are sorted by expert. An expert's slots are then
a span of rows like any other, and one step multiplies every span by its own expert's matrices.

    row 0 chooses 5 and 2        slot     0   1   2   3
    row 1 chooses 2 and 7        row      0   1   0   1
                                 expert  |  2   | 5 | 7 |
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simdrt import simd
from simdrt.kernels.buffers import Activations, Launch, Span, row_of, rows_of_chunk
from simdrt.kernels.epilogues import sigmoid_times
from simdrt.kernels.prepare import Norm, Prepared, prepared_buffer, prepared_row
from simdrt.kernels.projection import Product, matmul_tasks, prepared_inputs, steps_of
from simdrt.runtime.plan import Step, Task
from simdrt.simd import F32, I32, I64, WIDTH, Pointer, Struct, inline, pointer, scalar


class Routes(Struct):
    """The choices of a pass's rows. Row r's are at r * n_chosen, best first."""

    n_experts = scalar(I64)
    n_chosen = scalar(I64)
    experts = pointer(I64)
    weights = pointer(F32)
    slots = pointer(I64)
    used = pointer(Span)  # the slots
    spans = pointer(Span)  # one for each expert that was chosen, then empty ones
    n_spans = scalar(I64)
    next_slots = pointer(I64)  # of each expert, while sorting

    def __init__(self, max_rows: int, n_experts: int, n_chosen: int) -> None:
        n_slots = max_rows * n_chosen
        super().__init__(
            n_experts=n_experts,
            n_chosen=n_chosen,
            experts=np.zeros(n_slots, np.int64),
            weights=np.zeros(n_slots, np.float32),
            slots=np.zeros(n_slots, np.int64),
            used=Span(),
            spans=np.zeros(n_experts, Span.dtype),
            n_spans=min(n_experts, n_slots),
            next_slots=np.zeros(n_experts, np.int64),
        )


class Routing(NamedTuple):
    """How scores become choices, and weights for those."""

    is_sigmoid: bool  # each expert's odds are its own, and not a share of a softmax
    normalizes: bool  # the chosen weights add up to 1
    epsilon: float  # is added to their sum first
    favors: np.ndarray  # are added to the odds for the choice alone
    scales: np.ndarray  # of each expert's weight, last of all


class RouteArgs(Struct):
    scores = pointer(Activations)
    odds = pointer(F32)  # room for one row's
    ranks = pointer(F32)  # likewise, with the favours
    is_sigmoid = scalar(I64)
    normalizes = scalar(I64)
    epsilon = scalar(F32)
    favors = pointer(F32)
    scales = pointer(F32)
    routes = pointer(Routes)
    span = pointer(Span)


@inline
def largest(values: Pointer, count: int) -> int:
    """The index of the first largest. It is a valid one even among NaNs."""
    best, peak = 0, values[0]
    for i in range(1, count):
        if values[i] > peak:
            best, peak = i, values[i]
    return best


@inline
def choose(args: RouteArgs, row: int) -> None:
    routes, scores, odds, ranks = args.routes, row_of(args.scores, row), args.odds, args.ranks
    peak = scores[largest(scores, routes.n_experts)]
    of_all, of_chosen = np.float32(0), args.epsilon
    for i in range(0, routes.n_experts, WIDTH):
        some = simd.load(scores, i)
        some = sigmoid_times(1.0, some) if args.is_sigmoid else simd.exp(some - peak)
        simd.store(odds, i, some)
        simd.store(ranks, i, some + simd.load(args.favors, i))
    for i in range(routes.n_experts):
        of_all += odds[i]
    choices = range(row * routes.n_chosen, (row + 1) * routes.n_chosen)
    for i in choices:
        expert = largest(ranks, routes.n_experts)
        routes.experts[i], routes.weights[i], ranks[expert] = expert, odds[expert], -np.inf
        of_chosen += routes.weights[i]
    whole = of_chosen if args.normalizes else np.float32(1) if args.is_sigmoid else of_all
    for i in choices:
        routes.weights[i] = routes.weights[i] / whole * args.scales[routes.experts[i]]


@inline
def sort_by_expert(routes: Routes, first: int, last: int) -> None:
    """A counting sort of the choices from `first` to `last`."""
    counts, n_spans, n_slots = routes.next_slots, 0, 0
    for expert in range(routes.n_experts):
        counts[expert] = 0
        (routes.spans + expert).start = (routes.spans + expert).stop = 0
    for i in range(first, last):
        counts[routes.experts[i]] += 1
    for expert in range(routes.n_experts):
        if counts[expert]:
            span, n_spans = routes.spans + n_spans, n_spans + 1
            span.start, span.stop, span.expert = n_slots, n_slots + counts[expert], expert
            counts[expert], n_slots = span.start, span.stop
    for i in range(first, last):
        routes.slots[i] = counts[routes.experts[i]]
        counts[routes.experts[i]] += 1
    routes.used.stop = n_slots


@simd.kernel
def route(args: RouteArgs, chunk: int, n_chunks: int, thread: int) -> None:
    span, n_chosen = args.span, args.routes.n_chosen
    for row in range(span.start, span.stop):
        choose(args, row)
    sort_by_expert(args.routes, span.start * n_chosen, span.stop * n_chosen)


def route_task(scores: Activations, routing: Routing, routes: Routes, span: Span) -> Task:
    odds, ranks = np.zeros((2, int(scores.stride)), np.float32)
    fields = routing._asdict()
    return Task(
        route, RouteArgs(scores=scores, odds=odds, ranks=ranks, routes=routes, span=span, **fields)
    )


class BiasArgs(Struct):
    biases = pointer(F32)  # [expert][column]
    routes = pointer(Routes)
    out = pointer(Activations)  # by slot
    span = pointer(Span)


@simd.kernel
def deal_biases(args: BiasArgs, chunk: int, n_chunks: int, thread: int) -> None:
    """Gives each slot its expert's, since a matmul can take a bias for each row."""
    routes, width = args.routes, args.out.width
    first, last = rows_of_chunk(args.span, chunk, n_chunks)
    for choice in range(first * routes.n_chosen, last * routes.n_chosen):
        bias = args.biases + routes.experts[choice] * width
        out = row_of(args.out, routes.slots[choice])
        for i in range(0, width, WIDTH):
            simd.store_some(out + i, width - i, simd.load_some(bias + i, width - i))


def bias_task(
    launch: Launch, biases: np.ndarray, routes: Routes, out: Activations, span: Span
) -> Task:
    args = BiasArgs(biases=biases, routes=routes, out=out, span=span)
    return Task(deal_biases, args, launch.row_chunks)


class DispatchArgs(Struct):
    rows = pointer(Prepared)
    slots = pointer(Prepared)
    n_bytes = scalar(I64)  # in a row
    routes = pointer(Routes)
    span = pointer(Span)


@simd.kernel
def dispatch(args: DispatchArgs, chunk: int, n_chunks: int, thread: int) -> None:
    """Copies each prepared row to its slots, since a tile takes neighbouring rows."""
    n_chosen, slots = args.routes.n_chosen, args.routes.slots
    for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
        source = simd.cast(prepared_row(args.rows, row, thread), I32)
        for choice in range(row * n_chosen, (row + 1) * n_chosen):
            out = simd.cast(prepared_row(args.slots, slots[choice], thread), I32)
            for i in range(0, args.n_bytes // 4, WIDTH):
                simd.store(out, i, simd.load(source, i))


def expert_steps(
    launch: Launch,
    name: str,
    x: Activations,
    norm: Norm | None,
    products: Sequence[Product],
    span: Span,
    routes: Routes,
) -> list[Step]:
    """As `projection_steps`, into slots. Each matrix is the first of its stack of experts.

    x has a row for each slot if `span` is the routes' own, and else one for each input row.
    """
    n_slots, copying = launch.max_rows * int(routes.n_chosen), []
    if span is routes.referents["used"]:
        inputs, preparation = prepared_inputs(launch, x, norm, products, span, n_slots)
    else:
        by_row, preparation = prepared_inputs(launch, x, norm, products, span, launch.max_rows)
        inputs = {}
        for form, rows in by_row.items():
            inputs[form] = slots = prepared_buffer(launch, form, int(x.width), n_slots, "slots")
            n_bytes = min(rows.row_stride, slots.row_stride)
            args = DispatchArgs(rows=rows, slots=slots, n_bytes=n_bytes, routes=routes, span=span)
            copying.append(Task(dispatch, args, launch.row_chunks))
    tasks = matmul_tasks(launch, inputs, products, routes.referents["spans"][: routes.n_spans])
    return steps_of(launch, name, {"prepare": preparation, "dispatch": copying}, tasks)


class MixArgs(Struct):
    x = pointer(Activations)  # by slot
    routes = pointer(Routes)
    out = pointer(Activations)
    span = pointer(Span)


@simd.kernel
def mix(args: MixArgs, chunk: int, n_chunks: int, thread: int) -> None:
    """Adds a row's experts in its own order of choice, which no other row can change."""
    routes, width = args.routes, args.out.width
    for row in range(*rows_of_chunk(args.span, chunk, n_chunks)):
        for i in range(0, width, WIDTH):
            total = simd.splat(0.0)
            for choice in range(row * routes.n_chosen, (row + 1) * routes.n_chosen):
                values = simd.load(row_of(args.x, routes.slots[choice]), i)
                total = simd.fma(values, routes.weights[choice], total)
            simd.store_some(row_of(args.out, row) + i, width - i, total)


def mix_task(launch: Launch, x: Activations, routes: Routes, out: Activations, span: Span) -> Task:
    return Task(mix, MixArgs(x=x, routes=routes, out=out, span=span), launch.row_chunks)
