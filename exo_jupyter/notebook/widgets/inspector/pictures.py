"""What a saved notebook shows of the inspector: a cache's heat map, and the attention of a trace's heads."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.client.kv_cache.cache import CacheLayer
from exo_jupyter.display.clusters import clusters
from exo_jupyter.display.markup.direction import direction_of
from exo_jupyter.display.markup.elements import View, joined, muted
from exo_jupyter.display.views.internals import cache_view, trace_view
from exo_jupyter.display.views.placement import rank_colour
from exo_jupyter.display.views.tokens import tinted, token_code, written
from exo_jupyter.notebook.widgets.inspector import scales
from exo_jupyter.notebook.widgets.inspector.figure import (
    BLANK,
    DENSITY,
    LINE,
    NARROWEST,
    WIDEST,
    colour_bar,
    colour_key,
    column_axis,
    figure,
    image,
    placed,
    row_axis,
)
from exo_jupyter.notebook.widgets.inspector.readings import Reading
from exo_jupyter.protocol.arrays import Floats

_GAPS = 0.25  # the most width that evicted positions take, as a share of that of the held ones
_LABEL_CLUSTERS = 24  # more would be cut off
_CLIPPED = "overflow:hidden;text-overflow:ellipsis;white-space:nowrap"


class _Columns:
    """Where a cache's tokens lie across its map. A token is 1 wide, and a long run of evicted ones shrinks.

    Attributes:
        evicted: [rows + 1]: how many positions are missing before each row, and after the last.
        gap_widths: The width that those take.
        starts: [rows + 1]: the left edge of each row, and then the right edge of the map.
    """

    def __init__(self, positions: Sequence[int], length: int) -> None:
        self.evicted = np.diff([-1, *positions, length]) - 1
        widest = _GAPS * max(len(positions), 1) / max(int(np.count_nonzero(self.evicted)), 1)
        self.gap_widths = np.minimum(self.evicted, widest)
        self.starts = self.gap_widths.cumsum() + np.arange(len(positions) + 1)
        self.width = float(self.starts[-1]) or 1.0

    def share(self, width: float) -> str:
        return f"{width / self.width:.2%}"

    def spread(self, shares: Floats, pixels: int) -> Floats:
        """[layers, rows] to [layers, pixels]: the mean of the rows that each pixel touches."""
        edges, lefts = np.linspace(0, self.width, pixels + 1), self.starts[:-1]
        starts, stops = np.searchsorted(lefts + 1, edges[:-1], "right"), np.searchsorted(lefts, edges[1:])
        known = np.pad([np.nan_to_num(shares), ~np.isnan(shares)], ((0, 0), (0, 0), (1, 0)))
        totals = known.cumsum(2, np.float64)
        sums, counts = totals[..., stops] - totals[..., starts]
        with np.errstate(invalid="ignore"):
            means: Floats = (sums / counts).astype(np.float32)
        return means


def pictured_cache(reading: Reading) -> View:
    """A cache's view, with its map of layers by positions."""
    holds, picture = [each.holds for each in reading.layers], _cache_map(reading, reading.layers)
    return cache_view(reading.model, reading.state, reading.tokens, holds, reading.per_head, picture)


