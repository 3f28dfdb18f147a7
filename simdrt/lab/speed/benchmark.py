"""Tokens/s of simdrt and of its peers, on the same weights and threads."""

import contextlib
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simdrt.checks import integer
from simdrt.generation.loading import Blueprint, PathLike, build, draw_up
from simdrt.lab.speed.peers import peer_named
from simdrt.lab.speed.peers.subject import Subject
from simdrt.lab.speed.race import Entry, Runner, race
from simdrt.lab.speed.runners import Memory, Simdrt
from simdrt.lab.work import DECODE, PREFILL, Phase, Work, work_for
from simdrt.progress import progress_bar
from simdrt.system import cpus
from simdrt.transformer.compiled_pass import bytes_per_token
from simdrt.transformer.fusion import fusion_names

DEFAULT_REPEATS, MAX_REPEATS = 5, 1000


@dataclass(frozen=True, kw_only=True)
class Speed:
    """One engine on one model. A rate is the median of its samples, or None if it was not timed."""

    engine: str
    version: str
    model: str
    format: str
    bits_per_weight: float
    kv_cache: str | None  # None where each engine had its own choice
    cpu: str
    target: str
    n_threads: int
    n_prefill_threads: int
    is_tuned: bool  # whether simdrt ran with what `tune` stored
    depth: int
    n_prompt_tokens: int
    n_decoded_tokens: int
    prefill_tps: float | None
    decode_tps: float | None
    prefill_samples: list[float]
    decode_samples: list[float]
    prefill_settings: str  # the peer's flags that were fastest
    decode_settings: str
    decode_gbps: float | None  # weights and KV cache, at the size that simdrt stores them
    read_gbps: float | None  # the best plain read of the weights
    is_busy: bool = False  # whether other programs used the cores meanwhile


def bench(
    model: PathLike,
    *,
    prompt_tokens: int | None = None,
    max_tokens: int | None = None,
    depth: int = 0,
    repeats: int = DEFAULT_REPEATS,
    vs: Iterable[str] = (),
    quantize: str | None = None,
    pure: bool = False,
    threads: int | None = None,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    lora: PathLike | None = None,
    kv_cache: str | None = None,
    no_fuse: str | Iterable[str] | None = None,
    target: str | None = None,
    progress: bool = True,
) -> list[Speed]:
    """simdrt's row, then one for each `PEER` or `PEER=PATH` of `vs`."""
    repeats, turned_off = integer("repeats", repeats, 1, MAX_REPEATS), fusion_names(no_fuse)
    starters = [peer_named(choice) for choice in vs]
    blueprint = draw_up(
        model,
        quantize=quantize,
        pure=pure,
        threads=threads,
        context=context,
        lora=lora,
        kv_cache=kv_cache,
        target=target,
        progress=progress,
    )
    if starters:  # a peer takes one count for both phases
        blueprint = blueprint.with_threads(blueprint.tuning.decode_threads)
    work = work_for(prompt_tokens, max_tokens, depth, blueprint.checkpoint.config.context_length)
    loaded = build(blueprint, tokenizer, turned_off, progress)
    token_bytes = _token_bytes(blueprint, work)
    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="simdrt-")))
        subject = Subject(blueprint, loaded.tokenizer, work, folder, cleanup, progress)
        ours = Simdrt(loaded)
        engines: list[Runner] = [ours, *(start(subject) for start in starters)]
        memory = Memory(loaded.engine, progress)
        with progress_bar("Timing rounds", repeats, shown=progress) as advance:
            entries = race([*engines, memory], work, repeats, advance)

    reads = [e.median * blueprint.weight_bytes / 1e9 for e in entries if e.runner is memory]
    return [
        Speed(
            engine=engine.name,
            version=engine.version,
            model=Path(model).name or str(model),
            format=blueprint.main_format,
            bits_per_weight=blueprint.bits_per_weight,
            kv_cache=kv_cache,
            cpu=cpus.cpu_name(),
            target=blueprint.target.name,
            n_threads=loaded.n_threads,
            n_prefill_threads=blueprint.tuning.prefill_threads,
            is_tuned=blueprint.is_tuned,
            depth=work.depth,
            n_prompt_tokens=work.n_tokens.get(PREFILL, 0),
            n_decoded_tokens=work.n_tokens.get(DECODE, 0),
            is_busy=ours.other_work.is_busy,
            read_gbps=reads[0] if reads else None,
            **_figures({e.phase: e for e in entries if e.runner is engine}, token_bytes),
        )
        for engine in engines
    ]


def _token_bytes(blueprint: Blueprint, work: Work) -> int:
    """What an average decoded token reads: the matrices, and the cache so far."""
    position = work.depth + work.n_tokens.get(DECODE, 0) // 2
    matrix_bytes = bytes_per_token(blueprint.checkpoint, blueprint.formats)
    return matrix_bytes + blueprint.layout.bytes_read(position)


def _figures(best: Mapping[Phase, Entry], token_bytes: int) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for phase in PREFILL, DECODE:
        entry = best.get(phase)
        figures[f"{phase}_tps"] = entry.median if entry else None
        figures[f"{phase}_samples"] = entry.rates if entry else []
        figures[f"{phase}_settings"] = entry.setting if entry else ""
    figures["decode_gbps"] = best[DECODE].median * token_bytes / 1e9 if DECODE in best else None
    return figures
