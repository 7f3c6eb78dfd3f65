"""Shows a probe attention by its keys' positions, whatever the order of an engine's rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from exo_jupyter.engines.base import Probe
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.held_rows import HeldRows, Positions


@dataclass(frozen=True)
class KeyColumns:
    """What the last axis of an engine's [heads, queries, columns] stands for.

    Attributes:
        positions: [kv_heads or 1, columns], with -1 for padding. A reread token has two columns, its stored
            row and its fresh one, of which each query sees at most one.
        queries: Their positions.
    """

    positions: Positions
    held: HeldRows
    queries: Sequence[int]
    window: int

    def attend(self, probe: Probe, layer: int, weights: Floats) -> None:
        probe.attend(layer, *self.by_position(weights, 0))

    def score(self, probe: Probe, layer: int, scores: Floats) -> Floats | None:
        """What replaces `scores`, in the same columns. Masked places must be -inf, and stay so."""
        shown, keys = self.by_position(scores, -np.inf)
        if (edited := probe.score(layer, shown, keys)) is None:
            return None
        places = keys.searchsorted(self.positions).clip(max=len(keys) - 1)
        by_head = np.repeat(places, len(scores) // len(places), axis=0)[:, None]
        return np.where(scores == -np.inf, scores, np.take_along_axis(edited, by_head, axis=-1))

    def by_position(self, pairs: Floats, masked: float) -> tuple[Floats, Positions]:
        """With a column for each position, ascending, and those positions. Nothing is less than `masked`."""
        positions = self.positions
        if self.held.heads is None and len(positions) == 1 and (np.diff(positions[0], prepend=-1) > 0).all():
            return pairs, positions[0]
        every = self._keys()
        joined = np.full((*pairs.shape[:2], len(every)), masked, np.float32)
        groups = np.split(pairs, len(positions)), np.split(joined, len(positions))
        for held, source, target in zip(positions, *groups, strict=True):
            columns = np.flatnonzero(np.isin(held, every))
            while len(columns):
                found, first = np.unique(held[columns], return_index=True)
                places = every.searchsorted(found)
                target[..., places] = np.maximum(target[..., places], source[..., columns[first]])
                columns = np.delete(columns, first)
        return joined, every

    def _keys(self) -> Positions:
        """The slices of a tensor split must give the same columns, whatever their own heads hold."""
        held, queries = self.held, self.queries
        if held.heads is None:
            return np.unique(self.positions[self.positions >= 0])
        begin = max(0, queries[0] + 1 - self.window) if queries and self.window else 0
        in_sight = held.positions(queries[-1] + 1 if queries else 0)[held.before(begin) :]
        return np.union1d(in_sight, np.asarray(queries, np.int64))
