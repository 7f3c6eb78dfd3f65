"""Views of a harvest, and of a feature's strongest examples in their texts."""

import math

import numpy as np

from exo_jupyter.client.facade import inner
from exo_jupyter.client.harvest.layout import INDEX
from exo_jupyter.client.harvest.reader import Examples, Harvest, Passage
from exo_jupyter.display.clusters import clusters
from exo_jupyter.display.markup.charts import UNDER_TEXT, Scale
from exo_jupyter.display.markup.direction import directed, direction_of
from exo_jupyter.display.markup.elements import (
    GOOD,
    WARNING,
    View,
    alert,
    code,
    framed,
    grid,
    heading,
    joined,
    muted,
    plain,
    remark,
    text_table,
    tooltip,
)
from exo_jupyter.display.views.tokens import token_code, token_html, visible, written
from exo_jupyter.protocol.units import counted, size

_SHOWN_EXAMPLES, _SHOWN_LAYERS = 100, 8
_CELL = "padding:3px 14px 3px 0;vertical-align:top;font-weight:normal;max-width:none;line-height:20px"
_NUMBER = f"{_CELL};text-align:right;white-space:nowrap"
_ELLIPSIS = '<span style="opacity:0.5">…</span>'


def harvest_view(harvest: Harvest) -> View:
    manifest, counts = inner(harvest), inner(harvest).counts
    nbytes = sum(file.nbytes for file in manifest.files())
    details = joined(counted(counts.rows, "row"), size(nbytes), manifest.model)
    arrays = [(f"[{layer}]", manifest.name_of(layer), harvest[layer].shape) for layer in harvest]
    rows = [
        [code(name), plain(str(shape)), plain(file)]
        for name, file, shape in [*arrays[:_SHOWN_LAYERS], (".index", INDEX, harvest.index.shape)]
    ]
    notes = joined(
        f"{counted(len(arrays) - _SHOWN_LAYERS, 'more layer')}" * (len(arrays) > _SHOWN_LAYERS),
        f"{counted(counts.cut, 'text')} cut to {manifest.max_tokens} tokens" * bool(counts.cut),
        f"{counted(counts.empty, 'text')} without rows" * bool(counts.empty),
    )
    style = GOOD if harvest.complete else WARNING
    return framed(
        [
            heading(f"Harvest of {harvest.site}", counted(counts.texts, "text"), style, details),
            grid(rows, ("Array", "Shape", "File")),
            remark(joined(f"In {harvest.path}", notes)),
            alert("It is unfinished. The same call goes on with it." * (not harvest.complete)),
        ]
    )


def examples_view(examples: Examples) -> View:
    """A line for each example. Its token is underlined, and every token is shaded by its value."""
    found = inner(examples)
    shown = list(
        zip(found.each[:_SHOWN_EXAMPLES], examples.values.tolist(), examples.index.tolist(), strict=False)
    )
    # The examples set the scale: one token of huge opposite sign, as a first token can be, would wash it out.
    scale = Scale.of(examples.values[:_SHOWN_EXAMPLES])._replace(opacity=UNDER_TEXT)
    legend = scale.legend(_number(-scale.limit), _number(scale.limit), "", start=-1)
    headings = ["Value", "Text", "Position"]
    html, text = [_line("th", list(map(muted, headings)), legend)], [[*headings, ""]]
    for passage, value, (number, position, _) in shown:
        numbers, context = (
            [_number(value), str(number), str(position)],
            _passage_view(passage, position, scale),
        )
        html.append(_line("td", [numbers[0], *map(muted, numbers[1:])], context.html))
        text.append([*numbers, context.text])
    table = f'<table style="margin:6px 0 0 0;font-size:13px;table-layout:auto">{"".join(html)}</table>'
    counts = f"{len(examples):,} of {counted(found.searched, 'row')}"
    return framed(
        [
            heading("Strongest examples", counts, GOOD, f"{found.site}[{found.layer}]"),
            View(table, "\n".join(text_table(text)) if shown else ""),
            remark(f"The first {len(shown)} are shown." * (len(shown) < len(examples))),
        ]
    )


def _passage_view(passage: Passage, position: int, scale: Scale) -> View:
    span, html, text = passage.span, "", ""
    groups = clusters(passage.pieces)
    for start, stop, spelt in groups:
        values, is_example = passage.values[start:stop], position in span[start:stop]
        known = values[~np.isnan(values)]
        # Tokens that share a character share a shade.
        shade = f"background-color:{scale.colour(max(known, key=abs))}" if len(known) else "opacity:0.6"
        marked = ";font-weight:bold;border-bottom:2px solid" * is_example
        title = tooltip(
            "\n".join(
                f"position {at}: {'no row' if math.isnan(value) else _number(value)}"
                for at, value in zip(span[start:stop], values.tolist(), strict=True)
            )
        )
        html += f'<span {title} style="padding:2px 0;{shade}{marked}">{token_html(spelt)}</span>'
        text += f"[[{visible(spelt)}]]" if is_example else visible(spelt)
    before, after = span.start > 0, span.stop < passage.length
    direction = direction_of("".join(written(group.text) for group in groups))
    return View(
        directed(token_code(_ELLIPSIS * before + html + _ELLIPSIS * after), direction),
        "…" * before + text + "…" * after,
    )


def _line(tag: str, numbers: list[str], words: str) -> str:
    cells = "".join(f'<{tag} style="{_NUMBER}">{number}</{tag}>' for number in numbers)
    last = f'<{tag} style="{_CELL};text-align:left">{words}</{tag}>'
    return f'<tr style="background-color:transparent">{cells}{last}</tr>'


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:#.4g}"
