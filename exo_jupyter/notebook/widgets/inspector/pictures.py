"""What a saved notebook shows of the inspector. A picture is meant to be shown at half its size."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.kv_cache.cache import CacheLayer
from exo_jupyter.display.markup.elements import joined
from exo_jupyter.notebook.widgets.inspector import scales
from exo_jupyter.notebook.widgets.inspector.raster import LETTER, LINE, Colour, Raster
from exo_jupyter.notebook.widgets.inspector.readings import Reading
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.units import counted, size

WIDTH = 1440
_LEFT, _TOP, _MARGIN = 130, 100, 16
_PLOT = WIDTH - _LEFT - _MARGIN
_PIECE = 12  # letters
_ABSENT: Colour = (226, 226, 226)
# Tints of the colours that ranks have everywhere else.
_BANDS: tuple[Colour, ...] = ((187, 222, 251), (255, 224, 178), (178, 223, 219), (225, 190, 231))


def cache_picture(reading: Reading, layers: Sequence[CacheLayer]) -> bytes:
    """Layers by positions. Evicted positions are grey, as is whatever a layer does not hold."""
    state, step = reading.state, max(4, min(48, 600 // len(layers)))
    bottom = _TOP + step * len(layers)
    sheet = Raster(WIDTH, bottom + 2 * LINE + _PIECE * LETTER + 2 * _MARGIN)
    evicted = state.length - len(state.tokens)
    facts = counted(len(state.tokens), "token"), reading.per_head, f"{evicted:,} evicted" * bool(evicted)
    key = "grey: not held" * bool(evicted or reading.per_head)
    heading = joined(f"Cache of {reading.model.name}", *facts, size(sum(state.rank_bytes)), key)
    sheet.write(_MARGIN, _MARGIN, heading.replace("·", "|"))
    ends, is_log = scales.limits(reading.values)[reading.focus.scale], reading.focus.scale == "log"
    low, high = (f"{end:.2g}" for end in ends[0]) if is_log else ("low", "high in its layer")
    _legend(sheet, reading.problem or reading.title, low, high + " (log)" * is_log)
    shares = _spread(scales.levels(reading.values, ends, log=is_log), state.positions, state.length)
    pixels = np.where(np.isnan(shares)[..., None], np.array(_ABSENT, np.uint8), scales.colours(shares))
    sheet.paste(_LEFT, _TOP, pixels.repeat(step, 0))
    _layer_axis(sheet, range(len(layers)), step)
    for layer in layers:
        if layer.rows == "none" and step >= LINE:
            sheet.write(_LEFT + LETTER, _TOP + layer.layer * step + (step - LINE) // 2, layer.holds)
    _bands(sheet, reading, step)
    _token_axis(sheet, reading, bottom)
    return sheet.png()


def heads_picture(thumbnails: NDArray[np.uint8], layers: Sequence[int], tokens: int) -> bytes:
    """For [layers, heads, queries, keys]. Layers run across, as in the widget."""
    count, heads, rows, columns = thumbnails.shape
    step = max(3, min(120, _PLOT // count, 840 // heads))
    sheet = Raster(WIDTH, _TOP + heads * step + 2 * LINE + 2 * _MARGIN)
    sheet.write(_MARGIN, _MARGIN, f"Trace of {counted(tokens, 'token')}")
    _legend(sheet, "Attention of each head: queries down, keys across", "0", "1 (square root)")
    down, across = (np.arange(step - 2) * length // (step - 2) for length in (rows, columns))
    levels = thumbnails[:, :, down][..., across]
    palette = scales.colours(np.linspace(0, 1, 255, dtype=np.float32))
    tiles = np.insert(palette, 0, 255, axis=0)[levels]
    for index, head in np.ndindex(count, heads):
        sheet.paste(_LEFT + index * step, _TOP + head * step, tiles[index, head])
    _layer_axis(sheet, range(heads), step, "head")
    bottom = _TOP + heads * step + 6
    sheet.write(_LEFT - 6 * LETTER, bottom, "layer")
    for index in range(0, count, math.ceil(3 * LETTER / step)):
        label = str(layers[index])
        sheet.write(_LEFT + index * step + (step - len(label) * LETTER) // 2, bottom, label)
    return sheet.png()


def _legend(sheet: Raster, title: str, low: str, high: str) -> None:
    y, length = _MARGIN + LINE + 10, 200
    x = WIDTH - _MARGIN - (len(high) + 1) * LETTER - length
    sheet.write(_MARGIN, y, _cut(title, x // LETTER - len(low) - 4))
    sheet.write(x - (len(low) + 1) * LETTER, y, low)
    sheet.paste(x, y, scales.colours(np.linspace(0, 1, length, dtype=np.float32))[None].repeat(LINE - 2, 0))
    sheet.write(x + length + LETTER, y, high)


def _spread(shares: Floats, positions: Sequence[int], length: int) -> Floats:
    """[layers, rows] to [layers, pixels]: the mean of the rows that each pixel covers."""
    edges = np.arange(_PLOT + 1) * length // _PLOT
    starts, stops = np.searchsorted(positions, [edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)])
    totals = np.pad([np.nan_to_num(shares), ~np.isnan(shares)], ((0, 0), (0, 0), (1, 0))).cumsum(
        2, np.float64
    )
    sums, counts = totals[..., stops] - totals[..., starts]
    with np.errstate(invalid="ignore"):
        means: Floats = (sums / counts).astype(np.float32)
    return means


def _layer_axis(sheet: Raster, numbers: range, step: int, name: str = "layer") -> None:
    sheet.write(_LEFT - (len(name) + 1) * LETTER, _TOP - LINE - 4, name)
    for number in numbers[:: math.ceil(LINE / step)]:
        label = str(number)
        sheet.write(_LEFT - (len(label) + 1) * LETTER, _TOP + number * step + (step - LINE) // 2 + 2, label)


def _bands(sheet: Raster, reading: Reading, step: int) -> None:
    for band in reading.bands:
        top, height = _TOP + band.start * step, (band.stop - band.start) * step
        sheet.fill(_MARGIN, top, 2 * LINE + 12, height - 2, _BANDS[band.first_rank % len(_BANDS)])
        sheet.fill(_LEFT, top - 1, _PLOT, 2, (255, 255, 255))
        for line, text in enumerate((band.ranks, band.hosts)):
            label = _cut(text, height // LETTER)
            y = top + (height - len(label) * LETTER) // 2
            sheet.write(_MARGIN + 6 + line * (LINE + 2), y, label, upward=True)


def _token_axis(sheet: Raster, reading: Reading, bottom: int) -> None:
    """As many tokens as there is room for."""
    free_for_number = free_for_text = 0
    for position, piece in zip(reading.state.positions, reading.pieces, strict=True):
        x = _LEFT + int((position + 0.5) * _PLOT / reading.state.length)
        if x >= free_for_text:
            text = _cut(piece.replace("\n", "↵").replace("\t", "→").strip(), _PIECE)
            sheet.write(x - LINE // 2, bottom + LINE + 14, text, upward=True)
            free_for_text = x + LINE + 2
            if x >= free_for_number and x + len(str(position)) * LETTER // 2 <= WIDTH:
                sheet.write(x - len(str(position)) * LETTER // 2, bottom + 8, str(position))
                free_for_number = x + 8 * LETTER


def _cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[: max(0, letters - 1)]}…"
