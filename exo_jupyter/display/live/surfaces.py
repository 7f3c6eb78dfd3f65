"""Where a view can be shown and then replaced: a notebook's output, or the last lines of a terminal."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TextIO

from exo_jupyter.client.ipython import running_shell
from exo_jupyter.display.markup.elements import View, text_width

_SHORTEST_PAUSE = 0.08  # seconds; the server drops output above 1,000 messages a second
_CHARACTERS_PER_SECOND = 250_000
_RESTS_PER_DRAWING = 8  # the ranks may share this process's cores


class Surface(Protocol):
    def draw(self, view: View) -> None:
        """Show `view` until the next one."""

    def settle(self, view: View) -> None:
        """Show `view` for good."""


class CellOutput:
    """One output of the running cell. The notebook saves whatever it showed last."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, view: View) -> None:
        from IPython.display import display

        if self._handle:
            self._handle.update(view.bundle(), raw=True)
        else:
            self._handle = display(view.bundle(), raw=True, display_id=True)

    settle = draw


class Terminal:
    """The last lines of a terminal, which are erased and written again."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._height = 0

    def draw(self, view: View) -> None:
        # The cursor cannot be moved back over a line that has wrapped or scrolled away.
        columns, rows = self._size()
        lines = [_clip(line, columns - 1) for line in view.text.splitlines()[: rows - 1]]
        self._replace(lines)
        self._height = len(lines)

    def settle(self, view: View) -> None:
        self._replace(view.text.splitlines())
        self._height = 0

    def _replace(self, lines: list[str]) -> None:
        erase = f"\r\x1b[{self._height}A\x1b[J" if self._height else ""
        self._file.write(erase + "".join(f"{line}\n" for line in lines))
        self._file.flush()

    def _size(self) -> tuple[int, int]:
        columns = rows = 0
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(self._file.fileno())
        return columns or 80, rows or 24


class Pacer:
    """Limits redrawing: the larger the view, the less often, so work and traffic stay bounded."""

    def __init__(self, surface: Surface, clock: Callable[[], float] = time.monotonic) -> None:
        self._surface = surface
        self._clock = clock
        self._due = 0.0
        self._drawn: View | None = None

    def offer(self, render: Callable[[], View]) -> None:
        if (began := self._clock()) < self._due:
            return
        if (view := render()) != self._drawn:
            self._surface.draw(view)
            self._drawn = view
        traffic = (len(view.html) + len(view.text)) / _CHARACTERS_PER_SECOND
        self._due = began + max(_SHORTEST_PAUSE, traffic, (self._clock() - began) * _RESTS_PER_DRAWING)


def in_notebook() -> bool:
    return getattr(running_shell(), "kernel", None) is not None


def progress_surface() -> Surface | None:
    """Where progress shows: a notebook's output, a terminal's stderr, or None where nobody watches."""
    if in_notebook():
        return CellOutput()
    watched = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return Terminal(sys.stderr) if watched else None


def _clip(line: str, columns: int) -> str:
    for index, character in enumerate(line):
        columns -= text_width(character)
        if columns < 0:
            return line[:index]
    return line


@dataclass
class _DisplayHook:
    original: Any
    shown: list[tuple[object, bool]]  # each with whether to remember it

    def __call__(self, value: object) -> None:
        if marks := [remember for each, remember in self.shown if value is each]:
            if any(marks):
                self.original.update_user_ns(value)  # it is still `_` and `Out[n]`
            self.original.fill_exec_result(value)
        else:
            self.original(value)


def mark_shown(value: object, *, remember: bool = True) -> None:
    """Keep IPython from showing `value` again as this cell's result.

    It lasts for this cell: IPython sets sys.displayhook before each one, and restores it afterwards.
    """
    if isinstance(sys.displayhook, _DisplayHook):
        sys.displayhook.shown.append((value, remember))
    elif (shell := running_shell()) and sys.displayhook is shell.displayhook:
        sys.displayhook = _DisplayHook(shell.displayhook, [(value, remember)])
