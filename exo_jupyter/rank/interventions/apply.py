"""Applies a request's edits, and takes its captures, in the layers of one shard."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.llm.interventions import EditSpec, Found, Probes
from exo_jupyter.protocol.model_spec import Site

Point = tuple[Site, int]
Positions = NDArray[np.intp]
HookCall = Callable[[Floats, Positions], Floats]
_ENDLESS = 2**62


class _Editor:
    def __init__(self, edit: EditSpec, hook: HookCall | None) -> None:
        self._edit = edit
        self._hook = hook
        self._positions = None if edit.positions is None else np.array(edit.positions, np.intp)
        self.point: Point = edit.site, edit.layer
        self.extent = (
            (0, _ENDLESS)
            if edit.positions is None
            else (min(edit.positions, default=0), max(edit.positions, default=-1))
        )
        self._values = edit.values.floats() if edit.values else np.zeros(1, np.float32)

    def touches(self, span: range) -> bool:
        return self._positions is None or len(self._positions[_within(self._positions, span)]) > 0

    def apply(self, activations: Floats, span: range) -> None:
        """In place. `activations` has a row for each position of `span`."""
        values, positions = self._values, np.arange(span.start, span.stop)
        if self._positions is not None:
            part = _within(self._positions, span)
            values, positions = values if len(values) == 1 else values[part], self._positions[part]
        rows = positions - span.start
        place: Any = rows if self._edit.heads is None else (rows[:, None], self._edit.heads)
        if self._hook:
            activations[place] = self._hook(activations[place], positions)
        elif self._edit.kind == "Steer":
            activations[place] += values
        else:
            activations[place] = values


class ShardProbes:
    """What one request has attached to these layers."""

    def __init__(self, probes: Probes, layers: range, hook_of: Callable[[EditSpec], HookCall]) -> None:
        ours = (edit for edit in probes.edits if edit.layer in layers)
        self._editors = [_Editor(edit, hook_of(edit) if edit.kind == "Hook" else None) for edit in ours]
        self._firsts, self._lasts = (
            np.array([each.extent for each in self._editors], np.int64).reshape(-1, 2).T
        )
        self.captures = {point for point in probes.captures if point[1] in layers}
        self.positions = np.array(probes.positions, np.intp)
        self.keys = np.array(probes.keys, np.intp)
        self.sums: dict[int, NDArray[np.float64] | None] = {n: None for n in probes.summed if n in layers}
        self.is_empty = not (self._editors or self.captures or self.sums)

    def for_span(self, span: range) -> "SpanProbe | None":
        """None if nothing is to be done at these positions, so that the engine keeps to its fast path."""
        if self.is_empty:
            return None
        probe = SpanProbe(self, span)
        return probe if probe.points else None

    def editors_at(self, span: range) -> dict[Point, list[_Editor]]:
        """Those that touch these positions, in their order. Edits that lie elsewhere cost nothing."""
        editors = defaultdict(list)
        for index in np.flatnonzero((self._firsts < span.stop) & (self._lasts >= span.start)).tolist():
            if (editor := self._editors[index]).touches(span):
                editors[editor.point].append(editor)
        return dict(editors)

    def summed(self) -> list[Found]:
        sums = ((layer, each) for layer, each in self.sums.items() if each is not None)
        return [Found("received", layer, Tensor.of(each.astype(np.float32))) for layer, each in sums]


class SpanProbe:
    """The engine's `Probe` for the tokens at `span`. A capture shows its site after the edits there."""

    def __init__(self, probes: ShardProbes, span: range) -> None:
        self._probes = probes
        self._span = span
        self._positions = tuple(probes.positions[_within(probes.positions, span)].tolist())
        self.queries: Sequence[int] = [position - span.start for position in self._positions]
        self._editors = probes.editors_at(span)
        read: list[Point] = [*probes.captures, *(("attention", layer) for layer in probes.sums)]
        self.points = frozenset([*self._editors, *(read if self.queries else ())])
        self.found: list[Found] = []

    def visit(self, site: Site, layer: int, values: Floats) -> Floats | None:
        edited = values.copy() if (site, layer) in self._editors else None
        if edited is not None:
            for editor in self._editors[site, layer]:
                editor.apply(edited, self._span)
        if self.queries and (site, layer) in self._probes.captures:
            self._capture(site, layer, (values if edited is None else edited)[self.queries])
        return edited

    def attend(self, layer: int, weights: Floats, positions: NDArray[np.integer[Any]]) -> None:
        probes, (heads, queries, _) = self._probes, weights.shape
        if ("attention", layer) in probes.captures:
            dense = np.zeros((queries, heads, self._span.stop), np.float32)
            dense[:, :, positions] = weights.swapaxes(0, 1)
            self._capture("attention", layer, dense)
        if layer in probes.sums:
            if (sums := probes.sums[layer]) is None:
                sums = probes.sums[layer] = np.zeros((heads, len(probes.keys)))
            _, ours, theirs = np.intersect1d(probes.keys, positions, assume_unique=True, return_indices=True)
            sums[:, ours] += weights.sum(axis=1)[:, theirs]

    def _capture(self, site: Site, layer: int, rows: Floats) -> None:
        self.found.append(Found(site, layer, Tensor.of(rows), self._positions))


def _within(positions: Positions, span: range) -> slice:
    return slice(*np.searchsorted(positions, (span.start, span.stop)))
