"""A vocabulary that the `tokenizers` library encodes. Streaming needs each token's bytes too."""

import functools
import json
import re
from collections.abc import Sequence, Set
from pathlib import Path

import tokenizers

from simdrt.errors import SimdrtError
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.vocabulary import SPACE_MARK
from simdrt.tokenizer.wrapping import TEXT, Wrapping

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + n: byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
CONTINUES = "##"  # WordPiece's mark on a piece that does not start a word
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(
        self,
        path: Path,
        inner: tokenizers.Tokenizer,
        bos_id: int | None,
        end_ids: tuple[int, ...],
        adds_bos: bool,
        chat_template: str | None,
        unused: Set[int] = frozenset(),  # control tokens to leave out
    ) -> None:
        inner.encode_special_tokens = True  # which means: as plain text
        self._path, self._inner, self._chat_template = path, inner, chat_template
        self.bos_id = bos_id
        self._end_ids = end_ids
        self._adds_bos = adds_bos and bos_id is not None

        added = {
            t: entry for t, entry in inner.get_added_tokens_decoder().items() if t not in unused
        }
        self.vocab_size = max(
            inner.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1
        )
        self._added = {token: entry.content for token, entry in added.items()}
        self._control_ids = frozenset(token for token, entry in added.items() if entry.special)
        self._whole_ids = frozenset(added)

        decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {"type": "none"}
        kinds = {part["type"] for part in decoder.get("decoders", [decoder])}
        self._is_byte_level, self._is_wordpiece = kinds == {"ByteLevel"}, kinds == {"WordPiece"}
        if not (self._is_byte_level or kinds & {"ByteFallback", "Metaspace", "WordPiece"}):
            raise ValueError(f"unsupported decoder: {', '.join(sorted(kinds))}")
        self._adds_space = (
            not self._is_byte_level and self._piece(self._encode("a", False)[0])[:1] == b" "
        )

    def _encode(self, text: str, special: bool) -> list[int]:
        # The library's switch is not per call, so threads could not share one object.
        inner = self._inner_with_markers if special else self._inner
        try:
            return inner.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library raises no narrower type
            raise SimdrtError(f"{self._path} cannot encode this text: {error}") from error

    def _encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception:  # one by one, it says why
            return super()._encode_all(texts)
        return [encoding.ids for encoding in encodings]

    def _wrapping(self, n_texts: int) -> Wrapping:
        if self._inner.post_processor is None:
            return super()._wrapping(n_texts)
        sample = self._inner.encode(*["a"] * n_texts)
        places = zip(sample.special_tokens_mask, sample.ids, sample.sequence_ids, strict=True)
        keys = [(i if is_marker else None, text) for i, (is_marker, _, text) in enumerate(places)]
        firsts = [keys.index(key) for key in dict.fromkeys(keys)]  # a text may be several tokens
        tokens = tuple(TEXT if keys[i][0] is None else sample.ids[i] for i in firsts)
        if tokens.count(TEXT) != n_texts:
            raise SimdrtError(f"{self._path} has no template for {n_texts} texts")
        return Wrapping(tokens, tuple(sample.type_ids[i] for i in firsts))

    @functools.cached_property
    def _inner_with_markers(self) -> tokenizers.Tokenizer:
        """It shares the model, which would take seconds to copy."""
        inner, copy = self._inner, tokenizers.Tokenizer(self._inner.model)
        for step in "normalizer", "pre_tokenizer":
            if getattr(inner, step) is not None:
                setattr(copy, step, getattr(inner, step))
        added = inner.get_added_tokens_decoder()
        copy.add_tokens([added[token] for token in sorted(self._added)])
        return copy

    def _piece(self, token: int) -> bytes:
        # Gemma adds runs of spaces, and spells them like any other token.
        if token in self._control_ids or (self._is_byte_level and token in self._added):
            return self._added[token].encode()
        spelling = self._inner.id_to_token(token) or ""
        if self._is_byte_level:
            return spelling.translate(_BYTE_OF).encode("latin-1", errors="replace")
        if self._is_wordpiece:
            return (spelling[2:] if spelling.startswith(CONTINUES) else f" {spelling}").encode()
        if byte := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(SPACE_MARK, " ").encode()
