"""What the client asks of `display`, which imports the client and so cannot be imported by it.

exo_jupyter/__init__.py connects the two, and `display/presenter.py` does what is declared here.
Every rank imports this module, so it names no class of the package.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")


class Presenter(Protocol):
    """Renders the client's objects, and shows the progress of its slow calls wherever someone watches."""

    def bundle_of(self, value: object) -> dict[str, str]: ...

    def show_stream(self, stream: Any) -> object: ...

    def show_load(self, start: Callable[..., Any]) -> Any: ...

    def showing_batch(self, batch: Any) -> AbstractContextManager[None]: ...

    def show_wait(self, label: str, doing: str, work: Callable[[], Item], keep: bool = False) -> Item: ...


_load: Callable[[], Presenter]


def install(load: Callable[[], Presenter]) -> None:
    """Name the presenter. `load` is only called when something is displayed, so it may import much."""
    global _load
    _load = load


def presenter() -> Presenter:
    return _load()


class Displayed:
    """An object whose view is all that IPython shows of it, in a notebook and on a terminal."""

    def _repr_mimebundle_(self, **selection: object) -> dict[str, str]:
        return presenter().bundle_of(self)


class DisplayedAsHtml:
    """An object that shows as its view in a notebook, and keeps its repr as its text."""

    def _repr_html_(self) -> str:
        return presenter().bundle_of(self)["text/html"]


class DisplayList(list[Item], DisplayedAsHtml):
    """A list that displays as one view. IPython would replace the text of a MIME bundle for any list."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(presenter().bundle_of(self)["text/plain"])
