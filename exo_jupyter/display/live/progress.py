"""Shows the progress of slow work: a load, a batch of prompts, or a command."""

import contextvars
import threading
import time
from typing import Self

import msgspec

from exo_jupyter.display.live.surfaces import (
    Output,
    Pacer,
    Surface,
    in_notebook,
    mark_shown,
    progress_surface,
)
from exo_jupyter.display.markup.elements import View, bar, block, framed, joined, muted, printable, text_bar
from exo_jupyter.display.views.model import model_view, stages_view
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.status import ModelInfo, ProgressLine, Status

_REFRESH_SECONDS = 0.2
_KERNELS_OWN = (
    "This model belongs to this kernel and ends with it. "
    "To keep models, restart Jupyter after installing exo-jupyter."
)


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


class LoadDisplay:
    def __init__(self, surface: Surface) -> None:
        self._surface = surface
        self._pacer = Pacer(surface)
        self._began = time.monotonic()
        self._latest: ModelInfo | None = None

    def update(self, info: ModelInfo) -> None:
        self._latest = info
        self._pacer.offer(lambda: model_view(info, f"{time.monotonic() - self._began:.0f} s"))

    def finish(self, info: ModelInfo, *, ends_with_kernel: bool) -> None:
        took = f"loaded in {time.monotonic() - self._began:.1f} s" if self._latest else "already loaded"
        footnote = _KERNELS_OWN if ends_with_kernel else ""
        self._surface.settle(model_view(info, took, timed=False, footnote=footnote))

    def abandon(self, status: Status) -> None:
        """Leaves a record of how far the load came."""
        if self._latest:
            self._surface.settle(model_view(msgspec.structs.replace(self._latest, status=status)))


def batch_view(done: int, total: int, tokens: int, seconds: float) -> View:
    left = f"about {_duration(seconds * (total - done) / done)} left" if 0 < done < total else ""
    count = f"{done:,} of {total:,} prompts"
    details = joined(_duration(seconds), f"{tokens / seconds:,.0f} tokens/s" if tokens else "", left)
    html = f"<div>{bar(done, total)}{count} {muted(f'· {details}')}</div>"
    return framed([View(html, f"{text_bar(done, total)} {joined(count, details)}")])


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
