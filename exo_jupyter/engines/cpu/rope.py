"""Rotary position embeddings: the cosines and sines for any positions."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats

_Doubles = NDArray[np.float64]

_BLOCK, _KEPT_BLOCKS = 32, 128


@dataclass(frozen=True, eq=False)
class Rotations:
    frequencies: Floats  # [head_dim / 2], in radians for each position
    amplitude: float  # of the cosines and sines

    def at(self, positions: NDArray[np.int64]) -> _Doubles:
        """[positions, head_dim]: the cosines, then the sines."""
        # Models were trained with angles rounded to float32.
        angles = (positions.astype(np.float32)[:, None] * self.frequencies).astype(np.float64)
        return np.hstack([self.amplitude * np.cos(angles), self.amplitude * np.sin(angles)])

    def span(self, start: int, count: int) -> _Doubles:
        """The same, for a run of positions. Those of a reply are made a block at a time."""
        block, skip = divmod(start, _BLOCK)
        if skip + count > _BLOCK:
            return self.at(np.arange(start, start + count))
        return _block(self, block)[skip : skip + count]


@lru_cache(_KEPT_BLOCKS)
def _block(rope: Rotations, index: int) -> _Doubles:
    return rope.at(np.arange(index * _BLOCK, (index + 1) * _BLOCK))
