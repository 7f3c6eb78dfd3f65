"""Keeps IPython from showing, as a cell's result, what the cell has just shown live."""

import sys
from dataclasses import dataclass
from typing import Any

from exo_jupyter.display.live.surfaces import running_shell


@dataclass
class _Hook:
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
    """Lasts for this cell: IPython sets sys.displayhook before each one, and restores it afterwards."""
    if isinstance(sys.displayhook, _Hook):
        sys.displayhook.shown.append((value, remember))
    elif (shell := running_shell()) and sys.displayhook is shell.displayhook:
        sys.displayhook = _Hook(shell.displayhook, [(value, remember)])
