"""The inspector under a chat."""

import threading
from collections.abc import Callable

from exo_jupyter.client.chat import kv_cache
from exo_jupyter.client.chat.chat import Chat, read_conversation, turn_options
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.edit_specs import packed
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.notebook.widgets.inspector import user_namespace
from exo_jupyter.notebook.widgets.inspector.base import Standing
from exo_jupyter.notebook.widgets.inspector.cache import CacheInspector
from exo_jupyter.notebook.widgets.worker import Worker
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.messages.client import Availability
from exo_jupyter.protocol.units import counted

_AWAITS_MODEL = "This cache went with the chat's model. It is made again when the chat has a model."
_READING: Standing = "updating", "Reading the conversation"


class ConversationInspector(CacheInspector):
    """Shows the copies of a conversation's cache that a `ChatInspector` makes, and says when they lag."""

    def __init__(self, cache: KVCache, ask_for_copy: Callable[[], None]) -> None:
        self._ask_for_copy = ask_for_copy
        self._lag: Standing | None = None
        self._answered: int | None = None  # the tokens of the prompt and of an answer that is under way
        super().__init__(cache, user_namespace())

    def set_lag(self, lag: Standing | None, answered: int | None = None) -> None:
        """Say why the cache is not that of the conversation as it is now, if it is not."""
        with self._lock:
            if (answered is None) != (self._answered is None):
                self._worker.hurry()  # attention is measured only between answers
                self._changes += 1
            self._lag, self._answered = lag, answered
            self._report()

    def _on_availability(self, now: Availability) -> None:
        if now.state == "current" and self._lag and self._lag[0] == "gone":
            self.set_lag(_READING)
        super()._on_availability(now)
        if now.state == "current" and (self._ended or self._lost or self._lag):
            self._ask_for_copy()

    def _on_loss(self) -> None:
        super()._on_loss()
        if not self._is_away and not self._lag:  # it was freed, or could not be rebuilt
            self._ask_for_copy()

    def _growth(self) -> str:
        return super()._growth() if self._answered is None else "generating"

    def _is_outdated(self) -> bool:
        return super()._is_outdated() or self._lag is not None

    def _standing(self) -> Standing:
        if self._ended and self._is_away:
            return "gone", _AWAITS_MODEL
        if self._lag:
            return self._lag
        if self._ended:
            return _READING
        if self._answered is not None and (behind := self._answered - self.frame.get("length", 0)) > 0:
            return "updating", f"{counted(behind, 'token')} behind the answer"
        return super()._standing()


class ChatInspector:
    """Keeps an inspector in step with a chat, on a copy of the conversation's cache that is its own.

    A request's own cache has no handle, so during a turn it shows another, which reads the new tokens in
    batches. That costs one pass for each refresh.
    """

    def __init__(self, chat: Chat, place: Callable[[CacheInspector | None], None]) -> None:
        self._chat = chat
        self._place = place
        self._lock = threading.RLock()  # never held while the ranks are asked
        self._worker = Worker(self._refresh)
        self._inspector: ConversationInspector | None = None
        self._is_wanted = False
        self._changes = 0
        self._copy: kv_cache.ChatCache | None = None  # between turns
        self._follower: _Follower | None = None
        self._options: object = None  # that decide the cache, when it was last read

    def open(self) -> None:
        with self._lock:
            self._is_wanted = True
            if self._inspector:
                return None
        copy = read_conversation(self._chat)
        inspector = ConversationInspector(copy.cache, self._worker.hurry)
        with self._lock:
            if self._inspector or not self._is_wanted:
                return inspector.close()
            self._inspector, self._copy = inspector, copy
            self.outdate()
            self._place(inspector)
        return inspector.expect_view()

    def close(self) -> None:
        with self._lock:
            self._place(None)
            if self._inspector:
                self._inspector.close()
            self._inspector = self._copy = self._follower = None
            self._is_wanted = False

    def outdate(self) -> None:
        """The chat may have changed. The inspector says so before this returns."""
        if not self._inspector:
            return
        with self._lock:
            self._changes += 1
            is_following = self._say_lag()
        if is_following:
            self._worker.outdate()
        else:
            self._worker.hurry()

    def notice_options(self) -> None:
        """A cell may have changed `chat.options` or `chat.tools`, which tell nobody."""
        if self._inspector and self._options != _deciding_options(self._chat):
            self.outdate()

    def _say_lag(self) -> bool:
        """Returns whether an answer is under way."""
        inspector, follower, turn = self._inspector, self._follower, self._turn_under_way()
        if inspector and follower and follower.turn is turn:
            inspector.set_lag(None, follower.answered)
        elif inspector and turn:
            inspector.set_lag(("updating", "Waiting for the answer to begin"), 0)
        elif inspector:
            inspector.set_lag(_READING)
        return turn is not None

    def _turn_under_way(self) -> Turn | None:
        return turn if (turn := inner(self._chat).turn) and not turn.is_over else None

    def _refresh(self) -> None:
        with self._lock:
            inspector, changes, copy, follower = self._inspector, self._changes, self._copy, self._follower
        if not inspector:
            return
        turn, self._options = self._turn_under_way(), _deciding_options(self._chat)
        lag: Standing | None = None
        if not turn and not inner(self._chat).history().entries:
            self.close()
            return
        try:
            if not turn:
                copy, follower = read_conversation(self._chat, copy), None
                inspector.turn_to(copy.cache)
            elif turn.rounds[-1].reply.tokens:  # a second reader of the prompt would delay the first token
                if not (follower and follower.turn is turn and follower.catch_up()):
                    copy, follower = None, _Follower(turn)
                inspector.turn_to(follower.cache)
        except ExoError as error:
            follower, lag = None, ("gone", f"The conversation's cache could not be made. {error}")
        with self._lock:
            if inspector is not self._inspector:
                return
            self._copy, self._follower = copy, follower
            if turn or changes != self._changes:
                self._say_lag()
            else:
                inspector.set_lag(lag)


def _deciding_options(chat: Chat) -> object:
    try:
        settings = turn_options(chat, {})
    except ExoError as error:
        return str(error)
    return settings.template, settings.edits, settings.budget


class _Follower:
    """A cache that reads an answer's tokens after the model has written them."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self._passage = kv_cache.as_run(turn)
        self.cache = kv_cache.snapshot(turn.model, self._passage, turn.settings, None).cache
        inner(self.cache).copied_at = None  # or its growth would count as the user's change

    @property
    def answered(self) -> int:
        """The length that it would have if it had caught up."""
        return (self._passage.reply_from or 0) + len(self.turn.rounds[-1].reply.tokens)

    def catch_up(self) -> bool:
        """Returns False if the turn has gone on to another prompt, which takes another cache."""
        if self.turn.rounds[-1].origin.budget:  # which only a new copy applies
            return False
        passage, held = kv_cache.as_run(self.turn), self.cache.tokens
        if passage.reply_from != self._passage.reply_from or passage.tokens[: len(held)] != held:
            return False
        if new := passage.tokens[len(held) :]:
            edits = packed(self.turn.settings.generation.get("edits"), passage.seed)
            inner(self.cache).append(new, "last", edits, passage.reply_from)
        return True
