"""Numbers the rows of each head without gaps. A row's number is its slot. Pure."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.llm.held_rows import HeadMask, HeldRows, Positions

Counts = NDArray[np.int64]  # [layers, kv_heads]


@dataclass(frozen=True)
class HeadGrid:
    """The layers and key-value heads that a shard has of the whole model's."""

    layers: range
    heads: range
    whole: tuple[int, int]  # the model's numbers of both
    windows: tuple[int, ...]  # for each of `layers`, or 0. A model has one size of window

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.layers), len(self.heads)

    def part_of(self, mask: HeadMask | None, count: int) -> HeadMask:
        """From the whole model's mask for `count` positions. If that is None, one head stands for all."""
        if mask is None:
            return np.ones((1, 1, count), np.bool_)
        return mask[self.layers.start : self.layers.stop, self.heads.start : self.heads.stop]


class Slots:
    """A sequence's `HeldRows`, as each head of a shard sees them. Rows that have left a window still count.

    Attributes:
        kept: The positions below `held.unbroken` of one head after another.
        starts: Where each head's begin in `kept`.
        counts: How many they are.
    """

    def __init__(self, grid: HeadGrid, held: HeldRows) -> None:
        self.grid, self.held = grid, held
        self._mask = mask = grid.part_of(held.heads, len(held.kept))
        self.kept = np.broadcast_to(held.kept.astype(np.int32), mask.shape)[mask]
        counts, zeros = np.count_nonzero(mask, axis=-1), np.zeros(grid.shape, np.int64)
        self.counts: Counts = zeros + counts
        self.starts: Counts = zeros + counts.cumsum().reshape(counts.shape) - counts

    def cut(self, length: int) -> "Slots":
        return self if length >= self.held.unbroken else Slots(self.grid, self.held.cut(length))

    def before(self, position: int) -> Counts:
        """How many rows each head has before a position, which is that one's slot."""
        if position >= self.held.unbroken:
            return self.counts + (position - self.held.unbroken)
        counts = np.count_nonzero(self._mask[..., : self.held.before(position)], axis=-1)
        return np.broadcast_to(counts, self.grid.shape)

    def oldest(self, length: int) -> Counts:
        """Each head's first slot within its layer's window."""
        windows = np.array(self.grid.windows)[:, None]
        return self.before(max(0, length - max(self.grid.windows))) * (windows > 0)

    def first_of(self, positions: Positions, heads: HeadMask | None, length: int) -> Counts:
        """Each head's first slot that holds one of these positions, if it is in `heads`; or else its end."""
        every = self.held.positions(length)
        is_held = self.grid.part_of(self.held.by_head(length), len(every))
        chosen = self.grid.part_of(heads, len(positions))
        is_chosen = np.zeros((*chosen.shape[:2], len(every)), np.bool_)
        is_chosen[..., np.isin(every, positions)] = chosen[..., np.isin(positions, every)]
        is_earlier = is_held & ~np.logical_or.accumulate(is_held & is_chosen, axis=-1)
        return np.broadcast_to(np.count_nonzero(is_earlier, axis=-1), self.grid.shape)

    def fullest(self, index: int, begin: int, end: int) -> int:
        """The most rows between two positions in any head of a layer, be it another slice's."""
        held = self.held
        low, high = held.before(begin), held.before(end)
        if held.heads is None:
            return high - low
        columns = held.heads[self.grid.layers[index], :, low:high]
        return int(np.count_nonzero(columns, axis=-1).max() + high - low - columns.shape[1])

    def positions(self, index: int, begin: int, end: int) -> Positions:
        """Those from `begin` to `end` in a layer's slots: [kv_heads or 1, fullest], padded with -1."""
        later = np.arange(max(begin, self.held.unbroken), end)
        heads = 1 if self.held.heads is None else len(self.grid.heads)
        positions = np.full((heads, self.fullest(index, begin, end)), -1)
        for row, start, count in zip(positions, self.starts[index], self.counts[index], strict=False):
            kept = self.kept[start : start + count]
            own = np.concatenate([kept[slice(*kept.searchsorted([begin, end]))], later])
            row[: len(own)] = own
        return positions
