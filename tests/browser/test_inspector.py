"""The inspector in JupyterLab, on 2 ranks."""

import re

import nbconvert
import nbformat
import pytest
from playwright.sync_api import expect

from exo_jupyter.conformance import checkpoints
from tests.browser.inspector_page import InspectorPage
from tests.engines.mlx import architectures

pytestmark = pytest.mark.slow

_TEXT = "The cat <img src=x onerror=alert(1)> sat"
_SCRIPTS = "Привет 東京 café 😀 नमस्ते\nשלום GPU עולם"
_SHOWN = "<s>" + _SCRIPTS.replace("\n", "↵")
_OPAQUE = """canvas => {
    const data = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    return [...new Set(new Uint32Array(data.buffer))].filter(pixel => pixel >>> 24 === 255);
}"""


def run(lab, cell):
    """Returns at once."""
    lab.page.evaluate(
        """cell => {
            jupyterapp.shell.currentWidget.content.activeCellIndex = cell;
            jupyterapp.commands.execute("notebook:run-cell");
        }""",
        cell,
    )


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_a_cache_is_read_edited_followed_and_saved(lab, tiny_folder):
    lab.write(
        "kv.ipynb",
        f"%load_ext exo_jupyter\nmodel = %exo load {tiny_folder} --ranks 2 --name '<b>tiny'\n"
        f"mine = model.prefill({_TEXT!r})",
        "%exo kv",
        "print(f'{mine.key_norms()[1, :, 5].mean():.3g}', len(mine), len(globals().get('mine_fork', '')))",
        "mine.generate(ignore_eos=True, max_tokens=100_000);",
        "model.trace('One, two')",
        "mine.evict([1], layers=0, heads=0); mine.evict([1], layers=1)",
    )
    lab.open("kv.ipynb")
    for cell in range(3):
        run(lab, cell)
    page, inspector = lab.page, lab.page.get_by_role("region", name="Cache inspector")
    canvas, tooltip = inspector.get_by_role("application"), inspector.get_by_role("tooltip")
    text, python = inspector.get_by_label("Text in view"), inspector.get_by_label("Python", exact=True)
    expect(inspector).to_contain_text("Cache of <b>tiny")
    expect(text).to_have_text(f"<s>{_TEXT}")
    expect(lab.output(2)).to_contain_text("41 0")

    canvas.focus()
    press(page, *["ArrowRight"] * 6, "ArrowDown")
    expect(tooltip).to_contain_text("“c” at position 5")
    expect(tooltip).to_contain_text(
        f"heads: {float(lab.output(2).inner_text().split()[0]):g}Layer 1, on rank 0"
    )
    press(page, "Enter")
    expect(tooltip).to_contain_text("Attention from position 5")
    press(page, *["Shift+ArrowRight"] * 3, "Delete")
    expect(python).to_have_text("mine.evict(range(5, 9), missing_ok=True)")
    expect(text).to_contain_text("The 4 evicted<img")
    expect(inspector.get_by_role("table", name="Next token")).to_contain_text("KL divergence")

    box = canvas.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.5, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.7, box["y"] + 40)
    page.mouse.up()
    last = int(re.search(r"tokens at \d+–(\d+)", inspector.inner_text())[1])
    inspector.get_by_role("button", name="Fork").dblclick(delay=100)
    expect(python).to_have_text(f"mine_fork = mine.fork() mine_fork.rewind_to({last + 1})")
    inspector.get_by_role("button", name="Undo").dblclick(delay=100)
    expect(text).to_have_text(f"<s>{_TEXT}")
    run(lab, 2)
    expect(lab.output(2)).to_contain_text(f"41 {last + 1 - 4}")

    text.get_by_title("position 40").click()
    inspector.get_by_role("button", name="Evict").dblclick()
    expect(inspector.get_by_role("note")).to_contain_text("The last token, at position 40, is evicted")
    text.get_by_title("position 39").click()
    inspector.get_by_role("button", name="Rewind").dblclick()
    expect(python).to_have_text("mine.rewind_to(40)")
    expect(inspector.get_by_role("note")).to_be_hidden()

    inspector.get_by_role("button", name="Release").click()
    expect(inspector.get_by_role("alertdialog")).to_contain_text("2 steps can no longer be undone")
    inspector.get_by_role("button", name="Release it").dblclick()
    expect(inspector.get_by_role("button", name="Undo")).to_be_disabled()
    expect(inspector.get_by_role("alert")).to_have_count(0)

    run(lab, 5)
    expect(inspector).to_contain_text("39 to 40 rows per head")
    expect(inspector.get_by_role("table")).to_have_count(0)
    canvas.focus()
    press(page, "Home", "ArrowRight", "ArrowUp")
    expect(tooltip).to_contain_text("Held by 2 of this layer's 4 heads")  # attention has query heads
    press(page, "ArrowDown")
    expect(tooltip).to_contain_text("Evicted from this layer")

    run(lab, 3)
    expect(inspector).to_contain_text(re.compile(r"\d{3} tokens.*generating"))
    values = inspector.get_by_role("button", name="Value norm")
    values.click()
    expect(values).to_contain_class("exo-awaited")  # although the busy kernel has not heard of it
    lab.command("notebook:interrupt-kernel")
    expect(inspector).not_to_contain_text("generating")
    for _ in range(3):
        inspector.get_by_role("button", name="Zoom in").click()
    canvas.hover()
    page.mouse.wheel(-1e6, 0)
    expect(text).to_contain_text("<s>The cat")
    inspector.get_by_role("button", name="Show all").click()

    run(lab, 4)
    trace = page.get_by_role("region", name="Trace inspector")
    trace.get_by_role("application", name="every head").focus()
    press(page, "End", "ArrowDown")
    expect(trace.locator("strong").last).to_have_text("Layer 3, head 1")
    trace.get_by_role("button", name="Logit lens").click()
    trace.get_by_role("application", name="Logit lens").focus()
    press(page, "Home", "ArrowRight")
    expect(trace.get_by_role("tooltip")).to_contain_text("After “O”, at layer 0")

    lab.command("docmanager:save")
    saved = nbformat.read(lab.server.root / "kv.ipynb", 4)
    html, _ = nbconvert.HTMLExporter(template_name="basic").from_notebook_node(saved)
    with page.context.new_page() as exported:
        exported.set_content(html)
        for name in ("Heat map of layers by tokens", "attention of each head"):
            picture = exported.get_by_role("img", name=name)
            assert picture.evaluate("img => img.decode().then(() => img.naturalWidth)") > 400


