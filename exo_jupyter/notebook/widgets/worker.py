"""Does a widget's work off the kernel's main thread, so that it goes on while a cell runs."""

import threading
import time
from collections import deque
from collections.abc import Callable

from exo_jupyter.client.rpc.connection import WARNS_OF_RESTARTS

_SHORTEST_PAUSE = 0.1  # seconds
_LONGEST_PAUSE = 5.0
_RESTS_PER_REFRESH = 4  # the ranks have other work, such as the generation that is being followed


class Worker:
    """Runs jobs and refreshes in turn, on a thread that exists only while there is something to do.

    `refresh` may return the seconds until the next one. By default they grow with the time that it took.
    """

    def __init__(self, refresh: Callable[[], float | None], name: str = "exo-inspector") -> None:
        self._name = name
        self._refresh = refresh
        self._jobs: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._is_stale = self._is_running = self._is_hurried = False
        self._due = 0.0

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job, which a refresh follows at once."""
        with self._changed:
            self._jobs.append(job)
            self.hurry()

    def hurry(self) -> None:
        """Ask for a refresh that someone waits for. It starts at once, and earns the ranks no rest."""
        with self._changed:
            self._is_hurried = True
            self.outdate()

    def outdate(self) -> None:
        """Ask for a refresh. However often this is called, refreshes take a bounded share of the time."""
        with self._changed:
            self._is_stale = True
            self._changed.notify()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        WARNS_OF_RESTARTS.set(False)
        try:
            while job := self._next():
                job()
        except BaseException:
            self._is_running = False
            raise

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            if not self._is_stale:
                self._is_running = False
                return None
            self._changed.wait_for(lambda: self._is_hurried, self._due - time.monotonic())
            if self._jobs:
                return self._jobs.popleft()
            was_hurried, self._is_stale, self._is_hurried = self._is_hurried, False, False
            return lambda: self._timed_refresh(was_hurried)

    def _timed_refresh(self, was_hurried: bool) -> None:
        began = time.monotonic()
        pause = self._refresh()
        ended = time.monotonic()
        rest = 0.0 if was_hurried else min(_LONGEST_PAUSE, (ended - began) * _RESTS_PER_REFRESH)
        self._due = ended + (pause or max(_SHORTEST_PAUSE, rest))
