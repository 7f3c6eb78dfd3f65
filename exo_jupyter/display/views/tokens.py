"""Tokens as running text, each on a tint. Those that share a character share a tint."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from exo_jupyter.display.clusters import Cluster, clusters, label
from exo_jupyter.display.markup.charts import Axis
from exo_jupyter.display.markup.direction import by_direction, directed, has_right_to_left
from exo_jupyter.display.markup.elements import View, escape_code, printable, text_width, tooltip

_SHOWN_CLUSTERS = 120  # at each end of a long sequence
TOKEN_GUTTER = 92  # pixels, for a `token_label` beside a chart
TINTS = ("rgba(92,107,192,0.16)", "rgba(38,198,218,0.16)")
_CODE = "font-family:monospace;font-size:12px;padding:0;background-color:transparent"
_SPELT_BYTES = re.compile(r"(?:\\x[0-9a-f]{2})+")
_MARKER = re.compile(r"<[^<>\s]+>")  # as one token, such as <s>


class _Span(NamedTuple):
    html: str
    text: str
    written: str = ""  # what its tokens say, without our words


def token_strip(tokens: Sequence[bytes], positions: Sequence[int], length: int) -> View:
    """The tokens at `positions` of a sequence of `length`, and how many are missing between them."""
    shown = clusters(tokens, positions)
    if len(shown) > 2 * _SHOWN_CLUSTERS:
        del shown[_SHOWN_CLUSTERS:-_SHOWN_CLUSTERS]
    spans, row, position = [], 0, 0  # the next ones
    for index, each in enumerate(shown):
        spans += _gap(each.start - row, positions[each.start] - position)
        spans.append(_Span(tinted(each, positions, index), visible(each.text), written(each.text)))
        row, position = each.stop, positions[each.stop - 1] + 1
    spans += _gap(0, length - position)
    blocks = by_direction(_lines(spans), lambda line: "".join(span.written for span in line))
    html = "".join(
        directed(token_code("".join(span.html for span in line)), direction)
        for direction, lines in blocks
        for line in lines
    )
    text = "  " + "".join(span.text for span in spans)
    return View(f'<div style="margin-top:6px;font-size:12px">{html}</div>', text.rstrip())


def tinted(cluster: Cluster, positions: Sequence[int], index: int) -> str:
    """For the inside of `token_code`. It is a plain inline element, so that letters join across it."""
    first, last = positions[cluster.start], positions[cluster.stop - 1]
    title = tooltip(f"position {first}" if first == last else f"positions {first}–{last}")
    return f'<span {title} style="background-color:{TINTS[index % 2]}">{token_html(cluster.text)}</span>'


def token_html(text: str) -> str:
    """Bytes that are spelt out are set apart, or their Latin letters would reorder the words around them."""
    return _SPELT_BYTES.sub(r'<span dir="ltr">\g<0></span>', escape_code(visible(text)))


def token_code(html: str, white_space: str = "pre-wrap") -> str:
    return f'<code style="{_CODE};white-space:{white_space}">{html}</code>'


def token_label(token: bytes, most: int = 11) -> str:
    """A token by itself, cut to the width of `most` letters."""
    text = printable(visible(label(token)))
    if text_width(text) > most:
        text = next(text[:end] for end in range(most, -1, -1) if text_width(text[:end]) < most) + "…"
    return f"<bdi>{token_code(token_html(text), 'pre')}</bdi>"


def token_axis(tokens: Sequence[bytes], positions: Sequence[int]) -> Axis:
    """The rows of a chart, one for each token."""
    pairs = zip(tokens, positions, strict=True)
    labels = [f"<span {tooltip(f'position {at}')}>{token_label(token)}</span>" for token, at in pairs]
    return Axis("token", labels, 14)


def quoted(token: bytes) -> str:
    """A token as Python writes it: as a string or, if it holds part of a character, as bytes."""
    try:
        return repr(token.decode())
    except UnicodeDecodeError:
        return repr(token)


def visible(text: str) -> str:
    return text.replace("\n", "↵").replace("\t", "→")


def written(text: str) -> str:
    """What of a cluster is language, and so has a say in the direction."""
    return "" if _MARKER.fullmatch(text) else _SPELT_BYTES.sub("", text)


def _gap(held: int, positions: int) -> list[_Span]:
    """What stands for so many positions that are not shown, of which some are held."""
    counts = {"more": held, "evicted": positions - held}
    words = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return [_Span(f' <span dir="ltr" style="opacity:0.7">[{words}]</span> ', f" [{words}] ")] if words else []


def _lines(spans: list[_Span]) -> list[list[_Span]]:
    """One line, unless the text's lines may differ in direction."""
    if not has_right_to_left("".join(span.written for span in spans)):
        return [spans]
    breaks = [index + 1 for index, span in enumerate(spans[:-1]) if span.written.endswith("\n")]
    return [spans[start:stop] for start, stop in pairwise([0, *breaks, len(spans)])]
