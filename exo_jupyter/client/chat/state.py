"""The states that a chat has been through, for `undo`, and the last of them, which is current."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from exo_jupyter.client.chat import kv_cache
from exo_jupyter.client.chat.history import History
from exo_jupyter.client.chat.turn import Turn
from exo_jupyter.protocol.errors import RequestError

_MOST_UNDONE = 100


class Reprompted(NamedTuple):
    """A turn during which the system prompt was changed. It goes on with the one that it began with."""

    turn: Turn
    system: str | None


State = History | Turn | Reprompted


class ChatState:
    """What is behind a `Chat`: its states, the last of which is current, and the others are for `undo`.

    A state is a history, or a turn, whose history follows from its rounds.
    """

    def __init__(self, history: History) -> None:
        self.states: tuple[State, ...] = (history,)
        self.undone: tuple[State, ...] = ()  # since the last other change; `redo` takes the last
        self.revision = 0  # counts the changes to `states`
        self.watchers: list[Callable[[], None]] = []  # are told of each, on the thread that made it
        self.lock = threading.RLock()  # for changes; `states` is replaced whole, so reading needs none
        self.snapshot: kv_cache.ChatCache | None = None
        # For each `all_or_nothing` block: its thread, and the states that it may go back to.
        self._fallbacks: dict[object, tuple[int, tuple[State, ...]]] = {}

    @property
    def turn(self) -> Turn | None:
        return _turn_of(self.states[-1])

    def cancel(self) -> None:
        if turn := self.turn:
            turn.cancel()

    def kept(self) -> tuple[State, ...]:
        """The states without a last turn that came to nothing."""
        last = (states := self.states)[-1]
        if not ((turn := _turn_of(last)) and turn.is_void):
            return states
        earlier = tuple(state for state in states if _turn_of(state) is not turn) or (History(),)
        if isinstance(last, Reprompted):
            return *earlier, _history_of(earlier[-1]).with_system(last.system)
        return earlier

    def history(self, cut_short: bool = False) -> History:
        """With `cut_short`, as if a turn that is under way had been cancelled now."""
        return _history_of(self.kept()[-1], cut_short)

    def set_system(self, system: str | None) -> None:
        with self.lock:
            history = self.history().with_system(system)
            if (turn := self.turn) and not turn.is_over:
                self.become((*self.states[-_MOST_UNDONE:], Reprompted(turn, history.system)))
            else:
                self.push(history)

    def undo(self) -> None:
        with self.lock:
            self.cancel()
            if len(states := self.kept()) == 1:
                raise RequestError("There is nothing to undo.")
            self.become(states[:-1], (*self.undone, states[-1]))

    def redo(self) -> None:
        with self.lock:
            if not self.undone:
                raise RequestError("There is nothing to redo.")
            self.become((*self.states, self.undone[-1]), self.undone[:-1])

    def change(self, change: Callable[[History], History]) -> None:
        with self.lock:
            change(self.history())  # what is refused cancels nothing
            self.cancel()
            self.push(change(self.history()))

    def push(self, state: State) -> None:
        self.cancel()
        self.become((*self.kept()[-_MOST_UNDONE:], state))

    def become(self, states: tuple[State, ...], undone: tuple[State, ...] = ()) -> None:
        self.states, self.undone = states, undone
        self.revision += 1
        for key, (thread, _) in self._fallbacks.items():
            if thread != threading.get_ident():
                self._fallbacks[key] = thread, states
        self.tell_watchers()

    def tell_watchers(self) -> None:
        for tell in self.watchers:
            tell()

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo the block's changes if it fails, as far back as the last that another thread made."""
        key = object()
        try:
            with self.lock:
                self._fallbacks[key] = threading.get_ident(), self.states
            yield
        except BaseException:
            with self.lock:
                if key in self._fallbacks and (states := self._fallbacks[key][1]) is not self.states:
                    self.become(states)
            raise
        finally:
            with self.lock:
                self._fallbacks.pop(key, None)


def _turn_of(state: State) -> Turn | None:
    return state.turn if isinstance(state, Reprompted) else state if isinstance(state, Turn) else None


def _history_of(state: State, cut_short: bool = False) -> History:
    if isinstance(state, Reprompted):
        return _history_of(state.turn, cut_short).with_system(state.system)
    if isinstance(state, Turn):
        return state.rounds[-1].cut_short() if cut_short else state.rounds[-1].history()
    return state
