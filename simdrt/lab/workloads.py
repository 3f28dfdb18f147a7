"""What is timed: reading a prompt, plain decoding, and generating. An encoder only reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from simdrt.checks import integer
from simdrt.engine.encoder_engine import EncoderEngine, Tokens, count_tokens, in_passes
from simdrt.engine.engine import Engine
from simdrt.errors import SimdrtError
from simdrt.graph.values import LIMITS, Config
from simdrt.kernels.buffers import PASS_ROWS
from simdrt.lab.timing import OtherWork, seconds_of, take_turns
from simdrt.model.loading import ModelSpec
from simdrt.runtime.plan import Plan

Phase = Literal["prefill", "decode", "generate"]
PREFILL: Phase = "prefill"
DECODE: Phase = "decode"  # a token a pass
GENERATE: Phase = "generate"  # after real prompts, with the default sampling and speculation
DEFAULT_TOKENS = {PREFILL: 512, DECODE: 128, GENERATE: 48}
TEXT_TOKENS = 128  # of an encoder's made-up texts: a long paragraph

# Short turns see the same moods of a noisy machine. 96 rows are whole tiles of most heights.
N_READ, N_DECODED = 96, 6
QUERY_TOKENS = 12
MIN_ROUNDS = 5  # of a large model's passes, which take seconds


@dataclass(frozen=True)
class Work:
    n_tokens: dict[Phase, int]  # a phase that is left out is not timed
    depth: int = 0  # positions that are in the context already
    round: int = 0  # of a race; each has other real prompts


def work_of(spec: ModelSpec, arguments: Mapping[str, Any]) -> Work:
    """A count that is left out is its default, or what a decoder's context has room for."""
    counts = {PREFILL: arguments.get("prompt_tokens"), DECODE: arguments.get("max_tokens")}
    depth, context = arguments.get("depth", 0), spec.checkpoint.config.context_length
    if spec.is_encoder:  # the tokens are those of several texts, so the context is no limit
        if counts[DECODE] is not None or depth:
            raise ValueError(
                "an encoder keeps no context to decode in; leave out max_tokens and depth"
            )
        count = DEFAULT_TOKENS[PREFILL] if counts[PREFILL] is None else counts[PREFILL]
        return Work({PREFILL: integer("prompt_tokens", count, 1, LIMITS["context_length"])})
    room, n_tokens = context - integer("depth", depth, 0, context - 1), {}
    for (phase, count), name in zip(counts.items(), ("prompt_tokens", "max_tokens"), strict=True):
        count = min(DEFAULT_TOKENS[phase], room) if count is None else integer(name, count, 0)
        if count > room:
            raise ValueError(
                f"{name} and depth make {depth + count}, and the context holds {context}"
            )
        if count:
            n_tokens[phase] = count
    if not n_tokens:
        raise ValueError("prompt_tokens and max_tokens are both 0, so there is nothing to time")
    return Work(n_tokens, depth)


def tokens_to_generate(spec: ModelSpec, work: Work, count: int | None) -> int:
    """After each real prompt. Those have no depth, and by default need no more than decoding."""
    most = spec.checkpoint.config.context_length // 2  # the rest is the prompt's
    if count is None:
        return min(
            DEFAULT_TOKENS[GENERATE], 0 if work.depth else work.n_tokens.get(DECODE, 0), most
        )
    if count and spec.is_encoder:
        raise ValueError("an encoder writes nothing; leave out generate_tokens")
    if count and work.depth:
        raise ValueError("real prompts start a context; leave out generate_tokens or depth")
    return integer("generate_tokens", count, 0, most)


def random_texts(n_tokens: int, config: Config) -> list[Tokens]:
    """So many tokens in all, in texts of up to TEXT_TOKENS."""
    ids = random_tokens(n_tokens, config.vocab_size)
    length = min(TEXT_TOKENS, config.context_length)
    texts = (ids[start : start + length] for start in range(0, n_tokens, length))
    return [Tokens(text, segments=[0] * len(text)) for text in texts]


def random_tokens(count: int, vocab_size: int) -> list[int]:
    return np.random.default_rng(0).integers(vocab_size, size=count).tolist()


class DecoderPasses:
    """A few short passes, by which engines on the same weights are compared."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self._cache = engine, engine.new_cache()
        if (n_tokens := min(N_READ, engine.config.context_length - N_DECODED - 1)) < 2:
            raise SimdrtError("this model's context is too short to time")
        self._prompt = random_tokens(n_tokens, engine.config.vocab_size)
        engine.feed(self._cache, self._prompt)
        self._cache.snapshot(n_tokens)
        self.results = engine.step(self._cache, 0).copy()

    def run_shortest(self) -> tuple[Plan, int]:
        """Decodes a token. Gives the plan that ran, and the positions that it attended to."""
        self._cache.truncate(len(self._prompt))
        self.engine.step(self._cache, 0)
        return self.engine.plan_for(1), len(self._prompt) + 1

    def rate(self, phase: Phase) -> float:
        engine, prompt = self.engine, self._prompt
        if phase == PREFILL:
            return len(prompt) / seconds_of(partial(engine.feed, engine.new_cache(), prompt))
        self.run_shortest()  # wakes the team
        return N_DECODED / seconds_of(
            lambda: [engine.step(self._cache, 0) for _ in range(N_DECODED)]
        )


class EncoderPasses:
    """One short query takes the place of decoding, and a full pass that of a prompt."""

    def __init__(self, engine: EncoderEngine) -> None:
        self.engine, config = engine, engine.config
        self._batches = {
            DECODE: random_texts(QUERY_TOKENS, config)[:1],
            PREFILL: next(in_passes(random_texts(PASS_ROWS, config))),
        }
        self.results = np.vstack([*map(engine.run_pass, self._batches.values())])

    def run_shortest(self) -> tuple[Plan, int]:
        self.engine.run_pass(query := self._batches[DECODE])
        n_rows = count_tokens(query)
        return self.engine.plan_for(n_rows), n_rows

    def rate(self, phase: Phase) -> float:
        self.run_shortest()  # wakes the team
        batch = self._batches[phase]
        return count_tokens(batch) / seconds_of(partial(self.engine.run_pass, batch))


Passes = DecoderPasses | EncoderPasses


def passes_of(engine: Any, like: Passes | None = None) -> Passes:
    """Their results must have the bits of those of `like`."""
    passes = EncoderPasses(engine) if isinstance(engine, EncoderEngine) else DecoderPasses(engine)
    if like and not np.array_equal(passes.results, like.results, equal_nan=True):
        raise SimdrtError("a choice that should change only speed changed the results: a bug")
    return passes


def rates_of(
    sides: Sequence[Passes], phase: Phase, seconds: float, others: OtherWork
) -> list[list[float]]:
    """Each side's tokens/s, round by round."""
    # By place, since one side may be listed twice.
    turns = {place: partial(each.rate, phase) for place, each in enumerate(sides)}
    with others.watch(max(getattr(each.engine.tuning, f"{phase}_threads") for each in sides)):
        return list(take_turns(turns, MIN_ROUNDS, seconds).values())
