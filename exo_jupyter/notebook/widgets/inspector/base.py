"""What the inspectors of caches and traces share: saying how their subject stands, and letting go of it."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import traitlets

from exo_jupyter.notebook.widgets.live_widget import LiveWidget
from exo_jupyter.notebook.widgets.saved_widget import bundle
from exo_jupyter.notebook.widgets.worker import Worker
from exo_jupyter.protocol.errors import ExoError

GRACE_SECONDS = 30.0  # a view that is moved, or whose page is reloaded, comes back
_UNSEEN_SECONDS = 600.0  # a busy kernel hears of no view, and there may be no browser at all
_MAX_UNSEEN = 8

Subject = TypeVar("Subject")
Standing = tuple[Literal["current", "updating", "gone"], str]  # with a note

_lock = threading.RLock()
_unseen: list["Hold[Any]"] = []  # the oldest first


class Hold(Generic[Subject]):
    """Keeps a widget's subject alive for as long as an output may be showing it, and no longer."""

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


class Inspector(LiveWidget, Generic[Subject]):
    """The base of the widgets that show a cache or a trace. One worker does their actions and refreshes."""

    kind = traitlets.Unicode().tag(sync=True)

    def __init__(self, subject: Subject, **traits: object) -> None:
        self._esm, self._css = bundle("inspector")
        self._lock = threading.RLock()  # for what `_report` reads; never held while the ranks are asked
        self._worker = Worker(self._guarded_refresh)
        self._hold = Hold(subject, lambda: self._worker.submit(self._released))
        self._was_seen = False
        self._ended = ""  # why the subject is gone for good
        self._lost = ""  # why the last refresh failed
        self._notice_collection(subject)
        super().__init__(**traits)
        self._hold.displayed()

    def close(self) -> None:
        if self.comm:
            self._collected.detach()
            self._hold.end()
            super().close()

    def _replace(self, subject: Subject) -> None:
        self._collected.detach()
        self._notice_collection(subject)
        self._hold.replace(subject)

    def _notice_collection(self, subject: Subject) -> None:
        self._collected = weakref.finalize(subject, self._worker.outdate)
        self._collected.atexit = False

    def _refresh(self, subject: Subject) -> None:
        """Bring the traits up to date."""

    def _released(self) -> None:
        """Drop whatever only a view could use."""

    def _on_loss(self) -> None:
        """The subject cannot be read."""

    def _standing(self) -> Standing:
        return ("gone", why) if (why := self._ended or self._lost) else ("current", "")

    def _report(self) -> None:
        with self._lock:
            self.set_subject(*self._standing())

    def _on_view(self, is_behind: bool) -> None:
        self._hold.seen()
        self._was_seen = True
        self._worker.hurry()

    def _on_leave(self) -> None:
        self._hold.unseen()

    def _guarded_refresh(self) -> None:
        subject = self._hold.get()
        if not self._hold.is_watched:
            if subject is None:
                self.close()
            return None
        why = f"No variable holds this {self.kind} any longer, so it was dropped. Run its cell again."
        if subject is not None and not self._ended:
            try:
                return self._refresh(subject)
            except ExoError as error:
                why = str(error)
            except Exception as error:  # on this thread nobody would hear of it
                why = self.report_failure(f"Reading the {self.kind}", error)
        with self._lock:
            if subject is not self._hold.get():
                return None
            self._lost = why
            self._report()
        return self._on_loss()
