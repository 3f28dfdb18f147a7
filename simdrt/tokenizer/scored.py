"""A SentencePiece BPE vocabulary, as llama2.c uses it: the best-scoring pair merges first."""

import heapq
import re
from collections.abc import Sequence
from pathlib import Path

from simdrt.tokenizer.base import Tokenizer

BOS, EOS = 1, 2
FIRST_BYTE, FIRST_PIECE = 3, 259  # the 256 bytes lie between, whatever a file spells them as
CONTROL_MARKERS = {"<s>": BOS, "</s>": EOS}


class ScoredTokenizer(Tokenizer):
    bos_id = BOS
    _adds_bos = _adds_space = True
    _control_ids = _end_ids = frozenset({BOS, EOS})  # llama2.c's stories end where the next begins

    def __init__(self, path: Path, pieces: Sequence[bytes], scores: Sequence[float]) -> None:
        self._path, self._scores, self.vocab_size = path, scores, len(pieces)
        all_bytes = [bytes([byte]) for byte in range(256)]
        self._pieces = [b"<unk>", b"<s>", b"</s>", *all_bytes, *pieces[FIRST_PIECE:]]
        self._ids = dict(zip(pieces[FIRST_PIECE:], range(FIRST_PIECE, len(pieces)), strict=True))

    def _same_as(self, other: "ScoredTokenizer") -> bool:
        return (
            self._pieces == other._pieces
            and self._scores[FIRST_PIECE:] == other._scores[FIRST_PIECE:]
        )

    def _piece(self, token: int) -> bytes:
        return self._pieces[token]

    def _encode(self, text: str, special: bool) -> list[int]:
        if not special:
            return self._encode_text(text)
        ids = []
        for part in re.split(f"({'|'.join(CONTROL_MARKERS)})", text):
            ids += [CONTROL_MARKERS[part]] if part in CONTROL_MARKERS else self._encode_text(part)
        return ids

    def _encode_text(self, text: str) -> list[int]:
        tokens: list[int] = []
        for character in " " + text if text else "":
            spelling = character.encode()
            tokens += (
                [self._ids[spelling]]
                if spelling in self._ids
                else [FIRST_BYTE + b for b in spelling]
            )
        return self._merged(tokens)

    def _merged(self, tokens: list[int]) -> list[int]:
        """Merges pairs by score, leftmost first, in a linked list with a heap of candidates."""
        end, gone = len(tokens), -1
        after, before = list(range(1, end + 1)), list(range(-1, end))
        candidates: list[tuple[float, int, int, int, int]] = []

        def consider(left: int) -> None:
            if left < 0 or after[left] == end:
                return
            first, second = tokens[left], tokens[after[left]]
            merged = self._ids.get(self._pieces[first] + self._pieces[second])
            if merged is not None and min(first, second) >= FIRST_PIECE:
                heapq.heappush(candidates, (-self._scores[merged], left, first, second, merged))

        for left in range(end):
            consider(left)
        while candidates:
            _, left, first, second, merged = heapq.heappop(candidates)
            right = after[left]
            if tokens[left] == first and right != end and tokens[right] == second:  # still there
                tokens[left], tokens[right] = merged, gone
                after[left], before[after[right]] = after[right], left
                consider(before[left])
                consider(left)
        return [token for token in tokens if token != gone]
