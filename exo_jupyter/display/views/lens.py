"""Views of the logit lens: of a trace's likeliest tokens, of those that it follows, and of any vectors."""

import numpy as np

from exo_jupyter.client.interventions.lens import Lens, Predictions, lens_bytes
from exo_jupyter.display.clusters import Cluster, clusters, label
from exo_jupyter.display.markup.charts import Axis, Scale, column_chart, figure, heat_map, panel
from exo_jupyter.display.markup.elements import (
    GOOD,
    View,
    framed,
    heading,
    joined,
    muted,
    remark,
    text_table,
    tooltip,
)
from exo_jupyter.display.views.tokens import (
    TINTS,
    TOKEN_GUTTER,
    quoted,
    token_axis,
    token_code,
    token_html,
    token_label,
)
from exo_jupyter.protocol.units import counted

_LENS_COLUMNS, _TEXT_COLUMNS = 16, 6
_FOLLOWED = 4  # tokens that get a chart
_RANK_DECADES = 4  # from the likeliest token to one that has no colour
_VECTORS, _LISTED = 24, 20  # rows, and tokens in each


def lens_view(lens: Lens) -> View:
    return _followed_view(lens) if lens_bytes(lens).is_followed else _likeliest_view(lens)


def predictions_view(predictions: Predictions) -> View:
    """A line for each vector. A token's tint is its probability, as a share of the line's largest."""
    spelt, _, _, _ = lens_bytes(predictions)
    arrays = spelt, predictions.probs, predictions.logits, predictions.ranks
    tokens, probs, logits, ranks = (np.atleast_2d(each)[:_VECTORS, :_LISTED] for each in arrays)
    count, width = np.atleast_2d(spelt).shape

    def chip(row: int, column: int) -> str:
        token, prob = tokens[row, column], probs[row, column]
        title = tooltip(f"{quoted(token)}: {_standing(prob, logits[row, column], ranks[row, column])}")
        tint = Scale(Scale.of(probs[row]).limit / 0.6).colour(prob)
        style = f"display:inline-block;margin:0 4px 4px 0;padding:1px 6px;background-color:{tint}"
        return f'<span {title} style="{style}">{token_label(token, 40)} {muted(_percent(prob))}</span> '

    def line(row: int) -> str:
        number = f'<div style="min-width:28px;padding-top:1px">{muted(str(row))}</div>' * (spelt.ndim > 1)
        chips = "".join(chip(row, column) for column in range(tokens.shape[1]))
        return f'<div style="display:flex;margin-top:2px">{number}<div>{chips}</div></div>'

    texts = (
        [str(row), *(f"{quoted(token)} {_percent(prob)}" for token, prob in zip(*pair, strict=True))]
        for row, pair in enumerate(zip(tokens[:, :_TEXT_COLUMNS], probs[:, :_TEXT_COLUMNS], strict=True))
    )
    html = f'<div style="margin-top:6px;font-size:11px">{"".join(map(line, range(len(tokens))))}</div>'
    chosen = counted(width, "token") if lens_bytes(predictions).is_followed else f"top {width:,}"
    cut = joined(
        f"The first {_VECTORS} of {count:,} vectors" * (count > _VECTORS),
        f"The first {_LISTED} of {width:,} tokens" * (width > _LISTED),
    )
    title = heading("Unembedding", counted(count, "vector"), GOOD, f"{chosen}, with their probabilities")
    return framed([title, View(html, "\n".join(text_table(list(texts)))), remark(cut)])


