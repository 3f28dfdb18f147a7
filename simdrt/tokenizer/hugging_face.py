"""A vocabulary that the `tokenizers` library encodes. Streaming needs each token's bytes too."""

import functools
import json
import re
from collections.abc import Set
from pathlib import Path

import tokenizers

from simdrt.errors import SimdrtError
from simdrt.tokenizer.base import Tokenizer
from simdrt.tokenizer.vocabulary import SPACE_MARK

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + n: byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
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
        self._is_byte_level = kinds == {"ByteLevel"}
        if not (self._is_byte_level or kinds & {"ByteFallback", "Metaspace"}):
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
        if byte := BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(SPACE_MARK, " ").encode()
