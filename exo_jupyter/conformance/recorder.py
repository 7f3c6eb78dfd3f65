"""A probe that keeps what an engine shows it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from exo_jupyter.conformance.models import LAYERS
from exo_jupyter.conformance.plain import Array
from exo_jupyter.protocol.model_spec import ENGINE_SITES, Site

Point = tuple[Site, int]
ProbeEdit = Callable[..., Any]

DENSE_SITES: list[Site] = [site for site in ENGINE_SITES if site != "router"]
POINTS = [(site, layer) for layer in LAYERS for site in DENSE_SITES if site != "embedding" or layer == 0]


@dataclass
class Recorder:
    """A probe that keeps what it sees. `edit(site, layer, values)` returns a replacement, or None.

    For scores and attention it has a fourth argument, the keys' positions, and `seen` has them too.
    """

    points: Collection[Point] = frozenset(POINTS)
    queries: Sequence[int] = ()
    edit: ProbeEdit | None = None
    seen: list[tuple[Site, int, Any]] = field(default_factory=list)  # values, or (values, positions)

    def visit(self, site: Site, layer: int, values: Array) -> Array | None:
        self.seen.append((site, layer, values.copy()))
        return self.edit(site, layer, values) if self.edit else None

    def score(self, layer: int, scores: Array, positions: Array) -> Array | None:
        return self._visit_pairs("scores", layer, scores, positions)

    def attend(self, layer: int, weights: Array, positions: Array) -> None:
        self._visit_pairs("attention", layer, weights, positions)

    def _visit_pairs(self, site: Site, layer: int, values: Array, positions: Array) -> Array | None:
        self.seen.append((site, layer, (np.array(values), np.array(positions))))
        return self.edit(site, layer, values, positions) if self.edit else None

    def within(self, layers: range) -> Any:
        points = frozenset(point for point in self.points if point[1] in layers)
        return Recorder(points, self.queries, self.edit, self.seen)
