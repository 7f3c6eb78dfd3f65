"""Brings attention weights from the order of an engine's rows into that of their positions."""

import numpy as np

from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.held_rows import Positions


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
