"""Applies a request's edits, and takes its captures, in the layers of one shard."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.llm.interventions import ENDLESS, READ_PREFIX, EditSpec, Found, Probes, positions_of
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site
from exo_jupyter.rank.interventions.editor import Editor, HookCall, Positions, between

Point = tuple[Site, int]
KeyPositions = NDArray[np.integer[Any]]


class ShardProbes:
    """What one request has attached to these layers."""

    def __init__(self, probes: Probes, layers: range, hook_of: Callable[[EditSpec], HookCall]) -> None:
        self.depth = probes.depth
        layers = range(layers.start, min(layers.stop, probes.depth or ENDLESS))
        ours = (edit for edit in probes.edits if edit.layer in layers)
        self._editors = [Editor(edit, hook_of(edit) if edit.has_function else None) for edit in ours]
        self._editors = [each for each in self._editors if each.positions]
        extents = [(each.positions[0], each.positions[-1]) for each in self._editors]
        self._firsts, self._lasts = np.array(extents, np.int64).reshape(-1, 2).T
        self.captures = {point for point in probes.captures if point[1] in layers}
        self.positions = positions_of(probes.positions)
        self.keys = np.array(probes.keys, np.intp)
        self.sums: dict[int, NDArray[np.float64] | None] = {n: None for n in probes.summed if n in layers}
        self._sites = {site for site, _ in self.captures} | {each.edit.site for each in self._editors}
        self.needs_engine = bool(self._sites - {"logits"} or self.sums)

    def for_span(self, span: range) -> "SpanProbe | None":
        """None if nothing is to be done at these positions, so that the engine keeps to its fast path."""
        if not (self._sites or self.sums):
            return None
        probe = SpanProbe(self, span)
        return probe if probe.points or probe.logits_point else None

    def editors_at(self, span: range) -> dict[Point, list[Editor]]:
        """Those that touch these positions, in their order. Edits that lie elsewhere cost nothing."""
        editors = defaultdict(list)
        for index in np.flatnonzero((self._firsts < span.stop) & (self._lasts >= span.start)).tolist():
            editor = self._editors[index]
            if editor.edit.positions is None or editor.within(span):
                editors[editor.edit.site, editor.edit.layer].append(editor)
        return dict(editors)

    def summed(self) -> list[Found]:
        sums = ((layer, each) for layer, each in self.sums.items() if each is not None)
        return [Found("received", layer, Tensor.of(each.astype(np.float32))) for layer, each in sums]


class SpanProbe:
    """The engine's `Probe` for the tokens at `span`. A capture shows its site after the edits there.

    Attributes:
        logits_point: Set if it wants to `visit_logits`, which is for the model runner to call.
    """

    def __init__(self, probes: ShardProbes, span: range) -> None:
        self._probes, self._span = probes, span
        self._positions = np.arange(span.start, span.stop)
        self._captured = tuple(probes.positions[between(probes.positions, span.start, span.stop)])
        self._editors = probes.editors_at(span)
        read: list[Point] = [*probes.captures, *(("attention", layer) for layer in probes.sums)]
        points = {*self._editors, *(read if self._captured else ())}
        self.logits_point = next((point for point in points if point[0] == "logits"), None)
        self.points = frozenset(points - {self.logits_point})
        paired = [each for point, some in self._editors.items() if point[0] in PAIR_SITES for each in some]
        self.queries: Sequence[int] = self._rows(self._captured, paired)
        self.found: list[Found] = []

    def logit_rows(self, wanted: Sequence[int]) -> Sequence[int]:
        """The tokens that need logits: those `wanted`, and those that a capture or a function is to see."""
        if not (point := self.logits_point):
            return wanted
        functions = [each for each in self._editors.get(point, ()) if each.edit.has_function]
        seen = self._rows(self._captured if point in self._probes.captures else (), functions)
        return sorted({*wanted, *seen})

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        return self._visit((site, layer), values, self._positions)

    def visit_logits(self, logits: Floats, rows: Sequence[int]) -> Floats | None:
        """Like `visit`, with a row for each of `logit_rows`."""
        assert self.logits_point
        return self._visit(self.logits_point, logits, self._positions[list(rows)])

    def score(self, layer: int, scores: Floats, positions: KeyPositions) -> Floats | None:
        dense = self._dense(scores, positions, -np.inf)
        edited = self._visit(("scores", layer), dense, self._positions[list(self.queries)])
        return None if edited is None else edited[:, :, positions].swapaxes(0, 1)

    def attend(self, layer: int, weights: Floats, positions: KeyPositions) -> None:
        probes, queries = self._probes, self._positions[list(self.queries)]
        if ("attention", layer) in probes.captures or ("attention", layer) in self._editors:
            self._visit(("attention", layer), self._dense(weights, positions, 0), queries)
        if layer in probes.sums:
            if (sums := probes.sums[layer]) is None:
                sums = probes.sums[layer] = np.zeros((len(weights), len(probes.keys)))
            _, ours, theirs = np.intersect1d(probes.keys, positions, assume_unique=True, return_indices=True)
            if len(queries) > len(self._captured):
                weights = weights[:, queries.searchsorted(self._captured)]
            sums[:, ours] += weights.sum(axis=1)[:, theirs]

    def _rows(self, positions: Sequence[int], editors: Sequence[Editor]) -> list[int]:
        every = set(positions).union(*(editor.within(self._span) for editor in editors))
        return [position - self._span.start for position in sorted(every)]

    def _dense(self, pairs: Floats, positions: KeyPositions, masked: float) -> Floats:
        """[queries, heads, all positions so far], from [heads, queries, keys]."""
        dense = np.full((pairs.shape[1], len(pairs), self._span.stop), masked, np.float32)
        dense[:, :, positions] = pairs.swapaxes(0, 1)
        return dense

    def _visit(self, point: Point, given: Floats, positions: Positions) -> Floats | None:
        values = given
        for editor in self._editors.get(point, ()):
            if editor.edit.kind != "Read":
                values = values.copy() if values is given else values
                editor.apply(values, positions)
            elif read := editor.read(values, positions):
                name, (rows, at) = READ_PREFIX + editor.edit.name, read
                self.found.append(Found(name, point[1], Tensor.of(rows), tuple(at.tolist())))
        if self._captured and point in self._probes.captures:
            rows = values[positions.searchsorted(self._captured)]
            self.found.append(Found(*point, Tensor.of(rows), self._captured))
        return None if values is given else values
