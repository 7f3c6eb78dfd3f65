"""Keeps the pages of a Chat current, from a thread that lives only while the chat changes."""

import json
import math
import threading
import time
from collections.abc import Callable
from typing import Protocol

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.display.markup.elements import View
from exo_jupyter.display.presenter import view_of
from exo_jupyter.notebook.widgets.chat.page_state import ChatStateReader, Json, PageState, delta
from exo_jupyter.notebook.widgets.worker import Worker

_PAUSE = 0.05  # seconds; the server drops messages above 1,000 a second
_PAUSE_UNREAD = 0.25  # while a turn waits for someone to read its stream
_COPY_PAUSE = 2.0
_RESTS_PER_COPY = 20  # rendering a long transcript must not slow the ranks
_FIRST_REPEAT = 0.25


class Page(Protocol):
    def send_whole(self, state: str) -> None: ...

    def send_delta(self, delta: str) -> None: ...

    def keep(self, view: View) -> None: ...


class ChatFeed:
    """Sends a chat's states to its page, whole or as deltas.

    Each state has a number. A page that lacks a delta's predecessor asks for the whole state.

    While a cell runs, the kernel hears no such request. So until one comes, the whole state is repeated
    at doubling intervals; and every turn ends with it.
    """

    def __init__(self, chat: Chat, page: Page, on_change: Callable[[], None]) -> None:
        self._chat = chat
        self._page = page
        self._on_change = on_change
        self._reader = ChatStateReader(chat)
        self._lock = threading.Lock()  # one writer at a time
        self._sent: PageState | None = None
        self._number = 0
        self._copy_due = 0.0
        self._repeat_due, self._repeat_pause = math.inf, _FIRST_REPEAT
        self.wake = Worker(self._refresh, "exo-chat").outdate

    def expect_page(self) -> None:
        self._repeat_due, self._repeat_pause = time.monotonic() + _FIRST_REPEAT, _FIRST_REPEAT
        self.publish(whole=True)
        self.wake()

    def greet_page(self) -> None:
        self._repeat_due = math.inf
        self.publish(whole=True)

    def publish(self, whole: bool = False) -> str:
        """Send the page what has changed, and return what the chat is doing."""
        with self._lock:
            old, new = self._sent, self._reader.read()
            activity: str = new.status["activity"]
            has_settled = activity == "idle" and new != old
            if whole or old is None or has_settled or self._repeats():
                self._page.send_whole(self._numbered({"entries": new.entries, "status": new.status}))
            elif new != old:
                self._page.send_delta(self._numbered(delta(old, new)))
            self._sent = new
            if has_settled or (new != old and time.monotonic() >= self._copy_due):
                self._copy()
        if new != old:
            self._on_change()
        return activity

    def _refresh(self) -> float:
        if (activity := self.publish()) != "idle":
            self.wake()
        return _PAUSE_UNREAD if activity == "paused" else _PAUSE

    def _repeats(self) -> bool:
        if is_due := (now := time.monotonic()) >= self._repeat_due:
            self._repeat_pause *= 2
            self._repeat_due = now + self._repeat_pause
        return is_due

    def _numbered(self, content: Json) -> str:
        self._number += 1
        return json.dumps({"number": self._number, **content}, separators=(",", ":"))

    def _copy(self) -> None:
        began = time.monotonic()
        self._page.keep(view_of(self._chat))
        now = time.monotonic()
        self._copy_due = now + max(_COPY_PAUSE, (now - began) * _RESTS_PER_COPY)
