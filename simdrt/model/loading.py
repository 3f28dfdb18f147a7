"""The one way to load a decoder or an encoder.

`LoadOptions` says what the user asked for. `resolve` reads the model's headers and decides how it
will run, as a `ModelSpec`. `build_engine` then reads the weights and compiles the pass.
"""

import contextlib
import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Annotated, Any, Self, TypedDict, TypeVar

from simdrt import registry
from simdrt.background import ahead_of_need
from simdrt.checkpoints.block_reader import BlockReader, kernels_for
from simdrt.checkpoints.sources import Preview, Source, open_model, tokenizer_for
from simdrt.checks import flag, integer
from simdrt.codegen.targets import Target, choose_target
from simdrt.engine.cache_type import checked_cache_type, choose_cache_type, warn_if_too_coarse
from simdrt.engine.engine import CompiledPass, layout_of
from simdrt.engine.fusion_check import check_fusions
from simdrt.engine.kv_cache import Layout
from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import Family
from simdrt.files import spelled
from simdrt.formats import require_packable
from simdrt.formats.format import Format
from simdrt.graph.builder import Checkpoint
from simdrt.graph.fusion import fusion_names
from simdrt.graph.importance import guess_importances
from simdrt.graph.tensors import Role
from simdrt.graph.weights import Weights, choose_formats, packed_bytes
from simdrt.kernels.buffers import Tuning
from simdrt.kernels.rows import CacheFormat
from simdrt.model.tuning_file import Workload, stored_tuning, tuning_path
from simdrt.runtime import linker
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.team import TEAM_KERNEL
from simdrt.runtime.threads import checked_threads, choose_threads
from simdrt.system.memory import require_memory
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.loading import open_chat_template

PathLike = str | os.PathLike[str]
T = TypeVar("T")
AnyEngine = TypeVar("AnyEngine", bound=CompiledPass)

MATMUL_STEPS_PER_LAYER = 4
MIN_CACHED_WEIGHTS = 10**7  # fewer are packed in a tenth of a start's time


class LoadingButFormat(TypedDict, total=False):
    """The keywords of each function that takes a model's name. `simdrt.load` documents them."""

    pure: Annotated[bool, False]
    threads: int | None
    tokenizer: PathLike | None
    context: int | None
    lora: PathLike | None
    kv_cache: str | None
    no_fuse: str | Iterable[str] | None
    target: str | None
    progress: Annotated[bool, True]


class Loading(LoadingButFormat, total=False):
    quantize: str | None  # apart, since `lab.bench` takes several


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `simdrt.load`, checked at once: opening a model may start a download."""

    model: PathLike
    _: KW_ONLY
    quantize: str | None = None
    pure: bool = False
    threads: int | None = None
    tokenizer: PathLike | None = None
    context: int | None = None
    lora: PathLike | None = None
    kv_cache: str | None = None
    chat_template: PathLike | None = None
    mmproj: PathLike | None = None
    image_tokens: int | None = None
    no_fuse: str | Iterable[str] | None = None
    target: str | None = None
    prompt_cache: PathLike | None = None  # an encoder has no use for it
    progress: bool = True

    def __post_init__(self) -> None:
        if self.quantize is not None:
            require_packable(self.quantize)
        if self.kv_cache is not None:
            checked_cache_type(self.kv_cache)
        if self.image_tokens is not None:
            vars(self)["image_tokens"] = integer("image_tokens", self.image_tokens, low=1)
        if self.mmproj is not None and not os.path.isfile(spelled("mmproj", self.mmproj)):
            raise SimdrtError(f"mmproj: there is no file {self.mmproj}")
        vars(self).update(
            no_fuse=fusion_names(self.no_fuse),
            threads=checked_threads(self.threads),
            context=None if self.context is None else integer("context", self.context, low=1),
            pure=flag("pure", self.pure),
        )
        if self.prompt_cache is not None:
            from simdrt.engine.prompt_folder import checked_folder

            vars(self)["prompt_cache"] = checked_folder(spelled("prompt_cache", self.prompt_cache))

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Picks them from a command's flags."""
        return cls(**{name: arguments[name] for name in LOAD_OPTIONS if name in arguments})


LOAD_OPTIONS = tuple(field.name for field in fields(LoadOptions))


