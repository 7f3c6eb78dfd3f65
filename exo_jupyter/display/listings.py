"""Lists that display well. IPython would override the text of a MIME bundle with its own for lists."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from exo_jupyter.client.model import Model
from exo_jupyter.display.markup.elements import View
from exo_jupyter.display.views.hosts import diagnosis_view
from exo_jupyter.display.views.model import log_view, models_view
from exo_jupyter.protocol.diagnosis import Check
from exo_jupyter.protocol.status import LogLine

Item = TypeVar("Item")


class DisplayList(list[Item]):
    def __init__(self, items: Iterable[Item], render: Callable[[Sequence[Item]], View]) -> None:
        super().__init__(items)
        self._render = render

    def _view(self) -> View:
        return self._render(self)

    def _repr_html_(self) -> str:
        return self._view().html

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._view().text)


class Models(DisplayList[Model]):
    """A list of models."""

    def __init__(self, models: Iterable[Model]) -> None:
        super().__init__(models, lambda listed: models_view([model._info() for model in listed]))


class Log(DisplayList[LogLine]):
    """A list of lines, oldest first. Each has `time`, `rank` (None for the Manager) and `text`."""

    def __init__(self, lines: Iterable[LogLine]) -> None:
        super().__init__(lines, log_view)

    def __str__(self) -> str:
        return self._view().text

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} lines>"


class Findings(DisplayList[Check]):
    """A list of checks. Each has `subject`, `name`, `outcome`, `detail` and `fix`."""

    def __init__(self, checks: Iterable[Check]) -> None:
        super().__init__(checks, diagnosis_view)

    @property
    def ok(self) -> bool:
        """Whether none failed. There may be warnings."""
        return all(check.outcome != "failed" for check in self)
