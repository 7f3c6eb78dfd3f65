"""Caches that lack some rows, in all heads or head by head.

In mlx-lm's caches `offset` is at once the next position, the next row and the width of the mask.
Here it is only the first, which is what the model reads it for.
"""

from typing import TypeAlias

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.cache_format import padded
from exo_jupyter.protocol.llm.held_rows import Positions

Mask: TypeAlias = mx.array | str | None  # as MLX's attention takes it


class PrunedCache:
    """A full or sliding cache whose heads all hold the same rows."""

    keys: mx.array  # [1, kv_heads, capacity, head_dim]
    values: mx.array
    positions: Positions  # of the rows in use, ascending
    offset: int
    max_size: int  # the window; 0 for none
    rereading = False  # see `visible`

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if gone := self._out_of_sight():
            self.keys, self.values = self.keys[:, :, gone:], self.values[:, :, gone:]
        used, tokens = len(self.positions) - gone, keys.shape[2]
        self.keys = _appended(self.keys, used, keys, padded(used + tokens))
        self.values = _appended(self.values, used, values, padded(used + tokens))
        self.positions = self._positions_after(tokens)
        self.offset += tokens
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys[:, :, : len(self.positions)], self.values[:, :, : len(self.positions)]

    def make_mask(self, tokens: int, window_size: int | None = None, return_array: bool = False) -> Mask:
        window = window_size or self.max_size
        if tokens == 1 and window == self.max_size:
            return None
        if not (window or return_array or self.rereading):
            return "causal"
        return visible(self._positions_after(tokens)[None], tokens, window, rereading=self.rereading)[0]

    def _out_of_sight(self) -> int:
        """How many of the first rows the next token no longer sees."""
        if not self.max_size:
            return 0
        return int(np.searchsorted(self.positions, self.offset - self.max_size, side="right"))

    def _positions_after(self, tokens: int) -> Positions:
        new = np.arange(self.offset, self.offset + tokens)
        return np.concatenate([self.positions[self._out_of_sight() :], new])


