"""Takes a ragged batch through a shard's layers, and pauses for probes and for all-reduces."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import Peers, Probe, Segment
from exo_jupyter.engines.cpu.interpreter import Interpreter
from exo_jupyter.engines.cpu.kv_cache.sequence_cache import SequenceCache
from exo_jupyter.engines.cpu.program import ProbePoint
from exo_jupyter.engines.cpu.records import (
    BLOCK,
    KernelToken,
    Kind,
    Operation,
    address,
    aligned_zeros,
    packed,
    padded,
)
from exo_jupyter.engines.cpu.thread_pool import AllReduces
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site


class SegmentState:
    """A segment that has been checked, and that its cache has room for.

    Attributes:
        state: Its residual stream, [tokens, hidden]. After the pass, a view that the next one overwrites.
        depth: It stops after this many of the model's layers: at the shard's end, or earlier.
        error: What its probe raised.
        longest: The most slots that a head has up to its last token.
    """

    def __init__(
        self, interpreter: Interpreter, segment: Segment, cache: SequenceCache, state: Floats, depth: int
    ) -> None:
        self.segment, self.cache, self.state, self.depth = segment, cache, state, depth
        self.error: Exception | None = None
        self.points = segment.probe.points if segment.probe else frozenset()
        if unknown := [
            point for point in self.points if point not in interpreter.program.points or point[1] >= depth
        ]:
            raise RequestError("This rank has no site {} in layer {}.".format(*unknown[0]))
        self._interpreter = interpreter
        positions = range(segment.start, segment.start + len(state))
        self.longest = cache.slots.held.before(positions[-1]) + 1
        if not segment.reread:
            cache.reserve(len(state))
            self.tokens = [KernelToken(position, cache.records_address) for position in positions]
            return
        cache.require(segment.start + 1)
        # Each layer is done with these blocks before the next one stores its own rows.
        first, size = segment.start // BLOCK, interpreter.spec.kv_heads * interpreter.blocks.block_bytes
        self._aside = aligned_zeros(positions[-1] // BLOCK + 1 - first, size // 4)
        aside = address(self._aside) - first * size
        self.tokens = [KernelToken(p, cache.records_address, aside + p // BLOCK * size) for p in positions]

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
        interpreter, wanted = self._interpreter, list(probe.queries)
        if not all(a < b for a, b in pairwise([-1, *wanted, len(queries)])):
            raise RequestError(f"Queries must ascend within a segment of {len(queries)} tokens.")
        tokens, window = [self.tokens[index] for index in wanted], interpreter.spec.windows[layer]
        index, own = layer - interpreter.program.first_layer, [token.position for token in tokens]
        begin = max(0, own[0] + 1 - window) if own and window else 0
        end, slots = own[-1] + 1 if own else 0, self.cache.slots
        positions = slots.positions(index, begin, end)
        if own and self.segment.reread:
            positions = np.hstack([positions, np.tile(own, (len(positions), 1))])
        width = positions.shape[1]
        weights = np.zeros((interpreter.spec.heads, len(tokens), width), np.float32)
        if tokens:
            weigh = Operation(
                Kind.WEIGH, 0, 0, width, address(weights), layer=index, window=window, first=begin
            )
            run = interpreter.bind(queries.take(wanted, axis=0), [tokens], self.longest, (self, weights))
            run(packed([weigh]))
        KeyColumns(positions, slots.held, own, window).attend(probe, layer, weights)


def run_layers(interpreter: Interpreter, batch: Sequence[SegmentState], peers: Peers | None) -> None:
    """Run a batch, leaving a state or an error in each. Caches get the new rows, but not the new length."""
    spec, program = interpreter.spec, interpreter.program
    # The deepest come first, so that those which go on are always the top of the table.
    batch = sorted(batch, key=lambda work: -work.depth)
    table = interpreter.table(sum(len(work.tokens) for work in batch))
    # A slice makes only one term of the embedding, and so begins with a sum, as for each update.
    first = program.columns.update if peers else 0
    if peers:
        table[:, : spec.hidden] = 0
    parts: list[Floats] = []
    edges = accumulate((len(work.tokens) for work in batch), initial=0)
    for work, (begin, end) in zip(batch, pairwise(edges), strict=True):
        parts.append(rows := table[begin:end])
        rows[:, first : first + spec.hidden] = work.state
        work.state = rows[:, : spec.hidden]
        for rope, column in program.columns.rotations.items():
            rows[:, column : column + rope.dims] = rope.span(work.segment.start, end - begin)

    done = reached = 0
    while batch:
        depth, table = batch[-1].depth, table[: sum(len(work.tokens) for work in batch)]
        sums = AllReduces(peers, table[:, first : first + padded(spec.hidden)]) if peers else None
        longest = max(work.longest for work in batch)
        run = interpreter.bind(table, [work.tokens for work in batch], longest, batch, sums)
        points = {point for work in batch for point in work.points if reached <= point[1] < depth}
        for point in filter(points.__contains__, program.points) if points else ():
            place = program.points[point]
            if place.operations > done:
                run(program.layers[done : place.operations])
            done = place.operations
            for work, rows in zip(batch, parts, strict=False):
                work.visit(*point, place, rows)
                if peers and work.error and not isinstance(work.error, RequestError):
                    raise work.error
            if all(work.error is not None for work in batch):
                return
        if done < (end := program.points["residual", depth - 1].operations):
            run(program.layers[done:end])
        done, reached, batch = end, depth, [work for work in batch if work.depth > depth]
