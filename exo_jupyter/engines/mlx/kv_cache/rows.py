"""Caches that hold a row of keys and values for each token: where each row is, and keeping only some."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ChunkedKVCache, KVCache, RotatingKVCache
from numpy.typing import NDArray

Cache = Any  # one of mlx-lm's cache classes, or a model's own
Positions = NDArray[np.int64]

_SPARE_ROWS = 2 * KVCache.step  # a rewind that leaves no more than these unused copies nothing


class PrunedCache:
    """A full or sliding cache that lacks some rows.

    In mlx-lm's caches `offset` is at once the next position, the next row and the width of the mask.
    Here it is only the first, which is what the model reads it for.
    """

    keys: mx.array  # [1, kv_heads, capacity, head_dim]
    values: mx.array
    positions: Positions  # of the rows in use, ascending
    offset: int
    max_size: int  # the window; 0 for none

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if gone := self._out_of_sight():
            self.keys, self.values = self.keys[:, :, gone:], self.values[:, :, gone:]
        store = KVCache.from_state((self.keys, self.values, len(self.positions) - gone))
        store.update_and_fetch(keys, values)
        self.keys, self.values = store.keys, store.values
        self.positions = self._positions_after(keys.shape[2])
        self.offset += keys.shape[2]
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys[:, :, : len(self.positions)], self.values[:, :, : len(self.positions)]

    def make_mask(
        self, tokens: int, window_size: int | None = None, return_array: bool = False
    ) -> mx.array | str | None:
        window = window_size or self.max_size
        if tokens == 1 and window == self.max_size:
            return None
        if not (window or return_array):
            return "causal"
        keys = mx.array(self._positions_after(tokens))
        queries = keys[-tokens:, None]
        return (keys <= queries) & (keys > queries - window) if window else keys <= queries

    def _out_of_sight(self) -> int:
        """How many of the first rows the next token no longer sees."""
        if not self.max_size:
            return 0
        return int(np.searchsorted(self.positions, self.offset - self.max_size, side="right"))

    def _positions_after(self, tokens: int) -> Positions:
        new = np.arange(self.offset, self.offset + tokens)
        return np.concatenate([self.positions[self._out_of_sight() :], new])


def has_rows(cache: Cache) -> bool:
    """Whether its layout of rows is known. A subclass may lay them out in any way, so it does not count."""
    known = type(cache) in (KVCache, RotatingKVCache, ChunkedKVCache, PrunedCache)
    return known and not getattr(cache, "keep", 0)


def window_of(cache: Cache) -> int:
    return int(getattr(cache, "max_size", None) or getattr(cache, "chunk_size", 0))


def stored_positions(cache: Cache) -> Positions:
    """The position of each row that `update_and_fetch` last returned. Some may have left the window."""
    if isinstance(cache, PrunedCache):
        return cache.positions
    if isinstance(cache, RotatingKVCache):
        first = max(0, cache.offset - cache.keys.shape[2])
        return np.roll(np.arange(first, cache.offset), cache._idx)  # noqa: SLF001 (nothing public has it)
    return np.arange(getattr(cache, "start_position", 0), cache.offset, dtype=np.int64)


def within_window(cache: Cache, positions: Positions, length: int) -> Positions:
    """Those of `positions` that `cache` holds in a sequence of this length."""
    return positions[(positions < length) & (positions >= length - (window_of(cache) or length))]


def held_positions(cache: Cache, length: int) -> Positions:
    return within_window(cache, np.sort(stored_positions(cache)), length)


def places_of(cache: Cache, positions: Positions) -> Positions:
    """The row of each of these held positions."""
    stored = stored_positions(cache)
    order = np.argsort(stored)
    return order[np.searchsorted(stored[order], positions)]


def gather(cache: Cache, positions: Positions) -> tuple[mx.array, mx.array]:
    """Copy these rows. Unlike a view, the result does not keep the buffers alive once it is evaluated."""
    places = places_of(cache, positions)
    return _take_rows(cache.keys, places), _take_rows(cache.values, places)


def _take_rows(array: mx.array, places: Positions) -> mx.array:
    """Along the first axis of a matrix, a CPU copies whole rows and not single numbers."""
    _, heads, capacity, dim = array.shape
    index = np.arange(heads)[:, None] * capacity + places
    return mx.take(array.reshape(heads * capacity, dim), mx.array(index.astype(np.int32)), axis=0)[None]


def fill(cache: Cache, keys: mx.array, values: mx.array, positions: Positions, length: int) -> None:
    """Make `cache` hold just these rows. It changes class in place, wherever the model's list has it."""
    window = window_of(cache)
    fields: dict[str, Any]
    if isinstance(cache, ChunkedKVCache):  # never evicted from, so its positions have no gaps
        kind, fields = ChunkedKVCache, {"chunk_size": window, "start_position": length - len(positions)}
    elif len(positions) < min(length, window or length):
        kind, fields = PrunedCache, {"max_size": window, "positions": positions}
    elif window:
        kind, fields = RotatingKVCache, {"max_size": window, "keep": 0, "_idx": len(positions)}
    else:
        kind, fields = KVCache, {}
    cache.__class__ = kind
    cache.__dict__ = fields | {"keys": keys, "values": values, "offset": length}


def rewind(cache: Cache, length: int) -> None:
    positions = held_positions(cache, length)
    if window_of(cache) or cache.keys.shape[2] - len(positions) > _SPARE_ROWS:
        keep(cache, positions, length)
    else:
        fill(cache, cache.keys, cache.values, positions, length)


def keep(cache: Cache, positions: Positions, length: int) -> None:
    fill(cache, *gather(cache, positions), positions, length)
