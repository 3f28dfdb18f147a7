"""Ends a stream at a stop text, which may arrive split over several pieces."""

from collections.abc import Sequence


class StopText:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def add(self, piece: str) -> str:
        """What is safe to show: all before a stop, and nothing that may be the start of one."""
        if not self._stops:
            return piece
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.found, self._held = True, text[min(starts) :]
            return text[: min(starts)]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def end(self, piece: str) -> str:
        """As `add`, for the last piece."""
        shown = self.add(piece)
        return shown if self.found else shown + self.flush()

    def flush(self) -> str:
        """What it holds: the start of a possible stop, or all from a found one on."""
        held, self._held = self._held, ""
        return held