def _followed_view(lens: Lens) -> View:
    """For each token, its probability by layer at the last position, above its rank at each position."""
    spelt, _, inputs, positions = lens_bytes(lens)
    followed, first = spelt[0, 0, :_FOLLOWED], max(0, len(inputs) - _LENS_COLUMNS)
    layers, rows = Axis.numbered("layer", lens.layers, 270), token_axis(inputs[first:], positions[first:])
    by_prob, by_rank = Scale.of(lens.probs[:, -1, :_FOLLOWED]), Scale(_RANK_DECADES)

    def charts(index: int) -> str:
        def describe(row: int, layer: int) -> str:
            place = layer, first + row, index
            standing = _standing(lens.probs[place], lens.logits[place], lens.ranks[place])
            after = f"after {quoted(inputs[first + row])} at {positions[first + row]:,}"
            return f"layer {lens.layers[layer]}, {after}: {standing}"

        probs, ranks = lens.probs[:, -1, index], lens.ranks[:, first:, index].T
        closeness = np.maximum(0, _RANK_DECADES - np.log10(np.where(ranks < 0, np.nan, ranks) + 1))
        top, last = _percent(by_prob.limit), len(ranks) - 1
        name = f"<b>{token_label(followed[index], 40)}</b>"
        return panel(
            f"{name} {muted('· probability after')} {token_label(inputs[-1])}",
            column_chart(probs, layers, by_prob, top, lambda layer: describe(last, layer), TOKEN_GUTTER),
            heat_map(closeness, rows, layers, by_rank, describe, TOKEN_GUTTER),
            by_rank.legend(f"{10**_RANK_DECADES:,}", "0", "its rank after each token, on a log scale"),
        )

    text = [["layer", *map(quoted, followed)]] + [
        [str(layer), *(f"{_percent(p)} (rank {r:,})" for p, r in zip(probs, ranks, strict=True))]
        for layer, probs, ranks in zip(
            lens.layers, lens.probs[:, -1, :_FOLLOWED], lens.ranks[:, -1, :_FOLLOWED], strict=True
        )
    ]
    count = spelt.shape[-1]
    cut = joined(
        f"The first {_FOLLOWED} of {count:,} followed tokens" * (count > _FOLLOWED),
        f"The last {_LENS_COLUMNS} of {len(inputs):,} positions" * (first > 0),
    )
    details = joined(counted(len(lens.layers), "layer"), f"up to {quoted(inputs[-1])} at {positions[-1]:,}")
    title = heading("Logit lens", f"following {counted(count, 'token')}", GOOD, details)
    return framed(
        [title, figure(map(charts, range(len(followed))), "\n".join(text_table(text))), remark(cut)]
    )


def _likeliest_view(lens: Lens) -> View:
    """The likeliest token at each layer and position, the last layer on top. Its tint is its probability."""
    (predicted, _, inputs, positions), layers, probs = lens_bytes(lens), lens.layers, lens.probs
    columns, read = range(len(inputs))[-_LENS_COLUMNS:], clusters(inputs, positions)
    style = "padding:1px 6px;text-align:center;font-family:monospace;font-size:12px;white-space:pre"

    def piece(text: str) -> str:
        return f"<bdi>{token_code(token_html(text), 'pre')}</bdi>"

    def cell(row: int, column: int) -> str:
        ranked = zip(predicted[row, column, :10], probs[row, column, :10], strict=True)
        title = tooltip("\n".join(f"{prob:.1%} {quoted(token)}" for token, prob in ranked))
        tint = f"background-color:rgba(33,150,243,{0.7 * probs[row, column, 0]:.2f})"
        return f'<td {title} style="{style};{tint}">{piece(label(predicted[row, column, 0]))}</td>'

    def header(index: int, cluster: Cluster) -> str:
        span = cluster.stop - max(cluster.start, columns[0])
        tint = f"background-color:{TINTS[index % 2]}"  # it shows which columns share a character
        return f'<th colspan="{span}" style="{style};{tint}">{piece(cluster.text)}</th>'

    def line(name: str, cells: str) -> str:
        return f'<tr style="background-color:transparent"><td style="{style}">{muted(name)}</td>{cells}</tr>'

    order = range(len(layers))[::-1]
    head = line(
        "layer", "".join(header(index, each) for index, each in enumerate(read) if each.stop > columns[0])
    )
    body = "".join(line(str(layers[row]), "".join(cell(row, column) for column in columns)) for row in order)
    names = [
        quoted(b"".join(inputs[start:stop])) + f" {part + 1}/{stop - start}" * (stop - start > 1)
        for start, stop, _ in read[-_TEXT_COLUMNS:]
        for part in range(stop - start)
    ]
    text = text_table(
        [["layer", *names[-_TEXT_COLUMNS:]]]
        + [[str(layers[row]), *map(quoted, predicted[row, -_TEXT_COLUMNS:, 0])] for row in order]
    )
    table = View(f'<table style="margin:0;table-layout:auto">{head}{body}</table>', "\n".join(text))
    return framed([table, remark(f"The last {len(columns)} of {len(inputs):,} tokens." * (columns[0] > 0))])


def _standing(prob: float, logit: float, rank: int) -> str:
    return f"{_percent(prob)}, rank {rank:,}, logit {logit:.2f}"


def _percent(prob: float) -> str:
    return "<0.01%" if prob < 0.0001 else f"{prob:.2%}" if prob < 0.01 else f"{prob:.1%}"
