"""Tokens/s of simdrt and of its peers, on the same weights and threads."""

import contextlib
import datetime
import logging
import os
import random
import re
import shlex
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from simdrt.checkpoints.sources import DEFAULT_MODEL
from simdrt.checks import integer, spelled_out
from simdrt.engine.encoder_engine import count_tokens
from simdrt.engine.engine import bytes_per_token
from simdrt.errors import SimdrtError
from simdrt.lab.benchmark_report import Bench, Speed
from simdrt.lab.models import AnyModel, Loaded, changes_of, for_timing, options_among, spec_of
from simdrt.lab.peers import Peer, Starter, check_peers, starter_of
from simdrt.lab.race import CannotRun, EncoderRunner, Entry, Job, Runner, race
from simdrt.lab.runners import Memory, Simdrt, SimdrtEncoder
from simdrt.lab.workloads import DECODE, GENERATE, PREFILL, Phase, Work, tokens_to_generate, work_of
from simdrt.model.encoder import Encoder, cut_notice, many_texts, unit_length
from simdrt.model.loading import LoadingButFormat, ModelSpec, resolve
from simdrt.progress import progress_bar
from simdrt.system import cpus
from simdrt.tokenizer.codec import checked_text

logger = logging.getLogger(__name__)

DEFAULT_REPEATS, MAX_REPEATS = 5, 1000
N_PARAGRAPHS, MIN_WORDS = 300, 5  # fewer words are a heading
QUERY = "How do I handle an exception?"
WORK = "prompt_tokens", "max_tokens", "generate_tokens", "repeats"

Best = dict[tuple[Runner, Phase], Entry]


@spelled_out
def bench(
    models: AnyModel | Iterable[AnyModel] = DEFAULT_MODEL,
    *,
    prompt_tokens: int | None = None,
    max_tokens: int | None = None,
    generate_tokens: int | None = None,
    depth: int = 0,
    repeats: int = DEFAULT_REPEATS,
    vs: str | Iterable[Peer] = (),
    texts: Iterable[str] | None = None,
    quantize: str | Iterable[str] | None = None,
    **options: Unpack[LoadingButFormat],
) -> Bench:
    """Tokens/s of one model or several, beside each peer of `vs`: "PEER" or "PEER=PATH".

    prompt_tokens, max_tokens: to read, and to decode plainly, at a token a pass.
    generate_tokens: to write after each of two real prompts, by `generate`'s defaults, which
        speculate. Peers get their best lossless speculation there.
    quantize: a format or several, as a list or with commas. Those of a model take turns, in one
        table. So do models that are loaded already.
    texts: what an encoder is timed on; the default is paragraphs of Python's `help`.
    """
    return Bench([row for rows in each_race({**locals(), **options}) for row in rows])


def each_race(arguments: Mapping[str, Any]) -> Iterator[list[Speed]]:
    """Takes `bench`'s arguments. All that can be refused is refused before anything is timed."""
    given = dict(arguments)
    given["repeats"] = integer("repeats", given["repeats"], 1, MAX_REPEATS)
    given["vs"] = _listed(given["vs"])
    check_peers(given["vs"])
    if given["texts"] is not None:
        given["texts"] = [*map(checked_text, many_texts("texts", given["texts"]))]
        if not given["texts"]:
            raise ValueError("there are no texts, so there is nothing to time")
    if not (models := _listed(given["models"])):
        raise ValueError("expected at least one model")
    if given["no_fuse"] is not None:
        given["no_fuse"] = _names(given["no_fuse"])
    if given["quantize"] is not None:
        given["quantize"] = _names(given["quantize"]) or [""]
    races: dict[object, list[_Side]] = {}
    for place, model in enumerate(models):
        for format in given["quantize"] or [None]:
            side = _Side(model, spec_of(model, given | {"quantize": format}), given)
            # Names are loaded one after another, so that memory need hold only one model.
            key = ("loaded", side.spec.is_encoder) if isinstance(model, Loaded) else place
            races.setdefault(key, []).append(side)
    while races:
        yield _race(races.pop(next(iter(races))), given)


def _listed(given: Any) -> list[Any]:
    is_one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def _names(given: Any) -> list[Any]:
    names = map(str.strip, given.split(",")) if isinstance(given, str) else _listed(given)
    return list(dict.fromkeys(names))


def paragraphs(count: int = N_PARAGRAPHS) -> list[str]:
    """Real texts of mixed length that need no download: those of Python's own `help`."""
    from pydoc_data.topics import topics

    parts = (part.split() for topic in topics.values() for part in topic.split("\n\n"))
    found = sorted({" ".join(words) for words in parts if len(words) >= MIN_WORDS})
    return random.Random(0).sample(found, min(count, len(found)))


