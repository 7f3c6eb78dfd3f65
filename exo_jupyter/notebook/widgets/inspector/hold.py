"""Keeps an object alive for as long as an output may be showing it, and no longer."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

GRACE_SECONDS = 30.0  # a view that is moved, or whose page is reloaded, comes back
_UNSEEN_SECONDS = 600.0  # a busy kernel hears of no view, and there may be no browser at all
_MAX_UNSEEN = 8

Subject = TypeVar("Subject")

_lock = threading.RLock()
_unseen: list["Hold[Any]"] = []  # the oldest first


class Hold(Generic[Subject]):
    """A weak reference to a widget's subject, which is strong while a view is open or may soon be."""

    def __init__(self, subject: Subject, on_release: Callable[[], None]) -> None:
        self.get = weakref.ref(subject)
        self.is_watched = False
        self._on_release = on_release
        self._kept: Subject | None = None
        self._timer: threading.Timer | None = None

    def displayed(self) -> None:
        """An output has been sent, and a view of it may follow."""
        with _lock:
            self._keep(_UNSEEN_SECONDS)
            _unseen.append(self)
            if len(_unseen) > _MAX_UNSEEN:
                _unseen[0].release()

    def seen(self) -> None:
        self._keep(None)

    def unseen(self) -> None:
        self._keep(GRACE_SECONDS)
        self.is_watched = False

    def replace(self, subject: Subject) -> None:
        with _lock:
            self.get = weakref.ref(subject)
            if self._kept is not None:
                self._kept = subject

    def end(self) -> None:
        self.is_watched = False
        self.release()

    def _keep(self, seconds: float | None) -> None:
        with _lock:
            self._settle()
            self._kept, self.is_watched = self.get(), True
            if seconds is not None:
                self._timer = threading.Timer(seconds, self.release)
                self._timer.daemon = True
                self._timer.start()

    def release(self) -> None:
        with _lock:
            self._settle()
            self._kept = None
        self._on_release()

    def _settle(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self in _unseen:
            _unseen.remove(self)
