"""The reference for gradients: central differences on the plain decoder, in float64."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from exo_jupyter.conformance.plain import Array, Plain
from exo_jupyter.conformance.recorder import Point
from exo_jupyter.protocol.model_spec import Site

_STEP = 1e-5


@dataclass
class Metric:
    """A weighted sum of one site's values, in a run in which other sites may be scaled."""

    point: Point
    weights: Array  # as the values: at "logits", [tokens, vocab]
    scales: Mapping[Point, float] = field(default_factory=dict)

    def check(self, folder: Path, tokens: Sequence[int], gradients: Mapping[Point, Array]) -> None:
        """Compare each gradient with the slope along a random direction. It is by the scaled values."""
        empty, random = Plain(folder), np.random.default_rng(0)
        usual, _ = self.run(empty, tokens)
        for (site, layer), gradient in gradients.items():
            change = direction = random.standard_normal(gradient.shape)
            if site == "scores":
                change = direction.swapaxes(0, 1)
            if site == "attention":  # which cannot be edited. It moves the heads by the values that it weighs
                direction = direction * (usual[site, layer].swapaxes(0, 1) > 0)
                change = np.einsum("qhk,khd->qhd", direction, usual["values", layer].repeat(2, axis=1))
            moved: Point = ("heads" if site == "attention" else site, layer)
            up, down = (self.run(empty, tokens, {moved: step * change})[1] for step in (_STEP, -_STEP))
            slope, found = (up - down) / (2 * _STEP), np.vdot(gradient, direction)
            assert abs(found - slope) <= 1e-3 * np.linalg.norm(gradient) + 1e-7, (
                f"Along a direction at {site!r} of layer {layer}, the gradient gives {found}, not {slope}."
            )

    def run(
        self, empty: Plain, tokens: Sequence[int], added: Mapping[Point, Array] | None = None
    ) -> tuple[dict[Point, Array], float]:
        """Every site's values before they are scaled, and the metric."""
        seen: dict[Point, Array] = {}

        def edit(site: Site, layer: int, values: Array, _: Array) -> Array:
            seen[site, layer] = values
            return values * self.scales.get((site, layer), 1) + (added or {}).get((site, layer), 0)

        logits = empty.fork().extend(tokens, edit)
        values = logits if self.point[0] == "logits" else seen[self.point] + (added or {}).get(self.point, 0)
        return seen, float(np.vdot(self.weights, values))


@dataclass
class Gatherer:
    """A gradient probe that starts a Metric's gradient, repeats its scaling, and keeps what it is shown."""

    metric: Metric
    wanted: Collection[Point]
    part: tuple[Sequence[int] | slice, slice] = (slice(None), slice(None))  # of the metric's weights
    values: dict[Point, Array] = field(default_factory=dict)
    gradients: dict[Point, Array] = field(default_factory=dict)  # in the order in which they came

    @property
    def points(self) -> frozenset[Point]:
        return frozenset({self.metric.point, *self.metric.scales, *self.wanted})

    def visit(self, site: Site, layer: int, values: Array) -> Array | None:
        self.values[site, layer] = values.copy()
        return values * scale if (scale := self.metric.scales.get((site, layer))) else None

    def backward(self, site: Site, layer: int, gradient: Array) -> Array | None:
        point = site, layer
        if point == self.metric.point:
            gradient = gradient + self.metric.weights[self.part].astype(np.float32)
        if point in self.wanted:
            self.gradients[point] = gradient.copy()
        if point == self.metric.point or point in self.metric.scales:
            return gradient * self.metric.scales.get(point, 1)
        return None
