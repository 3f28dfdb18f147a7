"""The feed-forward half of a layer: one gated MLP, or a mixture of them."""

import numpy as np

from simdrt.errors import SimdrtError
from simdrt.graph.builder import Graph, Linear
from simdrt.graph.frame import Frame
from simdrt.graph.operations import Call
from simdrt.graph.tensors import Role
from simdrt.graph.values import LIMITS, Choices, Value, check_widths
from simdrt.kernels.buffers import padded_vector
from simdrt.kernels.epilogues import Epilogue
from simdrt.kernels.experts import Routing, bias_task, mix_task, route_task
from simdrt.runtime.plan import Task

# Hugging Face's names for GELU, and for its approximation by tanh.
EXACT_GELUS = "gelu", "gelu_python"
TANH_GELUS = "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"
ACTIVATION_KEY = "hidden_activation"
SOFTMAX, SIGMOID = 1, 2  # GGUF's numbers for an expert_gating_func


def gelu(g: Graph, x: Value, usual: tuple[str, ...]) -> Value:
    """Of the family's `usual` kind, unless the model names one."""
    name = g.settings.typed(ACTIVATION_KEY, str, usual[0])
    if name not in EXACT_GELUS + TANH_GELUS:
        raise SimdrtError(f"{ACTIVATION_KEY} {name!r:.60} is not supported")
    return g.combine(Epilogue.EXACT_GELU if name in EXACT_GELUS else Epilogue.GELU, x)


def gated_mlp(
    g: Graph, x: Value, gate: Epilogue = Epilogue.SWIGLU, *, width: int = 0, suffix: str = ""
) -> Value:
    width = width or g.hidden_dim()
    gates, ups = (g.linear(x, f"ffn_{name}{suffix}", width) for name in ("gate", "up"))
    return g.linear(g.combine(gate, ups, gates), f"ffn_down{suffix}", g.dim)


def mixture_of_experts(
    g: Graph,
    x: Value,
    width: int,
    gate: Epilogue = Epilogue.SWIGLU,
    constant: float = 1.0,
    *,
    is_gated: bool = True,
    has_bias: bool = False,
    choices: Choices | None = None,
) -> Value:
    """Each row takes a weighted sum of its chosen experts, by default those of `route(g, x)`.

    Unless it `is_gated`, an expert has two matrices, and `gate` is the activation between them.
    """
    choices, out = choices or route(g, x, has_bias=has_bias), Value("experts", x.width)

    def stack(stem: str, height: int, n_columns: int) -> Linear:
        linear = g.matrix(f"ffn_{stem}_exps", choices.n_experts, height, n_columns)
        if not has_bias:
            return linear
        biases = g.vector(f"ffn_{stem}_exps.bias", choices.n_experts, height)
        return linear._replace(bias=_by_slot(g, biases, height, choices))

    def mix(frame: Frame) -> Task:
        return mix_task(frame.launch, frame[answers], frame[choices], frame[out], frame.span)

    if g.has("ffn_gate_up_exps") and is_gated and not has_bias:
        both = stack("gate_up", 2 * width, x.width)
        rows = np.arange(choices.n_experts * 2 * width).reshape(-1, 2, width)
        inner = [
            both.take(rows[:, 0].ravel(), "gate_exps"),
            both.take(rows[:, 1].ravel(), "up_exps"),
        ]
    else:
        inner = [stack(stem, width, x.width) for stem in ["gate"] * is_gated + ["up"]]
    *gates, ups = (g.project(x, each, choices) for each in inner)
    gated = g.combine(gate, ups, gates[0] if gates else None, constant)
    answers = g.project(gated, stack("down", x.width, width), choices)
    return g.add_operation(Call("mix", (answers, choices), (out,), mix))


def route(
    g: Graph,
    x: Value,
    *,
    has_bias: bool = False,
    has_favors: bool = False,
    scales: str | None = None,
    epsilon: float = 0.0,
) -> Choices:
    """A router scores the experts, and each row chooses its best few, as the settings describe.

    has_favors: each expert's odds have a number added, for the choice and not for the weights.
    scales: a weight that has a factor for each expert's answer.
    epsilon: is added to the sum that the chosen weights are divided by.
    """
    n_experts = g.settings.count("expert_count", LIMITS["n_experts"])
    choices = Choices(g.settings.count("expert_used_count", n_experts), n_experts)
    is_sigmoid = g.settings.get("expert_gating_func") == SIGMOID
    g.settings.require({} if is_sigmoid else {"expert_gating_func": SOFTMAX})
    normalizes = g.settings.typed("expert_weights_norm", bool, True)
    scale = np.float32(g.settings.positive_if_set("expert_weights_scale") or 1)
    router = g.matrix("ffn_gate_inp", n_experts, x.width, role=Role.EXACT, has_bias=has_bias)
    scores = g.project(x, router._replace(label="router"))
    favors = g.vector("exp_probs_b.bias", n_experts) if has_favors else None
    if scales:
        check_widths(f"the scores for `{scales}`", g.weights[scales].tensor.shape[0], scores)

    def task(frame: Frame) -> Task:
        vectors, zeros = frame.weights.vectors, padded_vector(np.zeros(n_experts))
        factors = scale * (vectors[scales] if scales else zeros + 1)
        added = vectors[favors] if favors else zeros
        routing = Routing(is_sigmoid, normalizes, epsilon, added, factors)
        return route_task(frame[scores], routing, frame[choices], frame.span)

    return g.add_operation(Call("route", (scores,), (choices,), task))


def _by_slot(g: Graph, biases: str, width: int, choices: Choices) -> Value:
    out = Value("bias", width, choices)

    def task(frame: Frame) -> Task:
        table = frame.weights.vectors[biases]
        return bias_task(frame.launch, table, frame[choices], frame[out], frame.span)

    return g.add_operation(Call("experts' biases", (choices,), (out,), task))
