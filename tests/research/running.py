"""Runs the notebooks, each in a new kernel. They share one server, and so the models that it holds."""

import contextlib
import json
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.support.jupyter import Server

FOLDER = Path(__file__).parents[2] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", 4)


@contextlib.contextmanager
def serving(root):
    """Yields the environment of a new server's kernels. They see none of the user's hosts and settings."""
    with Server(root, environment={"XDG_CONFIG_HOME": str(root / "config")}) as server:
        with server.kernel() as kernel:
            environment = kernel.value("dict(__import__('os').environ)")
        yield environment


def run(notebook, environment, expression="None"):
    """Replaces the notebook's outputs, and returns what `expression` is after the last cell, through JSON.

    A cell with the tag "after-restart" gets a new kernel, as the text before it asks of the reader.
    """
    parts = [[]]
    for cell in notebook.cells:
        if "after-restart" in cell.metadata.get("tags", ()):
            parts.append([])
        parts[-1].append(cell)
    probe = nbformat.v4.new_code_cell(
        f"print(__import__('json').dumps({expression}, default=lambda array: array.tolist()))"
    )
    parts[-1].append(probe)
    for cells in parts:
        part = nbformat.v4.new_notebook(metadata=notebook.metadata.copy())
        part.cells = cells
        client = NotebookClient(part, startup_timeout=240, record_timing=False, store_widget_state=False)
        client.execute(env=environment, cwd=FOLDER)
        for cell in cells:
            if cell.cell_type == "code":
                cell.outputs = _to_keep(cell.outputs)
    return json.loads(probe.outputs[0].text)


def _to_keep(outputs):
    kept = []
    for output in outputs:
        data = output.get("data", {})
        for kind in data.keys() & {"text/plain", "text/html"}:
            data[kind] = data[kind].replace(sys.prefix, ".venv")  # doctor names the Python
        if "text" in output and kept and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        elif "exo_copy" in output.get("metadata", {}) and not data["text/plain"]:
            continue  # room for a longer transcript
        elif WIDGET not in data:  # a widget ends with its kernel; its static copy follows it
            kept.append(output)
    return kept
