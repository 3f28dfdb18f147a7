"""Ends a stream at a stop text, which may arrive split over several pieces."""

from collections.abc import Sequence

STAND_INS = range(0xD800, 0xE000)  # surrogates, which no text has


class StopText:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False
        self._spelled, self._stand_ins = stops, dict[str, str]()

    def add_marker(self, marker: str) -> str:
        """A control token is never shown, and counts only for the stops that spell all of it."""
        if marker not in self._stand_ins:
            if not marker or not any(marker in stop for stop in self._spelled):
                return ""
            self._stand_ins[marker] = stand_in = chr(
                STAND_INS[len(self._stand_ins) % len(STAND_INS)]
            )
            replaced = [
                stop.replace(marker, stand_in) for stop in self._stops[-len(self._spelled) :]
            ]
            self._stops = [*self._spelled, *replaced]
        return self.add(self._stand_ins[marker])

    def add(self, piece: str) -> str:
        """What is safe to show: all before a stop, and nothing that may be the start of one."""
        if not self._stops:
            return piece
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.found, self._held = True, text[min(starts) :]
            return self._shown(text[: min(starts)])
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return self._shown(text[:safe])

    def end(self, piece: str) -> str:
        """As `add`, for the last piece."""
        shown = self.add(piece)
        return shown if self.found else shown + self.flush()

    def flush(self) -> str:
        """What it holds: the start of a possible stop, or all from a found one on."""
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._stand_ins else text
