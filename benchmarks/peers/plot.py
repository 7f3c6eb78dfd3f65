"""The picture of the comparison with llama.cpp and OpenVINO."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from benchmarks.figures import LARGE, MEDIUM, size_of
from benchmarks.peers.programs import LLAMA, OPENVINO, OURS, WIDTHS
from benchmarks.peers.results import PHASES, Speeds, faster_peer, recorded

PICTURE = Path(__file__).parents[2] / "docs" / "peers.svg"

_SOURCES = (MEDIUM, LARGE)
_COLOURS = {OURS: "#1f6fb2", LLAMA: "#b9c0c8", OPENVINO: "#6b747e"}
_BAR = 0.28  # of the distance between two widths


def draw(path: Path = PICTURE) -> bool:
    """From the latest speeds. It draws nothing unless all are there, and were measured alike."""
    results = {(source, bits): recorded(source, bits) for source in _SOURCES for bits in WIDTHS}
    method, *others = {method for _, method in results.values()}
    if others or not method:
        return False
    canvas = Canvas((9, 6), layout="constrained")
    grid = canvas.subplots(len(_SOURCES), len(PHASES), gridspec_kw={"wspace": 0.08, "hspace": 0.08})
    for row, source in zip(grid, _SOURCES, strict=True):
        for axes, phase in zip(row, PHASES, strict=True):
            axes.set_title(f"SmolLM2-{size_of(source)}, {phase}", fontsize=11)
            _panel(axes, {bits: results[source, bits][0] for bits in WIDTHS}, phase)
    canvas.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    canvas.supxlabel(f"Tokens a second, and our ratio to the faster peer\n{method}", fontsize=9)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):  # small, and stable in a diff
        canvas.savefig(path, metadata={"Date": None})
    return True


def _panel(axes: Axes, widths: dict[int, Speeds], phase: str) -> None:
    index = PHASES.index(phase)
    for place, (name, colour) in enumerate(_COLOURS.items(), -1):
        rates = [speeds[name][index] for speeds in widths.values()]
        bars = axes.bar([i + place * _BAR for i in range(len(rates))], rates, _BAR, color=colour, label=name)
        axes.bar_label(bars, [f"{rate:.{int(rate < 100)}f}" for rate in rates], fontsize=8)
    ticks = [
        f"{WIDTHS[bits]}\n{speeds[OURS][index] / speeds[faster_peer(speeds, phase)][index]:.2f}×"
        for bits, speeds in widths.items()
    ]
    axes.set_xticks(range(len(ticks)), ticks)
    axes.set(yticks=[], ymargin=0.12)
    axes.spines[["top", "right", "left"]].set_visible(False)
