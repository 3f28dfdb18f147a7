"""Runs the forward pass: a plan for each number of rows, and the teams that run them."""

import copy
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from simdrt.background import ahead_of_need
from simdrt.codegen.targets import Target
from simdrt.engine.kv_cache import KVCache, Layout
from simdrt.engine.pictures import end_of_pass
from simdrt.engine.shortlist import Shortlist, ShortlistedPlan
from simdrt.errors import SimdrtError
from simdrt.formats.format import Format
from simdrt.graph.builder import Checkpoint
from simdrt.graph.frame import Buffers, Frame, Places
from simdrt.graph.fusion import FUSIONS, fuse
from simdrt.graph.operations import Node, Project, lower
from simdrt.graph.weights import Weights, packed_bytes
from simdrt.kernels.buffers import FEW_ROWS, MAX_ROWS, PASS_ROWS, Launch, Tuning, max_rows_for
from simdrt.kernels.rows import CacheFormat
from simdrt.runtime import linker
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.plan import Plan, Step, kernels_of
from simdrt.runtime.team import TEAM_KERNEL, Team

# Native code never sees Ctrl-C, and a large model takes seconds over MAX_ROWS rows.
PROMPT_STEPS_PER_CALL = 4


def steps_per_call(n_rows: int) -> int | None:
    return PROMPT_STEPS_PER_CALL if n_rows > FEW_ROWS else None


def bytes_per_token(checkpoint: Checkpoint, formats: dict[str, Format]) -> int:
    """Of the matrices that one row is multiplied by: not a table, nor an unchosen expert."""
    sizes, n_bytes = packed_bytes(checkpoint.weights, formats), 0
    for operation in checkpoint.operations:
        for matrix, _, value, _ in operation.outputs if isinstance(operation, Project) else ():
            chosen, of = (value.choices.width, value.choices.n_experts) if value.choices else (1, 1)
            n_bytes += sizes[matrix] * chosen // of
    return n_bytes


