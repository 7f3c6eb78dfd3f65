"""A Chat on a page. It holds nothing of the conversation: the Chat does."""

import threading
from collections.abc import Callable
from typing import Any

import ipywidgets
import msgspec
import traitlets

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.facade import inner
from exo_jupyter.client.ipython import running_shell
from exo_jupyter.notebook.widgets.chat import actions
from exo_jupyter.notebook.widgets.chat.feed import ChatFeed
from exo_jupyter.notebook.widgets.chat.inspection import ChatInspector
from exo_jupyter.notebook.widgets.saved_widget import SavedWidget, bundle
from exo_jupyter.protocol.errors import ExoError

_widgets: dict[Chat, "ChatWidget"] = {}  # a page can use one for as long as the kernel lives


def show(chat: Chat) -> None:
    widget = _widgets.get(chat)
    if widget is None or widget.comm is None:
        widget = _widgets[chat] = ChatWidget(chat)
    widget.feed.expect_page()
    widget.show(widget.holder.model_id)


class ChatWidget(SavedWidget):
    """The kernel's half of the chat widget, which carries out the page's actions and answers them."""

    _state = traitlets.Unicode().tag(sync=True)  # JSON: the last whole state
    _is_inspecting = traitlets.Bool(False).tag(sync=True)

    def __init__(self, chat: Chat) -> None:
        self._esm, self._css = bundle("chat")
        super().__init__()
        self._chat = chat
        self._inspection = ChatInspector(chat, self._place)
        self.holder = ipywidgets.VBox([self])  # the inspector joins it there
        self.feed = ChatFeed(chat, self, self._inspection.outdate)
        self.on_msg(self._receive)
        inner(chat).watchers.append(self.feed.wake)
        if shell := running_shell():
            shell.events.register("post_run_cell", self._after_cell)

    def send_whole(self, state: str) -> None:
        self._state = state

    def send_delta(self, delta: str) -> None:
        self.send({"delta": delta})

    def _after_cell(self, result: object) -> None:
        """Publish now: the cell may have set an option, and nbclient saves nothing after a cell's end."""
        self.feed.publish()

    def _receive(self, widget: object, content: object, buffers: object) -> None:
        action: actions.AnyAction = msgspec.convert(content, actions.AnyAction)
        match action:
            case actions.Sync():
                self.feed.greet_page()
            case actions.Stop():
                actions.stop(self._chat, action)
            case actions.Alternatives():
                self._answer(action, lambda: actions.alternatives(self._chat, action))
            case actions.Configure():
                self._answer(action, lambda: actions.configure(self._chat, action))
            case actions.Clear() | actions.Undo():
                self._answer(action, lambda: actions.revert(self._chat, action))
            case actions.Inspect():
                toggle = self._inspection.open if action.open else self._inspection.close
                _in_background(lambda: self._answer(action, toggle))
            case _:
                _in_background(lambda: self._converse(action))

    def _converse(self, action: actions.Asking) -> None:
        """Begin a turn and move it to its end, so that its tools run on this thread. The feed shows it."""
        streams = []
        self._answer(action, lambda: streams.append(actions.ask(self._chat, action)))
        for stream in filter(None, streams):
            inner(stream).finish()

    def _answer(self, action: actions.Action, work: Callable[[], Any]) -> None:
        """Do `work` and send the page its outcome, after the new state."""
        answer: dict[str, Any] = {"error": "The kernel could not do that. Its log has the traceback."}
        try:
            answer = {"value": work()}
        except ExoError as error:
            answer = {"error": str(error)}
        finally:
            self.feed.publish()
            self.send({"id": action.id, **answer})

    def _place(self, inspector: SavedWidget | None) -> None:
        self.holder.children = [self, inspector] if inspector else [self]
        self._is_inspecting = inspector is not None


def _in_background(work: Callable[[], None]) -> None:
    """Run `work` in a thread, since what waits for the ranks must not hold up the kernel."""
    threading.Thread(target=work, name="exo-chat-action", daemon=True).start()
