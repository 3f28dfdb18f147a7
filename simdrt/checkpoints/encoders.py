"""What makes a model an encoder: its family, and the files of sentence-transformers that give its
pooling, dense layers, limit and prompts. A classifier's labels are in its config.json."""

import re
from collections import UserList
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from simdrt.errors import SimdrtError
from simdrt.families.blocks.family import NONE, POOLING_KEY, Family
from simdrt.families.blocks.pooling import FIRST_DENSE
from simdrt.files import blaming, parse_json, read_json_object, read_whole
from simdrt.graph.builder import LABELS_KEY
from simdrt.graph.values import LIMITS, Pooling
from simdrt.settings import count, require, typed

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

MODULES, OWN_CONFIG = "modules.json", "config_sentence_transformers.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# The first that is there counts. Early versions named it for the family.
TEXT_CONFIGS = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")
]
# The library's own models, as Hugging Face's cache names them. They list any prompt that they need.
OWN_MODELS = "models--sentence-transformers--"
SEGMENTS = "token_type_ids"
SUPPORTED_MODULES = r"Transformer( Pooling( Dense| Dropout)*( Normalize)?)?"
POOLINGS = {"mean": Pooling.MEAN, "cls": Pooling.CLS, "lasttoken": Pooling.LAST, "max": Pooling.MAX}
ON_THE_VECTOR = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")
SINGLE_LABEL, MULTI_LABEL = "single_label_classification", "multi_label_classification"
REGRESSION = "regression"
FOR_TOKENS = r"For(TokenClassification|QuestionAnswering|MultipleChoice)"  # and not for a text
UNUSED_OPTIONS = (  # of the model's own module. Each would change a text's tokens, or the model
    "query_length document_length query_expansion processing_kwargs tokenizer_name_or_path "
    "model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs"
)


class Recipe(NamedTuple):
    """All of an encoder that lies outside its pass. The defaults are llama.cpp's."""

    limit: int = LIMITS["context_length"]  # in tokens, unless the model has fewer positions
    normalizes: bool = True
    most_dimensions: int | None = None
    prompts: Mapping[str, str] = NONE
    default_prompt: str | None = None  # its name
    needs_no_prompt: bool = False  # it is known to: most files with no prompts just do not say
    pools_prompt: bool = True
    lowercases: bool = False
    keeps_end: bool = False  # of a text that is cut
    has_segments: bool = True  # or else the model is not told where a pair's second text starts
    guesses_pooling: bool = False  # since the model was not trained to embed
    problem_type: str = SINGLE_LABEL  # a classifier's
    padding_id: int | None = None  # which a classifier that pools the last token passes over


def is_wanted_as_encoder(family: Family, encodes: bool | None) -> bool:
    """With None it depends on the family. A decoder may be either."""
    if encodes is False and not family.is_causal:
        raise SimdrtError(
            "it is an encoder, which writes no text; use `simdrt embed`, "
            "`simdrt serve --embedder` or `--reranker`, or simdrt.load_encoder"
        )
    return encodes or not family.is_causal


def is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def checked_labels(names: object, n_labels: int) -> tuple[str, ...]:
    """If a model has no names for them, they are what `transformers` would call them."""
    if not 1 <= n_labels <= LIMITS["hidden_dim"]:
        raise SimdrtError(f"impossible model shape: it has {n_labels:,} labels")
    names = [f"LABEL_{n}" for n in range(n_labels)] if names is None else names
    labels = tuple(map(str, names)) if isinstance(names, list | UserList) else ()
    if not len({*labels}) == len(labels) == n_labels:
        raise SimdrtError(f"its labels must be {n_labels:,} different texts")
    return labels


def no_pooling(family: Family) -> SimdrtError:
    writes = "use `simdrt generate` or simdrt.load with it, and " * family.is_causal
    return SimdrtError(
        f"it has no pooling, so it gives no vector for a text; {writes}embed with a model that "
        f"was trained to, such as {DEFAULT_ENCODER}"
    )


@dataclass
class Head:
    recipe: Recipe
    settings: dict[str, Any] = field(default_factory=dict)  # by GGUF's keys
    dense_files: dict[str, Path] = field(default_factory=dict)  # by GGUF's names for the layers


def files_of(folder: Path) -> Iterator[str]:
    """Those to download. Each is read only once it has been given."""
    yield MODULES
    if modules := _modules(folder):
        yield OWN_CONFIG
        for name in TEXT_CONFIGS:
            yield name
            if (folder / name).exists():
                break
    for kind, path in modules:
        names = {"Pooling": ["config.json"], "Dense": ["config.json", "model.safetensors"]}
        yield from (f"{path}/{name}" for name in names.get(kind, []))


