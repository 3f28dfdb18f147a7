"""The encoders' vocabularies, WordPiece and Unigram, from lists to the `tokenizers` library."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from simdrt.errors import SimdrtError
from simdrt.tokenizer.hugging_face import CONTINUES, HuggingFaceTokenizer
from simdrt.tokenizer.vocabulary import SPACE_MARK, WORDPIECE, Kind, Vocabulary


def wordpiece(pieces: Sequence[str], unknown: str) -> Tokenizer:
    """With the rules of an uncased BERT."""
    inner = Tokenizer(models.WordPiece({p: t for t, p in enumerate(pieces)}, unk_token=unknown))
    inner.normalizer, inner.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return inner


def build_tokenizer(path: Path, vocabulary: Vocabulary) -> HuggingFaceTokenizer:
    markers = (Kind.CONTROL, Kind.UNKNOWN)
    kinds = dict(zip(vocabulary.pieces, vocabulary.kinds, strict=True))
    try:
        inner = (_gguf_wordpiece if vocabulary.model == WORDPIECE else _unigram)(vocabulary)
        inner.add_tokens(
            [AddedToken(piece, special=True) for piece, kind in kinds.items() if kind in markers]
        )
        return HuggingFaceTokenizer(
            path, inner, vocabulary.bos_id, vocabulary.end_ids, vocabulary.adds_bos, None
        )
    except Exception as error:  # the library raises no narrower type
        raise SimdrtError(f"the vocabulary is damaged: {error}") from error


def _gguf_wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    """GGUF marks the pieces that start a word, where BERT marks those that do not."""

    def respelled(piece: str, kind: int) -> str:
        if kind in (Kind.CONTROL, Kind.UNKNOWN):
            return piece
        return piece[1:] if piece.startswith(SPACE_MARK) else CONTINUES + piece

    pieces = list(map(respelled, vocabulary.pieces, vocabulary.kinds))
    inner = wordpiece(pieces, pieces[vocabulary.unknown_id])
    inner.normalizer.lowercase = vocabulary.lowercases
    inner.normalizer.strip_accents = vocabulary.strips_accents
    return inner


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    scored = list(zip(vocabulary.pieces, vocabulary.scores, strict=True))
    inner = Tokenizer(models.Unigram(scored, vocabulary.unknown_id))
    if vocabulary.character_map:
        inner.normalizer = normalizers.Precompiled(vocabulary.character_map)
    scheme = "always" if vocabulary.adds_space else "never"
    steps = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence([*steps]), decoders.Metaspace()
    return inner
