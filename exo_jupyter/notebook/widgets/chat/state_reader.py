"""Reads a Chat as the state of its page. It takes no lock, and asks the ranks nothing."""

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.chat.history import Entry, History
from exo_jupyter.client.chat.round import Round
from exo_jupyter.client.chat.truncation import left_out_note
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.notebook.widgets.chat.deltas import PageState
from exo_jupyter.notebook.widgets.chat.entries import Growing, Json, entry_json
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.llm.requests import Notice
from exo_jupyter.protocol.units import counted

NUMBERS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed")


class ChatStateReader:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._known: dict[int, tuple[Entry, Json]] = {}  # by id, which holding the entry keeps unique
        self._growing: Growing | None = None

    def read(self) -> PageState:
        revision = self._chat._revision  # first: an action on an older one is refused, which is safe
        turn = last if isinstance(last := self._chat._states[-1], Turn) else None
        status: Json = self._constants() | {"revision": revision, "notices": _notices(turn) if turn else []}
        # After a cancel the ranks may still add a token, which the history will hold.
        if turn and not (current := turn.rounds[-1]).stream._has_ended and not current.interrupted:
            return self._while_writing(current, status)
        is_busy = bool(turn and not turn.is_over)  # before the history, so that an idle one is final
        history = self._chat._history()
        status |= _about(history) | {"used": _used(history)}
        if turn and is_busy:
            status["activity"] = "calling" if turn._mover else "paused"
        elif turn:
            status["problem"] = _failure(turn)
        if history.pending and not is_busy:
            waiting = counted(len(history.pending), "tool call")
            status["notices"] += [f"{waiting} in chat.pending: answer with chat.send(results=...)."]
        return PageState(self._entries(history), status)

    def _while_writing(self, current: Round, status: Json) -> PageState:
        if not self._growing or self._growing.source is not current:
            self._growing = Growing(current)
        growing = self._growing
        entries = [*self._entries(current.before), growing.entry()]
        prefill = growing.prefill
        status |= _about(current.before) | {
            "activity": "restarting" if growing.is_restarting else "writing" if growing.tokens else "reading",
            "prefill": [prefill.done, prefill.total],
            "used": prefill.total + len(entries[-1]["pieces"]) if prefill.total else _used(current.before),
            "speed": growing.speed,
            "ticket": current.stream._ticket,
        }
        return PageState(entries, status)

    def _entries(self, history: History) -> list[Json]:
        known = self._known
        self._known = {id(each): known.get(id(each)) or (each, entry_json(each)) for each in history.entries}
        return [self._known[id(each)][1] for each in history.entries]

    def _constants(self) -> Json:
        chat = self._chat
        options = {name: chat.options.get(name) for name in (*NUMBERS, "thinking")}
        return {
            "model": chat.model.name,
            "context": chat.model._known.context,
            # As text, since a seed can be too large for a JavaScript number.
            "settings": {name: "" if value is None else str(value) for name, value in options.items()},
            "canUndo": len(chat._kept()) > 1,
            "activity": "idle",
            "prefill": [0, 0],
            "speed": 0,
            "ticket": "",
            "problem": "",
        }


def _about(history: History) -> Json:
    if not history.left_out:
        return {"leftOut": None}
    return {"leftOut": {"before": history.starts[history.left_out], "note": left_out_note(history)}}


def _used(history: History) -> int:
    """0 where no reply tells, as in a history that was opened."""
    reply = next((entry.reply for entry in reversed(history.entries) if entry.reply), None)
    return reply.usage.prompt_tokens + reply.usage.completion_tokens if reply else 0


def _notices(turn: Turn) -> list[str]:
    rounds = list(turn.rounds)
    told = [item.message for each in rounds for item in each.stream._inbox.items if isinstance(item, Notice)]
    return told + [text for each in rounds for text in each.warnings if text not in each.notices]


def _failure(turn: Turn) -> str:
    try:
        if (stream := turn.rounds[-1].stream)._has_ended:
            stream._raise_failure()
        turn.raise_failure()
    except ExoError as error:
        return str(error)
    return ""
