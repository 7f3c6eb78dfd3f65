"""Reads the parts of a widget's code that a page loads when it needs them, from the server or a kernel."""

from exo_jupyter.protocol.build import PACKAGE
from exo_jupyter.protocol.errors import ExoError


def widget_part(file: str) -> str:
    """Its name has a digest of its text, so another installation has the same text or none."""
    for path in (PACKAGE / "static" / "parts").glob("*.js"):
        if path.name == file:
            return path.read_text("utf-8")
    raise ExoError(f"This exo-jupyter has no part {file!r}. If it was upgraded, restart the kernel.")
