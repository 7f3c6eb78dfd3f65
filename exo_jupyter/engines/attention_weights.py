"""Brings attention weights from the order of an engine's rows into that of their positions."""

from collections.abc import Sequence

import numpy as np

from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.held_rows import HeldRows, Positions


def by_position(weights: Floats, positions: Positions) -> tuple[Floats, Positions]:
    """The arguments of `Probe.attend`, from weights [heads, queries, columns].

    `positions` is [kv_heads or 1, columns], with -1 for padding. Columns of one position are added up.
    """
    if len(positions) == 1 and (np.diff(positions[0], prepend=-1) > 0).all():
        return weights, positions[0]
    every = np.unique(positions[positions >= 0])
    joined = np.zeros((*weights.shape[:2], len(every)), np.float32)
    groups = zip(positions, np.split(weights, len(positions)), np.split(joined, len(positions)), strict=True)
    for held, source, target in groups:
        columns = np.flatnonzero(held >= 0)
        while len(columns):  # a reread token has two: its stored row, and its fresh one
            found, first = np.unique(held[columns], return_index=True)
            target[..., every.searchsorted(found)] += source[..., columns[first]]
            columns = np.delete(columns, first)
    return joined, every


def with_every_head(
    weights: Floats, found: Positions, held: HeldRows, queries: Sequence[int], window: int
) -> tuple[Floats, Positions]:
    """What `by_position` gave, with a column for each row that any head holds in sight of these positions.

    The slices of a tensor split must give the same columns, whatever their own heads hold.
    """
    if held.heads is None:
        return weights, found
    begin = max(0, queries[0] + 1 - window) if queries and window else 0
    in_sight = held.positions(queries[-1] + 1 if queries else 0)[held.before(begin) :]
    every = np.union1d(in_sight, np.asarray(queries, np.int64))
    spread, stays = np.zeros((*weights.shape[:2], len(every)), np.float32), np.isin(found, every)
    spread[..., every.searchsorted(found[stays])] = weights[..., stays]
    return spread, every
