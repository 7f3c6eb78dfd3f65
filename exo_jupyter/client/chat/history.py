"""A conversation at one moment, and what a question or a tool's result makes of it. It is immutable."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import msgspec

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.reply import Reply
from exo_jupyter.client.tools.calls import ToolCall, ToolResult, tool_call
from exo_jupyter.client.tools.execute import result_of
from exo_jupyter.config.chat_messages import MAX_CHARACTERS, checked_messages, json_text
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import CalledTool

Message = dict[str, Any]
CutReason = Literal["length", "cancelled", "failed"]

_MAX_HISTORY_CHARACTERS = 2**27
_ROLES = 'a word in lower case, such as "system", "user", "assistant" or "tool"'
_check = Checks(RequestError)


@dataclass(frozen=True)
class Origin:
    """What decided an answer's ids and their probabilities, besides the turns before it."""

    model: str  # its identity, which later loads of it share
    system: str | None
    settings: TurnOptions
    left_out: int
    source: str  # of the model
    revision: str | None
    adapter_digest: str  # empty for the base model

    @property
    def template(self) -> dict[str, Any]:
        return self.settings.template

    @property
    def adapter(self) -> str | None:
        return self.settings.adapter

    @property
    def edits(self) -> tuple[object, ...]:
        return self.settings.edits

    @property
    def budget(self) -> object:
        return self.settings.budget


class SavedAnswer(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a file keeps of a generated answer, so that its tokens can be inspected again."""

    model: str  # its identity
    source: str = ""
    revision: str | None = None
    adapter_digest: str = ""
    prompt: str  # a digest of the system prompt, the tools and `thinking`
    prompt_tokens: Annotated[int, msgspec.Meta(ge=0)]
    left_out: Annotated[int, msgspec.Meta(ge=0)]
    edits: int  # how many
    has_budget: bool
    has_schema: bool
    thinking: bool | None
    stop: list[str]
    seed: int
    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
    logprobs: list[Annotated[float, msgspec.Meta(le=0)]]

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.logprobs):
            raise ValueError("An answer needs one logprob for each token")

    @property
    def options(self) -> dict[str, Any]:
        return {"thinking": self.thinking, "stop": self.stop or None}


@dataclass(frozen=True)
class Entry:
    """One message of a conversation, with what the chat knows of it besides."""

    message: Message
    ending: CutReason | None = None  # of an answer that is not whole, or of a tool that gave no value
    reply: Reply | None = None  # of an answer that was generated in this process
    options: Mapping[str, Any] = field(default_factory=dict)  # that were given with a question
    origin: Origin | None = None  # of `reply`
    saved: SavedAnswer | None = None  # of an answer from a file

    @property
    def role(self) -> str:
        return str(self.message["role"])

    @property
    def calls(self) -> list[ToolCall]:
        if self.reply:
            return self.reply.tool_calls
        calls = [(call["id"], call["function"]) for call in self.message.get("tool_calls", ())]
        return [tool_call(CalledTool(key, it["name"], it["arguments"], it["arguments"])) for key, it in calls]


@dataclass(frozen=True)
class History:
    """The messages of a conversation, and how many of its turns the prompt leaves out.

    A turn runs from one user message to the next. What precedes the first is the opening.
    """

    entries: tuple[Entry, ...] = ()
    left_out: int = 0  # turns that the prompt skips, the oldest
    context: int = 0  # that made it skip them

    @property
    def messages(self) -> list[Message]:
        return [entry.message for entry in self.entries]

    @property
    def starts(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.role == "user"]

    @property
    def prompt(self) -> list[Message]:
        messages, starts = self.messages, self.starts
        return messages[: starts[0]] + messages[starts[self.left_out] :] if self.left_out else messages

    @property
    def system(self) -> str | None:
        return next((entry.message["content"] for entry in self.entries[:1] if entry.role == "system"), None)

    @property
    def pending(self) -> list[ToolCall]:
        """The last answer's calls that have no result."""
        head, results = self._last_results()
        answered = {entry.message.get("tool_call_id") for entry in results}
        if not head or None in answered:  # results without ids go by their order
            return head[-1].calls[len(results) :] if head else []
        return [call for call in head[-1].calls if call.id not in answered]

    def plus(self, *entries: Entry) -> "History":
        return replace(self, entries=(*self.entries, *entries))

    def with_system(self, system: str | None) -> "History":
        opening = [] if system is None else entries_of([{"role": "system", "content": system}])
        return replace(self, entries=(*opening, *self.entries[self.system is not None :]))

    def with_results(self, results: Sequence[ToolResult]) -> "History":
        """With `results` added in the order of the calls, which is all that some templates go by."""
        if not results:
            return self
        head, known = self._last_results()
        order = {call.id: index for index, call in enumerate(head[-1].calls)}
        entries = [*known, *map(_result_entry, results)]
        entries.sort(key=lambda entry: order.get(entry.message.get("tool_call_id", ""), -1))
        return replace(self, entries=(*head, *entries))

    def before(self, turn: int) -> "History":
        left_out = self.left_out if self.left_out < turn else 0
        return History(self.entries[: self.starts[turn]], left_out, self.context)

    def closed(self) -> "History":
        """This history made ready for a question: each call has a result, and results have an answer.

        Templates want both.
        """
        unanswered = [ToolResult(call, "Not run: no result was supplied.", True) for call in self.pending]
        history = self.with_results(unanswered)
        if history.entries and history.entries[-1].role == "tool":
            return history.plus(Entry({"role": "assistant", "content": ""}))
        return history

    def _last_results(self) -> tuple[tuple[Entry, ...], tuple[Entry, ...]]:
        index = len(self.entries)
        while index and self.entries[index - 1].role == "tool":
            index -= 1
        return self.entries[:index], self.entries[index:]


def entries_of(messages: object) -> tuple[Entry, ...]:
    """Checked copies of a caller's messages."""
    copies = json.loads(json_text("The conversation", checked_messages(messages), _MAX_HISTORY_CHARACTERS))
    for position, message in enumerate(copies):
        if not re.fullmatch(r"[a-z0-9_-]+", message["role"]):
            _check.refuse(f"The role of message {position}", _ROLES, message["role"])
        for index, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"call_{position}_{index}")
            if not isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return tuple(map(Entry, copies))


