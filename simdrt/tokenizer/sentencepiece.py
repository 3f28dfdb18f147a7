"""A SentencePiece model with tokens added to it, encoded as `transformers` does."""

from collections.abc import Set
from pathlib import Path

from simdrt.tokenizer.base import marker_pattern
from simdrt.tokenizer.scored import ScoredTokenizer
from simdrt.tokenizer.vocabulary import SPACE_MARK, Vocabulary


class SentencePieceTokenizer(ScoredTokenizer):
    """Added tokens cut the text into parts, and SentencePiece sees each part alone."""

    def __init__(
        self,
        path: Path,
        vocabulary: Vocabulary,
        added: Set[int],
        strips_before: Set[int],
        is_legacy: bool,  # every part gets a space in front, and not only the first
    ) -> None:
        super().__init__(path, vocabulary)
        self._strips_before, self._is_legacy = strips_before, is_legacy
        self._symbols = {s: token for s, token in self._whole_tokens.items() if token not in added}
        self._whole_tokens = {s: token for s, token in self._whole_tokens.items() if token in added}
        self._symbol_pattern = marker_pattern(self._symbols)

    def _encode(self, text: str, special: bool) -> list[int]:
        (whole, pattern), ids = self._splitters[special], list[int]()
        parts = pattern.split(text.replace(SPACE_MARK, " "))
        for part, marker in zip(parts[::2], [*map(whole.get, parts[1::2]), None], strict=True):
            part = self._stripped(part.rstrip() if marker in self._strips_before else part, ids)
            if part and self._adds_space and (self._is_legacy or not (ids or part[0] == " ")):
                part = " " + part
            for run in self._symbol_pattern.split(part):
                ids += [self._symbols[run]] if run in self._symbols else self._encode_words(run)
            ids += [] if marker is None else [marker]
        return ids