@dataclass
class _Side:
    """One model in one format, with its peers."""

    model: AnyModel
    spec: ModelSpec
    given: Mapping[str, Any]
    peers: list[Runner] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    writers: dict[Runner, Runner] = field(default_factory=dict)  # each runner's, on real prompts
    no_writer: dict[Runner, str] = field(default_factory=dict)  # or why it has none

    def __post_init__(self) -> None:
        given, spec = self.given, self.spec
        check_peers(given["vs"], spec.is_encoder)
        if spec.is_encoder and given["prompt_tokens"] is not None:
            raise ValueError("an encoder is timed on texts; give those (-f), and no prompt_tokens")
        if not spec.is_encoder and given["texts"] is not None:
            raise ValueError("texts (-f) are for an encoder; give a decoder prompt_tokens instead")
        tokens_to_generate(spec, work_of(spec, given), given["generate_tokens"])  # to check them
        self._starters: list[Starter] = [starter_of(peer, spec) for peer in given["vs"]]
        if self._starters:  # a peer takes one count for both phases
            self.spec = spec.with_threads(spec.tuning.decode_threads)

    def start(self, work: Work | None, cleanup: contextlib.ExitStack, is_alone: bool) -> None:
        model, texts, query = for_timing(self.model, self.spec), list[str](), None
        self.ours: Simdrt | SimdrtEncoder
        if work:
            self.ours, self.memory = Simdrt(model), [Memory(model)]
        else:
            texts, query = self.given["texts"] or paragraphs(), QUERY if model.is_reranker else None
            self.ours, self.memory = SimdrtEncoder(model, texts, query), []
            work = _encoder_work(model, texts, query)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="simdrt-")))
        self.job = Job(model, work, folder, cleanup, texts, query)
        for peer, start in zip(self.given["vs"], self._starters, strict=True):
            try:
                self.peers.append(runner := start(self.job))
            except CannotRun as error:
                name = str(peer).partition("=")[0]
                if is_alone and not changes_of(model):
                    raise SimdrtError(f"{name} {error}") from None
                self.left_out[name] = f"it {error}"
                logger.warning("%s is left out for %s: it %s", name, self.spec.main_format, error)
                continue
            for handicap in runner.handicaps:  # now, since the user may prefer to build it again
                logger.warning("%s's build has %s", runner.name, handicap)

    def start_writers(self, best: Best) -> None:
        for runner in self.ours, *self.peers:
            settings = {phase: each.setting for (r, phase), each in best.items() if r is runner}
            try:
                self.writers[runner] = runner.writer(settings)
            except CannotRun as error:
                self.no_writer[runner] = f"it {error}"

    def rows(self, best: Best, **facts: Any) -> Iterator[Speed]:
        spec, job, work = self.spec, self.job, self.job.work
        exact = _exact_vectors(job) if job.texts and not job.query else None
        read = next((best.get((each, DECODE)) for each in self.memory), None)
        for runner in self.ours, *self.peers:
            figures = dict[str, Any]()
            for phase in PREFILL, DECODE, GENERATE:
                timed = self.writers.get(runner, runner) if phase == GENERATE else runner
                entry = best.get((timed, phase))
                figures[f"{phase}_tps"] = entry.median if entry else None
                figures[f"{phase}_samples"] = entry.rates if entry else []
                figures[f"{phase}_settings"] = entry.setting if entry else ""
            if runner is self.ours:
                figures |= {"no_fuse": sorted(spec.no_fuse), "left_out": self.left_out}
                figures["changes"] = changes_of(job.model)
            if rate := figures["decode_tps"]:
                figures["decode_gbps"] = rate * _token_bytes(spec, work) / 1e9
            if exact is not None and isinstance(runner, EncoderRunner):
                figures["cosine"] = _lowest_cosine(runner, figures["prefill_settings"], exact)
            format, bits = runner.weights or (spec.main_format, spec.bits_per_weight)
            yield Speed(
                engine=runner.name,
                version=runner.version,
                build=runner.build,
                model=spec.name,
                format=format,
                bits_per_weight=bits,
                kv_cache=spec.kv_cache.name if spec.kv_cache else None,
                cpu=cpus.cpu_name(),
                target=runner.target,
                n_threads=1 if runner.is_serial else spec.tuning.decode_threads,
                n_prefill_threads=1 if runner.is_serial else spec.tuning.prefill_threads,
                is_tuned=spec.is_tuned,
                handicaps=list(runner.handicaps),
                has_adapter=bool(spec.source.adapter_files),
                depth=work.depth,
                n_prompt_tokens=work.n_tokens.get(PREFILL, 0),
                n_decoded_tokens=work.n_tokens.get(DECODE, 0),
                not_generated=self.no_writer.get(runner, ""),
                n_texts=len(job.texts),
                read_gbps=read.median if read else None,
                read_samples=read.rates if read else [],
                **figures,
                **facts,
            )


