"""Our own sides in a race: a decoder, an encoder, and a plain read of the weights."""

import functools
import platform
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path

import numpy as np

import simdrt
from simdrt.generation.options import Options
from simdrt.lab.peers.programs import commit_of
from simdrt.lab.probes import read_rate
from simdrt.lab.race import EncoderRunner, Runner, Writer
from simdrt.lab.timing import OtherWork, seconds_of, take_turns
from simdrt.lab.workloads import DECODE, PREFILL, Phase, Work, random_tokens
from simdrt.model.encoder import Encoder
from simdrt.model.model import Model
from simdrt.runtime.team import Team

WARM_UP_TOKENS = 8


@functools.cache
def _our_build() -> str:
    commit = commit_of(Path(simdrt.__file__).parents[1])
    tools = f"Numba {version('numba')} and llvmlite {version('llvmlite')}"
    system = f"Python {platform.python_version()} on {platform.system()}"
    return f"at commit {commit}, " * bool(commit) + f"compiled here by {tools}, in {system}"


class _Ours(Runner):
    name, version = "simdrt", simdrt.__version__

    def __init__(self, model: Model | Encoder) -> None:
        self.target, self.build = model.engine.target.name, _our_build()
        # Only these turns are watched, since a peer is another program too.
        self.others, tuning = OtherWork(), model.engine.tuning
        self._n_threads = max(tuning.decode_threads, tuning.prefill_threads)


class Simdrt(_Ours):
    """Through the generation loop, so Python is in the time; with no speculation, as for peers."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._model, self._cache = model, model.engine.new_cache()
        for phase in self.phases:  # starts the threads, and touches the buffers
            self._rate(phase, min(WARM_UP_TOKENS, model.config.context_length), depth=0)

    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        with self.others.watch(self._n_threads):
            return {
                phase: [self._rate(phase, n_tokens, work.depth) for _ in range(n_runs[phase])]
                for phase, n_tokens in work.n_tokens.items()
            }

    def _rate(self, phase: Phase, n_tokens: int, depth: int) -> float:
        model, cache = self._model, self._cache
        n_read, n_written = (n_tokens, 1) if phase == PREFILL else (1, n_tokens)
        prompt = random_tokens(depth + n_read, model.config.vocab_size)
        if cache.tokens[:depth] != prompt[:depth]:
            cache.truncate(0)
            model.engine.feed(cache, prompt[:depth])
        cache.snapshot(depth)
        cache.truncate(depth)
        options = Options(max_tokens=n_written, temperature=0, ignore_eos=True, speculate="off")
        pieces = model.pieces(model.generation(prompt, options), cache)
        return n_tokens / seconds_of(lambda: list(pieces))

    def writer(self, best: Mapping[Phase, str]) -> Writer:
        return SimdrtWriter(self._model, functools.partial(self.others.watch, self._n_threads))


class SimdrtWriter(Writer):
    """With every default. Its one setting names what it drafts with, which is made beforehand."""

    def __init__(self, model: Model, watch: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__(Simdrt.name, model)
        self.settings, self._watch = [model.prepare_drafts()], watch

    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        with self._watch():
            return super().run(setting, work, n_runs)

    def write(self, prompt: list[int], n_tokens: int, seed: int) -> tuple[int, float]:
        pieces = self._model.stream(prompt, max_tokens=1 + n_tokens, ignore_eos=True, seed=seed)
        next(pieces)
        return n_tokens, seconds_of(lambda: list(pieces))


class SimdrtEncoder(_Ours, EncoderRunner):
    def __init__(self, encoder: Encoder, texts: list[str], query: str | None) -> None:
        super().__init__(encoder)
        self._encoder, self._texts, self._query = encoder, texts, query
        encoder.run(next(encoder.passes(texts, None, query, encoder.task)))  # starts the threads

    def seconds(self, setting: str, n_runs: int) -> list[float]:
        with self.others.watch(self._n_threads):
            return [seconds_of(self.results) for _ in range(n_runs)]

    def results(self, setting: str = "") -> np.ndarray:
        passes = self._encoder.passes(self._texts, None, self._query, self._encoder.task)
        return np.concatenate([self._encoder.run(batch) for batch in passes])


class Memory(Runner):
    """A plain read of the model's own weights, in GB/s: speed depends on where memory lies."""

    name, phases = "memory", (DECODE,)
    turn_seconds = 0.3

    def __init__(self, model: Model) -> None:
        engine, progress = model.engine, model.spec.options.progress
        team = Team(engine.team.n_threads, engine.target)
        self._rate = read_rate(team, engine.target, engine.weights.memory, progress)

    def run(self, setting: str, work: Work, n_runs: dict[Phase, int]) -> dict[Phase, list[float]]:
        return take_turns({DECODE: self._rate}, 1, self.turn_seconds)