def pictured_trace(trace: Trace, thumbnails: NDArray[np.uint8], layers: Sequence[int]) -> View:
    """A trace's view, with `thumbnails`: [layers, heads, queries, keys]. Layers run across."""
    count, heads, rows, columns = thumbnails.shape
    step = DENSITY * max(3, min(60, WIDEST // count, 420 // heads))
    down, across = (np.arange(step - DENSITY) * length // (step - DENSITY) for length in (rows, columns))
    tiles = np.pad(thumbnails[:, :, down][..., across], ((0, 0), (0, 0), (0, DENSITY), (0, DENSITY)))
    levels = tiles.transpose(1, 2, 0, 3).reshape(heads * step, count * step)
    width = count * step // DENSITY
    narrowest = min(width, NARROWEST)
    plot = image(levels, "The attention of each head in each layer")
    plot += row_axis("head", heads, narrowest * heads / count) + column_axis("layer", layers, narrowest)
    title, key = "Attention of each head: queries down, keys across", colour_bar("0", "1 (square root)")
    return trace_view(trace, figure(title, plot, [key], width=width, lines_below=1))


def _cache_map(reading: Reading, layers: Sequence[CacheLayer]) -> str:
    columns = _Columns(reading.state.positions, reading.state.length)
    step = max(2, min(24, 300 // len(layers)))  # a layer's height
    ends, is_log = scales.limits(reading.values)[reading.focus.scale], reading.focus.scale == "log"
    shares = columns.spread(scales.levels(reading.values, ends, log=is_log), DENSITY * WIDEST)
    levels = np.nan_to_num(1 + np.round(254 * shares)).astype(np.uint8).repeat(DENSITY * step, 0)
    description = f"Heat map of layers by tokens: {reading.title.lower()}"
    plot = [
        image(levels, description, height=step * len(layers)),
        row_axis("layer", len(layers), step * len(layers)),
        *_gap_labels(columns),
        *_token_axis(reading, columns),
    ]
    for layer in layers:
        if layer.rows == "none" and step >= LINE:
            style = f"width:95%;line-height:{step}px;{_CLIPPED}"
            plot.append(placed(muted(layer.holds), "6px", f"{layer.layer * step}px", style))
    low, high = (f"{end:.2g}" for end in ends[0]) if is_log else ("low", "high in its layer")
    keys = [] if reading.problem else [colour_bar(low, high + " (log)" * is_log)]
    if not (levels.all() or reading.problem):
        is_narrowed = (columns.gap_widths < columns.evicted).any()
        meaning = "not held" if reading.focus.query is None else "not held, or after the query"
        keys.append(colour_key(BLANK, meaning + " (not to scale)" * int(is_narrowed)))
    for band in reading.bands:
        colour = rank_colour(reading.model.ranks[band.first_rank])
        style = f"width:4px;height:{(band.stop - band.start) * step}px;background-color:{colour}"
        plot.append(placed("", "-6px", f"{band.start * step}px", style))
        keys.append(colour_key(colour, joined(band.ranks, band.hosts)))
    return figure(reading.problem or reading.title, "".join(plot), keys, width=WIDEST, lines_below=2)


def _gap_labels(columns: _Columns) -> Iterator[str]:
    """Says how many are evicted, in each gap that has room for it."""
    for row in np.flatnonzero(columns.gap_widths * NARROWEST >= 44 * columns.width):
        width = columns.gap_widths[row]
        style = f"width:{columns.share(width)};margin-top:-{LINE}px;text-align:center;opacity:0.7"
        words = f"{columns.evicted[row]:,}<br>evicted"
        yield placed(words, columns.share(columns.starts[row] - width), "50%", style)


def _token_axis(reading: Reading, columns: _Columns) -> Iterator[str]:
    """Ticks, each with its position and as much of the text from there on as fits before the next."""
    positions = reading.state.positions
    found = clusters(reading.tokens, positions)
    lefts = [*(columns.starts[each.start] for each in found), columns.width]
    # In pixels of the narrowest map: enough for a number, and on a long one for a few letters too.
    pixels = 20 if reading.state.length <= 100 else max(40, 6 + 7 * len(f"{reading.state.length:,}"))
    room = pixels * columns.width / NARROWEST
    ticks: list[int] = []
    for index, left in enumerate(lefts[:-1]):
        if not ticks or lefts[ticks[-1]] + room <= left <= columns.width - room:
            ticks.append(index)
    for start, stop in pairwise([*ticks, len(found)]):
        gaps = (index for index in range(start + 1, stop) if columns.evicted[found[index].start])
        shown = range(start, min(next(gaps, stop), start + _LABEL_CLUSTERS))
        text = token_code("".join(tinted(found[index], positions, index) for index in shown), "nowrap")
        direction = direction_of("".join(written(found[index].text) for index in shown))
        number = f'<span style="opacity:0.7">{positions[found[start].start]:,}</span> '
        words = f'<span dir="{direction}" style="display:block;text-align:left;{_CLIPPED}">{text}</span>'
        style = (
            f"box-sizing:border-box;width:{columns.share(lefts[stop] - lefts[start])};padding:2px 2px 0 2px"
        )
        tick = "border-left:1px solid rgba(128,128,128,0.6)"
        yield placed(number + words, columns.share(lefts[start]), "100%", f"{style};{tick}")
