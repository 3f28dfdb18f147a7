"""Between a byte-level BPE `Vocabulary` and the `tokenizers` library."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from simdrt.errors import SimdrtError
from simdrt.tokenizer.hugging_face import HuggingFaceTokenizer
from simdrt.tokenizer.vocabulary import WHOLE_WORD_RULES, Kind, Vocabulary

_REST = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SYMBOLS = r"[^\r\n\p{L}\p{N}]?", r"| ?[^\s\p{L}\p{N}]+"
_WORD = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"


def _split(words: str, digits: str, after_symbols: str = r"[\r\n]*") -> Any:
    pattern = Regex(f"{words}|{digits}{_SYMBOLS}{after_symbols}{_REST}")
    return Sequence([Split(pattern, "isolated"), ByteLevel(False, use_regex=False)])


# How text is cut into words before merging, by GGUF's names.
SPLIT_RULES = {
    "gpt-2": lambda: ByteLevel(False),
    "smollm": lambda: Sequence([Digits(individual_digits=True), ByteLevel(False)]),
    "llama-bpe": lambda: _split(_WORD, r"\p{N}{1,3}"),
    "qwen2": lambda: _split(_WORD, r"\p{N}"),
    "tekken": lambda: _split(_CASED_WORD, r"\p{N}", r"[\r\n/]*"),
}


def build_tokenizer(path: Path, vocabulary: Vocabulary) -> HuggingFaceTokenizer:
    rule = vocabulary.split_rule
    if rule not in SPLIT_RULES:
        raise SimdrtError(
            f"the pre-tokenizer {rule!r} is not supported; name the model's tokenizer.json with -z"
        )
    pieces = vocabulary.pieces
    try:
        ids = dict(zip(pieces, range(len(pieces)), strict=True))
        merges = [merge.partition(" ")[::2] for merge in vocabulary.merges]
        # Checked here, because the library may panic over a merge that makes no token.
        if len(ids) < len(pieces) or not all(map(ids.__contains__, map("".join, merges))):
            raise ValueError("a token is repeated, or a merge makes none")
        inner = Tokenizer(models.BPE(ids, merges, ignore_merges=rule in WHOLE_WORD_RULES))
    except Exception as error:  # the library raises no narrower type
        raise SimdrtError(f"the vocabulary is damaged: {error}") from error
    inner.pre_tokenizer, inner.decoder = SPLIT_RULES[rule](), decoders.ByteLevel()
    if rule == "qwen2":
        inner.normalizer = normalizers.NFC()
    inner.add_tokens(
        [
            AddedToken(piece, special=kind == Kind.CONTROL, normalized=False)
            for piece, kind in zip(pieces, vocabulary.kinds, strict=True)
            if kind in (Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )
    return HuggingFaceTokenizer(
        path,
        inner,
        vocabulary.bos_id,
        vocabulary.end_ids,
        vocabulary.adds_bos,
        vocabulary.chat_template,
    )


def split_rule_of(inner: Tokenizer) -> str | None:
    def steps(pre_tokenizer: Any) -> list[dict[str, Any]]:
        described = json.loads(pre_tokenizer.__getstate__()) if pre_tokenizer else {}
        return [
            step | {"trim_offsets": None} for step in described.get("pretokenizers", [described])
        ]

    return next(
        (name for name, rule in SPLIT_RULES.items() if steps(rule()) == steps(inner.pre_tokenizer)),
        None,
    )
