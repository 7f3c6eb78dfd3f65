"""Shows a probe its sites while a pass pauses, and makes its edits take effect."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import Probe
from exo_jupyter.engines.cpu.interpreter import Interpreter
from exo_jupyter.engines.cpu.records import Kind, Operation, address, packed
from exo_jupyter.engines.cpu.segment_state import SegmentState
from exo_jupyter.engines.cpu.spec import SiteColumns
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import PAIR_SITES

_Show = Callable[[int], object]  # shows the probe one site, given the layer that it is now at


class Visit(NamedTuple):
    """One pause, for one segment. `order` and `operations` are those of its ProbePoint."""

    order: int
    operations: int
    work: SegmentState
    show: _Show
    layer: int


def visits_of(interpreter: Interpreter, work: SegmentState, rows: Floats) -> Iterator[Visit]:
    """Those that a segment's probe wants. `rows` is the segment's part of the table.

    They are prepared ahead, since by a pause the weights have pushed Python out of the processor's caches.
    """
    if (probe := work.segment.probe) is None:
        return
    prober = _Prober(interpreter, work, probe, rows)
    shows: dict[SiteColumns, _Show] = {}  # most sites have the same columns in every layer
    for site, layer in work.points:
        order, operations, columns = interpreter.program.points[site, layer]
        if columns not in shows:
            shows[columns] = prober.showing(columns)
        yield Visit(order, operations, work, shows[columns], layer)


class _Prober:
    """Serves one segment's probe."""

    def __init__(self, interpreter: Interpreter, work: SegmentState, probe: Probe, rows: Floats) -> None:
        self._interpreter, self._work, self._probe, self._rows = interpreter, work, probe, rows
        self._edited_scores: dict[int, Floats] = {}  # by layer, until its attention has been shown

    def showing(self, columns: SiteColumns) -> _Show:
        site, column, shape, redo = columns
        values = self._rows[:, column : column + math.prod(shape)]
        if site in PAIR_SITES:
            return partial(self._score if site == "scores" else self._attend, values)
        show = self._route if site == "router" else self._store if redo else self._edit
        return partial(show, columns, values.reshape(len(values), *shape))

    def _edit(self, columns: SiteColumns, values: Floats, layer: int) -> bool:
        """Whether the probe replaced `values`, which are a view of the table."""
        if (edited := self._probe.visit(columns.site, layer, values)) is None:
            return False
        if edited.shape != values.shape:
            raise RequestError(
                f"An edit of {columns.site} in layer {layer} has the shape {edited.shape}, "
                f"but needs {values.shape}."
            )
        values[...] = edited
        return True

    def _store(self, columns: SiteColumns, values: Floats, layer: int) -> None:
        work = self._work
        if self._edit(columns, values, layer):
            self._interpreter.bind(packed(columns.redo), self._rows, [work.tokens], 0, work).finish()

    def _route(self, columns: SiteColumns, shares: Floats, layer: int) -> None:
        usual = shares.copy()
        if self._edit(columns, shares, layer):
            changed = (shares != usual).any(axis=1)
            self._interpreter.run_experts(packed(columns.redo), rows := self._rows[changed], shares[changed])
            self._rows[changed] = rows

    def _score(self, queries: Floats, layer: int) -> None:
        again = _Attention(self._interpreter, self._work, layer, list(self._probe.queries), queries)
        if (edited := again.keys.score(self._probe, layer, again.scores())) is None:
            return
        edited, column = np.ascontiguousarray(edited, np.float32), self._interpreter.program.columns.heads
        self._rows[again.wanted, column : column + queries.shape[1]] = again.heads(edited)
        if ("attention", layer) in self._work.points:
            self._edited_scores[layer] = edited

    def _attend(self, queries: Floats, layer: int) -> None:
        again = _Attention(self._interpreter, self._work, layer, list(self._probe.queries), queries)
        again.keys.attend(self._probe, layer, again.weights(self._edited_scores.pop(layer, None)))


class _Attention:
    """A layer's attention once more, for the `wanted` ones of a segment's queries.

    The kernel and its arithmetic are those of the pass, so a row of scores that is left alone gives the same
    bits. Scores and weights are [heads, wanted, columns], and `keys` says what the columns stand for.
    """

    def __init__(
        self, interpreter: Interpreter, work: SegmentState, layer: int, wanted: list[int], queries: Floats
    ) -> None:
        if not all(a < b for a, b in pairwise([-1, *wanted, len(queries)])):
            raise RequestError(f"Queries must ascend within a segment of {len(queries)} tokens.")
        self._interpreter, self._work, self.wanted = interpreter, work, wanted
        self._tokens, self._width = [work.tokens[index] for index in wanted], queries.shape[1]
        self._table = np.empty((len(wanted), 2 * self._width), np.float32)  # queries, then the heads' results
        self._table[:, : self._width] = queries[wanted]

        window, index = interpreter.spec.windows[layer], layer - interpreter.program.first_layer
        own, slots = [token.position for token in self._tokens], work.cache.slots
        begin = max(0, own[0] + 1 - window) if own and window else 0
        positions = slots.positions(index, begin, own[-1] + 1 if own else 0)
        if own and work.segment.reread:
            positions = np.hstack([positions, np.tile(own, (len(positions), 1))])
        self.keys = KeyColumns(positions, slots.held, own, window)
        self._shape = interpreter.spec.heads, len(wanted), positions.shape[1]
        self._operation = Operation(
            Kind.ATTEND, 0, self._width, positions.shape[1], layer=index, window=window, first=begin
        )

    def scores(self) -> Floats:
        self._run(Kind.SCORE, None, scores := np.full(self._shape, -np.inf, np.float32))
        return scores

    def weights(self, scores: Floats | None) -> Floats:
        """The softmax of `scores`, or else of the layer's own."""
        self._run(Kind.WEIGH, scores, weights := np.zeros(self._shape, np.float32))
        return weights

    def heads(self, scores: Floats) -> Floats:
        """The results that follow from `scores`: [wanted, heads * head_dim]."""
        self._run(Kind.ATTEND, scores, None)
        return self._table[:, self._width :]

    def _run(self, kind: Kind, given: Floats | None, made: Floats | None) -> None:
        if not self._tokens:
            return
        scores, weights = (0 if array is None else address(array) for array in (given, made))
        operations = packed([self._operation._replace(kind=kind, scores=scores, weights=weights)])
        work = self._work
        self._interpreter.bind(
            operations, self._table, [self._tokens], work.longest, (work, given, made)
        ).finish()