def read_head(folder: Path, family: Family) -> Head:
    """An encoder that was never trained to embed gets the mean, as in sentence-transformers."""
    modules, config = _modules(folder), read_json_object(folder / "config.json")
    head = Head(_recipe(folder, [kind for kind, _ in modules]))
    if len(modules) <= 1 and is_classifier(config):
        with blaming(folder / "config.json"):
            _add_classifier(head, config)
    elif len(modules) <= 1:
        if modules or family.is_causal or re.search(FOR_TOKENS, str(config.get("architectures"))):
            raise SimdrtError(f"{folder}: {no_pooling(family)}")
        head.settings[POOLING_KEY] = Pooling.MEAN
        head.recipe = head.recipe._replace(guesses_pooling=True)
    for kind, path in modules:
        if add := {"Pooling": _add_pooling, "Dense": _add_dense}.get(kind):
            settings = read_json_object(folder / path / "config.json")
            with blaming(folder / path / "config.json"):
                add(head, settings, folder / path)
    return head


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's kind and folder."""
    if not (path := folder / MODULES).exists():
        return []
    modules = list[tuple[str, str]]()
    for entry in parse_json(read_whole(path), path, "list of modules", list):
        match entry:
            case {"type": str(kind), "path": str(place)} if re.fullmatch(r"(\w[\w.-]*)?", place):
                modules.append((re.sub(r"^sentence_transformers\..*\.", "", kind), place))
            case _:
                raise SimdrtError(f"{path} is not a list of modules, each with a type and a path")
    kinds = " ".join(kind for kind, _ in modules)
    if not re.fullmatch(SUPPORTED_MODULES, kinds) or modules[0][1]:
        raise SimdrtError(
            f"{path}: the modules {kinds!r:.200} are not supported; simdrt runs a Transformer in "
            "the model's own folder, and then Pooling, any Dense layers, and Normalize"
        )
    return modules


def _recipe(folder: Path, modules: list[str]) -> Recipe:
    """With no modules, sentence-transformers reads none of its own files either."""

    def first_of(*names: str) -> dict[str, Any]:
        return next(filter(None, (read_json_object(folder / n, optional=True) for n in names)), {})

    text, own = (first_of(*TEXT_CONFIGS), first_of(OWN_CONFIG)) if modules else ({}, {})
    tokenizer = first_of(TOKENIZER_CONFIG)
    with blaming(folder):
        for key in UNUSED_OPTIONS.split():
            if isinstance(text.get(key), dict):
                text[key].pop("trust_remote_code", None)  # the library drops it too
            require({key: text.get(key) or None}, {key: None})
        task = "feature-extraction" if "Pooling" in modules else "sequence-classification"
        require(text, {"transformer_task": task})
        if "message" in typed(text, "modality_config", dict, {}):
            raise SimdrtError("an encoder that puts its texts in a chat template is not supported")
        prompts = {name: each or "" for name, each in typed(own, "prompts", dict, {}).items()}
        default, most = typed(own, "default_prompt_name", str), LIMITS["context_length"]
        if {*map(type, prompts.values())} - {str} or default not in (None, *prompts):
            raise SimdrtError("prompts must be texts, and default_prompt_name must name one")
        stated = tokenizer.get("model_max_length", most)  # 1e30 stands for none
        limit = int(stated) if type(stated) in (int, float) and 1 <= stated < most else most
        return Recipe(
            limit=count(text, "max_seq_length", most, limit),
            normalizes="Normalize" in modules,
            most_dimensions=count(own, "truncate_dim", LIMITS["hidden_dim"], 0) or None,
            prompts=prompts,
            needs_no_prompt=folder.parent.parent.name.startswith(OWN_MODELS),
            default_prompt=default,
            lowercases=typed(text, "do_lower_case", bool, False),
            keeps_end=tokenizer.get("truncation_side") == "left",
            has_segments=SEGMENTS in typed(tokenizer, "model_input_names", list, [SEGMENTS]),
        )


def _add_classifier(head: Head, config: Mapping[str, Any]) -> None:
    named = typed(config, "id2label", dict, {})
    if named.keys() != {*(numbers := [*map(str, range(len(named)))])}:
        raise SimdrtError("id2label must number its labels from 0")
    n_labels = len(named) or count(config, "num_labels", LIMITS["hidden_dim"], 2)
    labels = checked_labels([named[number] for number in numbers] or None, n_labels)
    head.settings |= {POOLING_KEY: Pooling.RANK, LABELS_KEY: labels}
    problem_type = typed(config, "problem_type", str, SINGLE_LABEL)
    if problem_type not in (SINGLE_LABEL, MULTI_LABEL, REGRESSION):
        raise SimdrtError(f"problem_type {problem_type!r:.60} is not supported")
    padding_id = typed(typed(config, "text_config", dict, config), "pad_token_id", int)
    head.recipe = head.recipe._replace(problem_type=problem_type, padding_id=padding_id)


def _add_pooling(head: Head, settings: Mapping[str, Any], folder: Path) -> None:
    """Older files have a flag for each mode, such as pooling_mode_cls_token."""
    flagged = [
        re.sub("^pooling_mode_|_tokens?$", "", key)
        for key in settings
        if key.startswith("pooling_mode_") and typed(settings, key, bool)
    ]
    modes = settings.get("pooling_mode") or flagged or "mean"
    mode = " + ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in POOLINGS:
        raise SimdrtError(f"pooling by {mode:.60} is not supported, only {', '.join(POOLINGS)}")
    head.settings[POOLING_KEY] = POOLINGS[mode]
    head.recipe = head.recipe._replace(pools_prompt=typed(settings, "include_prompt", bool, True))


def _add_dense(head: Head, settings: Mapping[str, Any], folder: Path) -> None:
    require(settings, {**ON_THE_VECTOR, "use_residual": False})
    activation = typed(settings, "activation_function", str, "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise SimdrtError(f"activation_function {activation!r:.60} is not supported")
    stem = f"dense_{FIRST_DENSE + len(head.dense_files)}"
    head.dense_files[stem] = folder / "model.safetensors"
    head.settings[f"{stem}_feat_out"] = count(settings, "out_features", LIMITS["hidden_dim"])
    head.settings[f"{stem}_tanh"] = activation == "Tanh"
