"""Guesses which name a mistyped one was meant to be."""

import os
from collections.abc import Iterable

MIN_LIKENESS = 0.7  # by difflib's measure, which is 0.75 for one wrong letter in four
MIN_PART = 3  # a shorter text is part of too many names


def did_you_mean(typed: str, names: Iterable[str]) -> str:
    """The end of an error's message, or nothing if no name is close."""
    from difflib import SequenceMatcher

    def likeness(name: str) -> float:
        # An owner or a folder would make all that it holds look alike, and people leave it out.
        mine, theirs = (os.path.basename(text).lower().lstrip("-") for text in (typed, name))
        ratio = SequenceMatcher(None, mine, theirs).ratio()
        is_part = len(mine) >= MIN_PART and mine in theirs
        # What lacks only its ends, or has its letters in another order, comes before the rest.
        return ratio + (is_part or sorted(mine) == sorted(theirs))

    def rank(name: str) -> tuple[float, float]:
        return likeness(name), SequenceMatcher(None, typed, name).ratio()

    best = max(sorted(set(names) - {typed}), key=rank, default=None)
    return f"; did you mean {best}?" if best and likeness(best) >= MIN_LIKENESS else ""