@dataclass(frozen=True)
class ModelSpec:
    """How a model will run, from its headers alone."""

    options: LoadOptions
    source: Source
    checkpoint: Checkpoint  # the source's, with the context that was asked for
    formats: dict[str, Format]
    weight_bytes: int
    target: Target
    tuning: Tuning
    threads_reason: str
    kv_cache: CacheFormat | None  # if one was asked for
    chat_template: str | None  # the same
    plugins: tuple[Family | Format, ...] = ()  # the user's definitions that decide its weights
    is_tuned: bool = False
    gives_way: bool = True  # uses fewer threads while the machine is busy
    changes_weights: bool = False  # then they are its own, and never the weight cache's

    @property
    def name(self) -> str:
        """As it was given, without a folder or an owner."""
        return os.path.basename(self.options.model) or os.fspath(self.options.model)

    @property
    def is_encoder(self) -> bool:
        return self.checkpoint.pooling is not None

    @property
    def no_fuse(self) -> frozenset[str]:
        return frozenset(self.options.no_fuse or ())

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        options = self.options
        return tokenizer_for(self.source, options.tokenizer, options.progress, self.chat_template)

    @property
    def end_ids(self) -> frozenset[int]:
        """The tokenizer's, and those that the model's files list, even beside another tokenizer."""
        is_own = self.options.tokenizer is None
        listed = self.source.end_ids if is_own else self.source.listed_end_ids
        return listed.union(self.tokenizer.end_ids)

    @functools.cached_property
    def cache_type(self) -> CacheFormat:
        return choose_cache_type(self.checkpoint, self.formats, self.kv_cache)

    @property
    def layout(self) -> Layout:
        """Of the KV cache."""
        return layout_of(self.checkpoint, self.cache_type)

    @property
    def n_weights(self) -> int:
        """In the matrices."""
        return sum(math.prod(self.checkpoint.tensors[name].shape) for name in self.formats)

    @property
    def bits_per_weight(self) -> float:
        """In a file."""
        shapes = {name: self.checkpoint.tensors[name].shape for name in self.formats}
        n_bytes = sum(
            n * self.formats[name].row_bytes(width) for name, (n, width) in shapes.items()
        )
        return 8 * n_bytes / self.n_weights

    @property
    def main_format(self) -> str:
        """Of most of the layers' weights."""
        n_weights = Counter[str]()
        for name, format in self.formats.items():
            if self.checkpoint.weights[name].role is Role.MATRIX:
                n_weights[format.name] += math.prod(self.checkpoint.tensors[name].shape)
        return n_weights.most_common(1)[0][0]

    @property
    def workload(self) -> Workload:
        return Workload.here(self.target, self.main_format, self.weight_bytes)

    def with_threads(self, count: int) -> Self:
        tuning = replace(self.tuning, decode_threads=count, prefill_threads=count)
        return replace(self, tuning=tuning, threads_reason="as requested", gives_way=False)


