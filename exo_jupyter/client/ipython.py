"""Finds the IPython shell, and cancels the streams that a cell was iterating when an interrupt ends it.

An interrupt in the body of a `for` loop never passes through the stream, and IPython keeps the stream alive.
"""

import asyncio
import sys
import threading
import weakref
from typing import Any, Protocol


class Cancellable(Protocol):
    def cancel(self) -> None: ...


_iterated: weakref.WeakKeyDictionary[Cancellable, asyncio.Task[Any] | None] = weakref.WeakKeyDictionary()


def running_shell() -> Any:
    """IPython's shell, or None. A script does not pay for importing it."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def note_iteration(stream: Cancellable, task: asyncio.Task[Any] | None = None) -> None:
    """Record that the running cell iterates `stream`. `task` is the one that runs an `async for`."""
    if (shell := running_shell()) and _is_interruptible():
        _iterated[stream] = task
        if _after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    if not _is_interruptible():
        return
    if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt | asyncio.CancelledError):
        for stream, task in list(_iterated.items()):
            if task is None or task.done():  # a task in the background outlives the cell
                stream.cancel()
    _iterated.clear()


def _is_interruptible() -> bool:
    return threading.current_thread() is threading.main_thread()
