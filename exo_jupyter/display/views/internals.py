"""Views of caches and traces, for where there is no widget."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.captures import Arrays
from exo_jupyter.client.interventions.gradients import Gradients
from exo_jupyter.client.interventions.trace import Trace, trace_bytes
from exo_jupyter.display.markup.elements import (
    BAD,
    GOOD,
    View,
    alert,
    code,
    framed,
    grid,
    heading,
    joined,
    plain,
    remark,
)
from exo_jupyter.display.views.placement import unit
from exo_jupyter.display.views.tokens import token_strip
from exo_jupyter.protocol.llm.kv_cache import Examined
from exo_jupyter.protocol.status import ModelInfo, held
from exo_jupyter.protocol.units import counted, size

_BY_HEAD = "A token is shown if any head holds it. positions_in(layer, head) lists those of one head."


def cache_view(
    model: ModelInfo,
    state: Examined,
    tokens: Sequence[bytes],
    holds: Sequence[str],
    per_head: str,
    picture: str = "",
) -> View:
    """`picture` is HTML, which goes under the heading."""
    evicted = state.length - len(state.positions)
    details = joined(per_head, f"{evicted:,} evicted" * bool(evicted), size(sum(state.rank_bytes)))
    ranks = [
        [plain(str(rank.rank)), plain(rank.host), plain(spans(held(rank))), plain(size(nbytes))]
        for rank, nbytes in zip(model.ranks, state.rank_bytes, strict=False)
    ]
    kinds = [
        remark(f"Layers {spans([n for n, each in enumerate(holds) if each == kind])}: {kind}")
        for kind in dict.fromkeys(holds)
    ]
    title = heading(f"Cache of {model.name}", counted(len(state.tokens), "token"), GOOD, details)
    return framed(
        [
            View(title.html + picture, title.text),
            token_strip(tokens, state.positions, state.length),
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


def trace_view(trace: Trace, picture: str = "") -> View:
    pieces, positions, edits = trace.pieces, trace.positions, inner(trace).edit_count
    rows, gradients = _array_rows(inner(trace).arrays), inner(trace).gradients
    rows += _array_rows(inner(gradients), "gradients.") if gradients else []
    for name, read in trace.reads.items():
        by_layer = read if isinstance(read, dict) else {}
        shape = np.shape(next(iter(by_layer.values()), read))
        rows.append([code(f"reads[{name!r}]"), plain(spans(list(by_layer))), plain(str(shape))])
    chosen = f"rows for {counted(len(positions), 'position')}" * (len(positions) != len(pieces))
    details = joined(chosen, counted(edits, "edit") * bool(edits), _metric(gradients) if gradients else "")
    title = heading("Trace", counted(len(pieces), "token"), GOOD, details)
    tokens = token_strip(trace_bytes(trace), range(len(pieces)), len(pieces))
    return framed([View(title.html + picture, title.text), tokens, grid(rows, ("Array", "Layers", "Shape"))])


def gradients_view(gradients: Gradients) -> View:
    rows = _array_rows(inner(gradients), "gradients.")
    return framed(
        [heading("Gradients", _metric(gradients), GOOD, ""), grid(rows, ("Array", "Layers", "Shape"))]
    )


def _metric(gradients: Gradients) -> str:
    return f"metric {gradients.metric:.6g}"


def _array_rows(arrays: Arrays, prefix: str = "") -> list[list[View]]:
    rows = []
    for site in sorted(arrays, key=lambda site: site != "logits"):
        name = site if site in ("embedding", "logits") else f"{site}[layer]"
        layers = "" if site == "logits" else spans(list(arrays[site]))
        rows.append([code(prefix + name), plain(layers), plain(str(next(iter(arrays[site].values())).shape))])
    return rows


def runs_in(numbers: Sequence[int]) -> list[list[int]]:
    """Ascending numbers, in groups of consecutive ones."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return [[number for _, number in run] for _, run in groups]


def spans(numbers: Sequence[int]) -> str:
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}–{run[-1]}" for run in runs_in(numbers))
