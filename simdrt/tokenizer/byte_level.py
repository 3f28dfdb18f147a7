"""Between a byte-level BPE `Vocabulary` and the `tokenizers` library."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from simdrt.errors import SimdrtError
from simdrt.tokenizer.hugging_face import HuggingFaceTokenizer, steps_of
from simdrt.tokenizer.vocabulary import Kind, Vocabulary

_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD, _MARKED_WORD = rf"{_ENDING}|{_LEAD}\p{{L}}+", rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SYMBOLS, _SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"


def _split(*choices: str) -> Any:
    pattern = Regex("|".join([*choices, r"\s*[\r\n]+|\s+(?!\S)|\s+"]))
    return Sequence([Split(pattern, "isolated"), ByteLevel(False, use_regex=False)])


# How text is cut into words before merging, by GGUF's names.
SPLIT_RULES = {
    "gpt-2": lambda: ByteLevel(False),
    "smollm": lambda: Sequence([Digits(individual_digits=True), ByteLevel(False)]),
    **dict.fromkeys(["llama-bpe", "smaug-bpe", "dbrx"], lambda: _split(_WORD, _DIGITS, _SYMBOLS)),
    "qwen2": lambda: _split(_WORD, _DIGIT, _SYMBOLS),
    "qwen35": lambda: _split(_MARKED_WORD, _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    "tekken": lambda: _split(*_CASED_WORDS, _DIGIT, _SYMBOLS_AND_SLASHES),
    "gpt-4o": lambda: _split(
        *(f"{word}{_ENDING}?" for word in _CASED_WORDS), _DIGITS, _SYMBOLS_AND_SLASHES
    ),
}
WHOLE_WORD_RULES = "llama-bpe", "smaug-bpe", "tekken"  # a word that is a token skips the merges


def byte_level(ids: dict[str, int], merges: Iterable[str], rule: str, uses_nfc: bool) -> Tokenizer:
    pairs = [merge.partition(" ")[::2] for merge in merges]
    # Checked here, because the library may panic over a merge that makes no token.
    if not all(map(ids.__contains__, map("".join, pairs))):
        raise ValueError("a merge makes no token")
    inner = Tokenizer(models.BPE(ids, pairs, ignore_merges=rule in WHOLE_WORD_RULES))
    inner.pre_tokenizer, inner.decoder = SPLIT_RULES[rule](), decoders.ByteLevel()
    if uses_nfc:
        inner.normalizer = normalizers.NFC()
    return inner


def build_tokenizer(path: Path, vocabulary: Vocabulary) -> HuggingFaceTokenizer:
    rule = vocabulary.split_rule
    if rule not in SPLIT_RULES:
        raise SimdrtError(
            f"the pre-tokenizer {rule!r} is not supported; name the model's tokenizer.json with -z"
        )
    pieces = vocabulary.pieces
    try:
        ids = dict(zip(pieces, range(len(pieces)), strict=True))
        if len(ids) < len(pieces):
            raise ValueError("a token is repeated")
        inner = byte_level(ids, vocabulary.merges, rule, vocabulary.uses_nfc)
    except Exception as error:  # the library raises no narrower type
        raise SimdrtError(f"the vocabulary is damaged: {error}") from error
    normal, whole, strips = (
        int(Kind.NORMAL),
        (Kind.CONTROL, Kind.USER_DEFINED),
        vocabulary.strips_after,
    )
    listed = [(token, kind) for token, kind in enumerate(vocabulary.kinds) if kind != normal]
    inner.add_tokens(
        [
            AddedToken(
                pieces[t], special=kind == Kind.CONTROL, rstrip=t in strips, normalized=False
            )
            for t, kind in listed
            if kind in whole
        ]
    )
    tokenizer = HuggingFaceTokenizer(
        path,
        inner,
        vocabulary.bos_id,
        vocabulary.end_ids,
        vocabulary.adds_bos,
        vocabulary.chat_template,
    )
    tokenizer._blank_ids = frozenset(t for t, kind in listed if kind == Kind.UNUSED)
    return tokenizer


def split_rule_of(inner: Tokenizer) -> str | None:
    """Of the rules that cut as it does, the first that also treats whole words alike."""
    steps = _steps(inner.pre_tokenizer)
    rules = [name for name, rule in SPLIT_RULES.items() if _steps(rule()) == steps]
    alike = [name for name in rules if (name in WHOLE_WORD_RULES) == inner.model.ignore_merges]
    return next(iter(alike + rules), None)


def _steps(pre_tokenizer: Any) -> list[dict[str, Any]]:
    """What it does, in one spelling."""
    steps = steps_of(pre_tokenizer)
    for step in steps:
        step.pop("trim_offsets", None)
        # Our patterns match all of a text, so to remove what lies between matches removes nothing.
        if step.get("behavior") == "Removed" and step["invert"]:
            step.update(behavior="Isolated", invert=False)
    return steps
