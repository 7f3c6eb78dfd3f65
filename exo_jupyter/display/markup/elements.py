"""What every view is made of.

Styles are inline, and limited to what JupyterLab's sanitiser keeps in an untrusted notebook. Text inherits
the theme's colour. Without any style, as on GitHub, the words alone say everything.
"""

import html
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from exo_jupyter.display.markup.direction import direction_of, has_right_to_left

# All but tab and newline: C0, DEL, C1, and the characters that reorder what follows them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MATH_MARKS = re.compile(r"[$\\]")

TRACK = "background-color:rgba(128,128,128,0.2)"
PREFORMATTED = "margin:0;padding:0;white-space:pre-wrap;background-color:transparent"


class View(NamedTuple):
    """One thing to show, as HTML for a notebook and as text for a terminal."""

    html: str
    text: str

    def bundle(self) -> dict[str, str]:
        return {"text/html": self.html, "text/plain": self.text}


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that they cannot drive a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def escape_code(text: str) -> str:
    """`text` as HTML for the inside of <pre> and <code>, where MathJax does not look."""
    return html.escape(printable(text), quote=False)


def escape(text: str) -> str:
    """`text` as HTML that MathJax leaves alone, since each possible delimiter is in an element of its own."""
    return _MATH_MARKS.sub(r"<span>\g<0></span>", escape_code(text))


def themed(style: str, variable: str, fallback: str) -> str:
    """A style in the theme's colour. The sanitiser drops a declaration with var(), which leaves the first."""
    return f"{style}:{fallback};{style}:var({variable},{fallback})"


GOOD = themed("color", "--jp-success-color1", "#43a047")
BUSY = themed("color", "--jp-brand-color1", "#2196f3")
BAD = themed("color", "--jp-error-color1", "#e53935")
WARNING = themed("color", "--jp-warn-color1", "#f57c00")


def prose(text: str) -> str:
    """`text` as HTML, in which what stands between backticks is code."""
    parts = re.split(r"`([^`\n]+)`", text)
    return "".join(code(part).html if index % 2 else escape(part) for index, part in enumerate(parts))


def code(text: str) -> View:
    return View(f"<code>{escape_code(text)}</code>", text)


def plain(text: str, style: str = "") -> View:
    return View(f'<span style="{style}">{escape(text)}</span>' if style else escape(text), text)


def tooltip(text: str) -> str:
    return f'title="{html.escape(printable(text))}"'


def block(html: str) -> str:
    """Lines an output up with JupyterLab's text."""
    return f'<div style="padding:4px 0 8px 5px;overflow-wrap:break-word">{html}</div>'


def muted(text: str) -> str:
    return f'<span style="opacity:0.7">{escape(text)}</span>'


def note(text: str) -> str:
    return f'<div style="margin-top:4px;font-size:12px">{muted(text)}</div>'


def mark(sign: str, style: str) -> str:
    return f'<span style="display:inline-block;width:16px;{style}">{sign}</span> '


def folded(summary: str, html: str, quote: str = "") -> str:
    """`quote` follows the summary, and runs in its own direction."""
    quoted = quote and f' <span dir="{direction_of(quote)}">{escape(quote)}</span>'
    title = f'<summary style="cursor:pointer;font-size:13px">{escape(summary)}{quoted}</summary>'
    return f'<details style="margin-top:6px">{title}{html}</details>'


def heading(name: str, state: str, style: str, details: str) -> View:
    dot = f'<span style="margin-left:8px;{style}">●</span>'
    status = f'<span style="display:inline-block">{dot} {state}</span>'  # it wraps as one
    return View(
        f"<div><b>{escape(name)}</b> {status} {muted(details and f'· {details}')}</div>",
        joined(name, state, details),
    )


def remark(text: str) -> View:
    """A line of small print."""
    return View(
        f'<div style="margin-top:4px;font-size:12px;opacity:0.7">{prose(text)}</div>', text and f"  {text}"
    )


def alert(text: str, style: str = WARNING) -> View:
    return View(f'<div style="margin-top:6px;{style}">{prose(text)}</div>', text and f"  {text}")


def stacked(parts: Iterable[View]) -> View:
    """`parts` one below the other, without those that say nothing."""
    kept = [part for part in parts if part.text]
    return View("".join(part.html for part in kept), "\n".join(part.text for part in kept))


def framed(parts: Iterable[View]) -> View:
    """A whole output."""
    whole = stacked(parts)
    return View(block(whole.html), printable(whole.text))


def bar(done: int, total: int) -> str:
    fill = themed("background-color", "--jp-brand-color1", "#2196f3")
    return (
        '<span style="display:inline-block;vertical-align:middle;width:160px;height:6px;margin-right:8px;'
        f'border-radius:3px;overflow:hidden;{TRACK}">'
        f'<span style="display:block;height:6px;width:{min(done / total, 1):.0%};{fill}"></span></span>'
    )


def text_bar(done: int, total: int, width: int = 20) -> str:
    return ("█" * round(width * min(done / total, 1))).ljust(width, "░")


def table(rows: list[list[str]], headings: tuple[str, ...] = (), align: str = "middle") -> str:
    """An HTML table of `rows`, which hold HTML."""
    style = f"text-align:left;vertical-align:{align};padding:3px 16px 3px 0;white-space:nowrap;max-width:none"

    def row(tag: str, cells: list[str]) -> str:
        inside = "".join(f'<{tag} style="{style};font-weight:normal">{cell}</{tag}>' for cell in cells)
        return f'<tr style="background-color:transparent">{inside}</tr>'

    head = row("th", [muted(heading) for heading in headings]) if headings else ""
    body = "".join(row("td", cells) for cells in rows)
    return f'<table style="margin:6px 0 0 0;font-size:13px;table-layout:auto">{head}{body}</table>'


def text_width(text: str) -> int:
    """The columns that `text` takes in a terminal: two for a wide character, and none for a mark."""
    spacing = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


def text_table(rows: list[list[str]]) -> list[str]:
    def padded(cell: str, width: int) -> str:
        # Without the mark, neighbouring cells of Hebrew or Arabic would change places.
        return cell + "\N{LEFT-TO-RIGHT MARK}" * has_right_to_left(cell) + " " * (width - text_width(cell))

    widths = [max(map(text_width, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(padded, row, widths))).rstrip() for row in rows]


def grid(rows: Sequence[Sequence[View]], headings: tuple[str, ...]) -> View:
    text = text_table([list(headings), *([cell.text for cell in row] for row in rows)])
    return View(table([[cell.html for cell in row] for row in rows], headings), "\n".join(text))


def joined(*parts: str) -> str:
    return " · ".join(filter(None, parts))
