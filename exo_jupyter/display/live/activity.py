"""The output of a command: a sign of life while it works, and then its result."""

import contextvars
import threading
import time
from typing import Self

from exo_jupyter.display.live.echo import mark_shown
from exo_jupyter.display.live.surfaces import Output, in_notebook, progress_surface
from exo_jupyter.display.markup.elements import View, block, joined, printable
from exo_jupyter.display.views.progress import stages_view
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.status import ProgressLine

_REFRESH_SECONDS = 0.2


def show(value: object, view: View) -> None:
    """Wherever in a cell it is called, and only once if `value` is also the cell's result."""
    if in_notebook():
        Output().settle(view)
    else:
        print(view.text)
    mark_shown(value)


class Activity:
    """A line that counts the seconds while its `with` block runs."""

    def __init__(self, label: str, doing: str) -> None:
        self._label = label
        self._progress = Progress(doing)
        self._began = time.monotonic()
        self._surface = progress_surface()
        self._over = threading.Event()
        self._result: View | None = None
        # In a copy of this context, what the thread displays stays with this cell.
        self._ticker = threading.Thread(
            target=contextvars.copy_context().run, args=(self._tick,), daemon=True
        )

    def report(self, progress: Progress) -> None:
        self._progress = progress

    def become(self, value: object, view: View) -> None:
        """In a notebook, `view` takes the line's place when the block ends. Elsewhere the line just goes."""
        if in_notebook():
            self._result = view
            mark_shown(value)

    def __enter__(self) -> Self:
        if self._surface:
            self._surface.draw(self._view(running=True))
            try:
                self._ticker.start()
            except BaseException:  # an interrupt here skips __exit__, and the thread would count for ever
                self._over.set()
                raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._over.set()
        if self._surface:
            self._ticker.join()
            self._surface.settle(self._view(running=False) if failure else self._result or View("", ""))

    def _tick(self) -> None:
        assert self._surface
        drawn = None
        while not self._over.wait(_REFRESH_SECONDS):
            if (view := self._view(running=True)) != drawn:
                self._surface.draw(drawn := view)

    def _view(self, running: bool) -> View:
        progress = self._progress
        doing = joined(progress.activity, f"{time.monotonic() - self._began:.0f} s")
        line = stages_view([ProgressLine(self._label, doing, progress.done, progress.total)], running)
        return View(block(line.html), printable(line.text))
