"""What the page can ask of a Chat. widgets/chat/state.ts has the same shapes."""

from typing import Any

import msgspec

from exo_jupyter.client.chat.chat import Chat, branch, turn_options
from exo_jupyter.client.chat.turn import ChatStream
from exo_jupyter.client.facade import inner
from exo_jupyter.client.reply import Reply, end_tokens
from exo_jupyter.notebook.widgets.chat.page_state import NUMBERS, Json, probability
from exo_jupyter.protocol.errors import RequestError

_ALTERNATIVES = 8  # that a turn begun here records for each token
_THINKING = {"": None, "True": True, "False": False}


class Action(msgspec.Struct, tag_field="kind", tag=str.lower):
    id: str  # of the page's call, for the answer
    revision: int  # of the chat that the page showed


class Sync(Action):
    """Asks for the whole state."""


class Stop(Action):
    pass


class Send(Action):
    text: str


class Redo(Action):
    """Ask a turn's question again, or another in its place."""

    turn: int
    text: str | None = None


class Branch(Action):
    entry: int
    position: int
    token: int


class Alternatives(Action):
    entry: int
    position: int


class Clear(Action):
    pass


class Undo(Action):
    pass


class Configure(Action):
    name: str  # of an option, or "system"
    value: str  # empty for the default


class Inspect(Action):
    open: bool


Asking = Send | Redo | Branch
AnyAction = Asking | Sync | Stop | Alternatives | Clear | Undo | Configure | Inspect


def ask(chat: Chat, action: Asking) -> ChatStream | None:
    is_unset = chat.options.get("top_logprobs") is None
    options: dict[str, Any] = {"top_logprobs": _ALTERNATIVES} if is_unset else {}
    if isinstance(action, Send):
        return chat.stream(action.text, **options)
    with inner(chat).lock:
        _check_current(chat, action)
        if isinstance(action, Redo):
            return chat.stream(action.text, turn=action.turn, **options)
        choices = _reply(chat, action.entry, action.position).top_logprobs[action.position]
        if not (choice := next((each for each in choices if each.token == action.token), None)):
            raise RequestError(f"The token {action.token} is not among the alternatives there.")
        return branch(chat, action.entry, action.position, choice, **options)


def stop(chat: Chat, action: Stop) -> None:
    """Cancel the turn that the page showed. A stop that has waited behind a cell must not end a later one."""
    if action.revision == inner(chat).revision:
        chat.cancel()


def revert(chat: Chat, action: Clear | Undo) -> None:
    with inner(chat).lock:
        _check_current(chat, action)
        if isinstance(action, Clear):
            chat.clear()
        else:
            chat.undo()


def configure(chat: Chat, action: Configure) -> None:
    if action.name == "system":
        chat.system = action.value if action.value.strip() else None
    elif (value := _parsed(action.name, action.value.strip())) is None:
        chat.options.pop(action.name, None)
    else:
        turn_options(chat, {action.name: value})
        chat.options[action.name] = value


def alternatives(chat: Chat, action: Alternatives) -> list[Json]:
    reply = _reply(chat, action.entry, action.position)
    return [
        {
            "token": each.token,
            "piece": each.piece,
            "probability": probability(each.logprob),
            "isChosen": each.token == reply.tokens[action.position],
            "ends": each.token in end_tokens(reply),
        }
        for each in reply.top_logprobs[action.position]
    ]


def _reply(chat: Chat, entry: int, position: int) -> Reply:
    entries = inner(chat).history().entries
    reply = entries[entry].reply if 0 <= entry < len(entries) else None
    if not reply or not 0 <= position < len(reply.tokens):
        raise RequestError("That token is no longer in the conversation.")
    return reply


def _check_current(chat: Chat, action: Action) -> None:
    if action.revision != inner(chat).revision:
        raise RequestError("The conversation changed before the kernel could do that. Look, and try again.")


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
