"""Takes a ragged batch through a shard's layers, and pauses for probes and for all-reduces."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from exo_jupyter.engines.base import Peers, Probe, Segment
from exo_jupyter.engines.cpu.interpreter import Interpreter
from exo_jupyter.engines.cpu.kv_cache.layer_store import new_stores
from exo_jupyter.engines.cpu.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.cpu.program import ProbePoint
from exo_jupyter.engines.cpu.records import Kind, Operation, address, packed, padded
from exo_jupyter.engines.cpu.thread_pool import AllReduces
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site


class SegmentState:
    """A segment that has been checked, and that its cache has room for.

    Attributes:
        state: Its residual stream, [tokens, hidden]. After the pass, a view that the next one overwrites.
        error: What its probe raised.
    """

    def __init__(
        self, interpreter: Interpreter, segment: Segment, cache: SequenceCache, state: Floats
    ) -> None:
        self.segment, self.cache, self.state = segment, cache, state
        self.error: Exception | None = None
        self.points = segment.probe.points if segment.probe else frozenset()
        if unknown := [point for point in self.points if point not in interpreter.program.points]:
            raise RequestError("This rank has no site {} in layer {}.".format(*unknown[0]))
        self._interpreter, aside = interpreter, 0
        if segment.reread:
            # Each layer is done with these rows before the next one stores its own.
            slot = cache.slots.before(segment.start)
            (self._aside,) = new_stores(interpreter.spec, [range(slot, slot + padded(len(state)))])
            self._aside_record = packed([self._aside.record])
            aside = address(self._aside_record)
        else:
            cache.reserve(len(state))
        self.tokens = cache.tokens(segment.start, len(state), aside)

    def visit(self, site: Site, layer: int, place: ProbePoint, rows: Floats) -> None:
        """Show the probe a site in `rows`, this segment's part of the table."""
        probe = self.segment.probe
        if probe is None or self.error is not None or (site, layer) not in self.points:
            return
        columns = rows[:, place.column : place.column + math.prod(place.shape)]
        try:
            if site == "attention":
                self._attend(probe, layer, columns)
                return
            shape = (len(rows), *place.shape)
            if (edited := probe.visit(site, layer, columns.reshape(shape))) is None:
                return
            if edited.shape != shape:
                raise RequestError(
                    f"An edit of {site} in layer {layer} has the shape {edited.shape}, but needs {shape}."
                )
            columns[:] = edited.reshape(columns.shape)
        except Exception as error:
            self.error = error

    def _attend(self, probe: Probe, layer: int, queries: Floats) -> None:
        """Score the wanted queries again, keeping the weights that the pass itself discards."""
        interpreter, start, wanted = self._interpreter, self.segment.start, list(probe.queries)
        if not all(a < b for a, b in pairwise([-1, *wanted, len(queries)])):
            raise RequestError(f"Queries must ascend within a segment of {len(queries)} tokens.")
        tokens, slides = [self.tokens[index] for index in wanted], interpreter.spec.windows[layer] > 0
        begin, end = (tokens[0].oldest * slides, tokens[-1].slot + 1) if tokens else (0, 0)
        weights = np.zeros((interpreter.spec.heads, len(tokens), end - begin), np.float32)
        if tokens:
            operation = Operation(
                Kind.WEIGH,
                source=0,
                width=end - begin,
                weights=address(weights),
                layer=layer - interpreter.program.first_layer,
                slides=slides,
                first=begin,
            )
            interpreter.bind(queries.take(wanted, axis=0), [tokens], (self, weights))(packed([operation]))
        positions = self.cache.slots.cut(start).positions(start + len(queries))
        probe.attend(layer, weights, positions[begin:end])


def run_layers(interpreter: Interpreter, batch: Sequence[SegmentState], peers: Peers | None) -> None:
    """Run a batch, leaving a state or an error in each. Caches get the new rows, but not the new length."""
    spec, program = interpreter.spec, interpreter.program
    table = interpreter.table(sum(len(work.tokens) for work in batch))
    parts: list[Floats] = []
    # A slice makes only one term of the embedding, and so begins with a sum, as for each update.
    first, rotation = program.columns.update if peers else 0, program.columns.rotation
    if peers:
        table[:, : spec.hidden] = 0
    edges = accumulate((len(work.tokens) for work in batch), initial=0)
    for work, (begin, end) in zip(batch, pairwise(edges), strict=True):
        parts.append(rows := table[begin:end])
        rows[:, first : first + spec.hidden] = work.state
        work.state = rows[:, : spec.hidden]
        if spec.rope:
            rows[:, rotation : rotation + spec.head_dim] = spec.rope.span(work.segment.start, end - begin)
    sums = AllReduces(peers, table[:, first : first + padded(spec.hidden)]) if peers else None

    run, done = interpreter.bind(table, [work.tokens for work in batch], batch, sums), 0
    points = {point for work in batch for point in work.points}
    for point in filter(points.__contains__, program.points) if points else ():
        place = program.points[point]
        if place.operations > done:
            run(program.layers[done : place.operations])
        done = place.operations
        for work, rows in zip(batch, parts, strict=True):
            work.visit(*point, place, rows)
            if peers and work.error and not isinstance(work.error, RequestError):
                raise work.error
        if all(work.error is not None for work in batch):
            return
    if done < len(program.layers):
        run(program.layers[done:])