def answer_entry(reply: Reply, ending: CutReason | None, origin: Origin) -> Entry:
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [_call_message(call) for call in reply.tool_calls]
    return Entry(message, ending, reply, origin=origin)


def _call_message(call: ToolCall) -> Message:
    """A call in OpenAI's form, which even one that could not be read needs. Its result quotes its text."""
    function = {"name": call.name or "unknown", "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _result_entry(result: ToolResult) -> Entry:
    name = result.call.name or "unknown"
    message = {"role": "tool", "tool_call_id": result.call.id, "name": name, "content": result.content}
    return Entry(message, "failed" if result.failed else None)


def asked(history: History, text: object, options: Mapping[str, Any]) -> History:
    if not _check.text("The message", text, MAX_CHARACTERS).strip():
        raise RequestError("The message is empty. Write something for the model to answer.")
    (question,) = entries_of([{"role": "user", "content": text}])
    return history.closed().plus(replace(question, options=options))


def asked_again(
    history: History, turn: object, text: object, options: Mapping[str, Any], forgotten: Collection[str] = ()
) -> History:
    """`history` up to a turn's question, with its options but for the seed, which would repeat the answer."""
    if not (count := len(history.starts)):
        raise RequestError("The chat has no turn yet. Send a message first.")
    index = _check.whole("turn", turn, -count, count - 1) % count
    question = history.entries[history.starts[index]]
    earlier = {name: value for name, value in question.options.items() if name not in ("seed", *forgotten)}
    text = question.message["content"] if text is None else text
    return asked(history.before(index), text, earlier | dict(options))


def supplied(history: History, results: object) -> History:
    pending = {call.id: call for call in history.pending}
    if not pending:
        raise RequestError("No tool call is waiting for a result. Send a message instead.")
    if not isinstance(results, Mapping) or set(results) != set(pending):
        _check.refuse("results", f"a dict with a value for each of the ids {list(pending)}", results)
    return history.with_results([result_of(call, results[key]) for key, call in pending.items()])


def resumed(history: History) -> History:
    if history.pending:
        raise RequestError("Tool calls are waiting: see chat.pending, and pass results={call.id: value}.")
    entries = history.entries
    if entries and entries[-1].ending and entries[-1].message == {"role": "assistant", "content": ""}:
        entries = entries[:-1]
    if not entries or entries[-1].role not in ("user", "tool"):
        raise RequestError("There is nothing to answer. Pass a message, or call chat.regenerate().")
    return replace(history, entries=entries)
