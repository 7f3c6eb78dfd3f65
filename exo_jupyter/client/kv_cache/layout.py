"""Lines up the rows that each head of a cache holds with the cache's positions, and back. Pure."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import held_in, spread, unpack_heads
from exo_jupyter.protocol.llm.kv_cache import Examined
from exo_jupyter.protocol.model_spec import LayerFacts
from exo_jupyter.protocol.units import counted


class CacheLayout:
    """Which rows each layer and head of a cache held at one moment."""

    def __init__(self, layers: Sequence[LayerFacts], state: Examined) -> None:
        self._layers, self._length = layers, state.length
        self._positions = np.array(state.positions, np.int64)
        self._heads = unpack_heads(state.heads, len(state.positions))

    def positions(self, layer: int, head: int | None) -> list[int]:
        held = self._held(layer)
        if head is not None and not -len(held) <= head < len(held):
            remedy = f"Use 0 to {len(held) - 1}." if len(held) else "See cache.layers."
            raise RequestError(f"There is no key-value head {head}: layer {layer} has {len(held)}. {remedy}")
        holds = held.any(axis=0) if head is None else held[head]
        positions: list[int] = self._positions[len(self._positions) - held.shape[1] :][holds].tolist()
        return positions

    def rows_per_head(self) -> str:
        """Such as "9 to 13 rows per head". Empty unless evictions have left heads with different rows."""
        if self._heads is None:
            return ""
        counts = np.concatenate([self._held(layer).sum(axis=1) for layer in range(len(self._layers))])
        least, most = int(counts.min()), int(counts.max())
        return f"{least:,} to " * (least < most) + f"{counted(most, 'row')} per head"

    def spread(self, layer: int, rows: Floats) -> Floats:
        """Each head's own rows, as the ranks give them, at their places among the layer's. Others are NaN."""
        return rows if self._heads is None else spread(rows, self._held(layer))

    def gather(self, layer: int, name: str, placed: Floats, width: int) -> Floats:
        """The inverse of `spread`, for a user's array."""
        held = self._held(layer)
        if placed.shape != (shape := (*held.shape, width)):
            raise RequestError(f"{name} has the shape {placed.shape}, but cache.{name}({layer}) has {shape}.")
        if not np.isfinite(placed[held]).all():
            raise RequestError(
                f"{name} has NaN or infinity in a row that is held. To drop a row, use evict()."
            )
        rows = np.zeros((len(held), held.sum(axis=1).max(), width), np.float32)
        rows[np.arange(rows.shape[1]) < held.sum(axis=1, keepdims=True)] = placed[held]
        return rows

    def attention(self, layer: int, received: Floats) -> Floats:
        """[heads, rows], less what a token has paid to itself in a head that no longer holds it."""
        return np.where(self.lacking(layer, len(received)), np.float32(0), received)

    def lacking(self, layer: int, heads: int) -> NDArray[np.bool_]:
        """The rows that were evicted from what each of a layer's query heads reads: [heads, rows]."""
        count = self._layers[layer].kv_heads
        if self._heads is None or not count:
            return np.zeros((heads, len(self._positions)), np.bool_)
        return ~self._heads[layer, :count].repeat(heads // count, axis=0)

    def _held(self, layer: int) -> NDArray[np.bool_]:
        """[kv_heads, the last of the positions that lie within the layer's window]."""
        facts = self._layers[layer]
        first = self._positions.searchsorted(self._length - facts.window) if facts.window else 0
        heads = None if self._heads is None else self._heads[layer]
        return held_in(facts, heads, self._positions, self._length)[:, first:]