class HeadCache:
    """A full or sliding cache in which each head holds its own rows.

    As many rows as the emptiest head has, and those that come later, lie in one dense array. The earlier rows
    of fuller heads lie end to end, and are padded only while attention runs.
    """

    keys: mx.array  # [1, kv_heads, capacity, head_dim]
    values: mx.array
    positions: Positions  # [kv_heads, rows in use]
    earlier_keys: mx.array  # [the sum of the heads' earlier rows, head_dim]
    earlier_values: mx.array
    earlier_positions: Positions  # [kv_heads, the most earlier rows], -1 for padding
    offset: int
    max_size: int
    rereading = False

    def hold(self, keys: mx.array, values: mx.array, positions: Positions) -> None:
        """Take these rows, [1, kv_heads, rows, head_dim]. Where a head has fewer, its positions end in -1."""
        counts = np.count_nonzero(positions >= 0, axis=1)
        surplus = (counts - counts.min())[:, None]
        later, is_earlier = surplus + np.arange(counts.min()), np.arange(positions.shape[1]) < surplus
        self.keys, self.values = take_rows(keys, later), take_rows(values, later)
        self.positions = np.take_along_axis(positions, later, axis=1)
        self.earlier_keys, self.earlier_values = (
            _take(each.flatten(0, 2), np.flatnonzero(is_earlier)) for each in (keys, values)
        )
        self.earlier_positions = np.where(is_earlier, positions, -1)[:, : surplus.max()]

    def all_positions(self) -> Positions:
        """Of each column of `keys_and_values`: [kv_heads, columns], -1 for padding."""
        return np.concatenate([self.earlier_positions, self.positions], axis=1)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        heads, tokens = keys.shape[1:3]
        if self.max_size and self.positions.shape[1] + tokens > self.keys.shape[2]:
            self._drop_before(self.offset - self.max_size)
        used = self.positions.shape[1]
        counts = np.count_nonzero(self.earlier_positions >= 0, axis=1) + used + tokens
        # Together, the heads take no more than if each were padded to a whole block.
        capacity = used + tokens + sum(padded(count) - count for count in counts.tolist()) // heads
        self.keys = _appended(self.keys, used, keys, capacity)
        self.values = _appended(self.values, used, values, capacity)
        new = np.broadcast_to(np.arange(self.offset, self.offset + tokens), (heads, tokens))
        self.positions = np.concatenate([self.positions, new], axis=1)
        self.offset += tokens
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        used = self.positions.shape[1]
        keys, values = self.keys[:, :, :used], self.values[:, :, :used]
        if not self.earlier_positions.size:
            return keys, values
        is_row = self.earlier_positions >= 0
        places = (np.cumsum(is_row).reshape(is_row.shape) - 1).clip(0)  # padding repeats some row
        return (
            mx.concatenate([_take(self.earlier_keys, places)[None], keys], axis=2),
            mx.concatenate([_take(self.earlier_values, places)[None], values], axis=2),
        )

    def make_mask(self, tokens: int, window_size: int | None = None, return_array: bool = False) -> Mask:
        """The model's loop makes one mask for many layers. Attention is given `own_mask` in its place."""
        return None

    def own_mask(self, heads: int, tokens: int) -> Mask:
        """For the queries of the latest update, which have this many heads."""
        has_hidden = self.max_size and self.positions[:, 0].min() < self.offset - self.max_size
        if not (has_hidden or self.earlier_positions.size or self.rereading):
            return "causal" if tokens > 1 else None
        mask = visible(self.all_positions(), tokens, self.max_size, rereading=self.rereading)
        return mx.repeat(mask, heads // len(mask), axis=0)[None]

    def _drop_before(self, position: int) -> None:
        stored = self.all_positions()
        stays = stored >= max(position, 0)
        places = selected(np.arange(stored.shape[1]), stays).clip(0)
        keys, values = (take_rows(each, places) for each in self.keys_and_values())
        self.hold(keys, values, selected(stored, stays))


def visible(positions: Positions, tokens: int, window: int, *, rereading: bool) -> mx.array:
    """The mask [heads, tokens, columns] for `positions` [heads, columns], whose last are the queries' own.

    A token that is reread sees the stored rows before it, and of the fresh ones only its own.
    """
    columns = mx.array(positions.astype(np.int32))[:, None]
    queries = columns[:1, 0, -tokens:, None]
    if rereading:
        is_fresh = mx.arange(positions.shape[1]) >= positions.shape[1] - tokens
        seen = mx.where(is_fresh, columns == queries, columns < queries)
    else:
        seen = columns <= queries
    return seen & (columns > (mx.maximum(queries - window, -1) if window else -1))


def selected(values: Positions, stays: NDArray[np.bool_]) -> Positions:
    """For each head the `values` that stay, in their order, and then -1: [heads, the most that stay]."""
    counts = np.count_nonzero(stays, axis=1)
    result = np.full((len(stays), counts.max()), -1, np.int64)
    result[np.arange(counts.max()) < counts[:, None]] = np.broadcast_to(values, stays.shape)[stays]
    return result


def resized(array: mx.array, used: int, capacity: int) -> mx.array:
    """The first `used` rows of [batch, heads, rows, width], followed by zeros."""
    rest = mx.zeros((*array.shape[:2], capacity - used, array.shape[3]), array.dtype)
    return mx.concatenate([array[:, :, :used], rest], axis=2)


def take_rows(array: mx.array, places: Positions) -> mx.array:
    """Copy rows of [1, heads, capacity, width]. `places` is [rows], or [heads, rows]."""
    _, heads, capacity, _ = array.shape
    return _take(array.flatten(0, 2), np.arange(heads)[:, None] * capacity + places)[None]


def _take(matrix: mx.array, places: Positions) -> mx.array:
    """Along the first axis of a matrix, a CPU copies whole rows and not single numbers."""
    if not places.size:
        return mx.zeros((*places.shape, matrix.shape[1]), matrix.dtype)
    return mx.take(matrix, mx.array(places.astype(np.int32)), axis=0)


def _appended(array: mx.array, used: int, new: mx.array, capacity: int) -> mx.array:
    """`capacity` is what it grows to if it is full."""
    end = used + new.shape[2]
    if end > array.shape[2]:
        array = resized(array, used, capacity)
    array[:, :, used:end] = new
    return array
