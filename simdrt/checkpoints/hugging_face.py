"""A model as `transformers` saves it: `config.json` and safetensors."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simdrt.checkpoints.encoders import (
    Head,
    files_of,
    is_classifier,
    is_wanted_as_encoder,
    read_head,
)
from simdrt.checkpoints.heads import with_head
from simdrt.checkpoints.tensors import (
    DTYPES,
    FLOAT8,
    FLOATS,
    OTHER_TOWERS,
    AnyEntry,
    Entry,
    ExpectedTensors,
    FileTensors,
    HuggingFaceTensors,
    outside,
    text_model,
)
from simdrt.checks import whole_if_exact
from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import ARCHITECTURES, MODEL_TYPES, Family, Tracer
from simdrt.families.blocks.translation import ConfigJson
from simdrt.files import blaming, read_json_object
from simdrt.files.safetensors import ADAPTER_CONFIG, SHARD_INDEX, WEIGHTS, read_header, weight_map
from simdrt.graph.builder import LABELS_KEY, Checkpoint
from simdrt.graph.tensors import Shape, Tensor, Tensors
from simdrt.settings import require, typed

if TYPE_CHECKING:
    from simdrt.checkpoints.quantized import Scheme

logger = logging.getLogger(__name__)

# A config.json carries many notes on training and tools. These are the names that settings have
# which change the logits, so one that the family has not read is refused.
CONSEQUENTIAL = re.compile(
    "alibi|bidirectional|clamp|clip_qkv|expert|moe|multiplier|per_layer|qk_.*norm|quantization_"
    "|rope|rotary|^scale_|_scale$|_scaling$|sink|softcap|^attention_chunk|^kv_sharing"
)
HARMLESS = (  # notes on training and on other towers, and what converted models carry along
    "loss|init|grad|^lora|^mm_|vision|image|audio"
    "|^rotary_emb_base$|^rope_type$|^use_(m|scaled_)rope$|^ffn_dim_multiplier$|^num_experts_per_tok$"
)
FORMAT_OF_DTYPE = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
MAX_DIMENSIONS = 8  # so that the product of a damaged shape stays cheap
REQUIRED = {"transformers_weights": WEIGHTS}


class Description(NamedTuple):
    """What config.json says."""

    family: Family
    settings: dict[str, Any]  # by GGUF's keys
    switched: dict[str, bool]  # tensors that there must be, or must not
    is_tied: bool | None
    head: Head | None = None  # an encoder's
    scheme: "Scheme | None" = None  # of a quantised folder

    def checkpoint(self, stored: FileTensors, trace: Tracer = Family.trace) -> Checkpoint:
        family, settings, switched = self.family, self.settings, dict(self.switched)
        if self.is_tied is False:
            switched["output.weight"] = True
        tensors: Tensors = HuggingFaceTensors(stored, family, settings, switched)
        if self.is_tied and tensors.has("output.weight") and not tensors.has("token_embd.weight"):
            # Of two names for one tensor, `safetensors` keeps the first in the alphabet.
            swapped = {**family.tensors, "token_embd": family.tensors["output"], "output": []}
            tensors = HuggingFaceTensors(
                stored, family._replace(tensors=swapped), settings, switched
            )
        if self.is_tied and tensors.has("output.weight"):
            # Some tied models store a copy. As in `transformers`, one that differs is used.
            shape = settings["vocab_size"], settings["embedding_length"]
            copy = tensors.get("output.weight", shape)
            if _look_alike(copy, tensors.get("token_embd.weight", shape)):
                tensors = _Tied(tensors, copy)
        checkpoint = trace(family, settings, tensors)
        # AutoGPTQ saves a bias of zeros for each matrix that has none.
        zeros = r"|_proj\.bias$" * bool(self.scheme and self.scheme.method == "gptq")
        stored.refuse_leftovers(rf"{family.unused}|^classifier\.{zeros}")
        return checkpoint


class _Tied(NamedTuple):
    """Compares the embedding with its copy as it is read, so a start from a cache pays nothing."""

    tensors: Tensors
    copy: Tensor

    def has(self, name: str) -> bool:
        return name != "output.weight" and self.tensors.has(name)

    def skip(self, stem: str) -> None:
        self.tensors.skip(stem)

    def get(self, name: str, shape: Shape) -> Tensor:
        tensor = self.tensors.get(name, shape)

        def read(start: int, stop: int) -> np.ndarray:
            rows = tensor.read(start, stop)
            if rows.tobytes() != self.copy.read(start, stop).tobytes():
                raise SimdrtError(
                    f"config.json ties {self.copy.name} to {tensor.name}, but some of their rows "
                    "differ; to use both, set tie_word_embeddings to false"
                )
            return rows

        return replace(tensor, read=read) if name == "token_embd.weight" else tensor


def open_checkpoint(
    folder: Path, description: Description, files: list[Path], trace: Tracer
) -> Checkpoint:
    stored = stored_tensors(folder, files, description.scheme)
    entries, prefix = text_model(stored)
    family, others = description.family, outside(stored, entries)
    if family.is_head:  # which has matrices on either side of its text model
        entries, others = entries | others, {}
    elif LABELS_KEY in description.settings:  # a classifier's head lies beside its text model
        own = tuple(f"{name}." for stem, name in family.tensors.items() if stem.startswith("cls"))
        entries |= {name: others.pop(name) for name in [*others] if name.startswith(own)}
    harmless = rf"{OTHER_TOWERS}|{family.unused}"
    if strays := [name for name in others if not re.search(harmless, name)]:
        if unmerged := [name for name in strays if ".lora_" in name]:
            raise SimdrtError(
                f"{folder}: the weights have {min(unmerged)!r:.200}, of an adapter that was never "
                "merged; save that as a PEFT folder for --lora, or call merge_and_unload first"
            )
        more = f" and {len(strays) - 1} more" * (len(strays) > 1)
        logger.warning("leaving out %.200r%s: the model has no place for it", min(strays), more)
    for stem, path in description.head.dense_files.items() if description.head else ():
        entries |= {f"{stem}.{name}": e for name, e in read_entries(path).items()}
    with blaming(folder):
        checkpoint = description.checkpoint(FileTensors(entries, prefix), trace)
    if not family.head:
        return checkpoint
    # It lies beside the text model, or inside it.
    anywhere = FileTensors(entries | {n.removeprefix("model."): e for n, e in others.items()})
    tensors = HuggingFaceTensors(anywhere, family.head, description.settings)
    return with_head(checkpoint, family.head, tensors)


def stored_tensors(
    folder: Path, files: list[Path], scheme: "Scheme | None"
) -> Mapping[str, AnyEntry]:
    """With one entry for each quantised matrix."""
    parts = _entries_of(folder, files)
    if not scheme and any(each.format == FLOAT8 for each in parts.values()):
        # Many of ModelOpt's folders say nothing in config.json, and their tensors say enough.
        scheme = _scheme({"quant_method": "modelopt"})
    return scheme.joined(parts) if scheme else parts


def _entries_of(folder: Path, files: list[Path]) -> dict[str, Entry]:
    """Of a tensor that several shards hold, the copy that the index names."""
    copies: dict[str, list[Entry]] = {}
    for path in files:
        for name, entry in read_entries(path).items():
            copies.setdefault(name, []).append(entry)
    homes = weight_map(folder) if len(files) > 1 else {}

    def chosen(name: str, found: list[Entry]) -> Entry:
        for entry in found:
            if len(found) == 1 or entry.path == homes.get(name):
                return entry
        shards = " and ".join(entry.path.name for entry in found if entry.path)
        raise SimdrtError(f"{folder}: {shards} hold {name}, and {SHARD_INDEX} names none of them")

    return {_usual_name(name): chosen(name, found) for name, found in copies.items()}


def read_entries(path: Path) -> dict[str, Entry]:
    """Of a safetensors file."""
    header, data_start = read_header(path)

    def entry(name: str, described: object) -> Entry:
        match described:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]}:
                format = dtype.lower()
                fault = f"is {dtype:.20}; simdrt reads F32, F16 and BF16" * (format not in FLOATS)
                if format not in DTYPES:
                    return Entry(name, (), format, path, fault=fault)
                is_sound = (
                    len(shape) <= MAX_DIMENSIONS and {*map(type, shape)} <= {int} and start >= 0
                )
                if is_sound and stop - start == math.prod(shape) * DTYPES[format].itemsize:
                    return Entry(name, tuple(shape), format, path, data_start + start, fault)
        return Entry(name, (), "", path, fault="has a damaged header entry")

    return {name: entry(name, described) for name, described in header.items()}


def _usual_name(name: str) -> str:
    # Many fine-tunes were saved with a prefix repeated, and put before the tower's.
    name = re.sub(r"^model\.(language_model\.)+(?=language_model\.|visual\.)", "model.", name)
    # Encoders that came from TensorFlow still have its names.
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias")


def check_config(folder: Path, trace: Tracer, encodes: bool | None = False) -> Checkpoint:
    """Refuses all that can be known to be wrong without the weights, and gives what to expect."""
    description, given = read_config(folder, encodes), read_json_object(folder / "config.json")
    format = FORMAT_OF_DTYPE.get(str(given.get("dtype") or given.get("torch_dtype")), "bf16")
    with blaming(folder / "config.json"):
        return description.checkpoint(ExpectedTensors(format), trace)


def head_files(folder: Path, encodes: bool | None) -> Iterator[str]:
    """What to download beside config.json, before the rest."""
    if encodes is not False and _read_config(folder, encodes)[1]:
        yield from files_of(folder)


def read_config(folder: Path, encodes: bool | None = False) -> Description:
    description, is_encoder = _read_config(folder, encodes)
    if not is_encoder:
        return description
    head = read_head(folder, family := description.family)
    dense = {stem: f"{stem}.linear" for stem in head.dense_files}
    tensors = {"cls.output": "score", **family.tensors, **dense}  # the first is any decoder's
    family, settings = family._replace(tensors=tensors), description.settings | head.settings
    return description._replace(family=family, settings=settings, head=head)


def _read_config(folder: Path, encodes: bool | None) -> tuple[Description, bool]:
    path = folder / "config.json"
    if not path.exists():
        advice = "name a model's folder, or a checkpoint file"
        if (folder / ADAPTER_CONFIG).exists():
            advice = "it is an adapter, which goes after --lora"
        raise SimdrtError(f"{folder} has no config.json; {advice}")
    given = read_json_object(path)
    with blaming(path):
        description = describe(given)
    if encodes is None and is_classifier(given):
        encodes = True
    with blaming(folder):
        return description, is_wanted_as_encoder(description.family, encodes)


def describe(given: Mapping[str, Any]) -> Description:
    inner = given.get("text_config")
    if isinstance(inner, dict) and inner.keys() & {"hidden_size", "model_type"}:  # beside a tower
        require(given, REQUIRED)
        keys = ["tie_word_embeddings", "is_causal", "quantization_config"]
        if "backbone_hidden_size" in given:  # a draft head, whose inner model_type is its model's
            keys += "backbone_hidden_size", "model_type"
        outer = {key: given.get(key) for key in keys}
        given = {"model_type": given.get("model_type")} | inner | without_nulls(outer)
    family = MODEL_TYPES.find(typed(given, "model_type", str, "llama"))
    stated = {k: value for k, value in given.items() if value is not None or k in family.nullable}
    renamed = {usual: stated.pop(own) for usual, own in family.aliases.items() if own in stated}
    given = {**family.defaults, **stated, **renamed}
    config = ConfigJson({key: whole_if_exact(value) for key, value in given.items()})
    require(config, REQUIRED)
    scheme = _scheme(typed(config, "quantization_config", dict))
    key, *spellings = family.activation
    if config.get(key, spellings[0]) not in spellings:
        require(config, {key: spellings[0]})
    settings = without_nulls(family.translate(config))
    switched = {
        name: is_on
        for key, names in family.switches.items()
        if (is_on := typed(config, key, bool)) is not None
        for name in names
    }
    config.refuse_unread(CONSEQUENTIAL, f"{HARMLESS}|{family.unused}")
    if architecture := settings.pop("architecture", None):
        family = ARCHITECTURES.find(architecture)
    require(config, {"is_causal": family.is_causal})
    is_tied = typed(config, "tie_word_embeddings", bool)
    return Description(family, settings, switched, is_tied, scheme=scheme)


def _scheme(config: Mapping[str, Any] | None) -> "Scheme | None":
    if config is None:
        return None
    from simdrt.checkpoints.quantized import Scheme

    try:
        return Scheme.of(config)
    except SimdrtError as error:
        raise SimdrtError(f"in quantization_config, {error}") from error


def _look_alike(a: Tensor, b: Tensor) -> bool:
    """By their first, middle and last rows: training a matrix moves every row."""
    rows = 0, a.shape[0] // 2, a.shape[0] - 1
    return all(np.array_equal(a.read(row, row + 1), b.read(row, row + 1)) for row in rows)


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
