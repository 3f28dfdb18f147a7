"""The vocabulary in a GGUF file, by llama.cpp's conventions."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from simdrt.errors import SimdrtError
from simdrt.loaders.gguf_file import GgufFile
from simdrt.loaders.settings import typed
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.scored import ScoredTokenizer
from simdrt.tokenizer.vocabulary import (
    BYTE_LEVEL,
    RULE_ALIASES,
    SENTENCEPIECE,
    WHOLE_WORD_RULES,
    Kind,
    Vocabulary,
)

if TYPE_CHECKING:
    from gguf import GGUFWriter

PREFIX = "tokenizer.ggml."
END_KEYS = "eos", "eot", "eom"
# Many files list one end token only, so llama.cpp also stops at these.
END_MARKERS = "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"


def open_tokenizer(vocabulary: Vocabulary, path: Path) -> Tokenizer:
    if vocabulary.model not in (SENTENCEPIECE, BYTE_LEVEL):
        raise SimdrtError(
            f"the tokenizer model {vocabulary.model!r} is not supported; name a tokenizer with -z"
        )
    if vocabulary.model == SENTENCEPIECE:
        return ScoredTokenizer(path, vocabulary)
    from simdrt.tokenizer.byte_level import build_tokenizer  # imports `tokenizers`

    return build_tokenizer(path, vocabulary)


def read_vocabulary(file: GgufFile) -> Vocabulary:
    settings = {k.removeprefix(PREFIX): v for k, v in file.settings.items() if k.startswith(PREFIX)}
    model = typed(settings, "model", str)

    def array(key: str, kind: type, length: int | None = None, filler: object = None) -> list[Any]:
        values = typed(settings, key, list, [filler] * (length or 0))
        if length not in (None, len(values)) or (values and type(values[0]) is not kind):
            raise SimdrtError(f"the tokenizer's {key} are damaged")
        return list(values)

    def token(key: str, default: int | None = None) -> int | None:
        found = typed(settings, f"{key}_token_id", int, default)
        return found if found is not None and 0 <= found < len(pieces) else None

    pieces, is_sentencepiece = array("tokens", str), model == SENTENCEPIECE
    kinds, rule = array("token_type", int, len(pieces), Kind.NORMAL), typed(settings, "pre", str)
    rule = RULE_ALIASES.get(rule, rule)
    ends = [token(key, 2 if is_sentencepiece and key == "eos" else None) for key in END_KEYS]
    ends += [token for token, piece in enumerate(pieces) if piece in END_MARKERS]
    bos_id = token("bos", 1 if is_sentencepiece else None)
    for marker in bos_id, *ends:  # files often give these the wrong type
        if marker is not None and (
            kinds[marker] == Kind.USER_DEFINED or pieces[marker] in END_MARKERS
        ):
            kinds[marker] = Kind.CONTROL
    return Vocabulary(
        model=model,
        pieces=pieces,
        kinds=kinds,
        scores=array("scores", float, len(pieces), 0.0),
        merges=array("merges", str),
        split_rule=rule,
        bos_id=bos_id,
        end_ids=tuple(dict.fromkeys(end for end in ends if end is not None)),
        adds_bos=typed(
            settings, "add_bos_token", bool, is_sentencepiece or rule in WHOLE_WORD_RULES
        ),
        adds_space=is_sentencepiece and typed(settings, "add_space_prefix", bool, True),
        chat_template=typed(file.settings, "tokenizer.chat_template", str),
    )


def add_vocabulary(writer: "GGUFWriter", vocabulary: Vocabulary, size: int) -> None:
    padding = range(len(vocabulary.pieces), size)  # GGUF has a token for every row of the embedding
    pieces = [*vocabulary.pieces, *(f"[PAD{token}]" for token in padding)]
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.split_rule or "default")
    writer.add_token_list([piece.encode("utf-8", "surrogateescape") for piece in pieces])
    writer.add_token_types([*map(int, vocabulary.kinds), *[int(Kind.UNUSED)] * len(padding)])
    if vocabulary.model == SENTENCEPIECE:
        writer.add_token_scores([*vocabulary.scores, *[0.0] * len(padding)])
        writer.add_add_space_prefix(vocabulary.adds_space)
    else:
        writer.add_token_merges(vocabulary.merges)
    if vocabulary.bos_id is not None:
        writer.add_bos_token_id(vocabulary.bos_id)
    writer.add_add_bos_token(vocabulary.adds_bos)
    for key, token in zip(END_KEYS, vocabulary.end_ids, strict=False):
        writer.add_uint32(f"{PREFIX}{key}_token_id", token)
    if vocabulary.chat_template:
        writer.add_chat_template(vocabulary.chat_template)
