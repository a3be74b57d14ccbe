"""Cuts a text that arrives in pieces at its first stop string."""

from collections.abc import Sequence


class StopCutter:
    """What it has handed out is final, so it holds back an ending that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self._held = ""

    def add(self, text: str) -> str:
        if not self.stops:
            return text
        held = self._held + text
        end = min(_earliest_start(held, stop) for stop in self.stops)
        self._held = held[end:]
        return held[:end]

    def finish(self) -> str:
        """What was held back, up to the first stop string."""
        held, self._held = self._held, ""
        starts = [held.index(stop) for stop in self.stops if stop in held]
        return held[: min(starts, default=len(held))]


def _earliest_start(text: str, stop: str) -> int:
    """Where `stop` begins, or else the longest ending of `text` that could still become it."""
    if stop in text:
        return text.index(stop)
    return next(at for at in range(max(0, len(text) - len(stop)), len(text) + 1) if stop.startswith(text[at:]))