def _race(sides: list[_Side], given: Mapping[str, Any]) -> list[Speed]:
    shortest = min((side.spec for side in sides), key=lambda s: s.checkpoint.config.context_length)
    work = None if shortest.is_encoder else work_of(shortest, given)
    n_generated = tokens_to_generate(shortest, work, given["generate_tokens"]) if work else 0

    def timed(title: str, jobs: Mapping[Runner, Work]) -> Best:
        with progress_bar(title, given["repeats"], shown=given["progress"]) as advance:
            return race(jobs, given["repeats"], advance)

    with contextlib.ExitStack() as cleanup:
        for side in sides:
            side.start(work, cleanup, is_alone=len(sides) == 1)
        jobs = {r: s.job.work for s in sides for r in (s.ours, *s.peers, *s.memory)}
        date = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        best = timed("Timing rounds", jobs)
        if n_generated:  # afterwards, as each peer starts from the settings that have won
            for side in sides:
                side.start_writers(best)
            writers = [writer for side in sides for writer in side.writers.values()]
            best |= timed("Real prompts", dict.fromkeys(writers, Work({GENERATE: n_generated})))
        command = _command(sides, given)
        facts = {"date": date, "command": command, "n_generated_tokens": n_generated}
        is_busy = any(side.ours.others.is_busy for side in sides)
        return [row for side in sides for row in side.rows(best, is_busy=is_busy, **facts)]


def _encoder_work(encoder: Encoder, texts: list[str], query: str | None) -> Work:
    passes = encoder.passes(texts, None, query, encoder.task)
    sequences = [each for batch in passes for each in batch]
    if n_cut := sum(each.is_cut for each in sequences):
        logger.warning(cut_notice(n_cut, len(texts), encoder.context_length))
    return Work({PREFILL: count_tokens(sequences)})


def _token_bytes(spec: ModelSpec, work: Work) -> int:
    """What an average decoded token reads: the matrices, and the cache so far."""
    position = work.depth + work.n_tokens[DECODE] // 2
    return bytes_per_token(spec.checkpoint, spec.formats) + spec.layout.bytes_read(position)


def _exact_vectors(job: Job) -> np.ndarray:
    spec = resolve(replace(job.spec.options, quantize="f32", kv_cache=None), encodes=True)
    is_exact = (spec.formats, spec.cache_type) == (job.spec.formats, job.spec.cache_type)
    return SimdrtEncoder(job.model if is_exact else Encoder(spec), job.texts, None).results()


def _lowest_cosine(runner: EncoderRunner, setting: str, exact: np.ndarray) -> float:
    vectors = runner.results(setting)
    if vectors.shape != exact.shape or not np.isfinite(vectors).all():
        raise SimdrtError(
            f"{runner.name} gave no finite vectors of {exact.shape[1]} numbers; "
            "check that it has the same model"
        )
    cosines = (unit_length(vectors) * unit_length(exact)).sum(axis=1, dtype=np.float64)
    return min(1.0, float(cosines.min()))  # rounding may pass 1


def _command(sides: Sequence[_Side], given: Mapping[str, Any]) -> str:
    """That repeats the race: a shell's if one can, and else Python's."""
    options = options_among(given) | {name: given[name] for name in WORK if given[name] is not None}
    options |= {name: given[name] for name in ("depth", "vs", "file", "plugin") if given.get(name)}
    first, is_loaded = sides[0].spec.options, isinstance(sides[0].model, Loaded)
    if "file" not in given and given["texts"]:
        options["texts"] = ...
    is_own = ... in options.values() or any(map(callable, given["vs"]))
    if "plugin" not in given and (
        is_loaded or is_own or any(changes_of(s.job.model) for s in sides)
    ):
        models = [*map(_load_call, sides)] if is_loaded else [_python(first.model)]
        words = [f"simdrt.lab.bench({_arguments('[' + ', '.join(models) + ']', options)})"]
    else:
        target = options.pop("target", os.environ.get("SIMDRT_TARGET"))
        words = [f"SIMDRT_TARGET={target}"] * bool(target) + [
            "simdrt",
            "bench",
            _shell(first.model),
        ]
        for name, value in options.items():
            flag = "-q" if name == "quantize" else f"--{name.replace('_', '-')}"
            values = [",".join(value)] if name in ("quantize", "no_fuse") else _listed(value)
            words += [flag if each is True else f"{flag} {_shell(each)}" for each in values]
    # A table may be published, and the home folder has the user's name in it.
    home = re.escape(os.path.expanduser("~"))
    return re.sub(rf"( '|(?<=[ ='])){home}/", lambda m: " ~/'" if m[1] else "~/", " ".join(words))


def _load_call(side: _Side) -> str:
    options = vars(side.spec.options) | {"no_fuse": sorted(side.spec.no_fuse) or None}
    arguments = _arguments(_python(side.spec.options.model), options_among(options))
    call = f"simdrt.{'load_encoder' if side.spec.is_encoder else 'load'}({arguments})"
    engine = side.job.model.engine
    is_replaced = engine.user_steps and engine.checkpoint is not side.spec.checkpoint
    return f"simdrt.lab.replace({call}, ...)" if is_replaced else call


def _arguments(first: str, options: Mapping[str, Any]) -> str:
    return ", ".join([first, *(f"{name}={_python(value)}" for name, value in options.items())])


def _python(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return "..." if value is ... else repr(value)


def _shell(value: Any) -> str:
    return shlex.quote(str(value))
