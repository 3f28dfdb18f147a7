"""A `tokenizer.json`. The `tokenizers` library encodes; streaming needs each token's bytes."""

import json
import re
from pathlib import Path

import tokenizers

from simdrt.errors import SimdrtError
from simdrt.tokenizer.base import Tokenizer

# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + n: byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, path: Path, bos: str | None, eos: str | None, adds_bos: bool | None) -> None:
        """The markers and `adds_bos` are from `tokenizer_config.json`, where there is one."""
        inner = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # which means: as plain text
        self._path, self._inner = path, inner
        self._inner_with_markers: tokenizers.Tokenizer | None = None
        self.vocab_size = inner.get_vocab_size()

        added = inner.get_added_tokens_decoder()
        self._added = {token: entry.content.encode() for token, entry in added.items()}
        self._control_ids = frozenset(token for token, entry in added.items() if entry.special)
        eos_id = inner.token_to_id(eos) if eos else None
        self._end_ids = frozenset() if eos_id is None else frozenset({eos_id})

        # A post-processor that writes BOS shows as a special token before the text's own.
        sample = inner.encode("a")
        writes_bos = sample.special_tokens_mask[:1] == [1]
        self.bos_id = sample.ids[0] if writes_bos else inner.token_to_id(bos) if bos else None
        self._adds_bos = self.bos_id is not None and (writes_bos if adds_bos is None else adds_bos)

        decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {"type": "none"}
        kinds = {part["type"] for part in decoder.get("decoders", [decoder])}
        self._is_byte_level = kinds == {"ByteLevel"}
        if not (self._is_byte_level or kinds & {"ByteFallback", "Metaspace"}):
            raise ValueError(f"unsupported decoder: {', '.join(sorted(kinds))}")
        self._adds_space = not self._is_byte_level and any(
            t.startswith(SPACE_MARK) for t in sample.tokens
        )

    def _encode(self, text: str, special: bool) -> list[int]:
        inner = self._inner
        if special:  # the library's switch is not per call, so threads could not share one object
            self._inner_with_markers = self._inner_with_markers or inner.from_str(inner.to_str())
            inner = self._inner_with_markers
        try:
            return inner.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library raises no narrower type
            raise SimdrtError(f"{self._path} cannot encode this text: {error}") from error

    def _piece(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token]
        spelling = self._inner.id_to_token(token) or ""
        if self._is_byte_level:
            return spelling.translate(_BYTE_OF).encode("latin-1", errors="replace")
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace(SPACE_MARK, " ").encode()
