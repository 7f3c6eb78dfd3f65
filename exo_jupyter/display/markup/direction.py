"""Decides which way a block of text runs.

dir="auto" would not do. JupyterLab aligns paragraphs to the left, and in an untrusted notebook it drops
`text-align:start` and every other style that follows the direction. So each side has to be named here.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal, TypeVar

Direction = Literal["ltr", "rtl"]
Line = TypeVar("Line")

START: dict[Direction, str] = {"ltr": "left", "rtl": "right"}
_STRONG: dict[str, Direction] = {"L": "ltr", "R": "rtl", "AL": "rtl"}  # by Unicode's bidirectional class
# The ranges that Unicode sets aside for scripts that run from right to left.
_RIGHT_TO_LEFT = re.compile(
    "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
)


def has_right_to_left(text: str) -> bool:
    return bool(_RIGHT_TO_LEFT.search(text))


def direction_of(text: str, otherwise: Direction = "ltr") -> Direction:
    """That of the first letter, as in a browser, but "rtl" also if most words are. Many begin with a name.

    A text without letters runs as `otherwise` says.
    """
    if not has_right_to_left(text):
        return _first_letter(text) or otherwise
    words = list(filter(None, map(_first_letter, text.split())))
    return "rtl" if 2 * words.count("rtl") > len(words) else next(iter(words), otherwise)


def _first_letter(text: str) -> Direction | None:
    return next(filter(None, (_STRONG.get(unicodedata.bidirectional(each)) for each in text)), None)


def by_direction(lines: Iterable[Line], text_of: Callable[[Line], str]) -> list[tuple[Direction, list[Line]]]:
    """Consecutive lines that run the same way. One without letters goes with the line before."""
    blocks: list[tuple[Direction, list[Line]]] = []
    for line in lines:
        direction = direction_of(text_of(line), blocks[-1][0] if blocks else "ltr")
        if not blocks or blocks[-1][0] != direction:
            blocks.append((direction, []))
        blocks[-1][1].append(line)
    return blocks


def directed(html: str, direction: Direction, style: str = "") -> str:
    """A block that runs in `direction`, and begins at that side."""
    return f'<div dir="{direction}" style="text-align:{START[direction]};{style}">{html}</div>'
