"""The forward pass, as a list of operations with nothing fused."""

from collections.abc import Iterator

import numpy as np

from simdrt.formats.format import round_up
from simdrt.kernels import sampling
from simdrt.kernels.batch import Heads, Row
from simdrt.kernels.buffers import Activations, Span
from simdrt.kernels.epilogues import Epilogue
from simdrt.kernels.projection import Product
from simdrt.kernels.rope import head_args
from simdrt.transformer.config import Config
from simdrt.transformer.operations import (
    Attend,
    Combine,
    Embed,
    Normalize,
    Operation,
    Project,
    Rope,
)
from simdrt.transformer.weights import Linear, Weights


class State:
    """A pass's inputs, and every buffer that it writes but the KV cache."""

    def __init__(self, config: Config, max_rows: int) -> None:
        def buffer(width: int) -> Activations:
            return Activations(max_rows, width)

        q_dim, kv_dim = config.n_heads * config.head_dim, config.n_kv_heads * config.head_dim
        self.rows = np.zeros(max_rows, Row.dtype)
        self.every_row = Span(start=0, stop=1)
        self.wanted_rows = Span(start=0, stop=1)  # those whose logits are asked for
        self.x, self.normed, self.delta = buffer(config.dim), buffer(config.dim), buffer(config.dim)
        self.q, self.k, self.v, self.mixed = (
            buffer(q_dim),
            buffer(kv_dim),
            buffer(kv_dim),
            buffer(q_dim),
        )
        self.hidden, self.up = buffer(config.hidden_dim), buffer(config.hidden_dim)
        self.logits = buffer(round_up(config.vocab_size, sampling.STRIDE))


def forward(weights: Weights, heads: Heads, state: State) -> Iterator[Operation]:
    span, x, normed, delta = state.every_row, state.x, state.normed, state.delta
    yield Embed(span, weights.embedding, state.rows, out=x)
    for index, layer in enumerate(weights.layers):
        yield Normalize(span, x, layer.attention_norm, out=normed)
        yield project(span, "q", normed, layer.q, out=state.q)
        yield project(span, "k", normed, layer.k, out=state.k)
        yield project(span, "v", normed, layer.v, out=state.v)
        qkv = head_args(
            heads, index, (state.q, state.k, state.v), state.rows, span, layer.head_norms
        )
        yield Rope(heads, qkv)
        if layer is weights.layers[-1]:
            span = state.wanted_rows  # the cache is complete, so other rows have no more to give
        yield Attend(span, heads, qkv, out=state.mixed)
        yield project(span, "output", state.mixed, layer.output, out=delta)
        yield Combine(span, Epilogue.RESIDUAL, delta, out=x)

        yield Normalize(span, x, layer.ffn_norm, out=normed)
        yield project(span, "gate", normed, layer.gate, out=state.hidden)
        yield project(span, "up", normed, layer.up, out=state.up)
        yield Combine(span, Epilogue.SWIGLU, state.up, out=state.hidden)
        yield project(span, "down", state.hidden, layer.down, out=delta)
        yield Combine(span, Epilogue.RESIDUAL, delta, out=x)
    yield Normalize(span, x, weights.final_norm, out=normed)
    yield project(span, "classifier", normed, weights.classifier, out=state.logits)


def project(span: Span, name: str, x: Activations, linear: Linear, out: Activations) -> Project:
    return Project(span, x, (name,), (Product(linear.matrix, out, linear.bias),))
