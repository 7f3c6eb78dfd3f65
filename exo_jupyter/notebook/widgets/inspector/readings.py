"""What the inspector shows of a cache at one moment."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache.cache import CacheLayer, KVCache, Metric
from exo_jupyter.client.kv_cache.layout import CacheLayout
from exo_jupyter.display.views.internals import evicted_end_note
from exo_jupyter.notebook.widgets.inspector import scales
from exo_jupyter.notebook.widgets.inspector.spelling import spelt
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.kv_cache import Examined
from exo_jupyter.protocol.model_spec import LayerFacts
from exo_jupyter.protocol.status import ModelInfo

_TITLES = {"keys": "Key norm", "values": "Value norm", "attention": "Attention received"}
_BY_HEAD = (
    "Heads hold different rows. A blank cell is not held, and a mean is of the heads that hold the row."
)


class Focus(msgspec.Struct, frozen=True):
    metric: Metric = "keys"
    head: int | None = None  # None: the mean of those that hold a row
    query: int | None = None  # a position; show what it attends to instead of the metric

    @property
    def measured(self) -> Metric:
        return self.metric if self.query is None else "attention"

    @property
    def scale(self) -> scales.Scale:
        return "log" if self.measured == "attention" else "layer"


class Wish(msgspec.Struct, frozen=True):
    """What the user has chosen to see. Its head is a query head, and norms are of the one that that reads.

    So the head stays chosen from one measure to another. `group` query heads read each key-value head.
    """

    metric: Metric = "keys"
    head: int | None = None
    query: int | None = None

    def changed(self, change: dict[str, Any], group: int) -> "Wish":
        """`change` has some of the fields, or else a `kv_head`."""
        if "kv_head" not in change:
            return msgspec.convert(msgspec.to_builtins(self) | change, Wish)
        if (head := change["kv_head"]) == self.without_attention().focus(group).head:
            return self
        return Wish(self.metric, None if head is None else head * group, self.query)

    def without_attention(self) -> "Wish":
        return Wish("keys" if self.metric == "attention" else self.metric, self.head)

    def focus(self, group: int) -> Focus:
        focus = Focus(self.metric, self.head, self.query)
        if self.head is None or focus.measured == "attention":
            return focus
        return Focus(self.metric, self.head // group)


@dataclass(frozen=True)
class Band:
    """Layers, and who holds them: one rank, or in a tensor split all of them."""

    start: int
    stop: int
    first_rank: int
    ranks: str
    hosts: str


@dataclass(frozen=True)
class Reading:
    focus: Focus
    model: ModelInfo
    layers: list[CacheLayer]
    state: Examined
    tokens: list[bytes]
    values: Floats  # [layers, rows]; NaN where there is nothing
    heads: int
    lacking: NDArray[np.int64]  # [layers, rows]: how many of the heads in focus a row was evicted from
    per_head: str  # see CacheLayout.rows_per_head
    problem: str  # why there are no values

    @property
    def title(self) -> str:
        query, head = self.focus.query, self.focus.head
        what = _TITLES[self.focus.metric] if query is None else f"Attention from position {query:,}"
        mean = "mean of the heads that hold a row" if self.per_head else "mean of all heads"
        return f"{what}, {mean if head is None else f'head {head}'}"

    @property
    def bands(self) -> list[Band]:
        bands = []
        for layers, group in groupby(self.model.ranks, lambda rank: (rank.start, rank.stop)):
            first, *others = ranks = list(group)
            name = f"ranks {first.rank}-{others[-1].rank}" if others else f"rank {first.rank}"
            hosts = ", ".join(dict.fromkeys(each.host for each in ranks))
            bands.append(Band(*layers, first.rank, name, hosts))
        return bands

    def is_like(self, other: "Reading | None") -> bool:
        return other is not None and all(
            getattr(self, name) == getattr(other, name) for name in ("focus", "state", "problem", "bands")
        )

    def frame(self) -> dict[str, Any]:
        """This reading as the browser wants it. The bytes travel as buffers."""
        return {
            "model": self.model.name,
            "ranks": [
                {"rank": rank.rank, "host": rank.host, "start": rank.start, "stop": rank.stop, "bytes": held}
                for rank, held in zip(self.model.ranks, self.state.rank_bytes, strict=False)
            ],
            "bands": list(map(asdict, self.bands)),
            "focus": msgspec.to_builtins(self.focus),
            "title": self.title,
            "heads": self.heads,
            "problem": self.problem,
            "per_head": self.per_head,
            "note": f"{_BY_HEAD * bool(self.per_head)} {evicted_end_note(self.state)}".strip(),
            "layers": list(map(asdict, self.layers)),
            "length": self.state.length,
            **spelt(self.tokens, self.state.positions),
            "positions": np.array(self.state.positions, "<i4").tobytes(),
            "values": self.values.astype("<f4").tobytes(),
            "lacking": self.lacking.astype("<u2").tobytes() if self.per_head else b"",
            "limits": scales.limits(self.values),
        }


class CacheMeter:
    """Takes readings of a cache. It keeps the last measurement, so another head costs the ranks nothing."""

    def __init__(self) -> None:
        self._pieces: dict[int, bytes] = {}
        self._last: tuple[tuple[Metric, int | None], Floats, Examined] | None = None

    def clear(self) -> None:
        self._last = None

    def read(self, cache: KVCache, focus: Focus) -> Reading:
        state, model, problem = inner(cache).examine(), inner(cache).model.info(), ""
        if focus.query is not None and focus.query not in state.positions:
            focus = Focus(focus.metric)
        try:
            by_head, state = self._measure(cache, focus, state)
        except RequestError as error:
            by_head, problem = np.full((model.n_layers, 0, len(state.tokens)), np.nan, np.float32), str(error)
        if focus.head is not None and not 0 <= focus.head < by_head.shape[1]:
            focus = Focus(focus.metric, None, focus.query)
        layout, heads = inner(cache).layout(state), by_head.shape[1]
        shown = slice(None) if focus.head is None else slice(focus.head, focus.head + 1)
        lacking = _lacking(layout, inner(cache).layers, focus.measured, by_head.shape)[:, shown]
        values = _mean(np.where(lacking, np.float32("nan"), by_head[:, shown]))  # attention has 0 there
        if focus.query is not None:
            values[:, np.array(state.positions) > focus.query] = np.nan
        pieces, per_head = self._spell(cache, state), layout.rows_per_head()
        return Reading(
            focus, model, cache.layers, state, pieces, values, heads, lacking.sum(axis=1), per_head, problem
        )

    def _measure(self, cache: KVCache, focus: Focus, state: Examined) -> tuple[Floats, Examined]:
        wanted, last = (focus.measured, focus.query), self._last
        if not last or last[0] != wanted or last[2] != state:
            last = self._last = wanted, *inner(cache).measure(focus.measured, queries=focus.query)
        return last[1:]

    def _spell(self, cache: KVCache, state: Examined) -> list[bytes]:
        if new := list({*state.tokens} - self._pieces.keys()):
            self._pieces.update(zip(new, inner(cache).model.token_bytes(new), strict=True))
        return [self._pieces[token] for token in state.tokens]


def head_group(cache: KVCache) -> int:
    """How many query heads read each key-value head."""
    layers = [each for each in inner(cache).layers if each.rows != "none" and each.kv_heads]
    return max(each.heads for each in layers) // max(each.kv_heads for each in layers) if layers else 1


def _lacking(
    layout: CacheLayout, layers: Sequence[LayerFacts], metric: Metric, shape: tuple[int, ...]
) -> NDArray[np.bool_]:
    """Where a measurement [layers, heads, rows] is of a row that was evicted from that head."""
    lacking = np.zeros(shape, np.bool_)
    for layer, facts in enumerate(layers):
        own = layout.lacking(layer, facts.heads if metric == "attention" else facts.kv_heads)
        lacking[layer, : len(own)] = own[: shape[1]]
    return lacking


def _mean(by_head: Floats) -> Floats:
    """Layers may differ in their number of heads, and some have none."""
    with np.errstate(invalid="ignore"):
        mean: Floats = np.nansum(by_head, axis=1) / (~np.isnan(by_head)).sum(axis=1, dtype=np.float32)
    return mean
