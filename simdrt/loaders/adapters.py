"""LoRA adapters, PEFT's and GGUF's. They are merged as the weights are read: W + scale * B @ A."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simdrt import ops
from simdrt.errors import SimdrtError
from simdrt.families.blocks.conversion import Source, transposed
from simdrt.families.blocks.family import Family
from simdrt.loaders import safetensors
from simdrt.loaders.files import blaming, read_json_object, versions_of
from simdrt.loaders.gguf_file import read_gguf
from simdrt.loaders.hugging_face import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from simdrt.loaders.stored import Entry, StoredTensors
from simdrt.loaders.tokenizer_files import is_gguf
from simdrt.loaders.translated import OTHER_TOWERS, Translated, outside, text_model
from simdrt.settings import Settings, positive, positive_if_set, require, typed
from simdrt.transformer.graph import Checkpoint
from simdrt.transformer.tensors import Shape, Tensor, Tensors
from simdrt.transformer.weight_loading import checked_vector

VARIANTS = re.compile(
    "^use_|^alora|^arrow|^kasa|^lora_bias|replication|target_parameters|trainable_token"
)
# The other ways to start an adapter change the base too, which its files do not show.
PLAIN_STARTS = None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
PEFT_PART = re.compile(r"(.*)\.lora_(embedding_A|A\.weight)")
EMBEDDING, CLASSIFIER = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class LowRank:
    """The change to one matrix, as an entry of its own."""

    a: Any  # (rank, inputs)
    b: Any  # (outputs, rank)
    alpha: float  # 0 for a scale of 1
    rank_power: float = 1.0
    is_transposed: bool = False  # an embedding's, whose rows are its inputs

    @property
    def name(self) -> str:
        return str(self.a.name)

    def tensor(self, shape: Shape) -> Tensor:
        n_outputs, n_inputs = shape[-2:] if len(shape) > 1 else (0, 0)
        if self.is_transposed:
            n_outputs, n_inputs = n_inputs, n_outputs
        rank = self.a.shape[0] if self.a.shape else 0
        if len(shape) != 2 or (self.a.shape, self.b.shape) != ((rank, n_inputs), (n_outputs, rank)):
            raise SimdrtError(
                f"the adapter is for another model: {self.name} and its partner have shapes "
                f"{self.a.shape} and {self.b.shape}, and the model's matrix has {shape}"
            )
        a, b = self.a.tensor(self.a.shape), self.b.tensor(self.b.shape)
        scale = np.float32(self.alpha / max(rank, 1) ** self.rank_power or 1)

        @functools.cache
        def factors() -> tuple[np.ndarray, ops.Packed]:
            left, right = checked_vector(b) * scale, checked_vector(a).T
            left, right = (right, left) if self.is_transposed else (left, right)
            return left, ops.pack(right, threads=1)

        def read(start: int, stop: int) -> np.ndarray:
            left, right = factors()  # our own matmul, unlike BLAS, has the same bits everywhere
            return ops.linear(left[start:stop], right, threads=1)

        return Tensor(self.name, shape, "f32", np.dtype(np.float32), read)


class Adapted(NamedTuple):
    base: Tensors
    changes: Tensors
    replacements: Tensors

    def has(self, name: str) -> bool:
        if name == CLASSIFIER and any(map(self._adapts, [EMBEDDING, CLASSIFIER])):
            return True  # the two now differ, even if the base ties them
        return self.base.has(name) or self.replacements.has(name)

    def get(self, name: str, shape: Shape) -> Tensor:
        is_untied = name == CLASSIFIER and not self.base.has(name)
        tensor = self.base.get(EMBEDDING if is_untied else name, shape)
        if self.replacements.has(name):
            tensor = self.replacements.get(name, shape)
        return _sum(tensor, self.changes.get(name, shape)) if self.changes.has(name) else tensor

    def skip(self, stem: str) -> None:
        for tensors in self:
            tensors.skip(stem)

    def _adapts(self, name: str) -> bool:
        return self.changes.has(name) or self.replacements.has(name)


def _sum(base: Tensor, change: Tensor) -> Tensor:
    def read(start: int, stop: int) -> np.ndarray:
        return base.as_float32(start, stop) + change.read(start, stop)

    # Rounding to four bits again would wipe out a small change.
    format = "q8_0" if base.is_in_blocks else base.format
    return replace(base, format=format, dtype=np.dtype(np.float32), read=read)


@dataclass(frozen=True)
class Adapter:
    versions: dict[Path, tuple[int, ...]]  # of its files, from when they were opened
    changes: Mapping[str, Entry]
    replacements: Mapping[str, Entry] = field(default_factory=dict)  # whole tensors
    architecture: str | None = None  # a GGUF adapter's. A PEFT one has Hugging Face's names

    def trace(self, family: Family, settings: Mapping[str, Any], base: Tensors) -> Checkpoint:
        """As `family.trace`, with this adapter on the base."""
        if self.architecture not in (None, family.architecture):
            raise SimdrtError(
                f"the adapter is for another model: {self.architecture}, not {family.architecture}"
            )
        own = changes, whole = StoredTensors(self.changes), StoredTensors(self.replacements)
        seen: tuple[Tensors, Tensors] = own
        if not self.architecture:
            seen = (
                Translated(changes, _linear(family), settings),
                Translated(whole, family, settings),
            )
        checkpoint = family.trace(settings, Adapted(base, *seen))
        for each in own:
            each.refuse_leftovers(family.unused, "the adapter is for another model: it has")
        return checkpoint


def _linear(family: Family) -> Family:
    """PEFT's B @ A is (outputs, inputs), whichever way round the base stores the matrix."""
    upright = {
        name: source.name
        for name, source in family.tensors.items()
        if isinstance(source, Source) and source.convert is transposed
    }
    return family._replace(tensors={**family.tensors, **upright})


