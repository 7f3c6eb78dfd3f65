"""Shows the progress of slow work: a load, a batch of prompts, or a command."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

import msgspec

from exo_jupyter.client.batch import Batch
from exo_jupyter.client.facade import inner
from exo_jupyter.client.model import Model
from exo_jupyter.display.live.surfaces import Pacer, in_notebook, mark_shown, progress_surface
from exo_jupyter.display.markup.elements import View, bar, block, framed, joined, muted, printable, text_bar
from exo_jupyter.display.views.model import model_view, stages_view
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.status import ModelInfo, ProgressLine

_REFRESH_SECONDS = 0.2
_KERNELS_OWN = (
    "This model belongs to this kernel and ends with it. "
    "To keep models, restart Jupyter after installing exo-jupyter. In an editor, run `exo-jupyter serve` "
    "in a terminal, and `%exo connect` before the load."
)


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
        context = contextvars.copy_context()
        self._ticker = threading.Thread(target=context.run, args=(self._tick,), daemon=True)

    def report(self, progress: Progress) -> None:
        self._progress = progress

    def become(self, value: object, view: View) -> None:
        """Have `view` take the line's place when the block ends, in a notebook. Elsewhere the line goes."""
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


def show_load(start: Callable[[Callable[[ModelInfo], None]], Model]) -> Model:
    """Show a load's stages as `start` reports them, and then the model, or else how far the load came."""
    if not (surface := progress_surface()):
        return start(lambda info: None)
    pacer, began = Pacer(surface), time.monotonic()
    latest: ModelInfo | None = None

    def update(info: ModelInfo) -> None:
        nonlocal latest
        latest = info
        pacer.offer(lambda: model_view(info, f"{time.monotonic() - began:.0f} s"))

    try:
        model = start(update)
    except BaseException as error:
        if latest:
            status = "failed" if isinstance(error, Exception) else "stopped"
            surface.settle(model_view(msgspec.structs.replace(latest, status=status)))
        raise
    took = f"loaded in {time.monotonic() - began:.1f} s" if latest else "already loaded"
    footnote = _KERNELS_OWN if in_notebook() and inner(model).connection.is_embedded else ""
    surface.settle(model_view(inner(model).info(), took, timed=False, footnote=footnote))
    mark_shown(model)
    return model


@contextlib.contextmanager
def showing_batch(batch: Batch) -> Iterator[None]:
    """Show a bar of the inputs that are done, while the block runs."""
    if batch.total == 0 or not (surface := progress_surface()):
        yield
        return
    pacer, began = Pacer(surface), time.monotonic()
    batch.redraw = lambda: pacer.offer(lambda: _batch_view(batch, began))
    try:
        yield
    finally:
        surface.settle(_batch_view(batch, began))


def _batch_view(batch: Batch, began: float) -> View:
    done, total, seconds = batch.done, batch.total, time.monotonic() - began
    left = seconds * (total - done) / (done - batch.first) if total and batch.first < done < total else None
    details = joined(
        f"{batch.first:,} done before" if batch.first else "",
        _duration(seconds),
        f"{batch.tokens / seconds:,.0f} tokens/s" if batch.tokens else "",
        "" if left is None else f"about {_duration(left)} left",
    )
    count = f"{done:,} of {total:,} {batch.noun}" if total else f"{done:,} {batch.noun}"
    gauge = View(bar(done, total), f"{text_bar(done, total)} ") if total else View("", "")
    html = f"<div>{gauge.html}{count} {muted(f'· {details}')}</div>"
    return framed([View(html, gauge.text + joined(count, details))])


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
