"""Takes a request's metric, and passes its gradient back through the sites and edits of one shard."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from exo_jupyter.engines.base import SupportsGradients
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.llm.interventions import (
    GRADIENT_PREFIX,
    EditSpec,
    Found,
    MetricSpec,
    Probes,
    positions_of,
)
from exo_jupyter.protocol.messages.step import Backward
from exo_jupyter.protocol.model_spec import Site
from exo_jupyter.rank.interventions.apply import Point
from exo_jupyter.rank.interventions.editor import Editor, HookCall, Positions


class ShardGradient:
    """One request's backward pass on a shard. It is the engine's `GradientProbe`.

    The layers run again for it, with their edits. No user's function is called again: a Read is left out, and
    a Hook's rows are those that it returned in the forward pass.
    """

    def __init__(self, probes: Probes, layers: range) -> None:
        assert probes.gradient
        self._metric, self._wanted = probes.gradient.metric, set(probes.gradient.points)
        self._captured, self._first = positions_of(probes.positions), layers.start
        self._hooked: dict[int, dict[int, Floats]] = {}  # by the edit's id, and then by position
        self._editors: dict[Point, list[Editor]] = {}
        for edit in probes.edits:
            point = edit.site, edit.layer
            if edit.layer in layers and edit.kind != "Read" and self._metric.follows(point):
                hook = (
                    partial(_replayed, self._hooked.setdefault(id(edit), {})) if edit.has_function else None
                )
                self._editors.setdefault(point, []).append(Editor(edit, hook))
        self.points = frozenset({self._metric.point, *self._wanted, *self._editors})
        self._passed: tuple[Floats, ...] = ()  # the gradients that the layer before has yet to take
        self._rows: Sequence[int] = ()
        self._found: list[Found] = []
        self._seed: Floats  # the metric's gradient by its own site

    def recording(self, hook_of: Callable[[EditSpec], HookCall]) -> Callable[[EditSpec], HookCall]:
        """`hook_of`, for the forward pass: it keeps what the Hooks return."""

        def record(hook: HookCall, rows: dict[int, Floats], values: Floats, positions: Positions) -> Floats:
            returned = hook(values, positions)
            rows.update(zip(positions.tolist(), returned.copy(), strict=True))
            return returned

        def recorded(edit: EditSpec) -> HookCall:
            rows = self._hooked.get(id(edit))
            return hook_of(edit) if rows is None else partial(record, hook_of(edit), rows)

        return recorded

    def answer(self, engine: SupportsGradients, query: Backward) -> list[Found]:
        """Execute a query that is for this shard."""
        self._rows, self._found = query.rows, []
        if query.rows:
            layer, passed = engine.backward_head(query.sequence, query.rows, self)
            self._passed = tuple(map(np.add, self._passed, passed)) if self._passed else passed
        else:
            given = [each.floats() for each in query.passed] or self._passed
            layer, self._passed = engine.backward(query.sequence, query.layer, self, given)
        leaving = self._passed if layer == self._first else ()
        reached = Found("reached", layer, Tensor.of(np.empty(0, np.float32)))
        return [*self._found, reached, *(Found("passed", layer, Tensor.of(each)) for each in leaving)]

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        positions, editors = self._positions(site, values), self._editors.get((site, layer), ())
        values = values.copy() if editors else values
        for editor in editors:
            editor.apply(values, positions)
        if (site, layer) == self._metric.point:
            value, self._seed = _measured(self._metric, values, positions)
            self._found.append(Found("metric", layer, Tensor.of(np.array([value]))))
        return values if editors else None

    def backward(self, site: Site, layer: int, gradient: Floats) -> Floats | None:
        point, positions = (site, layer), self._positions(site, gradient)
        if point == self._metric.point:
            gradient = gradient + self._seed
        if point in self._wanted:
            rows = [row for row, position in enumerate(positions.tolist()) if position in self._captured]
            at = tuple(positions[rows].tolist())
            self._found.append(Found(GRADIENT_PREFIX + site, layer, Tensor.of(gradient[rows]), at))
        if point != self._metric.point and point not in self._editors:
            return None
        gradient = gradient.copy()
        for editor in reversed(self._editors.get(point, ())):
            if editor.edit.kind != "Hook":  # rank 0 has seen to it that nothing before a Hook is wanted
                editor.backward(gradient, positions)
        return gradient

    def _positions(self, site: Site, values: Floats) -> Positions:
        return np.array(self._rows, np.intp) if site == "logits" else np.arange(len(values))


def _replayed(rows: dict[int, Floats], values: Floats, positions: Positions) -> Floats:
    """A row of scores has only the keys that there were in its step. The later ones are masked."""
    result = values.copy()
    for row, position in zip(result, positions.tolist(), strict=True):
        row[..., : rows[position].shape[-1]] = rows[position]
    return result


def _measured(metric: MetricSpec, values: Floats, positions: Positions) -> tuple[float, Floats]:
    """These rows' part of a resolved metric, and its gradient by them."""
    every, gradient = positions_of(metric.positions), np.zeros_like(values)
    _, rows, places = np.intersect1d(positions, every, assume_unique=True, return_indices=True)
    if metric.vector:
        gradient[rows] = metric.vector.floats()
        return float((values[rows] @ metric.vector.floats().astype(np.float64)).sum()), gradient
    if metric.kind == "LogitDiff":
        for token, sign in zip(metric.tokens, (1, -1), strict=True):
            gradient[rows, token] += sign
        return float(np.subtract(*values[rows[0], list(metric.tokens)])), gradient
    targets, weight = np.array(metric.tokens)[places], -1 / len(every) if metric.kind == "Loss" else 1
    shifted = values[rows] - values[rows].max(axis=-1, keepdims=True).astype(np.float64)
    logprobs = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    chosen = np.arange(len(rows)), targets
    slopes = -np.exp(logprobs)
    slopes[chosen] += 1
    gradient[rows] = weight * slopes
    return float(weight * logprobs[chosen].sum()), gradient
