"""The markers that an encoder puts around a text or a pair, and how texts are cut to fit."""

from collections.abc import Sequence
from typing import NamedTuple

TEXT = -1  # stands for a text's own tokens


class Wrapping(NamedTuple):
    """[CLS] query [SEP] document [SEP] is (CLS, TEXT, SEP, TEXT, SEP), in (0, 0, 0, 1, 1)."""

    tokens: tuple[int, ...]
    segments: tuple[int, ...]

    @classmethod
    def of(cls, *segments: Sequence[int | None]) -> "Wrapping":
        """A marker that is None is left out."""
        pairs = [(t, n) for n, tokens in enumerate(segments) for t in tokens if t is not None]
        return cls(*zip(*pairs, strict=True))

    @property
    def n_markers(self) -> int:
        return len(self.tokens) - self.tokens.count(TEXT)

    def around(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """The ids, and the segment of each."""
        ids, segments, waiting = list[int](), list[int](), iter(texts)
        for token, segment in zip(self.tokens, self.segments, strict=True):
            part = next(waiting) if token == TEXT else [token]
            ids += part
            segments += [segment] * len(part)
        return ids, segments


def fitting_lengths(lengths: Sequence[int], room: int) -> list[int]:
    """Of one text or two, as `tokenizers` cuts them: the longer first, and then both alike."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]
