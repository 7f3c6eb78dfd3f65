"""Reads a Chat as the state of its page. widgets/chat/state.ts has the same shapes."""

from dataclasses import dataclass

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.chat.history import Entry, History
from exo_jupyter.client.chat.state import Reprompted
from exo_jupyter.client.chat.truncation import left_out_note
from exo_jupyter.client.chat.turn import Round, Turn
from exo_jupyter.client.facade import inner
from exo_jupyter.client.reply import reply_bytes
from exo_jupyter.client.tools.calls import ToolCall, tool_call
from exo_jupyter.display.views.answer import call_source, is_json
from exo_jupyter.notebook.widgets.chat import tokens
from exo_jupyter.notebook.widgets.live_widget import Json
from exo_jupyter.protocol.llm.requests import Emitted, Notice, Prefilled
from exo_jupyter.protocol.llm.sampling_params import SAMPLING_OPTIONS
from exo_jupyter.protocol.units import counted

# The page's numeric settings, with their types.
NUMBERS = {name: each.kind for name, each in SAMPLING_OPTIONS.items() if each.placeholder} | {
    "max_tokens": int
}
SETTINGS = (*NUMBERS, "thinking")


@dataclass(frozen=True)
class PageState:
    """The system prompt is among the settings, so that a change to it moves no entry."""

    entries: tuple[Entry | Json, ...]  # only an answer that is being written is JSON already
    status: Json


def entry_json(entry: Entry | Json) -> Json:
    if not isinstance(entry, Entry):
        return entry
    message, reply = entry.message, entry.reply
    stops = entry.origin.settings.stops if entry.origin else []
    return {
        "role": entry.role,
        "text": message["content"],
        "reasoning": message.get("reasoning_content", ""),
        "calls": list(map(_call_json, entry.calls)),
        "clusters": tokens.clusters_of(reply, stops) if reply else [],
        "tokenCount": len(known.tokens) if (known := reply or entry.saved) else None,
        "isFromFile": bool(entry.saved),
        "callId": message.get("tool_call_id", ""),
        "ending": entry.ending,
        "speed": round(reply.stats.generation_tps, 1) if reply else 0,
        "isJson": bool(reply and is_json(reply)),
        "remark": (reply and reply.parse_error) or "",
    }


def turn_id(turn: Turn | None) -> str:
    return turn.rounds[0].pending.ticket if turn else ""


class GrowingEntry:
    """The answer of a round, which reads each of the ranks' outputs once however often it is asked."""

    def __init__(self, source: Round) -> None:
        self.source = source
        self.prefill = Prefilled(0, 0)
        self.replay: Prefilled | None = None  # while restarted ranks read the answer so far
        self.restart = ""  # why it waits for the model, while it does
        self.tokens = 0  # that the stream has added
        self._read = 0
        self._is_waiting = True  # for the ranks' first text
        self._seconds = 0.0  # since the first token
        stem = source.stem
        self._bytes = reply_bytes(stem) if stem else []
        self._logprobs: list[float] = stem.logprobs.tolist() if stem else []
        message = {"role": "assistant", "content": stem.text if stem else ""}
        begun = entry_json(Entry(message | {"reasoning_content": stem.reasoning if stem else ""}, None, stem))
        self._entry: Json = begun | {
            "isJson": source.pending.schema is not None,
            "tokenCount": len(self._bytes),
        }

    @property
    def speed(self) -> float:
        is_writing = self._seconds and self.activity == "writing"
        return round((self.tokens - 1) / self._seconds, 1) if is_writing else 0

    @property
    def activity(self) -> str:
        return "restarting" if self.restart else "writing" if self.tokens and not self.replay else "reading"

    def entry(self) -> Json:
        outputs = self.source.pending.inbox.items[self._read :]
        self._read += len(outputs)
        for output in outputs:
            self._note(output)
        if not (emitted := [output for output in outputs if isinstance(output, Emitted)]):
            return self._entry
        if self._is_waiting:  # the first brings the text of the stem too
            self._is_waiting, self._entry = False, self._entry | {"text": "", "reasoning": ""}
        old = self._entry
        self._entry = old | {
            "text": old["text"] + "".join(each.text for each in emitted),
            "reasoning": old["reasoning"] + "".join(each.reasoning for each in emitted),
            "calls": old["calls"] + [_call_json(tool_call(call)) for each in emitted for call in each.calls],
            "clusters": tokens.extended(old["clusters"], self._bytes, self._logprobs),
            "tokenCount": len(self._bytes),
        }
        return self._entry

    def _note(self, output: object) -> None:
        self.restart = output.message if isinstance(output, Notice) else ""
        if isinstance(output, Notice) and self.tokens:
            self.replay = Prefilled(0, 0)
        elif isinstance(output, Prefilled) and self.tokens:
            self.replay = output
        elif isinstance(output, Prefilled):
            self.prefill = output
        elif isinstance(output, Emitted) and output.token:
            self.replay = None
            self._seconds += output.seconds if self.tokens else 0
            self.tokens += 1
            self._bytes.append(output.token.utf8)
            self._logprobs.append(output.token.logprob)


