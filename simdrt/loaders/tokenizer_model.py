"""SentencePiece's `tokenizer.model`, with the settings and the added tokens that lie beside it."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from simdrt.errors import SimdrtError
from simdrt.loaders.files import blaming, not_a, read_json_object, read_start
from simdrt.loaders.tokenizer_json import chat_template, content_of, unembedded
from simdrt.settings import require, typed
from simdrt.tokenizer.sentencepiece import SentencePieceTokenizer
from simdrt.tokenizer.vocabulary import SENTENCEPIECE, Kind, Vocabulary

MAX_BYTES, MAX_ADDED_TOKENS = 2**26, 2**18
# Other classes have rules of their own, in code.
CLASSES = "LlamaTokenizer", "GemmaTokenizer", "PreTrainedTokenizer", "TokenizersBackend"
REQUIRED_TRAINING = {"byte_fallback": True, "treat_whitespace_as_suffix": False}
REQUIRED_NORMALIZING = {"remove_extra_whitespaces": False, "escape_whitespaces": True}
MARKER_KEYS = "bos_token", "eos_token", "unk_token", "pad_token"


def open_tokenizer(path: Path) -> SentencePieceTokenizer:
    try:
        model = ModelProto.FromString(read_start(path, min(path.stat().st_size, MAX_BYTES)))
    except DecodeError as error:
        raise not_a("SentencePiece model", path, "it is cut short or damaged") from error
    settings = _settings(path.parent, model)
    with blaming(path):
        _check(model, settings)
        added = _added_tokens(settings, len(model.pieces) + MAX_ADDED_TOKENS)
        for token in unembedded(path.parent, {t: entry["content"] for t, entry in added.items()}):
            del added[token]
        vocabulary = _vocabulary(model, settings, added, chat_template(path.parent, settings))
        strips_before = {token for token, entry in added.items() if entry.get("lstrip")}
        is_legacy = typed(settings, "legacy", bool, True)
        return SentencePieceTokenizer(path, vocabulary, added.keys(), strips_before, is_legacy)


def _settings(folder: Path, model: ModelProto) -> dict[str, Any]:
    """As a newer `tokenizer_config.json` has them. An older one leaves some to two other files."""
    settings = read_json_object(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in settings:
        settings |= read_json_object(folder / "special_tokens_map.json", optional=True)
        ids = read_json_object(folder / "added_tokens.json", optional=True)
        settings["added_tokens_decoder"] = {str(t): {"content": text} for text, t in ids.items()}
    own = {
        f"{key}_token": getattr(model.trainer_spec, f"{key}_piece") for key in ("bos", "eos", "unk")
    }
    return own | settings


def _check(model: ModelProto, settings: dict[str, Any]) -> None:
    trained, normalizer = model.trainer_spec, model.normalizer_spec
    if not model.HasField("trainer_spec") or any(type(p.piece) is not str for p in model.pieces):
        raise SimdrtError("it is cut short or damaged")
    require({"model_type": TrainerSpec.ModelType.Name(trained.model_type)}, {"model_type": "BPE"})
    if normalizer.precompiled_charsmap:
        raise SimdrtError(f"the normalization {normalizer.name!r} is not supported")
    for spec, required in (trained, REQUIRED_TRAINING), (normalizer, REQUIRED_NORMALIZING):
        require({key: getattr(spec, key) for key in required}, required)
    require(settings, {"add_eos_token": False})
    if (name := typed(settings, "tokenizer_class", str, CLASSES[0])).removesuffix(
        "Fast"
    ) not in CLASSES:
        raise SimdrtError(f"tokenizer_class {name!r:.60} is not supported without a tokenizer.json")


def _added_tokens(settings: dict[str, Any], limit: int) -> dict[int, dict[str, Any]]:
    listed = typed(settings, "added_tokens_decoder", dict, {})
    for token, entry in listed.items():
        is_in_range = token.isdecimal() and float(token) < limit
        if not (is_in_range and isinstance(entry, dict) and content_of(entry)):
            raise SimdrtError(f"the added token {token!r:.60} is damaged or out of range")
        require(entry, {"single_word": False})
    return {int(token): entry for token, entry in listed.items()}


def _vocabulary(
    model: ModelProto,
    settings: dict[str, Any],
    added: dict[int, dict[str, Any]],
    template: str | None,
) -> Vocabulary:
    beyond = range(len(model.pieces), max(added, default=0) + 1)
    pieces = [entry.piece for entry in model.pieces] + [f"[PAD{token}]" for token in beyond]
    kinds = [entry.type for entry in model.pieces] + [Kind.UNUSED] * len(beyond)  # as in GGUF
    for token, entry in added.items():
        is_control = entry.get("special") or kinds[token] == Kind.CONTROL
        pieces[token] = entry["content"]
        kinds[token] = Kind.CONTROL if is_control else Kind.USER_DEFINED
    ids: dict[str | None, int] = {piece: token for token, piece in enumerate(pieces)}
    named = [
        *map(settings.get, MARKER_KEYS),
        *typed(settings, "additional_special_tokens", list, []),
    ]
    bos_id, eos_id, *others = (ids.get(content_of(marker)) for marker in named)
    for marker in {bos_id, eos_id, *others}:
        if marker is not None:
            kinds[marker] = Kind.CONTROL
    return Vocabulary(
        model=SENTENCEPIECE,
        pieces=pieces,
        kinds=kinds,
        scores=[entry.score for entry in model.pieces] + [0.0] * len(beyond),
        bos_id=bos_id,
        end_ids=() if eos_id is None else (eos_id,),
        adds_bos=typed(settings, "add_bos_token", bool, True),
        adds_space=typed(
            settings, "add_prefix_space", bool, model.normalizer_spec.add_dummy_prefix
        ),
        strips_after=frozenset(token for token, entry in added.items() if entry.get("rstrip")),
        chat_template=template,
    )
