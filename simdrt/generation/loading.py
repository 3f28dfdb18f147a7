"""`simdrt.load`: decide how a model will run, then build it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from simdrt.formats import PACKABLE
from simdrt.formats.format import Format
from simdrt.generation.checks import flag, integer
from simdrt.generation.model import Model
from simdrt.generation.sampler import SAMPLE_KERNEL
from simdrt.loaders.sources import DEFAULT_MODEL, Source, open_model, open_tokenizer, tokenizer_for
from simdrt.runtime import system
from simdrt.runtime.threads import MAX_THREADS, ThreadChoice, choose_threads
from simdrt.tokenizer.base import Tokenizer
from simdrt.transformer.engine import Engine, heads_of
from simdrt.transformer.filling import FOUR_BIT_FORMATS, choose_formats
from simdrt.transformer.fusion import fusion_names
from simdrt.transformer.tensors import Checkpoint
from simdrt.transformer.weights import packed_bytes
from simdrt.vector.targets import Target, choose_target

PathLike = str | os.PathLike[str]

MATMUL_STEPS_PER_LAYER = 4


@dataclass(frozen=True)
class Blueprint:
    """How a model would run, from its headers alone."""

    source: Source
    checkpoint: Checkpoint  # the source's, with the context that was asked for
    formats: dict[str, Format]
    weight_bytes: int
    target: Target
    threads: ThreadChoice

    @property
    def page_bytes(self) -> int:
        """Of the KV cache."""
        config = self.checkpoint.config
        return heads_of(config, self.formats.values()).page_bytes(config.n_layers)


def draw_up(
    model: PathLike,
    *,
    quantize: str | None,
    pure: bool,
    threads: int | None,
    context: int | None,
    target: str | None,
    progress: bool,
) -> Blueprint:
    # Arguments first: opening the model may start a long download.
    if quantize is not None and quantize not in PACKABLE:
        raise ValueError(f"unknown format {quantize!r}; choose from {', '.join(PACKABLE)}")
    threads = None if threads is None else integer("threads", threads, 1, MAX_THREADS)
    context = None if context is None else integer("context", context, low=1)
    chosen_target = choose_target(target)

    source = open_model(model, progress)
    checkpoint, config = source.checkpoint, source.checkpoint.config
    if context is not None:
        if context > config.context_length:
            raise ValueError(
                f"context is {context}, and the model has {config.context_length} positions"
            )
        checkpoint = replace(checkpoint, config=replace(config, context_length=context))
    formats = choose_formats(checkpoint, quantize, flag("pure", pure))
    weight_bytes = sum(packed_bytes(checkpoint, formats).values())
    step_bytes = weight_bytes // (MATMUL_STEPS_PER_LAYER * config.n_layers + 1)
    return Blueprint(
        source,
        checkpoint,
        formats,
        weight_bytes,
        chosen_target,
        choose_threads(threads, step_bytes),
    )


def load(
    model: PathLike = DEFAULT_MODEL,
    *,
    quantize: str | None = None,
    pure: bool = False,
    threads: int | None = None,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    no_fuse: str | Iterable[str] | None = None,
    target: str | None = None,
    progress: bool = True,
) -> Model:
    """Loads a file, a folder, a name in the catalogue or a Hugging Face `owner/repo[/file.gguf]`.

    quantize: "f32", "f16", "bf16", "q8_0", "q4_0" or "q4_k"; the default is as stored.
    pure: quantise the classifier alike; otherwise a 4-bit model keeps it in q8_0.
    threads: the default depends on the cores and on the model's size.
    tokenizer: a `tokenizer.bin` or a `tokenizer.json`; the default is to look for one.
    context: the most positions, if fewer than the model's.
    no_fuse: fusions to turn off, or "all".
    target: the instruction set; the default is SIMDRT_TARGET, else this CPU's best.
    progress: show bars on stderr for downloads, a first compilation and long packing.
    """
    turned_off = fusion_names(no_fuse)
    blueprint = draw_up(
        model,
        quantize=quantize,
        pure=pure,
        threads=threads,
        context=context,
        target=target,
        progress=progress,
    )
    advice = (
        "use a smaller model"
        if quantize in FOUR_BIT_FORMATS
        else "a smaller format needs less (-q q4_0)"
    )
    system.require_memory(blueprint.weight_bytes + blueprint.page_bytes, "the model", advice)
    vocabulary = tokenizer_for(blueprint.source, tokenizer, progress)
    end_ids = blueprint.source.end_ids.union(vocabulary._end_ids)
    engine = Engine(
        blueprint.checkpoint,
        blueprint.formats,
        blueprint.target,
        blueprint.threads.count,
        no_fuse=turned_off,
        other_kernels=[SAMPLE_KERNEL],
        progress=progress,
    )
    return Model(engine, vocabulary, end_ids)


def load_tokenizer(path: PathLike, *, progress: bool = True) -> Tokenizer:
    """Loads a `tokenizer.bin`, a `tokenizer.json`, or the tokenizer of a GGUF file or a folder."""
    return open_tokenizer(path, progress)