def resolve(
    options: LoadOptions,
    *,
    encodes: bool | None = False,
    use_tuning: bool = True,
    while_downloading: Callable[[ModelSpec], object] | None = None,
) -> ModelSpec:
    """`encodes` is `open_model`'s. `while_downloading` runs in a thread, on what is expected."""
    kv_cache = None if options.kv_cache is None else checked_cache_type(options.kv_cache)
    template = None if options.chat_template is None else open_chat_template(options.chat_template)
    target = choose_target(options.target)

    def spec_of(source: Source) -> ModelSpec:
        checkpoint = source.checkpoint
        checkpoint = checkpoint.with_context(options.context) if options.context else checkpoint
        formats = choose_formats(checkpoint.weights, options.quantize, options.pure)
        n_bytes = sum(packed_bytes(checkpoint.weights, formats).values())
        n_steps = MATMUL_STEPS_PER_LAYER * checkpoint.config.n_layers + 1
        decode, prefill = choose_threads(n_bytes // n_steps)
        tuning = Tuning(decode_threads=decode.count, prefill_threads=prefill.count)
        why = decode.reason
        spec = ModelSpec(
            options, source, checkpoint, formats, n_bytes, target, tuning, why, kv_cache, template
        )
        spec = replace(spec, plugins=_plugins_of(checkpoint, formats))
        has_file = use_tuning and os.path.exists(tuning_path())  # a workload probes the machine
        if has_file and (stored := stored_tuning(spec.workload)):
            why = "measured by `simdrt tune`"
            spec = replace(spec, tuning=stored, threads_reason=why, is_tuned=True)
        return spec.with_threads(options.threads) if options.threads else spec

    def on_download(preview: Preview) -> None:
        if while_downloading:
            ahead_of_need(lambda: while_downloading(spec_of(preview())))

    return spec_of(open_model(options.model, options.progress, options.lora, on_download, encodes))


def _plugins_of(checkpoint: Checkpoint, formats: dict[str, Format]) -> tuple[Family | Format, ...]:
    """Its family, the formats that it is stored in, and those that it runs in."""
    names = {tensor.format for tensor in checkpoint.tensors.values()}
    names |= {format.name for format in formats.values()}
    used = [
        each
        for each in registry.plugins()
        if (isinstance(each, Family) and each.architecture == checkpoint.architecture)
        or (isinstance(each, Format) and each.name in names)
    ]
    # By name, since the order of their files changes nothing.
    return tuple(sorted(used, key=lambda each: getattr(each, "name", "")))


def build_engine(
    kind: type[AnyEngine], spec: ModelSpec, **more: Any
) -> tuple[AnyEngine, Tokenizer]:
    warn_if_too_coarse(spec.checkpoint, spec.kv_cache)

    def build(weights: Weights) -> AnyEngine:
        _ = spec.tokenizer  # a wrong one is refused before anything compiles
        return engine_on(weights, kind, spec, progress=spec.options.progress, **more)

    with linker.expecting_to_compile(TEAM_KERNEL, spec.target):
        engine = with_weights(spec, build)
    check_fusions(engine)
    return engine, spec.tokenizer


def with_weights(spec: ModelSpec, build: Callable[[Weights], T]) -> T:
    """What `build` makes of the weights' addresses, while threads read them or check the cache's.

    If the cache's prove damaged, it is called again.
    """
    _require_room(spec)
    entry, tensors, formats = None, spec.checkpoint.weights, spec.formats
    if spec.n_weights >= MIN_CACHED_WEIGHTS and not spec.changes_weights:
        from simdrt.model.weight_cache import WeightEntry  # which hashes simdrt's code

        entry = WeightEntry(spec.source, formats, spec.target, spec.plugins)
        with entry.loading(spec.weight_bytes, spec.tuning.prefill_threads) as stored:
            if stored:
                built = build(Weights(tensors, formats, stored.memory))
                if stored.is_whole():
                    return built
                del built, stored  # their memory goes first
    with reading_weights(spec, weights := Weights(tensors, formats)):
        built = build(weights)
    if entry:
        entry.store(weights)
    return built


def empty_weights(spec: ModelSpec) -> Weights:
    _require_room(spec)
    return Weights(spec.checkpoint.weights, spec.formats)


def _require_room(spec: ModelSpec) -> None:
    is_small = any(format.is_small for format in spec.formats.values())
    advice = "use a smaller model" if is_small else "a smaller format needs less (-q q4_0)"
    require_memory(spec.weight_bytes + spec.layout.most_bytes(1), "the model", advice)


def engine_on(
    weights: Weights,
    kind: Callable[..., AnyEngine],
    spec: ModelSpec,
    other_kernels: Iterable[Kernel] = (),
    **more: Any,
) -> AnyEngine:
    """It needs only the weights' addresses, so they may still be empty."""
    return kind(
        spec.checkpoint,
        weights,
        spec.cache_type,
        spec.target,
        spec.tuning,
        no_fuse=spec.no_fuse,
        gives_way=spec.gives_way,
        other_kernels=[*other_kernels, *kernels_for(weights)],
        **more,
    )


@contextlib.contextmanager
def reading_weights(spec: ModelSpec, weights: Weights) -> Iterator[None]:
    """From the model's files. They are whole once the block has ended."""
    target, n_threads, progress = spec.target, spec.tuning.prefill_threads, spec.options.progress
    with contextlib.closing(BlockReader(weights, target, n_threads)) as reader:
        reader.begin()
        yield
        done = reader.finish(progress)
    importances = guess_importances(spec.source.checkpoint, weights.formats, n_threads)
    weights.fill(importances, target, n_threads, progress, done)
