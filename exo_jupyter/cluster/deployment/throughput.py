"""Measures how fast a model generates."""

import time
from collections import deque

_WINDOW_SECONDS = 3.0


class Throughput:
    """Measures a model's tokens a second over the last few seconds."""

    def __init__(self) -> None:
        self.total = 0  # tokens
        self._times: deque[float] = deque()  # of those in the window, and of the last one before it

    def count(self) -> None:
        self.total += 1
        self._times.append(time.monotonic())
        self._trim(self._times[-1])

    def rest(self) -> None:
        """Forgets the window when nothing runs, so that the pause does not count against the next request."""
        self._times.clear()

    def rate(self) -> float:
        """Tokens a second. It falls while none come."""
        now = time.monotonic()
        self._trim(now)
        if len(self._times) < 2 or now == self._times[0]:
            return 0.0
        return round((len(self._times) - 1) / (now - self._times[0]), 1)

    def _trim(self, now: float) -> None:
        while len(self._times) > 2 and self._times[1] < now - _WINDOW_SECONDS:
            self._times.popleft()
