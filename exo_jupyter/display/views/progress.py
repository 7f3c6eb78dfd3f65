"""Lines of progress."""

from collections.abc import Sequence

from exo_jupyter.display.markup.elements import (
    BAD,
    BUSY,
    GOOD,
    View,
    bar,
    escape,
    joined,
    mark,
    muted,
    table,
    text_bar,
    text_table,
)
from exo_jupyter.protocol.status import ProgressLine
from exo_jupyter.protocol.units import size


def stages_view(stages: Sequence[ProgressLine], running: bool) -> View:
    html_rows, text_rows = [], []
    for stage in stages:
        sign, style = ("✓", GOOD) if stage.finished else ("›", BUSY) if running else ("×", BAD)
        html, text = muted(stage.activity), stage.activity
        if stage.total:
            words = joined(f"{size(stage.done)} of {size(stage.total)}", stage.activity)
            html = bar(stage.done, stage.total) + muted(words)
            text = f"{text_bar(stage.done, stage.total)} {words}"
        html_rows.append(
            [mark(sign, style) + escape(stage.label), f'<div style="white-space:normal">{html}</div>']
        )
        text_rows.append([f"{sign} {stage.label}", text])
    return View(table(html_rows), "\n".join(text_table(text_rows)))
