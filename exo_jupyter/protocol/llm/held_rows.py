"""Which rows of a KV cache each layer and head holds. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.model_spec import LayerFacts

Positions = NDArray[np.int64]
HeadMask = NDArray[np.bool_]  # [layers, kv_heads, positions]


@dataclass(frozen=True, eq=False)
class HeldRows:
    """The gaps that evictions have left in a sequence. Appending changes nothing here.

    Windows play no part: a layer that has one holds only those of these rows that lie within it.
    """

    kept: Positions = field(default_factory=lambda: np.zeros(0, np.int64))  # ascending, below `unbroken`
    unbroken: int = 0  # every head holds every position from here on
    heads: HeadMask | None = None  # which hold each of `kept`. None if all hold them all

    @classmethod
    def of(
        cls, positions: Sequence[int] | Positions, length: int, heads: HeadMask | None = None
    ) -> "HeldRows":
        """The rows at `positions`, less any that no head holds, in a sequence of `length`."""
        kept = np.asarray(positions, np.int64)
        if heads is not None:
            is_held = heads.any(axis=(0, 1))
            kept, heads = kept[is_held], heads[..., is_held]
        if heads is not None and not heads.all():
            return cls(kept, length, heads)
        return cls() if len(kept) == length else cls(kept, length)

    def before(self, position: int) -> int:
        """How many rows some head holds before a position."""
        if position >= self.unbroken:
            return len(self.kept) + position - self.unbroken
        return int(self.kept.searchsorted(position))

    def counts(self, position: int) -> NDArray[np.int64]:
        """How many rows each head holds before a position: [layers, kv_heads], or [1, 1] if all are alike."""
        count = self.before(position)
        if self.heads is None:
            return np.full((1, 1), count)
        counts: NDArray[np.int64] = np.count_nonzero(self.heads[..., :count], axis=-1)
        return counts + max(0, position - self.unbroken)

    def fullest(self, length: int) -> int:
        """The most rows that any one head holds. This is what the context bounds."""
        return int(self.counts(length).max())

    def positions(self, length: int) -> Positions:
        """Those below `length` that some head holds."""
        return np.concatenate([self.kept[: self.before(length)], np.arange(self.unbroken, length)])

    def by_head(self, length: int) -> HeadMask | None:
        """Which heads hold each of `positions(length)`. None if all do."""
        if self.heads is None:
            return None
        later = (0, max(0, length - self.unbroken))
        return np.pad(self.heads[..., : self.before(length)], ((0, 0), (0, 0), later), constant_values=True)

    def cut(self, length: int) -> "HeldRows":
        """After a rewind to `length`."""
        return (
            self if length >= self.unbroken else self.of(self.positions(length), length, self.by_head(length))
        )

    def without(self, evicted: Sequence[int] | Positions, heads: HeadMask | None, length: int) -> "HeldRows":
        """After these ascending positions are evicted from `heads`, or from all. Some may be gone already."""
        positions, held = self.positions(length), self.by_head(length)
        if heads is None:
            stays = ~np.isin(positions, evicted)
            return self.of(positions[stays], length, None if held is None else held[..., stays])
        if held is None:
            held = np.ones((*heads.shape[:2], len(positions)), np.bool_)
        held[..., np.isin(positions, evicted)] &= ~heads[..., np.isin(evicted, positions)]
        return self.of(positions, length, held)


def held_in(
    facts: LayerFacts, heads: NDArray[np.bool_] | None, positions: Positions, length: int
) -> NDArray[np.bool_]:
    """One layer's part of a HeadMask, as it really is: [its own kv_heads, positions], within its window."""
    own = np.ones((facts.kv_heads, 1), np.bool_) if heads is None else heads[: facts.kv_heads]
    return own & (positions >= length - (facts.window or length))


def spread(rows: Floats, held: NDArray[np.bool_]) -> Floats:
    """Give each head's rows [kv_heads, its rows, ...] their places among all in `held`, and the rest NaN."""
    placed = np.full((*held.shape, *rows.shape[2:]), np.nan, np.float32)
    for head, holds in enumerate(held):
        placed[head, holds] = rows[head, : np.count_nonzero(holds)]
    return placed


def pack_heads(heads: HeadMask | None) -> Tensor | None:
    """For a message or a file: a bit for each position, the first in the lowest bit."""
    return None if heads is None else Tensor.of(np.packbits(heads, axis=-1, bitorder="little"))


def unpack_heads(packed: Tensor | None, count: int) -> HeadMask | None:
    if packed is None:
        return None
    return np.unpackbits(packed.raw(), axis=-1, count=count, bitorder="little").view(np.bool_)
