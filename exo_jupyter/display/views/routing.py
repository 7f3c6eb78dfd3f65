"""The picture of a router's capture: the load on each expert, and the experts of each token."""

from collections.abc import Mapping, Sequence

import numpy as np

from exo_jupyter.display.markup.charts import Axis, Scale, figure, heat_map, panel
from exo_jupyter.display.markup.elements import (
    GOOD,
    View,
    folded,
    framed,
    heading,
    joined,
    remark,
    text_table,
)
from exo_jupyter.display.views.tokens import TOKEN_GUTTER, quoted, token_axis
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.units import counted

_TOKENS = 32  # the last ones have a row
_FOLDED_CELLS = 2700  # in the layers that can be unfolded, together
_LISTED = 4


def routing_view(weights: Mapping[int, Floats], tokens: Sequence[bytes], positions: Sequence[int]) -> View:
    """`weights` is [tokens, experts] by layer. `tokens` and `positions` are those of its rows."""
    layers, count = list(weights), len(tokens)
    experts = Axis.numbered("expert", range(max(each.shape[1] for each in weights.values())), 400, 18)
    chosen = np.zeros((len(layers), len(experts.labels)), np.int64)
    for row, each in zip(chosen, weights.values(), strict=True):
        row[: each.shape[1]] = np.count_nonzero(each, axis=0)

    def tokens_panel(layer: int) -> str:
        return _tokens_panel(
            layer, weights[layer][-_TOKENS:], tokens[-_TOKENS:], positions[-_TOKENS:], experts
        )

    middle = layers[len(layers) // 2]
    others = _spread(
        [n for n in layers if n != middle], _FOLDED_CELLS // (min(count, _TOKENS) * len(experts.groups))
    )
    folds = folded(
        f"Tokens in {counted(len(others), 'other layer')}", figure(map(tokens_panel, others), "").html
    )
    charts = figure(
        [_load_panel(layers, chosen, count, experts), tokens_panel(middle)], _text(layers, chosen, count)
    )
    active = f"{chosen.sum() / len(layers) / count:.3g} of {len(experts.labels):,} experts for each token"
    notes = (
        f"The last {_TOKENS} of {count:,} tokens have a row." * (count > _TOKENS),
        "To see the tokens in a layer of your choice, trace with `layers=[n]`."
        * (len(others) + 1 < len(layers)),
    )
    return framed(
        [
            heading("Routing", counted(count, "token"), GOOD, joined(counted(len(layers), "layer"), active)),
            View(charts.html + folds * bool(others), charts.text),
            remark(" ".join(filter(None, notes))),
        ]
    )


def _load_panel(layers: Sequence[int], chosen: np.ndarray, count: int, experts: Axis) -> str:
    load = np.where(chosen, chosen / count, np.nan)
    scale = Scale.of(load)
    grid = heat_map(
        load,
        Axis.numbered("layer", layers, 400, 14),
        experts,
        scale,
        lambda row, expert: (
            f"layer {layers[row]}, expert {expert}: {chosen[row, expert]:,} of {count:,} tokens"
        ),
    )
    return panel(
        "Load by layer", grid, scale.legend("0", f"{scale.limit:.0%}", "of the tokens chose the expert")
    )


def _tokens_panel(
    layer: int, weights: Floats, tokens: Sequence[bytes], positions: Sequence[int], experts: Axis
) -> str:
    def describe(row: int, expert: int) -> str:
        return f"{quoted(tokens[row])} at {positions[row]:,}, expert {expert}: {weights[row, expert]:.3f}"

    # The first token often gives one expert nearly all, which would leave the rest too faint.
    scale = Scale.of(np.quantile(np.abs(weights[weights != 0]), [0.95]) if weights.any() else weights)
    own = experts._replace(labels=experts.labels[: weights.shape[1]])
    values = np.where(weights, weights, np.nan)
    grid = heat_map(values, token_axis(tokens, positions), own, scale, describe, TOKEN_GUTTER)
    return panel(
        f"Tokens in layer {layer}",
        grid,
        scale.legend("0", f"{scale.limit:.2f} or more", "the expert's weight"),
    )


def _spread(layers: Sequence[int], count: int) -> list[int]:
    """At most `count` of `layers`, evenly spaced."""
    return [layers[round(index)] for index in np.linspace(0, len(layers) - 1, min(count, len(layers)))]


def _text(layers: Sequence[int], chosen: np.ndarray, count: int) -> str:
    def busiest(row: np.ndarray) -> str:
        order = np.argsort(-row, kind="stable")[:_LISTED]
        return ", ".join(f"{expert} ({row[expert] / count:.0%})" for expert in order if row[expert])

    rows = ([str(n), str(np.count_nonzero(row)), busiest(row)] for n, row in zip(layers, chosen, strict=True))
    return "\n".join(text_table([["layer", "experts used", "the busiest, by share of tokens"], *rows]))
