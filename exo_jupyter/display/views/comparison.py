"""The picture of a comparison of two models: their drift by layer, and their KL divergence on the texts."""

import heapq

import numpy as np

from exo_jupyter.client.comparison import Comparison
from exo_jupyter.client.facade import inner
from exo_jupyter.display.clusters import Cluster, clusters
from exo_jupyter.display.markup.charts import UNDER_TEXT, Axis, Scale, column_chart, figure, panel
from exo_jupyter.display.markup.direction import directed, direction_of
from exo_jupyter.display.markup.elements import GOOD, View, framed, heading, joined, muted, remark, tooltip
from exo_jupyter.display.views.tokens import quoted, token_code, token_html, visible, written
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.units import counted

_TEXTS = 6  # those on which the models differ most
_TOKENS = 100  # of each, around its largest divergence


def comparison_view(comparison: Comparison) -> View:
    record, kl = inner(comparison), comparison.kl
    amount = joined(counted(len(kl), "text"), counted(sum(map(len, kl)), "token"))
    title = heading(" against ".join(record.names[::-1]), f"mean KL {comparison.mean_kl:.3g}", GOOD, amount)
    drift = remark(record.no_drift) if record.drift is None else _drift(record.drift)
    return framed([title, drift, _texts(comparison)])


def _drift(drift: Floats) -> View:
    scale, layers = Scale.of(drift), Axis.numbered("layer", range(len(drift)), 560, 30)
    chart = column_chart(
        drift, layers, scale, f"{scale.limit:.2g}", lambda layer: f"layer {layer}: {drift[layer]:.3g}", 52
    )
    name = f"Drift {muted('· the distance between the residual streams, as a share of the first one')}"
    return figure([panel(name, chart)], f"  drift by layer: {' '.join(f'{each:.2g}' for each in drift)}")


def _texts(comparison: Comparison) -> View:
    kl, record = comparison.kl, inner(comparison)
    shown = heapq.nlargest(_TEXTS, range(len(kl)), lambda number: kl[number].mean())
    scale = Scale.of(*(kl[number] for number in shown))._replace(opacity=UNDER_TEXT)
    texts = [
        _text(n, [record.spelling[token] for token in comparison.tokens[n]], kl[n], scale) for n in shown
    ]
    which = (
        f"the {len(shown)} texts with the highest mean" if len(shown) < len(kl) else "the highest mean first"
    )
    name = f"KL divergence {muted(f'· of the predictions after each token; {which}')}"
    legend = scale.legend("0", f"{scale.limit:.3g}", "nats")
    return figure(
        [panel(name, *(each.html for each in texts), legend)], "\n".join(each.text for each in texts)
    )


def _text(number: int, tokens: list[bytes], kl: Floats, scale: Scale) -> View:
    peak = int(kl.argmax())
    start = max(0, min(peak - _TOKENS // 2, len(tokens) - _TOKENS))
    stop = min(len(tokens), start + _TOKENS)

    def span(cluster: Cluster) -> str:
        position = start + cluster.start + int(np.argmax(kl[start + cluster.start : start + cluster.stop]))
        title = tooltip(f"KL {kl[position]:.3g} after {quoted(tokens[position])} at {position:,}")
        tint = f"background-color:{scale.colour(kl[position])}"
        return f'<span {title} style="{tint}">{token_html(cluster.text)}</span>'

    shown = clusters(tokens[start:stop])
    words = "…" * (start > 0) + "".join(map(span, shown)) + "…" * (stop < len(tokens))
    strip = directed(token_code(words), direction_of("".join(written(each.text) for each in shown)))
    caption = f"text {number:,} · mean {kl.mean():.3g}"
    style = "margin-top:6px;max-width:760px;line-height:17px"
    html = f'<div style="{style}"><div>{muted(caption)}</div>{strip}</div>'
    before = visible(b"".join(tokens[max(0, peak - 7) : peak + 1]).decode(errors="backslashreplace"))
    return View(html, f"  {caption} · most, {kl[peak]:.3g}, at {peak:,}: {before}")
