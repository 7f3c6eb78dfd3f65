"""A model's log."""

import time
from collections.abc import Sequence

from exo_jupyter.display.markup.elements import PREFORMATTED, View, block, escape_code, muted, printable
from exo_jupyter.protocol.status import LogLine

_EMPTY = "Nothing has been logged."


def log_view(lines: Sequence[LogLine]) -> View:
    if not lines:
        return View(block(muted(_EMPTY)), _EMPTY)
    rows = [(_origin(line), line.text) for line in lines]
    html = "\n".join(muted(origin) + escape_code(text) for origin, text in rows)
    return View(
        block(f'<pre style="{PREFORMATTED};max-height:420px;overflow-y:auto">{html}</pre>'),
        printable("\n".join(origin + text for origin, text in rows)),
    )


def _origin(line: LogLine) -> str:
    source = "manager" if line.rank is None else f"rank {line.rank}"
    return f"{time.strftime('%H:%M:%S', time.localtime(line.time))}  {source:<7}  "