def _call_json(call: ToolCall) -> Json:
    return {"id": call.id, "source": call_source(call), "error": call.error or ""}


class ChatStateReader:
    """Reads a Chat as a `PageState`. It takes no lock, and asks the ranks nothing."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._growing: GrowingEntry | None = None
        self._before: tuple[History, Json] | None = None  # what precedes the growing answer, and its status

    def read(self) -> PageState:
        chat = inner(self._chat)
        revision = chat.revision  # first: an action on an older one is refused, which is safe
        state, turn = chat.states[-1], chat.turn
        status: Json = self._constants(turn) | {"revision": revision}
        # After a cancel the ranks may still add a token, which the history will hold.
        if turn and not (current := turn.rounds[-1]).pending.has_ended and not current.interrupted:
            system = state.system if isinstance(state, Reprompted) else current.before.system
            return self._while_writing(current, status | {"system": system or ""})
        is_busy = bool(turn and not turn.is_over)  # before the history, so that an idle one is final
        history = chat.history()
        status |= self._about(history) | {"system": history.system or ""}
        if turn and is_busy:
            status["activity"] = "calling" if turn.mover else "paused"
        elif turn:
            status["isVoid"] = turn.is_void
        if history.pending and not is_busy:
            waiting = counted(len(history.pending), "tool call")
            status["notices"] += [f"{waiting} in chat.pending: answer with chat.send(results=...)."]
        return PageState(without_system(history), status)

    def _while_writing(self, current: Round, status: Json) -> PageState:
        if not self._growing or self._growing.source is not current:
            self._growing = GrowingEntry(current)
        if not self._before or self._before[0] is not current.before:
            self._before = current.before, self._about(current.before)
        growing, (before, about) = self._growing, self._before
        entry, prefill = growing.entry(), growing.prefill
        progress = growing.replay or prefill
        status |= about | {
            "activity": growing.activity,
            "prefill": [progress.done, progress.total],
            "used": prefill.total + entry["tokenCount"] if prefill.total else about["used"],
            "speed": growing.speed,
            "ticket": current.pending.ticket,
        }
        return PageState((*without_system(before), entry), status)

    def _constants(self, turn: Turn | None) -> Json:
        chat = self._chat
        options = {name: chat.options.get(name) for name in SETTINGS}
        rounds = list(turn.rounds) if turn else []
        return {
            "model": chat.model.name,
            "context": inner(chat.model).known.context,
            # As text, since a seed can be too large for a JavaScript number.
            "settings": {name: "" if value is None else str(value) for name, value in options.items()},
            "canUndo": len(inner(chat).kept()) > 1,
            "canRedo": bool(inner(chat).undone),
            "turn": turn_id(turn),
            "isVoid": False,
            "activity": "idle",
            "prefill": [0, 0],
            "speed": 0,
            "ticket": "",
            "notices": [text for each in rounds for text in each.warnings if text not in each.notices],
        }

    def _about(self, history: History) -> Json:
        question = next((each for each in reversed(history.entries) if each.role == "user"), None)
        answer = next((each for each in reversed(history.entries) if each.reply), None)
        reply, origin = (answer.reply, answer.origin) if answer else (None, None)
        # Another model would count otherwise, and nothing tells in a chat that was opened.
        is_known = origin and origin.model == inner(self._chat.model).known.identity
        return {
            "used": reply.usage.prompt_tokens + reply.usage.completion_tokens if reply and is_known else 0,
            "leftOut": {"turns": history.left_out, "note": left_out_note(history)}
            if history.left_out
            else None,
            "ownOptions": sorted({*(question.options if question else ())} - {*SETTINGS, "top_logprobs"}),
        }


def without_system(history: History) -> tuple[Entry, ...]:
    return history.entries[history.system is not None :]
