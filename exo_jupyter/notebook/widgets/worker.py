"""Does a widget's work off the kernel's main thread, so that it goes on while a cell runs."""

import threading
import time
from collections import deque
from collections.abc import Callable

_SHORTEST_PAUSE = 0.1  # seconds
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
        self._is_stale = self._is_running = False
        self._due = 0.0

    def submit(self, job: Callable[[], None]) -> None:
        """Queue a job, which a refresh follows at once."""
        with self._changed:
            self._jobs.append(job)
            self._due = 0.0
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
            if self._changed.wait_for(lambda: self._jobs, self._due - time.monotonic()):
                self._due = 0.0
                return self._jobs.popleft()
            self._is_stale = False
            return self._timed_refresh

    def _timed_refresh(self) -> None:
        began = time.monotonic()
        pause = self._refresh()
        ended = time.monotonic()
        self._due = ended + (pause or max(_SHORTEST_PAUSE, (ended - began) * _RESTS_PER_REFRESH))
