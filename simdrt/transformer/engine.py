"""Runs the forward pass: tokens in, logits out."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simdrt.codegen.structs import F16, F32
from simdrt.codegen.targets import Target
from simdrt.formats.format import Format
from simdrt.formats.matrix import Matrix
from simdrt.kernels.batch import PAGE, Heads
from simdrt.kernels.launch import FEW_ROWS, MAX_ROWS, Launch, Tuning, max_rows_for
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

# Native code never sees Ctrl-C, and a large model takes seconds over MAX_ROWS rows.
PROMPT_STEPS_PER_CALL = 4


def heads_of(config: Config, formats: Iterable[Format]) -> Heads:
    """A float16 cache moves logits by about 0.02: nothing beside quantisation, but not exact."""
    element = F16 if any(format.is_quantized for format in formats) else F32
    shape = config.n_heads, config.n_kv_heads, config.head_dim
    return Heads(*shape, element, config.context_length, config.sliding_window)


class Feed(NamedTuple):
    """One sequence's part in a pass."""

    cache: KVCache
    tokens: Sequence[int]
    n_wanted: int  # the last of them, whose logits are asked for


class Engine:
    """One model's weights, plans and threads. Hold `team.lock` to use it.

    It has a plan for one row, one for a few (a draft, or a token of each of several sequences),
    and one for a prompt. All three give the same bits.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: dict[str, Format],
        target: Target,
        tuning: Tuning,
        *,
        no_fuse: Collection[str] = (),
        other_kernels: Iterable[Kernel] = (),
        gives_way: bool = False,
        progress: bool = False,
    ) -> None:
        """`other_kernels` are the caller's, which a first run then compiles along with these."""
        self._gives_way = gives_way
        self.config, self.target, self.no_fuse = checkpoint.config, target, no_fuse
        self.weights = Weights(checkpoint, formats)
        self.heads = heads_of(self.config, formats.values())
        self.pool = PagePool(self.heads, self.config.n_layers, checkpoint.rope_frequencies())
        self._make_plans(tuning, [*self.weights.kernels(), TEAM_KERNEL, *other_kernels], progress)
        self.weights.fill(target, tuning.prefill_threads, progress)

    def retuned(self, tuning: Tuning, no_fuse: Collection[str] | None = None) -> "Engine":
        """Another engine on the same weights, which keeps its threads whatever else runs."""
        other = copy.copy(self)
        other._gives_way = False
        other.no_fuse = self.no_fuse if no_fuse is None else no_fuse
        other._make_plans(tuning, [], progress=False)
        return other

    def _make_plans(self, tuning: Tuning, other_kernels: list[Kernel], progress: bool) -> None:
        self.tuning, target = tuning, self.target
        self._token_state, self._state = State(self.config, 1), State(self.config, MAX_ROWS)
        self._token_logits = self._token_state.logits.array[0, : self.config.vocab_size]
        self._logits = list(self._state.logits.array[:, : self.config.vocab_size])
        steps = {
            max_rows: [step for _, steps in self._operations(max_rows) for step in steps]
            for max_rows in (1, FEW_ROWS, MAX_ROWS)
        }
        kernels = [kernel for each in steps.values() for kernel in kernels_of(each)]
        linker.load_kernels(kernels + other_kernels, target, progress=progress)
        self.plans = {max_rows: Plan(each, target) for max_rows, each in steps.items()}
        # A thread with no share of a plan would spin through it, so each size has its own team.
        self.team = self._rows_team = Team(tuning.decode_threads, target, gives_way=self._gives_way)
        if tuning.prefill_threads != tuning.decode_threads:
            self._rows_team = Team(tuning.prefill_threads, target, gives_way=self._gives_way)

    def _operations(self, max_rows: int) -> list[tuple[Operation, list[Step]]]:
        tuning, is_token = self.tuning, max_rows == 1
        n_threads = tuning.decode_threads if is_token else tuning.prefill_threads
        launch = Launch(self.target, n_threads, max_rows, self.weights.n_bytes, tuning)
        unfused = forward(self.weights, self.heads, self._token_state if is_token else self._state)
        return [(each, each.steps(launch)) for each in fuse(unfused, launch, self.no_fuse)]

    @property
    def kernels(self) -> list[Kernel]:
        steps = [step for plan in self.plans.values() for step in plan.steps]
        return list(dict.fromkeys(kernels_of(steps)))

    def plan_for(self, n_rows: int) -> Plan:
        return self.plans[max_rows_for(n_rows)]

    def new_cache(self) -> KVCache:
        return KVCache(self.pool)

    def step(self, cache: KVCache, token: int) -> np.ndarray:
        """Appends a token. Its logits are valid until the next call."""
        position = len(cache.tokens)
        if position % PAGE == 0:
            cache.reserve(position + 1)
        self._token_state.rows[0] = token, position, cache.table_address
        self.team.run(self.plans[1])
        cache.tokens.append(token)
        return self._token_logits

    def run_pass(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """Appends up to MAX_ROWS tokens in all, and gives the wanted logits in the feeds' order."""
        if len(feeds) == 1 and len(feeds[0].tokens) == 1:
            return [self.step(feeds[0].cache, feeds[0].tokens[0])]
        n_rows = self._stage(feeds)
        steps_per_call = PROMPT_STEPS_PER_CALL if n_rows > FEW_ROWS else None
        self._rows_team.run(self.plan_for(n_rows), steps_per_call)
        for feed in feeds:
            feed.cache.tokens += feed.tokens
        return self._logits[n_rows - sum(feed.n_wanted for feed in feeds) : n_rows]

    def feed(self, cache: KVCache, tokens: Sequence[int]) -> np.ndarray:
        """Appends one token or more, and gives the last one's logits as `step` does."""
        *earlier, last = _batches(tokens)
        for batch in earlier:
            self.run_pass([Feed(cache, batch, n_wanted=0)])
        return self.run_pass([Feed(cache, last, n_wanted=1)])[0]

    def feed_for_every_logit(self, cache: KVCache, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """Appends tokens, and gives the logits of each in turn."""
        for batch in _batches(tokens):
            yield from self.run_pass([Feed(cache, batch, n_wanted=len(batch))])

    def feed_for_inputs(
        self, cache: KVCache, tokens: Sequence[int]
    ) -> Iterator[tuple[Matrix, np.ndarray]]:
        """Appends tokens, and gives each matrix with the rows that it is about to multiply."""
        operations = self._operations(MAX_ROWS)
        for batch in _batches(tokens):
            self._stage([Feed(cache, batch, n_wanted=len(batch))])
            for operation, steps in operations:
                if isinstance(operation, Project):
                    assert not operation.norm, "a fused norm leaves no rows to see"
                    inputs = operation.x.array[: len(batch)]
                    yield from ((product.matrix, inputs) for product in operation.products)
                self._rows_team.run(Plan(steps, self.target))
            cache.tokens += batch

    def _stage(self, feeds: Sequence[Feed]) -> int:
        """Lists the rows, the wanted ones last. Any order will do: each carries its position."""
        unwanted, wanted = [], []
        for cache, tokens, n_wanted in feeds:
            start = len(cache.tokens)
            cache.reserve(start + len(tokens))
            rows = [(token, at, cache.table_address) for at, token in enumerate(tokens, start)]
            unwanted += rows[: len(rows) - n_wanted]
            wanted += rows[len(rows) - n_wanted :]
        state, n_rows = self._state, len(unwanted) + len(wanted)
        state.rows[:n_rows] = unwanted + wanted
        state.every_row.stop = state.wanted_rows.stop = n_rows
        state.wanted_rows.start = len(unwanted)
        return n_rows


def _batches(tokens: Sequence[int]) -> list[Sequence[int]]:
    return [tokens[start : start + MAX_ROWS] for start in range(0, len(tokens), MAX_ROWS)]
