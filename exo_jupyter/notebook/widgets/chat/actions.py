"""What the page can ask of a Chat. widgets/chat/state.ts has the same shapes."""

from dataclasses import replace
from typing import Any

import msgspec

from exo_jupyter.client.arguments import TurnOptions
from exo_jupyter.client.chat import branching, probabilities
from exo_jupyter.client.chat.chat import Chat, answer_origin, ask_again, branch, check_branch
from exo_jupyter.client.chat.history import History
from exo_jupyter.client.chat.turn import ChatStream
from exo_jupyter.client.facade import inner
from exo_jupyter.client.model import Model
from exo_jupyter.client.reply import Reply
from exo_jupyter.notebook.widgets.chat import tokens
from exo_jupyter.notebook.widgets.chat.page_state import NUMBERS, SETTINGS, turn_id, without_system
from exo_jupyter.notebook.widgets.live_widget import Json
from exo_jupyter.protocol.errors import ExoError, RequestError
from exo_jupyter.protocol.messages.client import Describe, Described, ModelRef

_THINKING = {"": None, "True": True, "False": False}


class Action(msgspec.Struct, tag_field="kind", tag=str.lower):
    pass


class OnState(Action):
    """It is refused unless the chat is as the user saw it."""

    revision: int


class OnAnswer(OnState):
    entry: int  # not counting a system prompt


class Stop(Action):
    turn: str  # a stop that has waited behind a cell must not end a later one


class Send(Action):
    text: str


class Again(OnState):
    """Ask a turn's question again, or another in its place."""

    turn: int
    text: str | None = None


class Branch(OnAnswer):
    position: int
    token: int


class Alternatives(OnAnswer):
    position: int


class Tokens(OnAnswer):
    """Asks for those of an answer from a file."""


class Clear(OnState):
    pass


class Undo(OnState):
    pass


class Redo(OnState):
    pass


class Configure(Action):
    name: str  # of an option, or "system"
    value: str  # empty for the default


class Switch(Action):
    name: str
    id: str  # of the load that was offered


class Inspect(Action):
    open: bool


class Earlier(Action):
    before: int  # an entry
    count: int


class Part(Action):
    """Asks for a part of the page's code."""

    file: str


Asking = Send | Again | Branch
Reverting = Clear | Undo | Redo
AnyAction = Asking | Reverting | Stop | Alternatives | Tokens | Configure | Switch | Inspect | Earlier | Part


def ask(chat: Chat, action: Asking) -> ChatStream | None:
    """Begin a turn. The settings that the page shows go before those that its question came with."""
    is_unset = chat.options.get("top_logprobs") is None
    options: dict[str, Any] = {"top_logprobs": probabilities.ALTERNATIVES} if is_unset else {}
    if isinstance(action, Send):
        return chat.stream(action.text, **options)
    if isinstance(action, Again):
        with inner(chat).lock:
            _seen(chat, action)
            return ask_again(chat, action.turn, action.text, SETTINGS, **options)
    index, reply = _with_alternatives(chat, action)
    choices = reply.top_logprobs[action.position]
    if not (choice := next((each for each in choices if each.token == action.token), None)):
        raise RequestError(f"The token {action.token} is not among the alternatives there.")
    with inner(chat).lock:
        _seen(chat, action)
        return branch(chat, index, action.position, choice, reply, **options, **_branch_options(chat))


def stop(chat: Chat, action: Stop) -> None:
    if (turn := inner(chat).turn) and turn_id(turn) == action.turn:
        turn.cancel()


def revert(chat: Chat, action: Reverting) -> None:
    with inner(chat).lock:
        _seen(chat, action)
        {Clear: chat.clear, Undo: chat.undo, Redo: inner(chat).redo}[type(action)]()


def configure(chat: Chat, action: Configure) -> tuple[int, int]:
    """Returns the revisions before and after, since the user has seen this change too."""
    before = inner(chat).revision
    if action.name == "system":
        with inner(chat).lock:
            before = inner(chat).revision
            if (system := action.value if action.value.strip() else None) != chat.system:
                chat.system = system
            return before, inner(chat).revision
    if (value := _parsed(action.name, action.value.strip())) is None:
        chat.options.pop(action.name, None)
    else:
        TurnOptions({action.name: value})  # alone, so that an error is about this one
        chat.options[action.name] = value
    return before, before


def switch(chat: Chat, action: Switch) -> None:
    connection = inner(chat.model).connection
    info = connection.ask(Describe(ModelRef(action.name, action.id)), Described).info
    if info.status in ("stopped", "failed"):
        raise RequestError(f"The model {action.name!r} has gone meanwhile. Choose another, or load one.")
    if not info.has_chat_template:
        raise RequestError(f"The model {action.name!r} has no chat template. Choose another, or load one.")
    chat.model = Model(connection, info)


def clusters(chat: Chat, action: Tokens) -> list[tokens.Cluster]:
    history, index = _answer(chat, action)
    entry = history.entries[index]
    reply = probabilities.reply_of(inner(chat.model), entry)
    return tokens.clusters_of(reply, probabilities.record_of(entry).stop)


def alternatives(chat: Chat, action: Alternatives) -> Json:
    """With a `refusal` if none of them can be chosen."""
    index, reply = _with_alternatives(chat, action)
    refusal = ""
    try:
        _, settings = check_branch(chat, index, **_branch_options(chat))
        limit = settings.generation.get("max_tokens")
        branching.check_place(inner(chat.model), reply, action.position, limit)
    except ExoError as error:
        refusal = str(error)
    return tokens.choices_json(reply, action.position) | {"refusal": refusal}


def _branch_options(chat: Chat) -> dict[str, Any]:
    """The settings that the page shows, but for those which the kept tokens depend on."""
    return {name: chat.options.get(name) for name in NUMBERS if name != "seed"}


def _with_alternatives(chat: Chat, action: Alternatives | Branch) -> tuple[int, Reply]:
    """The index of the answer in the history, and its reply. The ranks compute what that lacks."""
    model, (history, index) = inner(chat.model), _answer(chat, action)
    reply = probabilities.reply_of(model, history.entries[index])
    if not 0 <= action.position < len(reply.tokens):
        raise RequestError("That token is no longer in the conversation.")
    if reply.top_logprobs[action.position]:
        return index, reply
    before, origin = replace(history, entries=history.entries[:index]), answer_origin(chat, history, index)
    return index, probabilities.with_alternatives(model, before, reply, origin, action.position)


def _answer(chat: Chat, action: OnAnswer) -> tuple[History, int]:
    history = _seen(chat, action)
    if not 0 <= action.entry < len(without_system(history)):
        raise RequestError("That answer is no longer in the conversation.")
    return history, action.entry + (history.system is not None)


def _seen(chat: Chat, action: OnState) -> History:
    history = inner(chat).history()
    if action.revision != inner(chat).revision:
        raise RequestError("The conversation changed before the kernel could do that. Look, and try again.")
    return history


def _parsed(name: str, text: str) -> Any:
    if name == "thinking" and text in _THINKING:
        return _THINKING[text]
    if name not in NUMBERS:
        raise RequestError(f"The widget has no setting {name!r} that can be {text!r}.")
    try:
        return NUMBERS[name](text) if text else None
    except ValueError:
        raise RequestError(
            f"{name} must be a {'whole ' * (NUMBERS[name] is int)}number, not {text!r}."
        ) from None
