"""A probe that keeps what an engine shows it."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np

from exo_jupyter.conformance.models import LAYERS
from exo_jupyter.conformance.plain import Array
from exo_jupyter.protocol.model_spec import ENGINE_SITES, Site

Point = tuple[Site, int]
ProbeEdit = Callable[..., Any]

DENSE_SITES: list[Site] = [site for site in ENGINE_SITES if site != "router"]
POINTS = [(site, layer) for layer in LAYERS for site in DENSE_SITES if site != "embedding" or layer == 0]


def stage(point: Point) -> tuple[str, int]:
    """A layer's queries, keys and values do not depend on each other, so they may come in any order."""
    site, layer = point
    return "queries" if site in ("keys", "values") else site, layer


class Recorder:
    """A probe that keeps what it sees. `edit(site, layer, values)` returns a replacement, or None.

    For scores and attention it has a fourth argument, the keys' positions, and `seen` has them too.
    """

    def __init__(
        self, points: Collection[Point] = POINTS, queries: Sequence[int] = (), edit: ProbeEdit | None = None
    ) -> None:
        self.points, self.queries, self.edit = frozenset(points), queries, edit
        self.seen: list[tuple[Site, int, Any]] = []  # values, or (values, positions)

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

    def within(self, layers: range) -> Self:
        """For one shard. What it sees is kept here."""
        part = copy.copy(self)
        part.points = frozenset(point for point in self.points if point[1] in layers)
        return part