@pytest.mark.exhaustive
def test_unusual_layers_refusals_and_the_theme(lab, tmp_path):
    folder = architectures.write_checkpoint("qwen3_next", tmp_path / "hybrid", 320)
    checkpoints.write_tokenizer(folder)
    lab.write(
        "hybrid.ipynb",
        f"import exo_jupyter as exo\nmodel = exo.load({str(folder)!r}, ranks=2, engine='mlx')\n"
        "display(model.prefill('Hello there'))",
    )
    lab.open("hybrid.ipynb")
    run(lab, 0)
    page, inspector = lab.page, lab.page.get_by_role("region", name="Cache inspector")
    canvas = inspector.get_by_role("application")
    canvas.hover(position={"x": 200, "y": 30})
    expect(inspector.get_by_role("tooltip")).to_contain_text("It holds a recurrent state")
    inspector.get_by_title("position 3").click()
    inspector.get_by_role("button", name="Evict").click()
    expect(inspector.get_by_role("alert")).to_contain_text("Rows cannot be evicted")
    inspector.get_by_role("button", name="Fork").click()
    expect(inspector.get_by_role("alert")).to_contain_text(["Rows cannot be evicted", "cannot be rewound"])
    inspector.get_by_role("button", name="Dismiss").first.click()
    expect(inspector.get_by_role("alert")).to_contain_text("Forking failed")

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    expect(inspector).to_contain_text("Its kernel has ended")
    expect(inspector.get_by_text("Disconnected", exact=True)).to_be_visible()
    for name in ("Evict", "Fork", "Value norm"):
        expect(inspector.get_by_role("button", name=name)).to_be_disabled()

    dark = 0xFF212121  # the theme's background, which parts the ranks
    assert dark not in canvas.evaluate(_OPAQUE)
    try:
        lab.theme("Dark")
        page.wait_for_function(f"canvas => ({_OPAQUE})(canvas).includes({dark})", arg=canvas.element_handle())
    finally:
        lab.theme("Light")
    lab.errors[:] = [each for each in lab.errors if "api/kernels/" not in each]  # asked just as it ended


@pytest.mark.exhaustive
def test_any_script_and_a_model_that_is_lost_and_unloaded(lab, tiny_folder):
    load = f"model = exo.load({str(tiny_folder)!r}, ranks=2)"
    lab.write(
        "lost.ipynb",
        f"import os, exo_jupyter as exo\n{load}\ncache = model.prefill({_SCRIPTS!r})\ncache",
        "model.trace('東京 ' * 6, capture=['residual'])",
        "os.kill(model.ranks[1].pid, 9)",
        "model.unload()",
        f"{load};",
    )
    lab.open("lost.ipynb")
    run(lab, 0)
    page, inspector = lab.page, InspectorPage(lab.page)
    expect(inspector.passage).to_have_text(_SHOWN)
    assert inspector.positions == list(range(1 + len(_SCRIPTS.encode())))
    hebrew, latin, last = (
        inspector.passage.get_by_text(letter, exact=True).bounding_box()["x"] for letter in "שGע"
    )
    assert hebrew > latin > last

    inspector.head.select_option("1")
    expect(inspector.head).not_to_contain_class("exo-awaited")
    inspector.click(15)
    expect(inspector.root).to_contain_text(r"What “\x9d” (2 of 3 in “東”) attends to")
    expect(inspector.head).to_have_value("2")  # the first query head that reads it
    inspector.select(14, 19)
    expect(inspector.root).to_contain_text("6 tokens at 14–19: “東京”")
    expect(inspector.head).to_have_value("1")
    inspector.select(15)
    inspector.button("Evict").click()
    expect(inspector.passage).to_contain_text(r"\xe61 evicted\xb1京")

    run(lab, 1)
    trace = page.get_by_role("region", name="Trace inspector")
    trace.get_by_role("application", name="Logit lens").press("End")
    page.keyboard.press("ArrowLeft")
    expect(trace.get_by_role("tooltip")).to_contain_text("(3 of 3 in “京”)")

    run(lab, 2)
    expect(inspector.banner).to_contain_text("is restarting")
    inspector.wait()
    inspector.button("Undo").click()
    expect(inspector.passage).to_have_text(_SHOWN)

    inspector.root.evaluate("root => root.style.width = '304px'")  # as in a window of 420
    assert inspector.root.evaluate("root => root.scrollWidth <= root.clientWidth")

    run(lab, 3)
    expect(inspector.banner).to_contain_text("run the cell that made the cache again")
    assert (inspector.liveness, inspector.measure) == ("gone", "Key norm")
    assert not any(map(inspector.can, ["Value norm", "Evict", "Fork", "Undo"]))
    expect(trace.get_by_role("note")).to_contain_text("Other pages of the lens need the model")
    expect(trace).to_have_attribute("data-liveness", "current")
    run(lab, 4)
    trace.get_by_role("button", name="Earlier tokens").click()
    expect(trace).to_contain_text("Positions 0–10")
    assert inspector.liveness == "gone"
