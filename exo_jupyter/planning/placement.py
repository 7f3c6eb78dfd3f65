"""Places a pipeline-parallel model: which slots are used, and which layers each holds."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from exo_jupyter.planning.costs import Costs, PlacedShard, Table
from exo_jupyter.planning.slots import RankSlot
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import ModelFacts

_WORTHWHILE = 1.1  # how much faster a lopsided placement must be, to be taken over an even one
_OVERFLOW = 1e3  # for each byte too many: more than any gain in time


def check_ranks(facts: ModelFacts, ranks: int) -> None:
    structure = facts.structure
    if ranks > structure.n_layers:
        raise LoadError(
            f"The model has {structure.n_layers} layers, too few for {ranks} ranks: every rank needs at "
            f"least one. Use at most {len(structure.cuts) + 1}."
        )
    if ranks > len(structure.cuts) + 1:
        raise LoadError(
            f"This {facts.description.model_type} model cannot be split over {ranks} ranks, because "
            f"{structure.cuts_reason}. Use at most {len(structure.cuts) + 1}."
        )


def follow(facts: ModelFacts, slots: Sequence[RankSlot], split: Sequence[int]) -> list[PlacedShard]:
    """The placement that a user asked for."""
    structure, layers = facts.structure, [0, *accumulate(split)]
    if layers[-1] != structure.n_layers:
        raise LoadError(
            f"split={list(split)} covers {layers[-1]} layers, but the model has {structure.n_layers}. "
            "Make the entries add up, or leave it out."
        )
    for layer in layers[1:-1]:
        if layer not in structure.cuts:
            legal = ", ".join(map(str, structure.cuts))
            remedy = f"A rank can start at layer {legal}." if legal else "Use one rank."
            raise LoadError(
                f"split={list(split)} starts a rank at layer {layer}, which would give wrong results because "
                f"{structure.cuts_reason}. {remedy}"
            )
    edges = [0, *structure.cuts, structure.n_layers]
    return list(map(PlacedShard, slots, pairwise(map(edges.index, layers))))


def place(costs: Costs, slots: Sequence[RankSlot], ranks: int | None, context: int) -> list[PlacedShard]:
    """Give layers to slots. Memory comes first: if nothing fits, it overflows by as few bytes as possible.

    Without a number of `ranks`, the slots are those that give one stream the most tokens a second.
    Otherwise, and where it costs that stream little, shares follow speeds, which serves many streams best.
    """
    if ranks is not None:
        return _even(costs, slots, ranks, context)
    if len(slots) == 1:
        return [PlacedShard(slots[0], (0, len(costs.edges) - 1))]
    quickest = _cheapest(
        slots, [costs.seconds(slot) + _overflow(costs, slot, context) for slot in slots], None
    )
    even = _even(costs, [shard.slot for shard in quickest], len(quickest), context)
    return even if costs.latency(even) <= _WORTHWHILE * costs.latency(quickest) else quickest


def _even(costs: Costs, slots: Sequence[RankSlot], ranks: int, context: int) -> list[PlacedShard]:
    # A sum of squares over speeds is least when each share is in proportion to its speed.
    squares, fastest = costs.work() ** 2, max(map(costs.pace, slots))
    tables = [
        squares * (fastest / costs.pace(slot) if fastest else 1) + _overflow(costs, slot, context)
        for slot in slots
    ]
    return _cheapest(slots, tables, ranks)


def _overflow(costs: Costs, slot: RankSlot, context: int) -> Table:
    excess = costs.memory(slot, context) - slot.machine.usable_memory / slot.sharers
    return _OVERFLOW * np.maximum(excess, 0)


def _cheapest(slots: Sequence[RankSlot], tables: Sequence[Table], ranks: int | None) -> list[PlacedShard]:
    """The least total cost, by dynamic programming over the slots in order. Any may be passed over."""
    size = len(tables[0])
    empty = np.tril(np.full((size, size), np.inf))
    # best[passed, edge]: the layers up to that edge are placed, and that many slots were passed over.
    # Where the number of ranks is free there is nothing to count, and one row does.
    counted = int(ranks is not None)
    best = np.full((1 if ranks is None else len(slots) - ranks + 1, size), np.inf)
    best[0, 0] = 0
    starts = []
    for table in tables:
        options = best[:, :, None] + (table + empty)
        used, passed = options.min(axis=1), np.full_like(best, np.inf)
        passed[counted:] = best[: len(best) - counted]
        starts.append(np.where(used < passed, options.argmin(axis=1), -1))
        best = np.minimum(used, passed)
    shards, row, edge = [], len(best) - 1, size - 1
    for slot, start in zip(reversed(slots), reversed(starts), strict=True):
        if (begin := int(start[row, edge])) < 0:
            row -= counted
        else:
            shards.append(PlacedShard(slot, (begin, edge)))
            edge = begin
    return shards[::-1]