class CompiledPass(ABC):
    """All its plans give the same bits. A subclass says which rows go in, and reads the results."""

    plan_sizes: tuple[int, ...]

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: Weights,
        cache_type: CacheFormat,
        target: Target,
        tuning: Tuning,
        *,
        no_fuse: Collection[str] = (),
        other_kernels: Iterable[Kernel] = (),
        gives_way: bool = False,
        quick_start: bool = False,
        postponed: Collection[Kernel] = (),
        progress: bool = False,
    ) -> None:
        """The weights need not be filled yet.

        `other_kernels` are the caller's, which a first run then compiles along with these.
        A `quick_start` makes only the prompt's plan, which runs every pass until `add_plans`.
        That also compiles the `postponed` kernels, named without their brackets.
        """
        self.checkpoint, self.config, self.weights = checkpoint, checkpoint.config, weights
        self.target, self.no_fuse, self._gives_way = target, no_fuse, gives_way
        self.fusions = tuple(FUSIONS.values())  # so that those registered later change nothing
        self.bytes_per_token = bytes_per_token(checkpoint, weights.formats)
        self._places = self._lay_out(cache_type)
        sizes = self.plan_sizes[-1:] if quick_start else self.plan_sizes
        kernels = [*other_kernels, TEAM_KERNEL, *weights.kernels()]
        self._postponed = linker.postpone((k for k in kernels if k.generic in postponed), target)
        self._set_up(tuning, sizes, [k for k in kernels if k not in self._postponed], progress)

    @abstractmethod
    def _lay_out(self, cache_type: CacheFormat) -> Places:
        """Of what the layers remember."""

    @abstractmethod
    def _make_buffers(self) -> None: ...

    @abstractmethod
    def _buffers_for(self, max_rows: int) -> Buffers: ...

    @abstractmethod
    def stage_alone(self, tokens: Sequence[int]) -> object:
        """As a new sequence, for a frame of many rows. Keep the result while that is in use."""

    def retuned(self, tuning: Tuning, no_fuse: Collection[str] | None = None) -> Self:
        """Another engine on the same weights, which keeps its threads whatever else runs."""
        other = copy.copy(self)
        other._gives_way = False
        other.no_fuse = self.no_fuse if no_fuse is None else no_fuse
        other._set_up(tuning, self.plan_sizes, [], progress=False)
        return other

    def with_pass(self, operations: list[Node]) -> Self:
        """Another engine on the same weights, for an unfused pass with the same layers."""
        other = copy.copy(self)
        other.checkpoint = replace(self.checkpoint, operations=operations)
        other._set_up(self.tuning, self.plan_sizes, [], progress=False)
        return other

    def _set_up(
        self, tuning: Tuning, sizes: Iterable[int], other_kernels: list[Kernel], progress: bool
    ) -> None:
        self.tuning, target = tuning, self.target
        self._make_buffers()
        self._passes = self.operations(self.no_fuse)
        self.plans: dict[int, Plan] = {}
        steps, kernels = self._lower(sizes)
        # A pass starts with its smallest kernels. Compiled last, they keep no compiler waiting.
        self._link(steps, [*dict.fromkeys(kernels + other_kernels)][::-1], progress)
        # A thread with no share of a plan would spin through it, so each size has its own team.
        self.team = self.rows_team = Team(tuning.decode_threads, target, gives_way=self._gives_way)
        if tuning.prefill_threads != tuning.decode_threads:
            self.rows_team = Team(tuning.prefill_threads, target, gives_way=self._gives_way)

    def _lower(self, sizes: Iterable[int]) -> tuple[dict[int, list[Step]], list[Kernel]]:
        (for_one, for_many), steps = self._passes, {}
        for size in sizes:
            lowered = lower(for_one if size == 1 else for_many, self.frame(size))
            steps[size] = [step for _, each in lowered for step in each]
        return steps, [kernel for each in steps.values() for kernel in kernels_of(each)]

    def _link(self, steps: dict[int, list[Step]], kernels: list[Kernel], progress: bool) -> None:
        linker.load_kernels(kernels, self.target, progress=progress)
        self.plans |= {size: Plan(each, self.target) for size, each in steps.items()}

    def frame(self, max_rows: int) -> Frame:
        tuning = self.tuning
        n_threads = tuning.decode_threads if max_rows == 1 else tuning.prefill_threads
        launch = Launch(self.target, n_threads, max_rows, self.bytes_per_token, tuning)
        return Frame(launch, self.weights, self._places, self._buffers_for(max_rows))

    @property
    def kernels(self) -> list[Kernel]:
        steps = [step for plan in self.plans.values() for step in plan.steps]
        return list(dict.fromkeys(kernels_of(steps)))

    @property
    def user_steps(self) -> list[str]:
        """The names of the user's functions that its pass calls."""
        names = (node.name for node in self._passes[0] if getattr(node, "function", None))
        return list(dict.fromkeys(names))

    def operations(self, no_fuse: Collection[str]) -> tuple[list[Node], list[Node]]:
        """For one row and for many, if those fusions were off."""
        return fuse(self.checkpoint.operations, self.weights.formats, no_fuse, self.fusions)


def layout_of(checkpoint: Checkpoint, cache: CacheFormat) -> Layout:
    return Layout(checkpoint.values, cache, checkpoint.config.context_length)


class Feed(NamedTuple):
    """One sequence's part in a pass."""

    cache: KVCache
    tokens: Sequence[int]
    n_wanted: int  # the last of them, whose logits are asked for
    n_drafted: int = 0  # the last of them, which may have to be taken back

    @property
    def drafts(self) -> Sequence[int]:
        return self.tokens[len(self.tokens) - self.n_drafted :]

    def with_drafts(self, drafts: Sequence[int]) -> "Feed":
        return Feed(self.cache, [*self.tokens, *drafts], self.n_wanted + len(drafts), len(drafts))


