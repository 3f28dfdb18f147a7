"""Runs the forward pass: tokens in, logits out."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from simdrt.formats.format import Format
from simdrt.formats.matrix import Matrix
from simdrt.kernels.batch import Heads
from simdrt.kernels.launch import Launch, Tuning
from simdrt.runtime import linker
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Plan, Step, kernels_of
from simdrt.runtime.team import TEAM_KERNEL, Team
from simdrt.transformer.config import Config
from simdrt.transformer.forward import State, forward
from simdrt.transformer.fusion import fuse
from simdrt.transformer.kv_cache import KVCache, PagePool
from simdrt.transformer.operations import Operation, Project
from simdrt.transformer.tensors import Checkpoint
from simdrt.transformer.weights import Weights
from simdrt.vector.structs import F16, F32
from simdrt.vector.targets import Target

# A prompt is read this many rows at a time: enough to hide reading the weights from memory, few
# enough for the activations to stay in cache, and a multiple of every tile's height.
MAX_ROWS = 264

# Native code never sees Ctrl-C, and a large model takes seconds over MAX_ROWS rows.
PROMPT_STEPS_PER_CALL = 4


def heads_of(config: Config, formats: Iterable[Format]) -> Heads:
    """A float16 cache moves logits by about 0.02: nothing beside quantisation, but not exact."""
    element = F16 if any(format.is_quantized for format in formats) else F32
    shape = config.n_heads, config.n_kv_heads, config.head_dim
    return Heads(*shape, element, config.context_length, config.sliding_window)


class Engine:
    """One model's weights, plans and threads. Hold `team.lock` to use it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: dict[str, Format],
        target: Target,
        tuning: Tuning,
        *,
        no_fuse: Collection[str] = (),
        other_kernels: Iterable[Kernel] = (),
        progress: bool = False,
    ) -> None:
        """`other_kernels` are the caller's, which a first run then compiles along with these."""
        self.config, self.target, self.no_fuse = checkpoint.config, target, no_fuse
        self.weights = Weights(checkpoint, formats)
        self.heads = heads_of(self.config, formats.values())
        self._pages = PagePool(self.heads, self.config.n_layers, checkpoint.rope_frequencies())
        self._make_plans(tuning, [*self.weights.kernels(), TEAM_KERNEL, *other_kernels], progress)
        self.weights.fill(target, tuning.prefill_threads, progress)

    def retuned(self, tuning: Tuning, no_fuse: Collection[str] | None = None) -> "Engine":
        """Another engine on the same weights."""
        other = copy.copy(self)
        other.no_fuse = self.no_fuse if no_fuse is None else no_fuse
        other._make_plans(tuning, [], progress=False)
        return other

    def _make_plans(self, tuning: Tuning, other_kernels: list[Kernel], progress: bool) -> None:
        self.tuning, target = tuning, self.target
        self._token_state, self._prompt_state = State(self.config, 1), State(self.config, MAX_ROWS)
        self._token_logits = self._token_state.logits.array[0, : self.config.vocab_size]

        def operations_for(state: State, n_threads: int) -> list[tuple[Operation, list[Step]]]:
            launch = Launch(target, n_threads, len(state.rows), self.weights.n_bytes, tuning)
            operations = fuse(forward(self.weights, self.heads, state), launch, self.no_fuse)
            return [(operation, operation.steps(launch)) for operation in operations]

        token_operations = operations_for(self._token_state, tuning.decode_threads)
        self._prompt_operations = operations_for(self._prompt_state, tuning.prefill_threads)
        for_token = [step for _, steps in token_operations for step in steps]
        for_prompt = [step for _, steps in self._prompt_operations for step in steps]
        kernels = *kernels_of(for_token + for_prompt), *other_kernels
        linker.load_kernels(kernels, target, progress=progress)
        self.token_plan, self.prompt_plan = Plan(for_token, target), Plan(for_prompt, target)
        # A thread with no share of a plan would spin through it, so each size has its own team.
        self.team = self._prompt_team = Team(tuning.decode_threads, target)
        if tuning.prefill_threads != tuning.decode_threads:
            self._prompt_team = Team(tuning.prefill_threads, target)

    def new_cache(self) -> KVCache:
        return KVCache(self._pages, self.config.context_length)

    def step(self, cache: KVCache, token: int) -> np.ndarray:
        """Appends a token. Its logits are valid until the next call."""
        position = len(cache.tokens)
        if position == cache.capacity:
            cache.reserve(position + 1)
        self._token_state.rows[0] = token, position, cache.table_address
        self.team.run(self.token_plan)
        cache.tokens.append(token)
        return self._token_logits

    def feed(self, cache: KVCache, tokens: Sequence[int]) -> np.ndarray:
        """Appends one token or more, and gives the last one's logits as `step` does."""
        *earlier, last = _batches(tokens)
        for batch in earlier:
            self.run_pass(cache, batch, n_wanted=0)
        return self.run_pass(cache, last, n_wanted=1)[0]

    def feed_for_every_logit(self, cache: KVCache, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """Appends tokens, and gives the logits of each in turn."""
        for batch in _batches(tokens):
            yield from self.run_pass(cache, batch, n_wanted=len(batch))

    def feed_for_inputs(
        self, cache: KVCache, tokens: Sequence[int]
    ) -> Iterator[tuple[Matrix, np.ndarray]]:
        """Appends tokens, and gives each matrix with the rows that it is about to multiply."""
        for batch in _batches(tokens):
            self._stage(cache, batch, n_wanted=len(batch))
            for operation, steps in self._prompt_operations:
                if isinstance(operation, Project):
                    assert not operation.norm, "a fused norm leaves no rows to see"
                    yield from (
                        (p.matrix, operation.x.array[: len(batch)]) for p in operation.products
                    )
                self._prompt_team.run(Plan(steps, self.target))
            cache.tokens += batch

    def run_pass(self, cache: KVCache, tokens: Sequence[int], n_wanted: int) -> np.ndarray:
        """Of up to MAX_ROWS tokens. It gives the logits of its last `n_wanted` tokens."""
        if len(tokens) == 1:
            return self.step(cache, tokens[0])[np.newaxis]
        self._stage(cache, tokens, n_wanted)
        self._prompt_team.run(self.prompt_plan, PROMPT_STEPS_PER_CALL)
        cache.tokens += tokens
        return self._prompt_state.logits.array[
            len(tokens) - n_wanted : len(tokens), : self.config.vocab_size
        ]

    def _stage(self, cache: KVCache, tokens: Sequence[int], n_wanted: int) -> None:
        state, position, n_rows = self._prompt_state, len(cache.tokens), len(tokens)
        cache.reserve(position + n_rows)
        rows = state.rows[:n_rows]
        rows["token"], rows["pages"] = tokens, cache.table_address
        rows["position"] = np.arange(position, position + n_rows)
        state.every_row.stop = state.wanted_rows.stop = n_rows
        state.wanted_rows.start = n_rows - n_wanted


def _batches(tokens: Sequence[int]) -> list[Sequence[int]]:
    return [tokens[start : start + MAX_ROWS] for start in range(0, len(tokens), MAX_ROWS)]
