"""Views of a model: its progress while it loads, which rank holds which layers, and its log."""

import time
from collections.abc import Iterator, Sequence

from exo_jupyter.display.markup.elements import (
    BAD,
    BUSY,
    GOOD,
    PREFORMATTED,
    WARNING,
    View,
    alert,
    bar,
    block,
    escape,
    escape_code,
    framed,
    grid,
    heading,
    joined,
    mark,
    muted,
    plain,
    printable,
    remark,
    table,
    text_bar,
    text_table,
)
from exo_jupyter.display.views.placement import (
    adapter_facts,
    draft_fact,
    held_span,
    left_out_view,
    strip,
    transport_fact,
    unit,
)
from exo_jupyter.protocol.status import LogLine, ModelInfo, ProgressLine
from exo_jupyter.protocol.units import counted, size

_STATUS_STYLES = {"ready": GOOD, "loading": BUSY, "restarting": WARNING, "failed": BAD}
_STRIP_PIXELS, _STRIP_PIXELS_BESIDE_TIMES = 288, 180
_NO_MODELS = "No model is loaded. Start one with %exo load or exo.load()."
_EMPTY = "Nothing has been logged."


def model_view(info: ModelInfo, aside: str = "", *, timed: bool = True, footnote: str = "") -> View:
    """A model's stages while it loads, and else its ranks. `aside` is added to the heading."""
    parts = [_heading(info, aside)]
    if info.stages:
        parts.append(stages_view(info.stages, running=info.status in ("loading", "restarting")))
    elif info.ranks:
        parts.append(_ranks(info, timed))
    parts += map(alert, _troubles(info, timed))
    if info.error:
        error = f'<pre style="{PREFORMATTED};margin-top:6px">{escape_code(info.error)}</pre>'
        parts.append(View(error, info.error))
    if info.status == "ready":
        parts += [left_out_view(info.left_out), remark(info.engine_note), remark(info.warning)]
    return framed([*parts, remark(footnote)])


def models_view(infos: Sequence[ModelInfo]) -> View:
    views = [model_view(info) for info in infos] or [View(block(muted(_NO_MODELS)), _NO_MODELS)]
    return View("".join(view.html for view in views), "\n\n".join(view.text for view in views))


def _heading(info: ModelInfo, aside: str) -> View:
    facts = []
    if info.status == "ready":
        facts = [
            info.model_type,
            counted(info.n_layers, "layer"),
            "tensor split" if any(rank.portion for rank in info.ranks) else "",
            transport_fact(len(info.ranks), info.transport, info.exposure),
            "" if info.dtype == "auto" else info.dtype,
            f"{info.bits} bits" if info.bits else "",
            f"{info.cache_bits}-bit cache" if info.cache_bits else "",
            draft_fact(info.draft),
            *adapter_facts([each.name for each in info.adapters], info.base),
            f"context {info.context:,}",
            f"revision {info.revision[:8]}" if info.revision else "",
        ]
    if info.status in ("ready", "restarting") and info.requests:
        facts.append(counted(info.requests, "request"))
    if info.restarts:
        facts.append(counted(info.restarts, "restart"))
    style = _STATUS_STYLES.get(info.status, "opacity:0.5")
    return heading(info.name, info.status, style, joined(*facts, aside))


def _ranks(info: ModelInfo, timed: bool) -> View:
    rows = []
    for rank in info.ranks:
        picture = strip(rank, info.ranks, _STRIP_PIXELS_BESIDE_TIMES if timed else _STRIP_PIXELS)
        facts = [rank.host, rank.engine, size(rank.weight_bytes), size(rank.memory) if rank.memory else "–"]
        row = [plain(str(rank.rank)), plain(held_span(rank)), picture, *map(plain, facts)]
        if timed:
            style = WARNING if rank.rank == info.slowest_rank else ""
            row += [plain(_duration(rank.compute_seconds), style), plain(_duration(rank.wait_seconds))]
        rows.append(row)
    headings = ("Rank", unit(info.ranks), "", "Host", "Engine", "Weights", "Memory")
    return grid(rows, (*headings, "Compute", "Wait") if timed else headings)


def _troubles(info: ModelInfo, timed: bool) -> Iterator[str]:
    for rank in info.ranks:
        if rank.stalled_seconds:
            yield f"Rank {rank.rank} on {rank.host} is stalled: {rank.stalled_seconds:,.0f} s in one step."
        elif timed and rank.rank == info.slowest_rank and info.status == "ready":
            remedy = (
                "The others wait for it in every layer."
                if rank.portion
                else "--split can give it fewer layers."
            )
            yield f"Rank {rank.rank} on {rank.host} is the slowest. {remedy}"
    if info.last_loss and info.status in ("ready", "restarting"):
        yield f"Last loss: {info.last_loss.splitlines()[0]}"


def _duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 36_000 else f"{seconds / 3600:,.0f} h"


def stages_view(stages: Sequence[ProgressLine], running: bool) -> View:
    html_rows, text_rows = [], []
    for stage in stages:
        sign, style = ("✓", GOOD) if stage.finished else ("›", BUSY) if running else ("×", BAD)
        html, text = muted(stage.activity), stage.activity
        if stage.total:
            words = joined(f"{size(stage.done)} of {size(stage.total)}", stage.activity)
            html = bar(stage.done, stage.total) + muted(words)
            text = f"{text_bar(stage.done, stage.total)} {words}"
        label = mark(sign, style) + escape(stage.label)
        html_rows.append([label, f'<div style="white-space:normal">{html}</div>'])
        text_rows.append([f"{sign} {stage.label}", text])
    return View(table(html_rows), "\n".join(text_table(text_rows)))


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
