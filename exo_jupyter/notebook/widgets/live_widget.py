"""The kernel's end of widgets/shared/link.ts: tells views if they are current, and does their actions."""

import contextlib
import threading
import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

import traitlets

from exo_jupyter.client.rpc.connection import Call
from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.notebook.widgets.saved_widget import SavedWidget
from exo_jupyter.protocol.errors import ExoError, RequestError
from exo_jupyter.protocol.messages.client import Availability, Logs, ModelRef, ReadLogs

Json = dict[str, Any]
# Does an action's work on the calling thread, and gives the page its value or its error. Call it once.
Perform = Callable[[Callable[[], Any]], None]

_MOST_FAILURES = 20
_MOST_ANSWERS = 64  # for views that ask again after a dropped connection
_LOG_LINES = 40
_FIRST_REPEAT = 0.5  # seconds
_PATIENCE = 600.0  # seconds for a view to speak, since its message may wait behind a cell
_MOST_AWAITED = 8
_CURRENT = {"state": "current", "note": ""}
_AVAILABLE: Json = {**_CURRENT, "offers": []}
_UNCHANGING = ("_esm", "_css")

_awaited: deque["LiveWidget"] = deque(maxlen=_MOST_AWAITED)  # the last that were shown


class LiveWidget(SavedWidget):
    """The base of the widgets that show something in a kernel.

    Views only send messages, and only the kernel writes traits. So a view can draw while a cell runs.
    """

    _id = traitlets.Unicode().tag(sync=True)
    _availability = traitlets.Dict(_AVAILABLE).tag(sync=True)  # of the model
    _subject = traitlets.Dict(_CURRENT).tag(sync=True)
    _failures = traitlets.List[Json]().tag(sync=True)
    _working = traitlets.List[str]().tag(sync=True)  # the titles of the actions that are under way

    def __init__(self, **traits: object) -> None:
        self._link_lock = threading.RLock()
        self._answers: dict[str, Json] = {}  # by the call's id, the oldest first; empty while it runs
        self._followed: ModelProxy | None = None
        self._watch: Call | None = None
        self._timer: threading.Timer | None = None  # runs only while no view has spoken
        model_id = uuid.uuid4().hex
        super().__init__(model_id=model_id, _id=model_id, **traits)
        self.on_msg(self._receive)

    def follow(self, model: ModelProxy) -> None:
        """Have the views say how `model` stands, from now on."""
        with self._link_lock:
            if self.comm and (model is not self._followed or not self._watch):
                self._unfollow()
                self._followed = model
                self._watch = model.watch(lambda now: self._hear(model, now))

    def set_subject(self, state: Literal["current", "updating", "gone"], note: str = "") -> None:
        """Say how the widget's own subject stands. While it is updating, `note` is like "Measuring"."""
        self._subject = {"state": state, "note": note}

    def tell(self, body: object) -> None:
        """Send news to each view."""
        self.send({"link": "news", "body": body})

    def report_failure(self, title: str, error: Exception) -> str:
        """Show `error` in every view until it is dismissed, and return its message."""
        message = _message_of(error)
        log = (
            self._model_log(error)
            if isinstance(error, ExoError)
            else "".join(traceback.format_exception(error))
        )
        failure = {"id": uuid.uuid4().hex, "title": title, "message": message, "log": log}
        with self._link_lock:
            others = [each for each in self._failures if (each["title"], each["message"]) != (title, message)]
            self._failures = [*others, failure][-_MOST_FAILURES:]
        return message

    def show(self, holder_id: str | None = None) -> None:
        super().show(holder_id)
        self.expect_view()

    def expect_view(self) -> None:
        """A view is on its way. It may start late, and a kernel that runs a cell would not hear it ask.

        So until one has spoken, everything is sent again at doubling intervals.
        """
        if self not in _awaited:
            _awaited.append(self)
        self._repeat(_FIRST_REPEAT)
        if self._followed:
            self.follow(self._followed)

    def close(self) -> None:
        if self.comm:
            self._stop_timer()
            self._unfollow()
            with contextlib.suppress(ValueError):
                _awaited.remove(self)
        super().close()

    def _on_action(self, action: Json, perform: Perform) -> None:
        """Hand `perform` the work, on any thread. This runs on the main one, and must not wait or raise."""
        raise NotImplementedError

    def _before_answer(self) -> None:
        """Send what an action has changed, so that a view has that when it hears that the action is done."""

    def _on_view(self, is_behind: bool) -> None:
        """A view is there. If it `is_behind`, it may lack any news, and the traits are about to be sent."""

    def _on_leave(self) -> None:
        """A view has gone. Any other then says hello again: counting them would count closed pages too."""

    def _on_repeat(self) -> None:
        """Send again the news that a view may lack, though none has spoken yet."""

    def _on_availability(self, now: Availability) -> None:
        """The model stands otherwise. This runs on the connection's thread, so it must not wait or ask."""

    def _receive(self, _: object, message: Json, buffers: object) -> None:
        match message["link"]:
            case "hello" | "catch up" as kind:
                self._stop_timer()
                if self._followed:
                    self.follow(self._followed)
                self._on_view(kind == "catch up")
                if kind == "catch up":
                    self._send_again()
            case "bye":
                if not self._timer:
                    self._later(_PATIENCE, self._unfollow)
                self._on_leave()
                self.send({"link": "anyone?"})
            case "dismiss":
                with self._link_lock:
                    self._failures = [each for each in self._failures if each["id"] != message["id"]]
            case "call":
                self._take(message["id"], message["title"], message["action"])

    def _take(self, call: str, title: str, action: Json) -> None:
        def perform(work: Callable[[], Any]) -> None:
            answer: Json = {"error": "The kernel was interrupted."}
            try:
                answer = {"value": work()}
            except Exception as error:
                answer = {"error": self.report_failure(title, error) if title else _message_of(error)}
            finally:
                try:
                    self._before_answer()
                finally:
                    self._conclude(call, title, answer)

        with self._link_lock:
            if call in self._answers:
                self.send(self._answers[call] or {"link": "heard", "id": call})
                return
            self._answers[call] = {}
            if title:
                self._working = [*self._working, title]
        self.send({"link": "heard", "id": call})
        self._on_action(action, perform)

    def _conclude(self, call: str, title: str, answer: Json) -> None:
        with self._link_lock:
            self._answers[call] = done = {"link": "done", "id": call, **answer}
            for old in [each for each, known in self._answers.items() if known][:-_MOST_ANSWERS]:
                del self._answers[old]
            if title:
                working = list(self._working)
                working.remove(title)
                self._working = working
            self.send(done)

    def _hear(self, model: ModelProxy, now: Availability) -> None:
        if model is self._followed:
            offers = [{"name": each.name, "id": each.id} for each in now.offers]
            try:
                self._on_availability(now)
            except Exception as error:  # it would end the connection, and with it the kernel's caches
                self.report_failure("Following the model", error)
            self._availability = {"state": now.state, "note": now.note, "offers": offers}

    def _unfollow(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.cancel()

    def _model_log(self, error: ExoError) -> str:
        """The end of the model's log, unless the error is a refusal, which tells all that there is."""
        if isinstance(error, RequestError) or not (model := self._followed):
            return ""
        with contextlib.suppress(ExoError):
            target = ModelRef(model.known.name, model.info().id)
            lines = model.connection.ask(ReadLogs(target), Logs).lines[-_LOG_LINES:]
            return "\n".join(
                f"{time.strftime('%X', time.localtime(line.time))} "
                f"{'' if line.rank is None else f'[{line.rank}] '}{line.text}"
                for line in lines
            )
        return ""

    def _send_again(self) -> None:
        self.send_state([key for key in self.keys if key not in _UNCHANGING])
        self.send({"link": "caught up"})

    def _repeat(self, pause: float) -> None:
        def repeat() -> None:
            if self in _awaited and self.comm:
                self._on_repeat()
                self._send_again()
            with self._link_lock:
                if self._timer is threading.current_thread() and self in _awaited and pause < _PATIENCE:
                    self._repeat(2 * pause)

        self._later(pause, repeat)

    def _later(self, seconds: float, work: Callable[[], None]) -> None:
        with self._link_lock:
            self._stop_timer()
            self._timer = threading.Timer(seconds, work)
            self._timer.daemon = True
            self._timer.start()

    def _stop_timer(self) -> None:
        with self._link_lock:
            if self._timer:
                self._timer.cancel()
            self._timer = None


def _message_of(error: Exception) -> str:
    return str(error) if isinstance(error, ExoError) else f"{type(error).__name__}: {error}"
