"""Ends a text at a stop string, without ever showing a part of one."""

from collections.abc import Sequence


class StopStrings:
    """Ends a text before the stop string that is completed first, however the text is cut into pieces.

    Attributes:
        held: The end of the text so far, which may turn out to begin a stop string.
        stopped: Whether one has been found.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def add(self, piece: str) -> str:
        """Return the text that is now safe to show."""
        if self.stopped:
            return ""
        text = self.held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)[1]]
        safe = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


def partial_match(text: str, stop: str, start: int = 0) -> int:
    """Where the longest end of `text[start:]` that begins `stop` starts; len(text) if there is none."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
