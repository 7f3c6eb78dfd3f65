"""The picture of an attribution: each head's and each MLP's share of a logit."""

import numpy as np

from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.attribution import Attribution
from exo_jupyter.display.markup.charts import Axis, Scale, Values, bar_chart, figure, heat_map, panel, signed
from exo_jupyter.display.markup.elements import GOOD, View, framed, heading, joined, remark, text_table
from exo_jupyter.display.views.tokens import quoted

_LISTED = 6


def attribution_view(parts: Attribution) -> View:
    subject = inner(parts)
    target = " minus ".join(map(quoted, subject.targets))
    place = f"after {quoted(subject.input)} at position {parts.position:,}"
    title = heading("Logit attribution", signed(parts.total), GOOD, f"{target}, {place}")
    totals = {
        "Heads": parts.heads.sum(),
        "MLPs": parts.mlps.sum(),
        "embedding": parts.embedding,
        "rest": parts.rest,
    }
    causes = ", ".join(f"{name} {each:+.2f}" for name, each in parts.rest_parts.items() if abs(each) >= 0.005)
    sums = joined(*(f"{name} {each:+z.2f}" for name, each in totals.items())) + (causes and f" ({causes})")
    return framed([title, _charts(parts), remark(_strongest(parts)), remark(sums)])


def _charts(parts: Attribution) -> View:
    layers = Axis.numbered("layer", range(len(parts.mlps)), 400, 18)
    counts, heads = np.array(inner(parts).head_counts), np.arange(parts.heads.shape[1])
    by_head, by_layer = Scale.of(parts.heads), Scale.of(parts.attention, parts.mlps)
    grid = heat_map(
        np.where(heads < counts[:, None], parts.heads, np.nan),
        layers,
        Axis.numbered("head", heads, 400, 26),
        by_head,
        lambda layer, head: f"head {layer}.{head}: {signed(parts.heads[layer, head])}",
    )
    legend = by_head.legend(signed(-by_head.limit), signed(by_head.limit), "logits", start=-1)

    def bars(name: str, values: Values) -> str:
        return bar_chart(
            values, layers, by_layer, lambda layer: f"{name} of layer {layer}: {signed(values[layer])}"
        )

    panels = [
        panel("Each head", grid, legend) * len(heads[:1]),
        panel("Each layer's attention", bars("attention", parts.attention)),
        panel("Each layer's MLP", bars("MLP", parts.mlps)),
    ]
    rows = ([str(n), signed(parts.attention[n]), signed(each)] for n, each in enumerate(parts.mlps))
    return figure(panels, "\n".join(text_table([["layer", "attention", "MLP"], *rows])))


def _strongest(parts: Attribution) -> str:
    listed = ", ".join(f"{layer}.{head} {signed(value)}" for layer, head, value in parts.top_heads(_LISTED))
    return listed and f"Strongest heads: {listed}"
