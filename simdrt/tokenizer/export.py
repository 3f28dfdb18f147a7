"""Any tokenizer as a `Vocabulary`, for writing it to a file."""

import json

from tokenizers.normalizers import NFC

from simdrt.errors import SimdrtError
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.byte_level import split_rule_of
from simdrt.tokenizer.hugging_face import BYTE_TOKEN, HuggingFaceTokenizer
from simdrt.tokenizer.scored import ScoredTokenizer
from simdrt.tokenizer.vocabulary import BYTE_LEVEL, GEMMA_4, SENTENCEPIECE, Kind, Vocabulary

GEMMA_4_MARKER = "<|turn>"  # Gemma 3's tokenizer.json differs only in its tokens


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    if isinstance(tokenizer, ScoredTokenizer):
        return tokenizer._vocabulary
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    inner, is_byte_level = tokenizer._inner, tokenizer._is_byte_level
    model = json.loads(inner.to_str())["model"]
    rule = split_rule_of(inner) if is_byte_level else None
    if model["type"] != "BPE" or (is_byte_level and rule is None):
        raise SimdrtError(
            f"{tokenizer._path} splits text in a way that simdrt cannot write to GGUF"
        )
    pieces = [inner.id_to_token(token) or f"[PAD{token}]" for token in range(tokenizer.vocab_size)]

    def kind_of(token: int, piece: str) -> Kind:
        if piece == model["unk_token"] and not is_byte_level:
            return Kind.UNKNOWN
        if token in tokenizer._added:
            return Kind.CONTROL if token in tokenizer._control_ids else Kind.USER_DEFINED
        return Kind.BYTE if BYTE_TOKEN.fullmatch(piece) and not is_byte_level else Kind.NORMAL

    # SentencePiece merges by the score of the result: the rank of the first merge that makes it.
    ranks = {
        left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))
    }
    is_gemma_4 = GEMMA_4_MARKER in pieces and not tokenizer._adds_space
    return Vocabulary(
        model=BYTE_LEVEL if is_byte_level else GEMMA_4 if is_gemma_4 else SENTENCEPIECE,
        pieces=pieces,
        kinds=[kind_of(*entry) for entry in enumerate(pieces)],
        scores=[-float(ranks.get(piece, len(model["merges"]))) for piece in pieces],
        merges=[" ".join(pair) for pair in model["merges"]],
        split_rule=rule,
        uses_nfc=isinstance(inner.normalizer, NFC),
        bos_id=tokenizer.bos_id,
        end_ids=tokenizer._end_ids,
        adds_bos=tokenizer._adds_bos,
        adds_space=tokenizer._adds_space,
        chat_template=tokenizer._chat_template,
    )
