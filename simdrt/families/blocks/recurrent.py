"""Layers that carry a state of a fixed size from position to position, in place of a KV cache."""

from typing import Any

import numpy as np

from simdrt.codegen.jit import Function
from simdrt.errors import SimdrtError
from simdrt.formats.format import round_up
from simdrt.graph.builder import Graph
from simdrt.graph.frame import Frame
from simdrt.graph.operations import Call
from simdrt.graph.tensors import Tensor
from simdrt.graph.values import LIMITS, Bulk, State, Value, check_widths
from simdrt.kernels import recurrent
from simdrt.kernels.epilogues import Epilogue
from simdrt.kernels.recurrent import GroupNormArgs, MemoryHeads, RecurrenceArgs, convolution_task
from simdrt.runtime.plan import Task
from simdrt.settings import Settings
from simdrt.simd import WIDTH

SHAPE_KEYS = "ssm.group_count", "ssm.time_step_rank", "ssm.state_size", "ssm.inner_size"


def memory_heads(settings: Settings) -> MemoryHeads:
    """The counts of key heads and value heads, and the width of one of each."""
    limits = LIMITS["n_heads"], LIMITS["n_heads"], LIMITS["head_dim"], LIMITS["hidden_dim"]
    n_keys, n_values, key_dim, width = map(settings.count, SHAPE_KEYS, limits)
    if n_values % n_keys or width % n_values or width // n_values > LIMITS["head_dim"]:
        raise SimdrtError(
            f"impossible model shape: {n_values} value heads of {width} for {n_keys} key heads"
        )
    return MemoryHeads(n_keys, n_values, key_dim, width // n_values)


def convolution(g: Graph, x: Value, stem: str, n_taps: int) -> Value:
    taps = g.vector(f"{stem}.weight", x.width, n_taps)
    bias = g.vector(f"{stem}.bias", x.width) if g.has(stem, "bias") else None
    x, out = g.arranged(x), Value("convolved", x.width)
    state = State("inputs", round_up(x.width, WIDTH) * max(n_taps - 1, 1))

    def task(frame: Frame) -> Task:
        vectors, start = frame.weights.vectors, frame.places.states[state]
        weights = vectors[taps], vectors[bias] if bias else np.zeros(len(vectors[taps]), np.float32)
        return convolution_task(
            frame.launch, frame[x], *weights, frame[out], frame.rows, start, frame.span
        )

    return g.add_operation(Call("convolution", (x,), (out, state), task))


def delta_rule(
    g: Graph,
    shape: tuple[int, int, int, int],
    qkv: Value,
    beta: Value,
    alpha: Value,
    rates: str,
    gain: str,
) -> Value:
    """`kernels/recurrent.py` has the formulas. Each head's output is normalised with `gain`.

    shape: as `memory_heads` gives it. Value head h uses key head h % n_key_heads.
    """
    heads, (qkv, beta, alpha) = MemoryHeads(*shape), map(g.arranged, (qkv, beta, alpha))
    check_widths("beta and alpha", heads.n_value_heads, beta, alpha)
    values = {"qkv": qkv, "gates": beta, "alpha": alpha}
    return _recurrence(g, recurrent.delta_rule, heads, values, rates=rates, gain=gain)


def mamba2(g: Graph, x: Value) -> Value:
    """The whole mixer, as the settings describe it."""
    heads = n_groups, n_heads, key_dim, value_dim = memory_heads(g.settings)
    width = n_heads * value_dim
    heights = {"z": width, "xbc": width + 2 * n_groups * key_dim, "dt": n_heads}
    parts = g.matrix("ssm_in", sum(heights.values()), g.dim).split(**heights)
    z, xbc, dt = (g.project(x, part) for part in parts)
    xbc = convolution(g, xbc, "ssm_conv1d", g.settings.count("ssm.conv_kernel", LIMITS["n_taps"]))
    gated = _recurrence(
        g,
        recurrent.selective_scan,
        heads,
        {"qkv": g.combine(Epilogue.SILU, xbc), "gates": z, "alpha": dt},
        alpha_bias=g.vector("ssm_dt.bias", n_heads),
        rates=g.vector("ssm_a", n_heads, 1),
        skips=g.vector("ssm_d", n_heads, 1),
    )
    normed = _group_norm(g, gated, "ssm_norm", n_groups)
    return g.project(normed, g.matrix("ssm_out", g.dim, width)._replace(label="output"))


def _recurrence(
    g: Graph, rule: Function, heads: MemoryHeads, values: dict[str, Value], **weights: str
) -> Value:
    """The values and the weights are named for their places in `RecurrenceArgs`."""
    out = Value("recalled", heads.n_value_heads * heads.value_dim)
    check_widths("qkv", 2 * heads.n_key_heads * heads.key_dim + out.width, values["qkv"])
    state, change = Bulk("memory", heads.state_size), State("change", heads.change_size)

    def task(frame: Frame) -> Task:
        inputs: dict[str, Any] = {field: frame[value] for field, value in values.items()}
        args = RecurrenceArgs(
            **inputs,
            **{field: frame.weights.vector(name) for field, name in weights.items()},
            epsilon=g.epsilon,
            out=frame[out],
            rows=frame.rows,
            state_start=frame.places.states[state],
            change_start=frame.places.states[change],
            span=frame.span,
        )
        return recurrent.recurrence_task(frame.launch, rule, heads, args)

    name = rule.name.replace("_", " ")
    return g.add_operation(Call(name, (*values.values(),), (out, state, change), task))


def _group_norm(g: Graph, x: Value, stem: str, n_groups: int) -> Value:
    """Its gain has a row for each group."""
    weight = g.weight(f"{stem}.weight", (n_groups, x.width // n_groups))
    flat = Tensor.computed(
        weight.stored.name, (x.width,), lambda: weight.stored.as_float32().ravel()
    )
    gain, out = g.use(stem, weight._replace(tensor=flat)), Value("normed", x.width)
    if n_groups == 1:  # which can join a matmul
        return g.normalize(x, gain)

    def task(frame: Frame) -> Task:
        args = GroupNormArgs(
            x=frame[x],
            group_width=x.width // n_groups,
            gain=np.pad(frame.weights.vectors[gain], (0, WIDTH)),  # a group may start anywhere
            epsilon=g.epsilon,
            out=frame[out],
            span=frame.span,
        )
        return Task(recurrent.normalize_groups, args, frame.launch.row_chunks)

    return g.add_operation(Call("group norm", (x,), (out,), task))
