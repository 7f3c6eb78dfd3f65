"""A full context in the inspector: JupyterLab in Chromium, a server, a kernel and two ranks."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import SMALL, Figure, random_tokens
from tests.browser.lab import find_chromium, running_lab

_TOKENS = 8192
_SETUP = f"""\
import exo_jupyter as exo
cache = exo.load({SMALL!r}, ranks=2).prefill({random_tokens(_TOKENS)})"""
# From running the cell to the first frame that has the map. The passage is written when that is drawn.
_OPEN = """async () => {
    const notebook = jupyterapp.shell.currentWidget.content;
    const isDrawn = () => document.querySelector(".exo-passage [data-position]");
    notebook.activeCellIndex = 1;
    await jupyterapp.commands.execute("notebook:clear-cell-output");
    while (isDrawn()) await new Promise(requestAnimationFrame);
    const began = performance.now();
    jupyterapp.commands.execute("notebook:run-cell");
    while (!isDrawn()) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return performance.now() - began;
}"""
# Half of the tokens are in view, which is the most work for a frame. Returns the time that each took.
_PAN = """async () => {
    const canvas = document.querySelector(".exo-inspector canvas");
    const place = () => document.querySelector(".exo-track > div").style.marginLeft;
    canvas.dispatchEvent(new KeyboardEvent("keydown", {key: "+"}));
    const times = [await new Promise(requestAnimationFrame)], places = new Set();
    for (let frame = 0; frame < 120; frame++) {
        canvas.dispatchEvent(new WheelEvent("wheel", {deltaX: frame < 60 ? 5 : -7}));
        times.push(await new Promise(requestAnimationFrame));
        places.add(place());
    }
    if (places.size < 100) throw new Error("The map did not move with each frame.");
    return times.slice(1).map((time, index) => time - times[index]);
}"""


def full_context(rounds: int) -> Iterator[Figure]:
    if not find_chromium():
        print("Skipped inspector: there is no chromium on PATH.", file=sys.stderr)
        return
    with tempfile.TemporaryDirectory() as folder, running_lab(Path(folder), height=1000) as lab:
        lab.write("full.ipynb", _SETUP, "display(cache)")
        lab.open("full.ipynb")
        lab.command("notebook:run-cell")
        openings, frames = [], []
        for _ in range(1 + rounds):
            openings.append(lab.page.evaluate(_OPEN))
            frames += lab.page.evaluate(_PAN)
    first, *later = openings
    name = "Opening the inspector on 8,192 tokens by 30 layers"
    yield Figure(f"{name}, ms, against 1,000", statistics.median(later), 1000, at_most=1.2)
    yield Figure(f"{name}, as a kernel's first widget", first, 1000, at_most=2)
    yield Figure("Panning it, frames a second, against 60", 1000 / statistics.mean(frames), 60, at_least=0.8)
    slowest = statistics.quantiles(frames, n=20)[-1]
    yield Figure("Its frames at the 95th percentile, ms, against two at 60 Hz", slowest, 33.4, at_most=1)
