"""The model in plain float32 NumPy: what Python gives with BLAS and no kernels of its own."""

import time
from collections.abc import Sequence

import numpy as np

from simdrt.lab.speed.peers.subject import Subject
from simdrt.lab.speed.race import Runner
from simdrt.lab.timing import seconds_of
from simdrt.lab.work import PREFILL, Phase, Work, random_tokens
from simdrt.loaders.sources import open_model
from simdrt.system.memory import require_memory
from simdrt.transformer.tensors import Checkpoint

MAX_ROWS = 512  # read at a time, which bounds the table of scores
# BLAS threads spin about half this long after a call, and would slow the next turn.
SETTLE_SECONDS = 0.2


class NumpyModel:
    def __init__(self, checkpoint: Checkpoint, n_positions: int) -> None:
        self._config = config = checkpoint.config
        self._weights = {name: tensor.as_float32() for name, tensor in checkpoint.tensors.items()}
        shape = config.n_layers, config.n_kv_heads, 1, n_positions, config.head_dim
        self._keys, self._values = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        angles = np.outer(np.arange(n_positions), checkpoint.rope_frequencies())
        self._turns = np.exp(1j * angles).astype(np.complex64)[:, np.newaxis]

    def forward(self, tokens: Sequence[int], start: int) -> np.ndarray:
        """The logits after the last token, where the first is at position `start`."""
        x = self._weights["embedding"][tokens]
        for layer in range(self._config.n_layers):
            mixed = self._attend(layer, self._norm(f"{layer}.attention_norm", x), start)
            x = x + self._linear(f"{layer}.output", mixed)
            normed = self._norm(f"{layer}.ffn_norm", x)
            half_gate = self._linear(f"{layer}.gate", normed) / 2
            hidden = half_gate * (1 + np.tanh(half_gate)) * self._linear(f"{layer}.up", normed)
            x = x + self._linear(f"{layer}.down", hidden)
        name = "classifier" if "classifier" in self._weights else "embedding"
        return self._linear(name, self._norm("final_norm", x[-1]))

    def _attend(self, layer: int, x: np.ndarray, start: int) -> np.ndarray:
        config, stop = self._config, start + len(x)
        q, k, v = (
            self._linear(f"{layer}.{role}", x).reshape(len(x), -1, config.head_dim)
            for role in "qkv"
        )
        if f"{layer}.q_norm" in self._weights:
            q, k = self._norm(f"{layer}.q_norm", q), self._norm(f"{layer}.k_norm", k)
        q, k = ((h.view(np.complex64) * self._turns[start:stop]).view(np.float32) for h in (q, k))
        keys, values = self._keys[layer, ..., :stop, :], self._values[layer, ..., :stop, :]
        keys[:, 0, start:], values[:, 0, start:] = k.swapaxes(0, 1), v.swapaxes(0, 1)

        groups = q.swapaxes(0, 1).reshape(config.n_kv_heads, -1, len(x), config.head_dim)
        scores = groups * config.head_dim**-0.5 @ keys.swapaxes(-1, -2)
        ages = np.arange(start, stop)[:, np.newaxis] - np.arange(stop)
        np.copyto(scores, -np.inf, where=(ages < 0) | (ages >= (config.sliding_window or stop)))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights @ values / weights.sum(-1, keepdims=True)
        return mixed.transpose(2, 0, 1, 3).reshape(len(x), -1)

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self._weights[name].T + self._weights.get(f"{name}.bias", 0)

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        mean_square = np.square(x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + self._config.norm_epsilon) * self._weights[name]


class NumpyBaseline(Runner):
    name, version = "numpy", np.__version__

    def __init__(self, subject: Subject) -> None:
        checkpoint, work = subject.blueprint.checkpoint, subject.work
        require_memory(4 * subject.blueprint.n_weights, "NumPy's copy", "use a smaller model")
        if not subject.is_as_stored:
            checkpoint = open_model(subject.gguf, progress=False).checkpoint
        n_positions = work.depth + max(work.n_tokens.values())
        self._model, self._n_threads = NumpyModel(checkpoint, n_positions), subject.n_threads
        self._tokens = random_tokens(n_positions, checkpoint.config.vocab_size)
        self._read(0, work.depth, MAX_ROWS)

    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        from threadpoolctl import threadpool_limits

        def rate(phase: Phase) -> float:
            count, rows = work.n_tokens[phase], MAX_ROWS if phase == PREFILL else 1
            return count / seconds_of(lambda: self._read(work.depth, work.depth + count, rows))

        with threadpool_limits(self._n_threads):
            rates = {phase: [rate(phase) for _ in range(n)] for phase, n in n_runs.items()}
        time.sleep(SETTLE_SECONDS)
        return rates

    def _read(self, start: int, stop: int, n_rows: int) -> None:
        for first in range(start, stop, n_rows):
            self._model.forward(self._tokens[first : min(first + n_rows, stop)], first)
