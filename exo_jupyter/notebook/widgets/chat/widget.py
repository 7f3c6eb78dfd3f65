"""A Chat on a page. It holds nothing of the conversation: the Chat does."""

import threading
from collections.abc import Callable

import ipywidgets
import msgspec
import traitlets

from exo_jupyter.client.chat.chat import Chat
from exo_jupyter.client.chat.turn import ChatStream
from exo_jupyter.client.facade import inner
from exo_jupyter.client.ipython import running_shell
from exo_jupyter.notebook.widgets.chat import actions, saved_copy
from exo_jupyter.notebook.widgets.chat.feed import ChatFeed
from exo_jupyter.notebook.widgets.chat.inspection import ChatInspector
from exo_jupyter.notebook.widgets.chat.page_state import turn_id
from exo_jupyter.notebook.widgets.live_widget import Json, LiveWidget, Perform
from exo_jupyter.notebook.widgets.saved_widget import SavedWidget, bundle
from exo_jupyter.protocol.messages.client import Availability
from exo_jupyter.protocol.widget_parts import widget_part

_widgets: dict[Chat, "ChatWidget"] = {}  # a page can use one for as long as the kernel lives


def show(chat: Chat) -> None:
    widget = _widgets.get(chat)
    if widget is None or widget.comm is None:
        widget = _widgets[chat] = ChatWidget(chat)
    widget.feed.greet_page()
    widget.show(widget.holder.model_id)
    widget.feed.save_copy()  # last, since a long transcript takes seconds, in which the page can draw


class ChatWidget(LiveWidget):
    """The kernel's half of the chat widget, which carries out the page's actions."""

    copy_outputs = saved_copy.OUTPUTS

    _state = traitlets.Unicode().tag(sync=True)  # JSON: the last whole state
    _milestone = traitlets.Int().tag(sync=True)  # a page whose state has a lower number lags
    _is_inspecting = traitlets.Bool(False).tag(sync=True)

    def __init__(self, chat: Chat) -> None:
        self._esm, self._css = bundle("chat")
        self._chat = chat
        self._model_lock = threading.Lock()
        self._inspection = ChatInspector(chat, self._place)
        self.feed = ChatFeed(chat, self)
        super().__init__(_state=self.feed.whole())
        self.holder = ipywidgets.VBox([self])  # the inspector joins it there
        inner(chat).watchers.append(self._follow_model)
        self._follow_model()
        self.feed.start()
        if shell := running_shell():
            shell.events.register("post_run_cell", self._after_cell)

    def send_whole(self, state: str) -> None:
        self._state = state

    def send_delta(self, delta: str) -> None:
        self.tell(delta)

    def after_change(self, number: int, is_milestone: bool) -> None:
        if is_milestone:
            self._milestone = number
        self._inspection.outdate()

    def _follow_model(self) -> None:
        with self._model_lock:
            if (model := inner(self._chat.model)) is not self._followed:
                self.follow(model)
                self._inspection.outdate()

    def _after_cell(self, result: object) -> None:
        """Publish now: the cell may have set an option, and nbclient saves nothing after a cell's end."""
        self.feed.publish()
        self._inspection.notice_options()

    def _before_answer(self) -> None:
        self.feed.publish()

    def _on_view(self, is_behind: bool) -> None:
        self.feed.greet_page()

    def _on_repeat(self) -> None:
        self.feed.greet_page()

    def _on_availability(self, now: Availability) -> None:
        def describe() -> None:  # a later load may have another context
            model.info()
            self.feed.wake()

        model = inner(self._chat.model)
        if now.state == "current" and (now.load_id, "ready") != (model.known.id, model.known.status):
            _in_background(describe)

    def _on_action(self, action: Json, perform: Perform) -> None:
        chat = self._chat
        asked: actions.AnyAction = msgspec.convert(action, actions.AnyAction)
        match asked:
            case actions.Stop():
                perform(lambda: actions.stop(chat, asked))
            case actions.Configure():
                perform(lambda: actions.configure(chat, asked))
            case actions.Clear() | actions.Undo() | actions.Redo():
                perform(lambda: actions.revert(chat, asked))
            case actions.Switch():
                perform(lambda: actions.switch(chat, asked))
            case actions.Earlier():
                perform(lambda: self.feed.earlier(asked.before, asked.count))
            case actions.Part():
                perform(lambda: widget_part(asked.file))
            case actions.Alternatives():
                _in_background(lambda: perform(lambda: actions.alternatives(chat, asked)))
            case actions.Tokens():
                _in_background(lambda: perform(lambda: actions.clusters(chat, asked)))
            case actions.Inspect():
                toggle = self._inspection.open if asked.open else self._inspection.close
                _in_background(lambda: perform(toggle))
            case _:
                _in_background(lambda: self._converse(asked, perform))

    def _converse(self, action: actions.Asking, perform: Perform) -> None:
        """Begin a turn and move it to its end, so that its tools run on this thread. The feed shows it."""
        stream: ChatStream | None = None

        def begin() -> str:
            nonlocal stream
            stream = actions.ask(self._chat, action)
            return turn_id(inner(stream) if stream else None)

        perform(begin)
        if stream:
            inner(stream).finish()

    def _place(self, inspector: SavedWidget | None) -> None:
        self.holder.children = [self, inspector] if inspector else [self]
        self._is_inspecting = inspector is not None


def _in_background(work: Callable[[], None]) -> None:
    """Run `work` in a thread, since what waits for the ranks must not hold up the kernel."""
    threading.Thread(target=work, name="exo-chat-action", daemon=True).start()
