"""What the arguments of `Chat.send` make of a history, before the model answers it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from exo_jupyter.client.chat.history import History, entries_of
from exo_jupyter.client.tools.execute import result_of
from exo_jupyter.config.chat_messages import MAX_CHARACTERS
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import RequestError

_check = Checks(RequestError)


def asked(history: History, text: object, options: Mapping[str, Any]) -> History:
    if not _check.text("The message", text, MAX_CHARACTERS).strip():
        raise RequestError("The message is empty. Write something for the model to answer.")
    (question,) = entries_of([{"role": "user", "content": text}])
    return history.closed().plus(replace(question, options=options))


def asked_again(history: History, turn: object, text: object, options: Mapping[str, Any]) -> History:
    """With the options that it had, but for the seed, which would give the same answer."""
    if not (count := len(history.starts)):
        raise RequestError("The chat has no turn yet. Send a message first.")
    index = _check.whole("turn", turn, -count, count - 1) % count
    question = history.entries[history.starts[index]]
    earlier = {name: value for name, value in question.options.items() if name != "seed"}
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
