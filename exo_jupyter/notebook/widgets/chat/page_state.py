"""Reads a Chat as the state of its page, and tells what has changed between two such states.

widgets/chat/state.ts has the same shapes, and applies the changes.
"""

import math
from dataclasses import dataclass
from typing import Any

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.chat.history import Entry, History
from exo_jupyter.client.chat.truncation import left_out_note
from exo_jupyter.client.chat.turn import Round, Turn
from exo_jupyter.client.facade import inner
from exo_jupyter.client.tools.calls import ToolCall, tool_call
from exo_jupyter.display.views.answer import call_source, is_json
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.llm.requests import Emitted, Notice, Prefilled
from exo_jupyter.protocol.llm.sampling_params import SAMPLING_OPTIONS
from exo_jupyter.protocol.units import counted

Json = dict[str, Any]
# The page's numeric settings, with their types.
NUMBERS = {name: each.kind for name, each in SAMPLING_OPTIONS.items() if each.placeholder} | {
    "max_tokens": int
}


@dataclass(frozen=True)
class PageState:
    entries: list[Json]
    status: Json


def entry_json(entry: Entry) -> Json:
    message, reply = entry.message, entry.reply
    return {
        "role": entry.role,
        "text": message["content"],
        "reasoning": message.get("reasoning_content", ""),
        "calls": list(map(_call_json, entry.calls)),
        "pieces": reply.pieces if reply else [],
        "probabilities": list(map(probability, reply.logprobs.tolist())) if reply else [],
        "callId": message.get("tool_call_id", ""),
        "ending": entry.ending,
        "speed": round(reply.stats.generation_tps, 1) if reply else 0,
        "isJson": bool(reply and is_json(reply)),
        "remark": (reply and reply.parse_error) or "",
    }


def probability(logprob: float) -> float:
    return 0.0 if math.isnan(logprob) else float(f"{math.exp(logprob):.3g}")


class GrowingEntry:
    """The answer of a round, which reads each of the ranks' outputs once however often it is asked."""

    def __init__(self, source: Round) -> None:
        self.source = source
        self.prefill = Prefilled(0, 0)
        self.is_restarting = False
        self.tokens = 0  # that the stream has added
        self._read = 0
        self._is_waiting = True  # for the ranks' first text
        self._seconds = 0.0  # since the first token
        stem = source.stem
        message = {"role": "assistant", "content": stem.text if stem else ""}
        begun = entry_json(Entry(message | {"reasoning_content": stem.reasoning if stem else ""}, None, stem))
        self._entry = begun | {"isJson": source.pending.schema is not None}

    @property
    def speed(self) -> float:
        return round((self.tokens - 1) / self._seconds, 1) if self._seconds else 0

    def entry(self) -> Json:
        outputs = self.source.pending.inbox.items[self._read :]
        self._read += len(outputs)
        for output in outputs:
            self._note(output)
        emitted = [output for output in outputs if isinstance(output, Emitted)]
        tokens = [each.token for each in emitted if each.token]
        if emitted and self._is_waiting:  # the first brings the text of the stem too
            self._is_waiting, self._entry = False, self._entry | {"text": "", "reasoning": ""}
        more: Json = {
            "text": "".join(each.text for each in emitted),
            "reasoning": "".join(each.reasoning for each in emitted),
            "calls": [_call_json(tool_call(call)) for each in emitted for call in each.calls],
            "pieces": [token.piece for token in tokens],
            "probabilities": [probability(token.logprob) for token in tokens],
        }
        self._entry = self._entry | {name: self._entry[name] + value for name, value in more.items() if value}
        return self._entry

    def _note(self, output: object) -> None:
        self.is_restarting = isinstance(output, Notice)
        if isinstance(output, Prefilled) and not self.tokens:  # a later one is of a replay
            self.prefill = output
        elif isinstance(output, Emitted) and output.token:
            self._seconds += output.seconds if self.tokens else 0
            self.tokens += 1


