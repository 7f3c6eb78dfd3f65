"""Views of caches, traces and the logit lens, for where there is no widget."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from numpy.typing import NDArray

from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.trace import Trace
from exo_jupyter.display.markup.elements import (
    BAD,
    GOOD,
    View,
    alert,
    code,
    escape_code,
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
from exo_jupyter.display.views.placement import unit
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.kv_cache import Examined
from exo_jupyter.protocol.status import ModelInfo, held
from exo_jupyter.protocol.units import counted, size

_SHOWN_TOKENS = 120  # at each end of a long sequence
_LENS_COLUMNS = 16
_TINTS = ("rgba(92,107,192,0.16)", "rgba(38,198,218,0.16)")
_PIECE = "font-family:monospace;font-size:12px;white-space:pre-wrap"
_BY_HEAD = "A token is shown if any head holds it. positions_in(layer, head) lists those of one head."


def cache_view(
    model: ModelInfo, state: Examined, pieces: Sequence[str], holds: Sequence[str], per_head: str
) -> View:
    evicted = state.length - len(state.positions)
    details = joined(per_head, f"{evicted:,} evicted" * bool(evicted), size(sum(state.rank_bytes)))
    ranks = [
        [plain(str(rank.rank)), plain(rank.host), plain(_spans(held(rank))), plain(size(nbytes))]
        for rank, nbytes in zip(model.ranks, state.rank_bytes, strict=False)
    ]
    kinds = [
        remark(f"Layers {_spans([n for n, each in enumerate(holds) if each == kind])}: {kind}")
        for kind in dict.fromkeys(holds)
    ]
    return framed(
        [
            heading(f"Cache of {model.name}", counted(len(state.tokens), "token"), GOOD, details),
            _tokens(pieces, state.positions, state.length),
            remark(_BY_HEAD * bool(per_head)),
            remark(evicted_end_note(state)),
            grid(ranks, ("Rank", "Host", unit(model.ranks), "Memory")),
            *kinds,
        ]
    )


def evicted_end_note(state: Examined) -> str:
    if not state.positions or state.positions[-1] == state.length - 1:
        return ""
    return (
        f"The last token, at position {state.length - 1:,}, is evicted, but the next one is still predicted "
        "from it. Rewind to go on from a token that is held."
    )


def lost_cache_view(why: str) -> View:
    return framed([heading("Cache", "not held", BAD, ""), alert(why)])


def trace_view(trace: Trace) -> View:
    pieces, positions, edits = trace.pieces, trace.positions, inner(trace).edit_count
    rows = [[code("logits"), plain(""), plain(str(trace.logits.shape))]]
    for site, layers in inner(trace).arrays.items():
        if layers:
            name = site if site == "embedding" else f"{site}[layer]"
            shape = next(iter(layers.values())).shape
            rows.append([code(name), plain(_spans(list(layers))), plain(str(shape))])
    chosen = f"rows for {counted(len(positions), 'position')}" * (len(positions) != len(pieces))
    details = joined(chosen, counted(edits, "edit") * bool(edits))
    title = heading("Trace", counted(len(pieces), "token"), GOOD, details)
    tokens = _tokens(pieces, range(len(pieces)), len(pieces))
    return framed([title, tokens, grid(rows, ("Array", "Layers", "Shape"))])


def lens_view(layers: Sequence[int], inputs: Sequence[str], pieces: NDArray[Any], probs: Floats) -> View:
    """The likeliest token at each layer and position, the last layer on top. Its tint is its probability."""
    columns = range(len(inputs))[-_LENS_COLUMNS:]
    style = f"padding:1px 6px;text-align:center;{_PIECE};white-space:pre"

    def cell(row: int, column: int) -> str:
        ranked = zip(pieces[row, column], probs[row, column], strict=True)
        title = tooltip("\n".join(f"{piece!r} {prob:.1%}" for piece, prob in list(ranked)[:10]))
        tint = f"background-color:rgba(33,150,243,{0.7 * probs[row, column, 0]:.2f})"
        return f'<td {title} style="{style};{tint}">{_piece(pieces[row, column, 0])}</td>'

    def line(label: str, cells: str) -> str:
        return f'<tr style="background-color:transparent"><td style="{style}">{muted(label)}</td>{cells}</tr>'

    order = range(len(layers))[::-1]
    head = line("layer", "".join(f'<th style="{style}">{_piece(inputs[column])}</th>' for column in columns))
    body = "".join(line(str(layers[row]), "".join(cell(row, column) for column in columns)) for row in order)
    text = text_table(
        [["layer", *(repr(inputs[column]) for column in columns[-6:])]]
        + [[str(layers[row]), *(repr(pieces[row, column, 0]) for column in columns[-6:])] for row in order]
    )
    table = View(f'<table style="margin:0;table-layout:auto">{head}{body}</table>', "\n".join(text))
    return framed([table, remark(f"The last {len(columns)} of {len(inputs):,} tokens." * (columns[0] > 0))])


def _piece(piece: str) -> str:
    style = f"{_PIECE};padding:0;background-color:transparent"
    return f'<code style="{style}">{escape_code(_visible(piece))}</code>'


def _visible(piece: str) -> str:
    return piece.replace("\n", "↵").replace("\t", "→")


def _tokens(pieces: Sequence[str], positions: Sequence[int], length: int) -> View:
    rows = [row for row in range(len(positions)) if not _SHOWN_TOKENS <= row < len(positions) - _SHOWN_TOKENS]
    parts, row_before, position_before = [], -1, -1
    for row, position in [*((row, positions[row]) for row in rows), (len(positions), length)]:
        if skipped := position - position_before - 1:
            gap = f" [{skipped:,} {'evicted' if row == row_before + 1 else 'more'}] "
            parts.append(View(muted(gap), gap))
        if row < len(positions):
            tint = f'{tooltip(f"position {position}")} style="background-color:{_TINTS[row % 2]}"'
            parts.append(View(f"<span {tint}>{_piece(pieces[row])}</span>", _visible(pieces[row])))
        row_before, position_before = row, position
    html, text = ("".join(each) for each in zip(View("", "  "), *parts, strict=True))
    return View(f'<div style="margin-top:6px;font-size:12px">{html}</div>', text.rstrip())


def runs_in(numbers: Sequence[int]) -> list[list[int]]:
    """Ascending numbers, in groups of consecutive ones."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return [[number for _, number in run] for _, run in groups]


def _spans(numbers: Sequence[int]) -> str:
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs_in(numbers))
