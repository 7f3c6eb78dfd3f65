"""What the inspector shows of a cache at one moment."""

from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache.cache import KVCache, Metric
from exo_jupyter.display.views.internals import evicted_end_note
from exo_jupyter.notebook.widgets.inspector import scales
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.kv_cache import Examined
from exo_jupyter.protocol.status import ModelInfo

_TITLES = {"keys": "Key norm", "values": "Value norm", "attention": "Attention received"}


class Focus(msgspec.Struct, frozen=True):
    metric: Metric = "keys"
    head: int | None = None  # None: the mean of all
    query: int | None = None  # a position; show what it attends to instead of the metric

    @property
    def measured(self) -> Metric:
        return self.metric if self.query is None else "attention"

    @property
    def scale(self) -> scales.Scale:
        return "log" if self.measured == "attention" else "layer"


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
    state: Examined
    pieces: list[str]
    values: Floats  # [layers, rows]; NaN where there is nothing
    heads: int
    problem: str  # why there are no values

    @property
    def title(self) -> str:
        query, head = self.focus.query, self.focus.head
        what = _TITLES[self.focus.metric] if query is None else f"Attention from position {query:,}"
        return f"{what}, {'mean of all heads' if head is None else f'head {head}'}"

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
            getattr(self, name) == getattr(other, name) for name in ("focus", "state", "problem")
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
            "note": evicted_end_note(self.state),
            "revision": self.state.revision,
            "length": self.state.length,
            "pieces": self.pieces,
            "positions": np.array(self.state.positions, "<i4").tobytes(),
            "values": self.values.astype("<f4").tobytes(),
            "limits": scales.limits(self.values),
        }


class CacheMeter:
    """Takes readings of a cache. It keeps the last measurement, so another head costs the ranks nothing."""

    def __init__(self) -> None:
        self._pieces: dict[int, str] = {}
        self._last: tuple[tuple[Metric, int | None], Floats, Examined] | None = None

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
        values = _mean(by_head) if focus.head is None else by_head[:, focus.head].copy()
        if focus.query is not None:
            values[:, np.array(state.positions) > focus.query] = np.nan
        return Reading(focus, model, state, self._spell(cache, state), values, by_head.shape[1], problem)

    def _measure(self, cache: KVCache, focus: Focus, state: Examined) -> tuple[Floats, Examined]:
        wanted, last = (focus.measured, focus.query), self._last
        if not last or last[0] != wanted or last[2] != state:
            last = self._last = wanted, *inner(cache).measure(focus.measured, queries=focus.query)
        return last[1:]

    def _spell(self, cache: KVCache, state: Examined) -> list[str]:
        if new := list({*state.tokens} - self._pieces.keys()):
            self._pieces.update(zip(new, inner(cache).model.spell(new), strict=True))
        return [self._pieces[token] for token in state.tokens]


def _mean(by_head: Floats) -> Floats:
    """Layers may differ in their number of heads, and some have none."""
    with np.errstate(invalid="ignore"):
        mean: Floats = np.nansum(by_head, axis=1) / (~np.isnan(by_head)).sum(axis=1, dtype=np.float32)
    return mean
