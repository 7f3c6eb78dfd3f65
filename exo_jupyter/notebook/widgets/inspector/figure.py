"""A heat map as HTML: only its cells are an image, and the browser sets every word around it.

So any script is readable, in the theme's colour. Places are shares of the image, which narrows with the page.
As in every view, the styles are those that JupyterLab keeps in an untrusted notebook.
"""

import base64
import html
import io
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.display.markup.elements import escape, muted
from exo_jupyter.notebook.widgets.inspector import scales

# In CSS pixels.
WIDEST, NARROWEST = 680, 240  # of the image; labels have room down to the second
LINE = 14
_GUTTER = 40
DENSITY = 2  # of the image's own pixels to one of those, since a browser blurs what it enlarges
_BLANK_OPACITY = 0.2
BLANK = f"rgba(128,128,128,{_BLANK_OPACITY})"  # it suits both themes


def image(levels: NDArray[np.uint8], description: str, height: int | None = None) -> str:
    """Levels from 1 to 255 have the scale's colours, and 0 is blank. With `height`, only its width varies."""
    from PIL import Image  # slow to import, and a script never needs it

    colours = np.insert(scales.colours(np.linspace(0, 1, 255, dtype=np.float32)), 3, 255, axis=1)
    picture, file = Image.fromarray(levels), io.BytesIO()
    picture.putpalette(bytes([128, 128, 128, round(255 * _BLANK_OPACITY)]) + colours.tobytes(), "RGBA")
    picture.save(file, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    style = f"display:block;margin:0;width:100%;height:{f'{height}px' if height else 'auto'}"
    width = picture.width // DENSITY
    return f'<img src="{source}" alt="{html.escape(description)}" width="{width}" style="{style}">'


def placed(content: str, left: str, top: str, style: str = "") -> str:
    """Something on the image, or beside it. Where styles are dropped, as on GitHub, all run on in a line."""
    return f'<span style="position:absolute;left:{left};top:{top};{style}">{content}</span> '


def row_axis(name: str, rows: int, height: float) -> str:
    """Numbers the rows of an image that may be only `height` high."""
    left, style = f"-{_GUTTER}px", f"width:{_GUTTER - 10}px;text-align:right;opacity:0.7"
    numbers = (
        placed(str(row), left, f"{(row + 0.5) / rows:.2%}", f"margin-top:-{LINE // 2}px;{style}")
        for row in _spaced(rows, height, LINE + 2)
    )
    return placed(name, left, f"-{LINE + 4}px", "opacity:0.7") + "".join(numbers)


def column_axis(name: str, labels: Sequence[int], width: float) -> str:
    """Labels the columns of an image that may be only `width` wide."""
    style = "margin-top:2px;opacity:0.7"
    centred = f"{style};width:30px;margin-left:-15px;text-align:center"
    numbers = (
        placed(str(labels[column]), f"{(column + 0.5) / len(labels):.2%}", "100%", centred)
        for column in _spaced(len(labels), width, LINE + 4)
    )
    return placed(name, f"-{_GUTTER}px", "100%", style) + "".join(numbers)


def _spaced(count: int, length: float, room: int) -> range:
    """Of `count` cells along `length`, those at a round interval that leaves each label its `room`."""
    steps = (step for step in (1, 2, 5, 10, 20, 50) if step * length >= room * count)
    return range(0, count, next(steps, 100))


def colour_bar(low: str, high: str) -> str:
    stops = scales.colours(np.linspace(0, 1, 9, dtype=np.float32))
    gradient = f"linear-gradient(to right,{','.join(f'#{stop.tobytes().hex()}' for stop in stops)})"
    return f"{muted(low)} {_swatch(f'width:80px;background-image:{gradient}')} {muted(high)}"


def colour_key(colour: str, meaning: str) -> str:
    return f"{_swatch(f'width:10px;background-color:{colour}')} {muted(meaning)}"


def _swatch(style: str) -> str:
    return f'<span style="display:inline-block;height:10px;vertical-align:-1px;{style}"></span>'


def figure(title: str, plot: str, keys: Iterable[str], *, width: int, lines_below: int) -> str:
    """`plot` is an `image` and what is `placed` around it, down to `lines_below` it."""
    margin = f"margin:{LINE + 8}px 0 {lines_below * (LINE + 2) + 8}px {_GUTTER}px"
    legend = "".join(f'<div style="margin:0 16px 4px 0">{key}</div>' for key in keys)
    return (
        f'<div style="margin:6px 0 10px 0;font-size:11px;line-height:{LINE}px">'
        f'<div style="font-size:13px;line-height:1.4">{escape(title)}</div>'
        f'<div style="position:relative;max-width:{width}px;{margin}">{plot}</div>'
        f'<div style="display:flex;flex-wrap:wrap;margin-left:{_GUTTER}px">{legend}</div></div>'
    )
