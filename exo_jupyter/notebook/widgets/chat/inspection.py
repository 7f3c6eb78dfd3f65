"""The inspector under a chat."""

import contextlib
import threading
from collections.abc import Callable

from exo_jupyter.client.chat import kv_cache
from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.edits import packed
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.notebook.widgets.inspector import inspector_of
from exo_jupyter.notebook.widgets.inspector.cache import CacheInspector
from exo_jupyter.notebook.widgets.worker import Worker
from exo_jupyter.protocol.errors import ExoError


class ChatInspector:
    """Keeps a cache's inspector in step with a chat. Between turns it shows `chat.cache`.

    A request's own cache has no handle, so during a turn it shows another, which reads the new tokens in
    batches. That costs one pass for each refresh.
    """

    def __init__(self, chat: Chat, place: Callable[[CacheInspector | None], None]) -> None:
        self._chat = chat
        self._place = place
        self._lock = threading.Lock()
        self._worker = Worker(self._refresh)
        self._inspector: CacheInspector | None = None
        self._follower: tuple[Turn, KVCache] | None = None

    def open(self) -> None:
        with self._lock:
            if not self._inspector:
                self._inspector = inspector_of(self._chat.cache)
                self._place(self._inspector)
        self.outdate()

    def close(self) -> None:
        with self._lock:
            self._close()

    def outdate(self) -> None:
        if self._inspector:
            self._worker.outdate()

    def _close(self) -> None:
        self._place(None)
        if self._inspector:
            self._inspector.close()
        self._inspector = self._follower = None

    def _refresh(self) -> None:
        with self._lock:
            if not self._inspector:
                return
            if (turn := inner(self._chat).turn) and not turn.is_over:
                with contextlib.suppress(ExoError):  # it catches up when the turn ends
                    self._follow(self._inspector, turn)
                return
            self._follower = None
            try:
                self._inspector.turn_to(self._chat.cache)
            except ExoError:  # the chat is empty or its model is gone, which the page shows
                self._close()

    def _follow(self, inspector: CacheInspector, turn: Turn) -> None:
        if not turn.rounds[-1].reply.tokens:  # a second reader of the prompt would delay the first token
            return
        passage = kv_cache.as_run(turn)
        if self._follower and self._follower[0] is turn:
            cache = self._follower[1]
            if passage.tokens[: len(held := cache.tokens)] == held and len(held) >= (passage.reply_from or 0):
                if new := passage.tokens[len(held) :]:
                    edits = packed(turn.settings.generation.get("edits"), passage.seed)
                    inner(cache).append(new, "last", edits, passage.reply_from)
                return
        self._follower = turn, kv_cache.snapshot(turn.model, passage, turn.settings, None).cache
        inspector.turn_to(self._follower[1], is_growing=True)
