"""Keeps the pages of a Chat current, from a thread that lives only while the chat changes."""

import json
import threading
import time
import weakref
from typing import Protocol

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.chat.history import Entry
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.client.facade import inner
from exo_jupyter.display.markup.elements import View
from exo_jupyter.notebook.widgets.chat.changes import changed, patch, shared_start
from exo_jupyter.notebook.widgets.chat.page_state import ChatStateReader, PageState, entry_json
from exo_jupyter.notebook.widgets.chat.saved_copy import SavedTranscript
from exo_jupyter.notebook.widgets.live_widget import Json
from exo_jupyter.notebook.widgets.worker import Worker
from exo_jupyter.protocol.errors import ExoError

_PAUSE = 0.05  # seconds; the server drops messages above 1,000 a second
_PAUSE_UNREAD = 0.25  # while a turn waits for someone to read its stream
_COPY_PAUSE = 2.0
_RESTS_PER_COPY = 20  # rendering a long answer must not slow the ranks
_WINDOW = 40  # the last entries, with which a page begins


class Page(Protocol):
    def send_whole(self, state: str) -> None: ...

    def send_delta(self, delta: str) -> None: ...

    def after_change(self, number: int, is_milestone: bool) -> None:
        """State `number` has been sent. A milestone is more than the growth of an answer."""

    def keep(self, *views: View) -> None: ...

    def report_failure(self, title: str, error: Exception) -> str: ...


class ChatFeed:
    """Sends a chat's states to its pages: at first a whole one, with the last entries, and then deltas.

    Each state has a number. A page that lacks a delta's predecessor asks for a whole state.
    """

    def __init__(self, chat: Chat, page: Page) -> None:
        self._chat = chat
        self._page = page
        self._reader = ChatStateReader(chat)
        self._transcript = SavedTranscript()
        self._lock = threading.Lock()  # one writer at a time
        self._sent = self._reader.read()
        self._number = 0
        self._first = 0  # every page has the entries from here on
        self._copy_due = 0.0
        self._copied = 0  # the number of the state that the notebook saves
        self._running: dict[Turn, None] = {}  # whose failures are yet to be told
        self._known = weakref.WeakSet[Turn]()
        self._worker = Worker(self._refresh, "exo-chat")

    def start(self) -> None:
        """Follow the chat from now on."""
        inner(self._chat).watchers.append(self.wake)
        self.wake()

    def save_copy(self) -> None:
        with self._lock:
            self._copy()

    def wake(self) -> None:
        if (turn := inner(self._chat).turn) and turn not in self._known:  # Undo brings known ones back
            self._known.add(turn)
            self._running[turn] = None
        self._worker.outdate()

    def whole(self) -> str:
        """The last state that was sent, with its last entries."""
        part = self._part(len(self._sent.entries), _WINDOW)
        self._first = part["first"]
        return _encoded(part | {"status": self._sent.status})

    def greet_page(self) -> None:
        self.publish()
        with self._lock:
            self._page.send_whole(self.whole())

    def earlier(self, before: int, count: int) -> Json:
        with self._lock:
            return self._part(min(before, len(self._sent.entries)), count)

    def publish(self) -> str:
        """Send the page what has changed, and return what the chat is doing."""
        with self._lock:
            old, new = self._sent, self._reader.read()
            self._report_failures()
            activity: str = new.status["activity"]
            delta = self._delta(old, new)
            self._sent = new
            if delta == {}:
                self._copy_if_due(activity)  # a paused turn may bring no further change
                return activity
            self._number += 1
            if delta:
                self._page.send_delta(_encoded({"number": self._number, **delta}))
            else:
                self._page.send_whole(self.whole())
            is_milestone = activity == "idle" or old.status["revision"] != new.status["revision"]
            self._page.after_change(self._number, is_milestone)
            if old.status["turn"] != new.status["turn"]:  # most turns end before it is due
                self._copy_due = time.monotonic() + _COPY_PAUSE
            self._copy_if_due(activity)
        return activity

    def _refresh(self) -> float:
        if (activity := self.publish()) != "idle":
            self.wake()
        return _PAUSE_UNREAD if activity == "paused" else _PAUSE

    def _delta(self, old: PageState, new: PageState) -> Json | None:
        """The first `keep` entries stay, the last of them gets `patch`, and `add` follows.

        It is empty if nothing has changed, and None if a whole state serves better.
        """
        same, both = shared_start(old.entries, new.entries), min(len(old.entries), len(new.entries))
        if len(new.entries) - same > _WINDOW:
            return None
        was = list(map(entry_json, old.entries[same:both]))
        now = list(map(entry_json, new.entries[same:]))
        alike = shared_start(was, now, by_value=True)
        keep, status = same + alike, changed(old.status, new.status)
        if keep == len(old.entries) == len(new.entries) and not status:
            return {}
        if self._first and keep <= self._first:
            return None
        if keep < both:
            last = patch(was[alike], now[alike])
            return {"keep": keep + 1, "patch": last, "add": now[alike + 1 :], "status": status}
        return {"keep": keep, "add": now[alike:], "status": status}

    def _part(self, stop: int, count: int) -> Json:
        """At least `count` entries before `stop`, from the start of a turn."""
        entries, first = self._sent.entries, max(0, stop - count)
        while first and not _is_question(entries[first]):
            first -= 1
        return {
            "number": self._number,
            "first": first,
            "earlierTurns": sum(map(_is_question, entries[:first])),
            "entries": list(map(entry_json, entries[first:stop])),
        }

    def _report_failures(self) -> None:
        for turn in [each for each in list(self._running) if each.is_over]:
            del self._running[turn]
            try:
                if (pending := turn.rounds[-1].pending).has_ended:
                    pending.raise_failure()
                turn.raise_failure()
            except ExoError as error:
                self._page.report_failure("Answering", error)

    def _copy_if_due(self, activity: str) -> None:
        if self._copied != self._number and (activity == "idle" or time.monotonic() >= self._copy_due):
            self._copy()

    def _copy(self) -> None:
        began, self._copied = time.monotonic(), self._number
        self._page.keep(*self._transcript.outputs(inner(self._chat).history(), self._chat.model.name))
        now = time.monotonic()
        self._copy_due = now + max(_COPY_PAUSE, (now - began) * _RESTS_PER_COPY)


def _is_question(entry: Entry | Json) -> bool:
    return isinstance(entry, Entry) and entry.role == "user"


def _encoded(content: Json) -> str:
    return json.dumps(content, separators=(",", ":"), ensure_ascii=False)
