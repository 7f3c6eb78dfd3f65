"""Heat maps and bar charts of plain elements, so that each mark has a tooltip, even in an untrusted notebook.

Colours are translucent, and so fade into the background of any theme. Blue and orange stay apart with every
kind of colour blindness. However large the data, a chart has a bounded number of marks.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.display.markup.elements import View, escape, muted, tooltip

Values = NDArray[np.floating[Any]]

MOST_MARKS = 64  # along an axis. Beyond that, a mark stands for several values, and shows the largest
UNDER_TEXT = 0.65  # the opacity up to which text stays legible in any theme
_BLUE, _ORANGE = "30,136,229", "245,124,0"
_EMPTY = "background-color:rgba(128,128,128,0.08)"
_RULE = "1px solid rgba(128,128,128,0.5)"
# In CSS pixels.
_LINE = 14
_COLUMNS_HEIGHT = 64
_BAR_WIDTH = 70  # on each side of zero


class Scale(NamedTuple):
    """Blue for positive values and orange for negative ones, with `opacity` from `limit` on."""

    limit: float
    opacity: float = 1.0

    @classmethod
    def of(cls, *arrays: Values) -> "Scale":
        """The scale that just covers what is finite in `arrays`."""
        return cls(max(float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in arrays) or 1.0)

    def share(self, value: float) -> float:
        return min(abs(value) / self.limit, 1.0) if math.isfinite(value) else 0.0

    def colour(self, value: float) -> str:
        return f"rgba({_ORANGE if value < 0 else _BLUE},{self.opacity * self.share(value):.2f})"

    def legend(self, low: str, high: str, meaning: str, *, start: float = 0) -> str:
        """The colours up to the limit, from the share of it that `start` is."""
        steps = self.limit * np.linspace(start, 1, 11)
        marks = "".join(_box(f"width:10px;background-color:{self.colour(step)}") for step in steps)
        ramp = _box(f"display:flex;height:10px;margin:0 4px;{_EMPTY}", marks)
        words = _box("margin-left:8px", muted(meaning))
        return _box(
            "display:flex;flex-wrap:wrap;align-items:center;margin-top:6px",
            f"{muted(low)} {ramp} {muted(high)} {words}",
        )


class Axis(NamedTuple):
    """The labels of a chart's rows or columns, and the pixels that each mark has along it."""

    name: str
    labels: Sequence[str]  # HTML
    size: int

    @classmethod
    def numbered(cls, name: str, numbers: Iterable[int], length: int, largest: int = 22) -> "Axis":
        """One that is about `length` pixels long."""
        labels = [str(number) for number in numbers]
        return cls(name, labels, max(5, min(largest, length // max(1, min(len(labels), MOST_MARKS)))))

    @property
    def groups(self) -> list[range]:
        """The indices that each mark stands for."""
        count = len(self.labels)
        step = max(1, math.ceil(count / MOST_MARKS))
        return [range(start, min(start + step, count)) for start in range(0, count, step)]

    def ticks(self, room: int) -> list[str]:
        """For each mark, its label or nothing, so that each label has `room` pixels."""
        step = next((each for each in (1, 2, 4, 5) if each * self.size >= room), 10)
        return [self.labels[group[0]] * (index % step == 0) for index, group in enumerate(self.groups)]


def heat_map(
    values: Values,
    rows: Axis,
    columns: Axis,
    scale: Scale,
    describe: Callable[[int, int], str],
    gutter: int = 36,
) -> str:
    """`values` is [rows, columns], with NaN for nothing. `describe` makes a tooltip from their indices."""

    def cell(down: range, across: range) -> str:
        block = values[down.start : down.stop, across.start : across.stop]
        row, column = divmod(_largest(block.ravel()), len(across))
        if np.isnan(value := block[row, column]):
            return _box(f"width:{columns.size}px")
        title = describe(down[row], across[column]) + _among(block.size)
        return _box(f"width:{columns.size}px;background-color:{scale.colour(value)}", title=title)

    across = columns.groups
    lines = [
        _line(label, "".join(cell(down, each) for each in across), rows.size, gutter, _EMPTY)
        for down, label in zip(rows.groups, rows.ticks(_LINE), strict=True)
    ]
    return _line(muted(rows.name), "", _LINE, gutter) + "".join(lines) + _axis_below(columns, gutter)


def column_chart(
    values: Values, columns: Axis, scale: Scale, top: str, describe: Callable[[int], str], gutter: int = 36
) -> str:
    """Bars that rise from zero. `top` says what the scale's limit is."""

    def column(group: range) -> str:
        index = group[_largest(values[group.start : group.stop])]
        height = scale.share(values[index]) * _COLUMNS_HEIGHT
        bar = _box(f"width:100%;margin-right:1px;height:{height:.1f}px;background-color:rgb({_BLUE})")
        style = f"display:flex;align-items:flex-end;width:{columns.size}px"
        return _box(style, bar, describe(index) + _among(len(group)))

    ends = _box(f"margin-top:-{_LINE // 2}px;height:{_COLUMNS_HEIGHT}px", muted(top)) + _box("", muted("0"))
    plot = _box(
        f"display:flex;min-width:0;border-bottom:{_RULE};{_EMPTY}", "".join(map(column, columns.groups))
    )
    line = _box(f"display:flex;height:{_COLUMNS_HEIGHT + 1}px;margin-top:10px", _label(ends, gutter) + plot)
    return line + _axis_below(columns, gutter)


def bar_chart(values: Values, rows: Axis, scale: Scale, describe: Callable[[int], str]) -> str:
    """Bars to either side of zero, which line up with the rows of a heat map."""

    def row(group: range) -> str:
        index = group[_largest(values[group.start : group.stop])]
        value, width = values[index], scale.share(values[index]) * _BAR_WIDTH
        colour = f"background-color:rgb({_ORANGE if value < 0 else _BLUE})"
        bar = _box(f"width:{width:.1f}px;margin:1px 0;{colour}")
        half = f"display:flex;width:{_BAR_WIDTH}px"
        left = _box(f"{half};justify-content:flex-end;border-right:{_RULE}", bar if value < 0 else "")
        halves = left + _box(half, "" if value < 0 else bar)
        return _box(
            f"display:flex;height:{rows.size}px;{_EMPTY}", halves, describe(index) + _among(len(group))
        )

    ends = (_box("", muted(each)) for each in (signed(-scale.limit), "0", signed(scale.limit)))
    axis = _box("display:flex;justify-content:space-between;margin-top:2px", " ".join(ends))
    return _box(f"width:{2 * _BAR_WIDTH + 1}px;padding-top:{_LINE}px", "".join(map(row, rows.groups)) + axis)


def panel(title: str, *parts: str) -> str:
    """A chart under its title. Both are HTML."""
    heading = _box("font-size:12px;line-height:16px;margin-bottom:2px", title)
    return _box("margin:10px 20px 0 0;min-width:0", heading + "".join(parts))


def figure(panels: Iterable[str], text: str) -> View:
    """Panels side by side, as far as they fit. `text` takes their place in a terminal."""
    style = f"display:flex;flex-wrap:wrap;align-items:flex-start;font-size:11px;line-height:{_LINE}px"
    return View(_box(style, "".join(panels)), text)


def signed(value: float) -> str:
    """A number with its sign, and two decimals or, if it is small, two digits."""
    return f"{value:+.2f}" if abs(value) >= 0.095 or value == 0 else f"{value:+.2g}"


def _largest(values: Values) -> int:
    return int(np.where(np.isnan(values), -1, np.abs(values)).argmax())


def _among(count: int) -> str:
    return f"\n(the largest of {count} here)" * (count > 1)


def _box(style: str, content: str = "", title: str = "") -> str:
    return f'<div{title and " " + tooltip(title)} style="{style}">{content}</div>'


def _label(content: str, gutter: int) -> str:
    return _box(
        f"min-width:{gutter - 6}px;max-width:{gutter - 6}px;margin-right:6px;text-align:right", content
    )


def _line(label: str, marks: str, height: int, gutter: int, style: str = "") -> str:
    plot = _box(f"display:flex;min-width:0;{style}", marks)
    text = _box(f"line-height:{height}px;white-space:nowrap", muted(label) if label.isdigit() else label)
    return _box(f"display:flex;height:{height}px", _label(text, gutter) + plot)


def _axis_below(columns: Axis, gutter: int) -> str:
    style = f"display:flex;justify-content:center;min-width:0;width:{columns.size}px;white-space:nowrap"
    widest = max(map(len, columns.labels), default=1)
    ticks = "".join(_box(style, label) + " " for label in columns.ticks(7 * widest + 5))
    name = _box(f"width:{columns.size * len(columns.groups)}px;text-align:center", escape(columns.name))
    return _box(
        "margin-top:2px;opacity:0.7", _line("", ticks, _LINE, gutter) + _line("", name, _LINE, gutter)
    )
