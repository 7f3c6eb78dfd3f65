"""The pictures of research look the same live, and in a saved notebook that is not trusted."""

import nbformat
import pytest
from playwright.sync_api import expect

from tests.references import tiny

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

SETUP = """import exo_jupyter as exo
model = exo.load({folder!r}, ranks=1)
rounded = exo.load({folder!r}, ranks=1, dtype="bfloat16", name="rounded")
texts = ["One <b>text</b>", "And another"]
trace = model.trace(texts[0], capture="router")
found = model.harvest(texts, layers=1, to="acts", progress=False)"""
PICTURES = {
    'trace.attribute("a", minus="b")': "Logit attribution",
    "found.top(1, 0, k=3)": "Strongest examples",
    "trace.router": "Load by layer",
    "exo.compare(model, rounded, texts, progress=False)": "Drift",
}
MARKS = """output => [...output.querySelectorAll("[title]")].map(mark => {
  const box = mark.getBoundingClientRect();
  return [mark.title, Math.round(box.width), Math.round(box.height), getComputedStyle(mark).backgroundColor];
})"""


def marks_of(lab):
    """For each picture, the tooltip, size and colour of every mark."""
    outputs = [lab.output(cell) for cell in range(1, 1 + len(PICTURES))]
    for output, title in zip(outputs, PICTURES.values(), strict=True):
        expect(output).to_contain_text(title)
    return [output.evaluate(MARKS) for output in outputs]


def test_every_mark_keeps_its_size_colour_and_tooltip(lab, tmp_path):
    lab.write("live.ipynb", SETUP.format(folder=str(tiny.write(tmp_path, "mixtral"))), *PICTURES)
    lab.open("live.ipynb")
    lab.command("notebook:run-all-cells")
    live = marks_of(lab)
    for marks in live:
        assert len({colour for *_, colour in marks}) > 3
        assert all(width and height for _, width, height, _ in marks)

    lab.command("docmanager:save")
    saved = nbformat.read(lab.server.root / "live.ipynb", 4)
    saved.metadata["from"] = "a stranger"  # which voids its signature
    nbformat.write(saved, lab.server.root / "saved.ipynb")
    lab.open("saved.ipynb")
    assert not lab.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(1).trusted")
    assert marks_of(lab) == live
