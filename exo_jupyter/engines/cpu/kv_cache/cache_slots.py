"""Which positions a sequence holds. Its rows are numbered without gaps, by slots."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class CacheSlots:
    """A sequence holds the positions in `kept`, and all from `unbroken` on."""

    kept: Indices = field(default_factory=lambda: np.zeros(0, np.int64))  # ascending, below `unbroken`
    unbroken: int = 0

    def before(self, position: int) -> int:
        """The number of rows before a position, which is its slot."""
        if position >= self.unbroken:
            return len(self.kept) + position - self.unbroken
        return int(self.kept.searchsorted(position))

    def positions(self, length: int) -> Indices:
        """Those held below `length`."""
        return np.concatenate([self.kept[: self.before(length)], np.arange(self.unbroken, length)])

    def cut(self, length: int) -> "CacheSlots":
        """Forget the gaps from `length` on."""
        return CacheSlots(self.kept[: self.before(length)], min(self.unbroken, length))
