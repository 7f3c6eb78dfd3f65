"""A conversation's messages as the page wants them. widgets/chat/state.ts has the same shapes."""

import json
import math
from typing import Any

from exo_jupyter.client.chat.history import Entry
from exo_jupyter.client.chat.round import Round
from exo_jupyter.client.tools.calls import ToolCall, tool_call
from exo_jupyter.display.views.answer import is_json
from exo_jupyter.protocol.llm.requests import Emitted, Notice, Prefilled

Json = dict[str, Any]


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


class Growing:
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
        self._entry = begun | {"isJson": source.stream._schema is not None}

    @property
    def speed(self) -> float:
        return round((self.tokens - 1) / self._seconds, 1) if self._seconds else 0

    def entry(self) -> Json:
        outputs = self.source.stream._inbox.items[self._read :]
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
    values = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in call.arguments.items())
    source = call.raw.strip() if call.error else f"{call.name}({', '.join(values)})"
    return {"id": call.id, "source": source, "error": call.error or ""}
