"""Text in any script, and pictures, keep their layout in a stranger's notebook and in an export."""

import nbconvert
import nbformat
import pytest

import exo_jupyter as exo
from exo_jupyter.display.presenter import view_of
from exo_jupyter.display.views.answer import Presentation, ShownAnswer, answer_view
from exo_jupyter.notebook.widgets.inspector.pictures import pictured_cache
from exo_jupyter.notebook.widgets.inspector.readings import CacheMeter, Focus

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

ANSWER = "# אא One בב\nגג Two דד\n\n- הה Three וו\n\n> זז Four חח\n\nLeft טט end\n\n```\nx יי y\n```"
# Where the first occurrence of each word lies, as shares of the output's width. It needs no glyphs.
PLACES = """(output, words) => {
  const whole = output.getBoundingClientRect();
  return words.map(word => {
    const walker = document.createTreeWalker(output, NodeFilter.SHOW_TEXT);
    while (!walker.nextNode().data.includes(word));
    const [node, range] = [walker.currentNode, document.createRange()];
    range.setStart(node, node.data.indexOf(word));
    range.setEnd(node, node.data.indexOf(word) + word.length);
    return (range.getBoundingClientRect().right - whole.left) / whole.width;
  });
}"""


def check(page):
    outputs = page.locator(".jp-OutputArea-output")
    answer, strip, picture = (outputs.nth(index) for index in range(3))
    for output, line in [
        *((answer, each) for each in ("אא One בב", "גג Two דד", "הה Three וו", "זז Four חח")),
        (strip, "א ב Q ג"),
    ]:
        places = output.evaluate(PLACES, line.split())
        assert places == sorted(places, reverse=True), line
        assert places[0] > 0.7, line
    for line in ("Left טט end", "x יי y"):
        places = answer.evaluate(PLACES, line.split())
        assert places == sorted(places), line
        assert places[0] < 0.3, line

    assert picture.evaluate("each => each.scrollWidth <= each.clientWidth")
    assert picture.get_by_role("img").evaluate("img => img.decode().then(() => img.naturalWidth)") > 1000
    box, tick = picture.get_by_role("img").bounding_box(), picture.get_by_title("positions 1–3").first
    assert box["height"] == 4 * 24
    assert tick.text_content() == "東"
    assert tick.bounding_box()["x"] == pytest.approx(box["x"] + box["width"] / 7, abs=4)
    assert 0 < tick.bounding_box()["y"] - box["y"] - box["height"] < 24
    bar = picture.get_by_text("low", exact=True).locator("+ span")
    assert "gradient" in bar.evaluate("each => getComputedStyle(each).backgroundImage")


def test_directions_and_pictures_survive_the_sanitiser_and_an_export(lab, tiny_folder):
    with exo.load(tiny_folder) as model:
        cache = model.prefill("東京")
        views = [
            answer_view(ShownAnswer(ANSWER), "", Presentation()),
            view_of(model.prefill("\nאב Q ג")),
            pictured_cache(CacheMeter().read(cache, Focus())),
        ]
    lab.write("stranger.ipynb", *["pass"] * len(views))
    notebook = nbformat.read(lab.server.root / "stranger.ipynb", 4)
    for cell, view in zip(notebook.cells, views, strict=True):
        cell.outputs = [nbformat.v4.new_output("display_data", view.bundle())]
    nbformat.write(notebook, lab.server.root / "stranger.ipynb")
    lab.open("stranger.ipynb")
    assert not lab.page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(0).trusted")
    check(lab.page)

    with lab.page.context.new_page() as exported:
        exported.set_viewport_size({"width": 420, "height": 2000})
        exported.route("**/*", lambda route: route.abort())  # an export names scripts on other hosts
        exported.set_content(nbconvert.HTMLExporter().from_notebook_node(notebook)[0])
        check(exported)