def open_adapter(path: Path) -> Adapter:
    """A GGUF file, or a PEFT folder or either of its files."""
    if not path.is_dir() and is_gguf(path):
        with blaming(path):
            return _gguf_adapter(path)
    folder = path if path.is_dir() else path.parent
    if not (folder / ADAPTER_CONFIG).exists():
        raise SimdrtError(
            f"{path} is not a LoRA adapter: a GGUF file, or a folder with {ADAPTER_CONFIG}"
        )
    weights = folder / ADAPTER_WEIGHTS if path in (folder, folder / ADAPTER_CONFIG) else path
    versions = versions_of([folder / ADAPTER_CONFIG, weights])
    config, entries = (
        Settings(read_json_object(folder / ADAPTER_CONFIG)),
        safetensors.read_entries(weights),
    )
    with blaming(folder / ADAPTER_CONFIG):
        return Adapter(versions, *_peft_entries(config, entries))


def _gguf_adapter(path: Path) -> Adapter:
    file = read_gguf(path)
    settings, entries = file.settings, dict(file.entries)
    if settings.get("general.type") != "adapter":
        raise SimdrtError("it is a model, not a LoRA adapter")
    require(settings, {"adapter.type": "lora", "adapter.alora.invocation_tokens": None})
    alpha = positive_if_set(settings, "adapter.lora.alpha")
    changes, architecture = {}, typed(settings, "general.architecture", str, "")
    for name in [n.removesuffix(".lora_a") for n in entries if n.endswith(".lora_a")]:
        a, b = entries.pop(f"{name}.lora_a"), _partner(entries, f"{name}.lora_b")
        if name == EMBEDDING:
            raise SimdrtError(f"an adapter of {name} is supported only in PEFT's form")
        changes[name] = LowRank(a, b, alpha or 0)
    return Adapter(versions_of(file.paths), changes, entries, architecture)


def _peft_entries(
    config: Settings, stored: Mapping[str, Entry]
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    require(config, {"peft_type": "LORA"})
    if config.get("init_lora_weights") not in PLAIN_STARTS:
        require(config, {"init_lora_weights": True})
    power = 0.5 if typed(config, "use_rslora", bool) else 1.0
    alphas = typed(config, "alpha_pattern", dict, {})
    config.refuse_unread(VARIANTS, "^$")
    entries = {
        re.sub(r"^base_model\.model\.|\.base_layer", "", n): each
        for n, each in stored.items()
        if not re.search(OTHER_TOWERS, n)
    }
    changes: dict[str, Entry] = {}
    for found in filter(None, map(PEFT_PART.fullmatch, list(entries))):
        module, part = found.groups()
        a, b = entries.pop(found[0]), _partner(entries, f"{module}.lora_{part.replace('A', 'B')}")
        key = next((key for key in alphas if _matches(key, module)), None)
        alpha = positive(alphas, key) if key else positive(config, "lora_alpha", 8)
        changes[f"{module}.weight"] = LowRank(a, b, alpha, power, "embedding" in part)
    if not changes:
        raise SimdrtError("its weights hold no LoRA matrices for a text model")
    return _without_prefix(changes), _without_prefix(entries)


def _without_prefix(entries: dict[str, Entry]) -> dict[str, Entry]:
    """An entry outside the text model keeps its name, and is refused as a leftover."""
    inside = text_model(entries)[0]
    return inside | outside(entries, inside)


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))
    except re.error as error:
        raise SimdrtError(f"alpha_pattern has {pattern!r:.60}: {error}") from None


def _partner(entries: dict[str, Any], name: str) -> Any:
    if name not in entries:
        raise SimdrtError(f"the adapter has no tensor {name}")
    return entries.pop(name)