def _call_json(call: ToolCall) -> Json:
    return {"id": call.id, "source": call_source(call), "error": call.error or ""}


class ChatStateReader:
    """Reads a Chat as a `PageState`. It takes no lock, and asks the ranks nothing."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._known: dict[int, tuple[Entry, Json]] = {}  # by id, which holding the entry keeps unique
        self._growing: GrowingEntry | None = None

    def read(self) -> PageState:
        revision = inner(self._chat).revision  # first: an action on an older one is refused, which is safe
        turn = inner(self._chat).turn
        status: Json = self._constants() | {"revision": revision, "notices": _notices(turn) if turn else []}
        # After a cancel the ranks may still add a token, which the history will hold.
        if turn and not (current := turn.rounds[-1]).pending.has_ended and not current.interrupted:
            return self._while_writing(current, status)
        is_busy = bool(turn and not turn.is_over)  # before the history, so that an idle one is final
        history = inner(self._chat).history()
        status |= _about(history) | {"used": _used(history)}
        if turn and is_busy:
            status["activity"] = "calling" if turn.mover else "paused"
        elif turn:
            status["problem"] = _failure(turn)
        if history.pending and not is_busy:
            waiting = counted(len(history.pending), "tool call")
            status["notices"] += [f"{waiting} in chat.pending: answer with chat.send(results=...)."]
        return PageState(self._entries(history), status)

    def _while_writing(self, current: Round, status: Json) -> PageState:
        if not self._growing or self._growing.source is not current:
            self._growing = GrowingEntry(current)
        growing = self._growing
        entries = [*self._entries(current.before), growing.entry()]
        prefill = growing.prefill
        status |= _about(current.before) | {
            "activity": "restarting" if growing.is_restarting else "writing" if growing.tokens else "reading",
            "prefill": [prefill.done, prefill.total],
            "used": prefill.total + len(entries[-1]["pieces"]) if prefill.total else _used(current.before),
            "speed": growing.speed,
            "ticket": current.pending.ticket,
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
            "context": inner(chat.model).known.context,
            # As text, since a seed can be too large for a JavaScript number.
            "settings": {name: "" if value is None else str(value) for name, value in options.items()},
            "canUndo": len(inner(chat).kept()) > 1,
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
    """The tokens of the context that are in use; 0 where no reply tells, as in a chat that was opened."""
    reply = next((entry.reply for entry in reversed(history.entries) if entry.reply), None)
    return reply.usage.prompt_tokens + reply.usage.completion_tokens if reply else 0


def _notices(turn: Turn) -> list[str]:
    rounds = list(turn.rounds)
    told = [item.message for each in rounds for item in each.pending.inbox.items if isinstance(item, Notice)]
    return told + [text for each in rounds for text in each.warnings if text not in each.notices]


def _failure(turn: Turn) -> str:
    try:
        if (pending := turn.rounds[-1].pending).has_ended:
            pending.raise_failure()
        turn.raise_failure()
    except ExoError as error:
        return str(error)
    return ""


def delta(old: PageState, new: PageState) -> Json:
    """The change to a page.

    The first `keep` entries stay, the last of them gets `append` and `set`, and `add` follows.
    """
    pairs = list(zip(old.entries, new.entries, strict=False))
    keep = next((index for index, (was, now) in enumerate(pairs) if was != now), len(pairs))
    appended: Json = {}
    replaced: Json = {}
    if keep < len(pairs):
        was, now = pairs[keep]
        for name, value in _changed(was, now).items():
            if isinstance(value, str | list) and was[name] and value[: len(was[name])] == was[name]:
                appended[name] = value[len(was[name]) :]
            else:
                replaced[name] = value
        keep += 1
    status = _changed(old.status, new.status)
    return {"keep": keep, "append": appended, "set": replaced, "add": new.entries[keep:], "status": status}


def _changed(was: Json, now: Json) -> Json:
    return {name: value for name, value in now.items() if was[name] != value}
