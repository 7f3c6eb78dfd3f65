"""The base of every widget, which leaves something to read where there is no kernel."""

import functools
import re
import threading
import uuid
from typing import Any, Literal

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
_LONGEST_HTML = 30_000  # characters
_INERT_IN_MARKDOWN = {ord(sign): f"&#{ord(sign)};" for sign in "\n\r$\\`~@"}


class SavedWidget(anywidget.AnyWidget):
    """A widget that is followed by a static copy, in outputs of its own, which is hidden while it lives.

    One output with both would not do. JupyterLab prefers a dead widget to any fallback, and updating the
    output rebuilds the view, which loses the focus and what was being typed.
    """

    # The outputs that the copy takes. Only whole ones can be updated, so one that grows is kept in several.
    copy_outputs = 1

    # A reloaded page has forgotten the display ids. By these versions, widgets/shared/saved.ts notices that.
    _copy = traitlets.Dict().tag(sync=True)

    def __init__(self, **traits: object) -> None:
        self._copy_id = f"exo-copy-{uuid.uuid4().hex}"
        self._copy_lock = threading.Lock()
        self._views = [View("", "")] * self.copy_outputs
        self._versions = [0] * self.copy_outputs
        self._is_shown = self._is_forgotten = False
        super().__init__(_copy={"id": self._copy_id, "versions": list(self._versions)}, **traits)
        self.on_msg(self._resend_copy)

    def keep(self, *views: View) -> None:
        """Make `views`, one for each output, what the notebook saves. Safe from any thread."""
        with self._copy_lock:
            for index, view in enumerate(views):
                if view != self._views[index]:
                    self._views[index] = view
                    self._versions[index] += 1
                    if self._is_shown:
                        self._publish(index, update=True)
                    if self._is_forgotten:
                        self._send_copy(index)
            self._copy = {"id": self._copy_id, "versions": list(self._versions)}

    def saved(self, index: int = 0) -> dict[str, str]:
        """What one output of the copy holds."""
        html, text = self._views[index]
        kind, style = ("exo-copy-rest", "") if index else ("exo-copy", _HIDE_DEAD)
        html = f'<div class="{kind} {self._copy_id}">{style}{html}</div>'
        if index and len(html) > _LONGEST_HTML:
            return {"text/markdown": _as_markdown(html), "text/plain": text}
        return View(html, text).bundle()

    def show(self, holder_id: str | None = None) -> None:
        """Display the widget and its copy. `holder_id` is the `model_id` of a box that holds the widget."""
        reference = {"model_id": holder_id or self.model_id, "version_major": 2, "version_minor": 0}
        display({_WIDGET: reference, "text/html": "<span></span>", "text/plain": ""}, raw=True)
        with self._copy_lock:
            self._is_shown = True
            for index in range(self.copy_outputs):
                self._publish(index, update=False)

    def _metadata(self, index: int) -> dict[str, object]:
        return {"exo_copy": {"id": self._copy_id, "index": index, "version": self._versions[index]}}

    def _publish(self, index: int, update: bool) -> None:
        metadata, transient = self._metadata(index), {"display_id": f"{self._copy_id}-{index}"}
        display(self.saved(index), raw=True, metadata=metadata, transient=transient, update=update)

    def _send_copy(self, index: int) -> None:
        self.send({"link": "copy", "data": self.saved(index), "metadata": self._metadata(index)})

    def _resend_copy(self, _: object, message: dict[str, Any], buffers: object) -> None:
        """A page has missed updates. It gets later ones unasked, since a busy kernel would not hear it."""
        if message.get("link") == "copy":
            with self._copy_lock:
                self._is_forgotten = True
                for index in message["outputs"]:
                    self._send_copy(index)


def _as_markdown(html: str) -> str:
    """The same HTML as one block of Markdown, with its headings as bold paragraphs.

    Whenever an output changes, JupyterLab parses all the HTML of its cell again for the table of contents, at
    half a second for a megabyte. It passes quickly over such a block.
    """
    plain = re.sub(r"</h[1-6]>", "</b></p>", re.sub(r"<h[1-6]\b([^>]*)>", r"<p\1><b>", html))
    return plain.translate(_INERT_IN_MARKDOWN)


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
