"""`%exo chat`."""

from typing import Any

from IPython.display import display

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.commands.commands import Command
from exo_jupyter.commands.flags import Flag, Syntax
from exo_jupyter.display.live.echo import mark_shown
from exo_jupyter.display.live.surfaces import in_notebook, running_shell
from exo_jupyter.notebook.conversation import CHAT_FLAGS, GENERATION_FLAGS, conversations_of
from exo_jupyter.notebook.current_model import MODEL

_SYNTAX = Syntax(
    "%exo chat",
    "Open the conversation of %%exo as a chat widget, and return it.",
    '--system "Answer briefly." --temperature 0.7',
    (
        Flag("message", "send this first, and wait for the answer", "MESSAGE"),
        Flag("--new", "start a new conversation"),
        MODEL,
        *CHAT_FLAGS,
        *GENERATION_FLAGS,
    ),
    "Put quotes around the message, and around any value that has spaces.",
)


def _open(given: dict[str, Any]) -> Chat:
    chat = conversations_of(running_shell()).configured(_SYNTAX, given)
    if in_notebook():
        display(chat)
    if "message" in given:
        chat.send(given["message"])
    if not in_notebook():  # text cannot follow the chat, so it comes last
        display(chat)
    mark_shown(chat)
    return chat


CHAT = Command(_SYNTAX, _open)
