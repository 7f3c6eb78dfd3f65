"""The table of engines."""

from collections.abc import Sequence

from exo_jupyter.client.engines import EngineInfo
from exo_jupyter.display.markup.elements import GOOD, View, escape, framed, grid, mark, muted, plain, remark

_HEADINGS = ("Engine", "Available", "Capabilities", "Runs")


def engines_view(engines: Sequence[EngineInfo]) -> View:
    lacking = (remark(_lack(engine)) for engine in engines if not engine.available)
    return framed([grid([_row(engine) for engine in engines], _HEADINGS), *lacking])


def _row(engine: EngineInfo) -> list[View]:
    where = f"on {engine.gpu or 'the CPU'}"
    yes = View(mark("✓", GOOD) + escape(where), f"yes, {where}")
    return [
        plain(engine.name),
        yes if engine.available else View(mark("✗", "opacity:0.5") + muted("no"), "no"),
        plain(", ".join(engine.capabilities) or "–"),
        View(muted(engine.summary), engine.summary),
    ]


def _lack(engine: EngineInfo) -> str:
    remedy = f" Install it with `{engine.install}`." if engine.install else ""
    return f"{engine.name} is not available: {engine.reason}.{remedy}"
