"""A conversation with a model: the user's `Chat`."""

import copy
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from exo_jupyter.client.arguments import ToolLike, TurnOptions, generate_request
from exo_jupyter.client.chat import branching, file, kv_cache, probabilities
from exo_jupyter.client.chat.history import (
    CutReason,
    History,
    Message,
    Origin,
    answer_entry,
    asked,
    asked_again,
    entries_of,
    resumed,
    supplied,
)
from exo_jupyter.client.chat.state import ChatState
from exo_jupyter.client.chat.turn import ChatStream, Turn, origin_of
from exo_jupyter.client.facade import Facade, inner
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.client.presenter import Displayed
from exo_jupyter.client.reply import Alternative, Reply
from exo_jupyter.client.stream import awaited
from exo_jupyter.client.tools.calls import ToolCall
from exo_jupyter.client.tools.json_schema import answer_shape
from exo_jupyter.client.user_files import PathLike
from exo_jupyter.protocol.errors import ChatWarning, RequestError
from exo_jupyter.protocol.units import counted


class Chat(Facade[ChatState], Displayed):
    """A conversation. Get one from `Model.chat` or `Model.open_chat`. Calls are safe from any thread.

    A turn is a user's message and all that follows it. Turns count from 0, and a negative one from the end.

    Attributes:
        tools: The functions and schemas that the model is offered.
        options: The defaults for each turn.
    """

    def __init__(
        self,
        model: Any,
        system: str | None,
        tools: Sequence[ToolLike] | None,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> None:
        TurnOptions({**options, "tools": tools})
        history = History(entries_of(messages))
        self._model = model  # a Model, which makes chats, and so cannot be imported here
        self.tools = list(tools or ())
        self.options = dict(options)
        self._inner = ChatState(history if system is None else history.with_system(system))

    def send(self, text: str | None = None, **options: Any) -> Reply:
        """Ask, run the tools that the model calls, and return its last reply. See `stream` for arguments."""
        return awaited(lambda: self.stream(text, **options), options.get("seed"))

    def stream(
        self,
        text: str | None = None,
        *,
        turn: int | None = None,
        results: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> ChatStream:
        """Like `send`, but returns as soon as any earlier turn has ended.

        Args:
            text: The message. Without one, the model answers what the history ends with.
            turn: Replace this turn and all after it; without `text`, by asking its question again.
            results: The value for each of `pending`, by its id.
            **options: For this turn, over the chat's own.

        Raises:
            RequestError: It was refused, and the history is unchanged.
        """
        if turn is not None and results is not None:
            raise RequestError("turn replaces the calls that results would answer. Leave one out.")
        while True:
            if (earlier := self._inner.turn) and turn is None:
                if earlier.is_paused:
                    raise RequestError(
                        "This chat's last answer is paused, and the next must wait for its end. "
                        "Call resume() on its stream, or chat.cancel()."
                    )
                earlier.finish()
            with self._inner.lock:
                if self._inner.turn is earlier:
                    return self._begin(text, turn, results, options)

    def edit(self, turn: int, text: str, **options: Any) -> Reply:
        """Replace a turn's question, drop all that followed it, and answer."""
        return self.send(text, turn=turn, **options)

    def regenerate(self, **options: Any) -> Reply:
        """Answer the last question again, with the options that it had but for the seed."""
        return self.send(turn=-1, **options)

    def cancel(self) -> None:
        """Stop the turn that is under way, if there is one."""
        self._inner.cancel()

    def clear(self) -> None:
        """Forget every turn, and keep the system prompt."""
        self._inner.change(lambda history: History().with_system(history.system))

    def undo(self) -> None:
        """Take back the last change to the history: a turn, an edit, a `clear` or an assignment."""
        self._inner.undo()

    def save(self, path: PathLike) -> None:
        """Write the messages, the options and the tools' schemas as JSON, for `Model.open_chat`.

        A turn that is under way goes on, and is saved as if it had been cancelled now.
        """
        history, schemas = self._inner.history(cut_short=True), turn_options(self, {}).toolbox.schemas
        file.write(path, history, self.model.name, schemas, _storable(self.options))

    @property
    def model(self) -> Any:
        """Who answers. Assign another to go on with it."""
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        if not isinstance(model, type(self._model)):
            raise RequestError(
                f"chat.model must be a Model, not {type(model).__name__}. Get one with exo.get(name)."
            )
        self._model = model
        self._inner.tell_watchers()

    @property
    def messages(self) -> list[Message]:
        """A copy of the whole history in OpenAI's form, with any reply so far. Assign to replace it."""
        return copy.deepcopy(self._inner.history().messages)

    @messages.setter
    def messages(self, messages: Sequence[Mapping[str, Any]]) -> None:
        self._inner.change(lambda history: History(entries_of(messages)))

    @property
    def system(self) -> str | None:
        return self._inner.history().system

    @system.setter
    def system(self, system: str | None) -> None:
        self._inner.set_system(system)

    @property
    def replies(self) -> list[Reply]:
        """Of the answers in `messages` that were generated here, oldest first."""
        return [entry.reply for entry in self._inner.history().entries if entry.reply]

    @property
    def pending(self) -> list[ToolCall]:
        """The calls that wait for a result."""
        return self._inner.history().pending

    @property
    def left_out(self) -> int:
        """How many of the oldest turns the last prompt skipped, to fit the context."""
        return self._inner.history().left_out

    @property
    def cache(self) -> KVCache:
        """The conversation so far, with its edits and budget. It is a copy: changing it leaves the chat."""
        self._inner.snapshot = taken = read_conversation(self, self._inner.snapshot)
        return taken.cache

    def __copy__(self) -> "Chat":
        twin = Chat(self.model, None, self.tools, (), self.options)
        inner(twin).states = self._inner.states
        return twin

    def __repr__(self) -> str:
        history = self._inner.history()
        facts = [counted(len(history.starts), "turn")]
        facts += [f"{history.left_out:,} left out"] * bool(history.left_out)
        facts += [counted(len(self.tools), "tool")] * bool(self.tools)
        facts += [f"{counted(len(history.pending), 'call')} pending"] * bool(history.pending)
        return f"<Chat with {self.model.name!r}: {', '.join(facts)}>"

    def _begin(self, text: object, turn: object, results: object, options: dict[str, Any]) -> ChatStream:
        history = self._inner.history() if results is None else supplied(self._inner.history(), results)
        if turn is not None:
            history = asked_again(history, turn, text, options)
        else:
            history = resumed(history) if text is None else asked(history, text, options)
        return _answer(self, history, _options_after(self, history, options))


def turn_options(chat: Chat, options: Mapping[str, Any]) -> TurnOptions:
    """`options` over the chat's own. A bad one raises RequestError."""
    return TurnOptions({"tools": chat.tools, **chat.options, **options})


def read_conversation(chat: Chat, last: kv_cache.ChatCache | None = None) -> kv_cache.ChatCache:
    """A new cache of the conversation so far, or `last` if that was made of the same."""
    state, model = inner(chat).kept()[-1], inner(chat.model)
    if isinstance(state, Turn) and kv_cache.can_repeat(model, state):
        settings, passage = state.settings, kv_cache.as_run(state, model)
    else:
        settings = turn_options(chat, {})
        passage = kv_cache.as_rendered(model, inner(chat).history(), settings)
    return kv_cache.snapshot(model, passage, settings, last)


def ask_again(
    chat: Chat, turn: int, text: str | None, forgotten: Collection[str], **options: Any
) -> ChatStream:
    """Like `chat.stream(text, turn=turn)`, but the chat's options go before the question's `forgotten`."""
    with inner(chat).lock:
        history = asked_again(inner(chat).history(), turn, text, options, forgotten)
        return _answer(chat, history, _options_after(chat, history, options))


def answer_origin(chat: Chat, history: History, index: int) -> Origin:
    """That of the answer at `index`. One from a file has it only if the chat is now as it was then."""
    entry = history.entries[index]
    if entry.origin:
        return entry.origin
    saved = probabilities.record_of(entry)
    before = replace(history, entries=history.entries[:index], left_out=saved.left_out)
    origin = origin_of(inner(chat.model), before, turn_options(chat, saved.options))
    probabilities.check_saved(saved, origin, before)
    return origin


def check_branch(chat: Chat, index: int, **options: Any) -> tuple[History, TurnOptions]:
    """What precedes the answer at `index`, and the options for a branch of it; or else RequestError."""
    history = inner(chat).history()
    entry, origin = history.entries[index], answer_origin(chat, history, index)
    before = replace(history, entries=history.entries[:index], left_out=origin.left_out)
    saved = probabilities.record_of(entry)
    # With its own seed, a hook gives the tokens that stay the noise that they had.
    own = {"seed": saved.seed} | ({} if entry.reply else saved.options)
    settings = _options_after(chat, before, own | options)
    branching.check_origin(origin, origin_of(inner(chat.model), before, settings))
    return before, settings


def branch(
    chat: Chat, index: int, position: int, choice: Alternative, reply: Reply | None = None, **options: Any
) -> ChatStream | None:
    """Put `choice` for a token of the message at `index`, and go on unless that ends the answer.

    `reply` is that message's, if its alternatives had to be computed.
    """
    with inner(chat).lock:
        model, entry = inner(chat.model), inner(chat).history().entries[index]
        before, settings = check_branch(chat, index, **options)
        reply = reply or probabilities.reply_of(model, entry)
        stem = branching.stem_of(model, reply, position, choice, settings)
        if stem.finish_reason:
            ending: CutReason | None = "length" if stem.finish_reason == "length" else None
            inner(chat).push(before.plus(answer_entry(stem, ending, origin_of(model, before, settings))))
            return None
        return _answer(chat, before, settings, stem)


def _answer(chat: Chat, history: History, settings: TurnOptions, stem: Reply | None = None) -> ChatStream:
    begun = Turn(inner(chat.model), settings)
    try:
        begun.begin(history, stem)
        stream = ChatStream(begun)
        inner(chat).push(begun)
    except BaseException:  # a traceback would keep it running
        begun.cancel()
        raise
    return stream


def _options_after(chat: Chat, history: History, options: Mapping[str, Any]) -> TurnOptions:
    """Like `turn_options`, with those that came with the last question of `history` too."""
    earlier = history.entries[history.starts[-1]].options if history.starts else {}
    return turn_options(chat, {**earlier, **options})


def reopened(
    model: Any, path: PathLike, tools: Sequence[ToolLike] | None, options: Mapping[str, Any]
) -> Chat:
    saved = file.read(path)
    try:
        TurnOptions({**saved.options, "tools": saved.tools})
        history = saved.history()
    except RequestError as error:
        raise file.damaged(path, error) from None
    saved.options.pop("tools", None)
    chat = Chat(model, None, saved.tools if tools is None else tools, (), {**saved.options, **options})
    inner(chat).states = (history,)
    return chat


def _storable(options: Mapping[str, Any]) -> dict[str, Any]:
    stored = {}
    for name, value in options.items():
        data = answer_shape(value).schema if name == "schema" and value is not None else value
        if name in ("logit_bias", "regex") and value is not None:  # in the forms that JSON keeps
            data = getattr(generate_request([], **{name: value})[0], name)
        try:
            stored[name] = json.loads(json.dumps(data.item() if isinstance(data, np.generic) else data))
        except TypeError:
            problem = f"The option {name} is not saved, since JSON cannot hold it. Pass it to open_chat."
            warnings.warn(problem, ChatWarning, stacklevel=3)
    return stored
