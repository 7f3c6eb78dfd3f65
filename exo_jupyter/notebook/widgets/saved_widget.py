"""The base of every widget, which leaves something to read where there is no kernel."""

import functools
import threading
import uuid
from typing import Literal

import anywidget
import traitlets
from IPython.display import display

from exo_jupyter.display.markup.elements import View
from exo_jupyter.protocol.build import PACKAGE
from exo_jupyter.protocol.errors import ExoError

_WIDGET = "application/vnd.jupyter.widget-view+json"
# In JupyterLab, an output whose widget is gone would otherwise say "model not found" above its copy.
_HIDE_DEAD = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .exo-copy):not(:has(.exo-live))"
    "{display:none}</style>"
)


class SavedWidget(anywidget.AnyWidget):
    """A widget that shows as two outputs: itself, and a static copy that is hidden while it lives.

    One output with both would not do. JupyterLab prefers a dead widget to any fallback, and updating the
    output rebuilds the view, which loses the focus and what was being typed.
    """

    # A reloaded page has forgotten the display ids, so widgets/shared/saved.ts writes this into the notebook.
    _copy = traitlets.Dict().tag(sync=True)

    def __init__(self, **traits: object) -> None:
        self._copy_id = f"exo-copy-{uuid.uuid4().hex}"
        self._copy_lock = threading.Lock()
        self._is_shown = False
        super().__init__(_copy={"id": self._copy_id, "data": {}}, **traits)

    def keep(self, view: View) -> None:
        """Make `view` what the notebook saves. Safe from any thread."""
        html = f'<div class="exo-copy {self._copy_id}">{_HIDE_DEAD}{view.html}</div>'
        data = View(html, view.text).bundle()
        with self._copy_lock:
            if data != self._copy["data"]:
                self._copy = {"id": self._copy_id, "data": data}
                if self._is_shown:
                    self._publish(update=True)

    def show(self, holder_id: str | None = None) -> None:
        """Display the widget and its copy. `holder_id` is the `model_id` of a box that holds the widget."""
        reference = {"model_id": holder_id or self.model_id, "version_major": 2, "version_minor": 0}
        display({_WIDGET: reference, "text/html": "<span></span>", "text/plain": ""}, raw=True)
        with self._copy_lock:
            self._is_shown = True
            self._publish(update=False)

    def _publish(self, update: bool) -> None:
        metadata, transient = {"exo_copy": self._copy_id}, {"display_id": self._copy_id}
        display(self._copy["data"], raw=True, metadata=metadata, transient=transient, update=update)


@functools.cache
def bundle(name: Literal["chat", "inspector"]) -> list[str]:
    """A widget's JavaScript and CSS, which are built from widgets/ when the package is."""
    try:
        return [(PACKAGE / "static" / f"{name}.{kind}").read_text("utf-8") for kind in ("js", "css")]
    except FileNotFoundError as error:
        raise ExoError(
            f"The {name} widget is not built: there is no {error.filename}. "
            "In a checkout, run `make widgets`; otherwise install exo-jupyter again."
        ) from None