class Engine(CompiledPass):
    """One model's weights, plans and threads. Hold `team.lock` to use it.

    It has a plan for one row, one for a few (a draft, or a token of each of several sequences),
    and one for a prompt.
    """

    plan_sizes: tuple[int, ...] = 1, FEW_ROWS, MAX_ROWS

    def _lay_out(self, cache_type: CacheFormat) -> Places:
        if self.checkpoint.is_head:
            raise SimdrtError("it is a draft head: name its model, and give this as --draft")
        self.layout = layout_of(self.checkpoint, cache_type)
        return self.layout.places

    def _make_buffers(self) -> None:
        vocab_size = self.config.vocab_size
        self._one, self._many = Buffers(1, vocab_size), Buffers(self.plan_sizes[-1], vocab_size)
        self._token_logits = self._one.logits.array[0, :vocab_size]
        self._logits = list(self._many.logits.array[:, :vocab_size])
        self._shortlisted = functools.cache(ShortlistedPlan)

    def _buffers_for(self, max_rows: int) -> Buffers:
        return self._one if max_rows == 1 else self._many

    @property
    def has_all_plans(self) -> bool:
        return len(self.plans) == len(self.plan_sizes)

    def add_plans(self, *, wait: bool, progress: bool = False) -> None:
        """Those that a quick start left out. Unless it must `wait`, they compile in a thread."""
        if self.has_all_plans:
            return
        steps, kernels = self._lower(size for size in self.plan_sizes if size not in self.plans)
        kernels = self._postponed + kernels
        add = functools.partial(self._link, steps, kernels, progress)
        if linker.load_cached(kernels, self.target) and not wait:
            ahead_of_need(add)
        else:
            add()

    def plan_for(self, n_rows: int) -> Plan:
        return self.plans[max_rows_for(n_rows) if self.has_all_plans else MAX_ROWS]

    def new_cache(self) -> KVCache:
        return KVCache(self.layout)

    def step(self, cache: KVCache, token: int, shortlist: Shortlist | None = None) -> np.ndarray:
        """Appends a token. Its logits are valid until the next call."""
        if 1 not in self.plans:
            return self._run_rows([Feed(cache, [token], n_wanted=1)], shortlist)[0]
        self._one.rows[0] = cache.row(token)
        if shortlist:
            self._shortlisted(self.plans[1], None).run(self.team, shortlist)
        else:
            self.team.run(self.plans[1])
        cache.tokens.append(token)
        return self._token_logits

    def run_pass(
        self, feeds: Sequence[Feed], shortlist: Shortlist | None = None
    ) -> list[np.ndarray]:
        """Appends up to MAX_ROWS tokens in all, and gives the wanted logits in the feeds' order."""
        if len(feeds) == 1 and len(feeds[0].tokens) == 1:
            return [self.step(feeds[0].cache, feeds[0].tokens[0], shortlist)]
        return self._run_rows(feeds, shortlist)

    def _run_rows(self, feeds: Sequence[Feed], shortlist: Shortlist | None) -> list[np.ndarray]:
        n_rows = self._stage(feeds)
        # Never the plan for one row, which has other buffers, and may have been added just now.
        plan = self.plan_for(max(n_rows, 2))
        if shortlist:
            self._shortlisted(plan, steps_per_call(n_rows)).run(self.rows_team, shortlist)
        else:
            self.rows_team.run(plan, steps_per_call(n_rows))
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

    def stage_alone(self, tokens: Sequence[int]) -> KVCache:
        self._stage([Feed(cache := self.new_cache(), tokens, n_wanted=len(tokens))])
        return cache

    def _stage(self, feeds: Sequence[Feed]) -> int:
        """Lists the rows by how far they go: to the last keys, the hidden states or the logits.

        Each sequence's must stay in their order.
        """
        unwanted, wanted = [], []
        for cache, tokens, n_wanted, n_drafted in feeds:
            rows = cache.rows(tokens, n_drafted)
            unwanted += rows[: len(rows) - n_wanted]
            wanted += rows[len(rows) - n_wanted :]
        hidden = [row for row in unwanted if row[-1]]  # those with a vector
        rows = [row for row in unwanted if not row[-1]] + hidden + wanted
        self._many.stage(rows, len(wanted), len(hidden))
        return len(rows)


def _batches(tokens: Sequence[int]) -> list[Sequence[int]]:
    starts = [0]
    while (start := starts[-1]) < len(tokens):
        starts.append(end_of_pass(tokens, start, min(start + PASS_ROWS, len(tokens))))
    return [tokens[start:stop] for start, stop in itertools.pairwise(starts)]
