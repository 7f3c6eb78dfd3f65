"""Makes the pictures in docs/images from a real JupyterLab. Run it with `make screenshots`."""

import io
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Locator

from tests.browser.lab import Lab, running_lab

_IMAGES = Path(__file__).parents[1] / "docs" / "images"
_CELLS = (
    "%load_ext exo_jupyter\nmodel = %exo load HuggingFaceTB/SmolLM2-360M-Instruct --ranks 2",
    'chat = %exo chat --system "Be brief." --temperature 0 --max-tokens 120',
    'text = "The code word is walrus. Paris is in France, and Rome is in Italy. The code word is"\n'
    "cache = model.prefill(text)\ncache",
    'model.trace("When Mary and John went to the store, John gave a drink to")',
)


def main() -> None:
    _IMAGES.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_lab(Path(folder), height=2600, device_scale_factor=1.5) as lab,
    ):
        lab.write("chat.ipynb", *_CELLS)
        lab.open("chat.ipynb")
        lab.command("application:toggle-left-area")
        lab.command("notebook:run-all-cells")
        _inspector(lab)
        _trace(lab)
        chat = lab.page.get_by_role("region", name="Chat")
        _ask(chat, "Why is the sky blue?")
        _alternatives(lab, chat)
        _overview(lab, chat)
        assert not lab.errors, lab.errors


def _inspector(lab: Lab) -> None:
    inspector = lab.output(2).get_by_role("region", name="Cache inspector")
    tokens = inspector.get_by_label("Text in view").locator("[data-position]")
    tokens.filter(has_text="wal").click()
    tokens.filter(has_text="rus").click(modifiers=["Shift"])
    inspector.get_by_role("button", name="Evict").click()
    inspector.get_by_role("table").wait_for()
    _save(lab, inspector, "inspector")


def _trace(lab: Lab) -> None:
    trace = lab.page.get_by_role("region", name="Trace inspector")
    trace.get_by_role("application", name="every head").click(position={"x": 560, "y": 150})
    lab.page.mouse.move(0, 0)
    _save(lab, trace, "trace")


def _ask(chat: Locator, question: str) -> None:
    box = chat.get_by_role("textbox", name="Message")
    box.fill(question)
    box.press("Enter")
    chat.get_by_role("button", name="Regenerate").wait_for()


def _alternatives(lab: Lab, chat: Locator) -> None:
    lab.theme("Dark")
    _set_height(chat, 330)
    chat.get_by_role("switch").check()
    chat.get_by_role("toolbar", name="Tokens").get_by_role("button").nth(4).click()
    chat.get_by_role("dialog").get_by_role("button").first.wait_for()
    _save(lab, chat, "chat")
    lab.page.keyboard.press("Escape")
    chat.get_by_role("switch").uncheck()
    lab.theme("Light")


def _overview(lab: Lab, chat: Locator) -> None:
    lab.command("exo:show")
    _set_height(chat, 218)
    chat.get_by_role("button", name="Cache").click()
    lab.output(1).locator("canvas").wait_for()
    lab.resize(1440, 1155)
    lab.page.wait_for_timeout(1000)
    lab.page.locator(".jp-Cell").nth(1).evaluate("cell => cell.scrollIntoView()")
    lab.output(1).locator("canvas").hover(position={"x": 560, "y": 120})
    _save(lab, lab.page.locator("#main"), "overview")


def _set_height(chat: Locator, pixels: int) -> None:
    """As dragging its corner would."""
    chat.get_by_role("log").evaluate("(log, pixels) => { log.style.height = `${pixels}px` }", pixels)


def _save(lab: Lab, part: Locator, name: str) -> None:
    lab.page.wait_for_timeout(1500)  # for the canvas, and for the sidebar's next figures
    picture = Image.open(io.BytesIO(part.screenshot())).convert("RGB")
    path = _IMAGES / f"{name}.png"
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE).save(
        path, optimize=True
    )
    print(f"{path}: {path.stat().st_size / 1000:.0f} kB")


main()
