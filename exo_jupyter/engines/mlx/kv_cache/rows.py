"""Caches that hold a row of keys and values for each token: where each row is, and keeping only some.

Positions are [rows] where all heads hold the same. Otherwise they are [kv_heads, rows], with -1 for padding.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ChunkedKVCache, KVCache, RotatingKVCache

from exo_jupyter.engines.cache_format import padded
from exo_jupyter.engines.mlx.kv_cache.pruned import (
    HeadCache,
    PrunedCache,
    resized,
    selected,
    take_rows,
)
from exo_jupyter.protocol.llm.held_rows import Positions
from exo_jupyter.protocol.model_spec import CACHE_BLOCK

Cache = Any  # one of mlx-lm's cache classes, or a model's own

_SPARE_ROWS = 2 * CACHE_BLOCK  # a rewind that leaves no more than these unused copies nothing


def has_rows(cache: Cache) -> bool:
    """Whether its layout of rows is known. A subclass may lay them out in any way, so it does not count."""
    known = type(cache) in (KVCache, RotatingKVCache, ChunkedKVCache, PrunedCache, HeadCache)
    return known and not getattr(cache, "keep", 0)


def window_of(cache: Cache) -> int:
    return int(getattr(cache, "max_size", None) or getattr(cache, "chunk_size", 0))


def stored_positions(cache: Cache) -> Positions:
    """The position of each row that `update_and_fetch` last returned. Some may have left the window."""
    if isinstance(cache, HeadCache):
        return cache.all_positions()
    if isinstance(cache, PrunedCache):
        return cache.positions
    if isinstance(cache, RotatingKVCache) and cache.offset > cache.keys.shape[2]:
        stored = np.arange(cache.offset - cache.keys.shape[2], cache.offset)
        return np.roll(stored, cache._idx)  # noqa: SLF001 (nothing public has it)
    return np.arange(getattr(cache, "start_position", 0), cache.offset, dtype=np.int64)


def within_window(window: int, positions: Positions, length: int) -> Positions:
    """Those of `positions` that a cache with this window holds in a sequence of this length."""
    stays = (positions < length) & (positions >= max(0, length - (window or length)))
    return positions[stays] if positions.ndim == 1 else selected(positions, stays)


def held_positions(cache: Cache, length: int) -> Positions:
    return within_window(window_of(cache), np.sort(stored_positions(cache)), length)


def gather(cache: Cache, positions: Positions) -> tuple[mx.array, mx.array]:
    """Copy these held rows. Unlike a view, the result lets go of the buffers once it is evaluated."""
    stored = stored_positions(cache)
    if isinstance(cache, HeadCache):
        wanted = np.broadcast_to(positions, (len(stored), positions.shape[-1]))
        places, (keys, values) = np.stack(list(map(places_in, stored, wanted))), cache.keys_and_values()
    else:
        places, keys, values = places_in(stored, positions), cache.keys, cache.values
    return take_rows(keys, places), take_rows(values, places)


def places_in(stored: Positions, wanted: Positions) -> Positions:
    """The index in `stored` of each of `wanted`."""
    order = np.argsort(stored)
    return order[np.searchsorted(stored[order], wanted)]


def fill(cache: Cache, keys: mx.array, values: mx.array, positions: Positions, length: int) -> None:
    """Make `cache` hold just these rows. It changes class in place, wherever the model's list has it."""
    window = window_of(cache)
    kind: type
    fields: dict[str, Any]
    if positions.ndim == 2:
        kind, fields = HeadCache, {"max_size": window}
    elif isinstance(cache, ChunkedKVCache):  # never evicted from, so its positions have no gaps
        kind, fields = ChunkedKVCache, {"chunk_size": window, "start_position": length - len(positions)}
    elif len(positions) < min(length, window or length):
        kind, fields = PrunedCache, {"max_size": window, "positions": positions}
    elif window:
        kind, fields = RotatingKVCache, {"max_size": window, "keep": 0, "_idx": len(positions)}
    else:
        kind, fields = KVCache, {}
    cache.__class__ = kind
    cache.__dict__ = fields | {"keys": keys, "values": values, "offset": length}
    if kind is HeadCache:
        cache.hold(keys, values, positions)


def keep(cache: Cache, positions: Positions, length: int) -> None:
    fill(cache, *gather(cache, positions), positions, length)


def rewind(cache: Cache, length: int) -> None:
    """For a HeadCache, all heads must hold every position from `length` on."""
    positions = held_positions(cache, length)
    is_by_head = isinstance(cache, HeadCache)
    used = cache.positions.shape[1] - (cache.offset - length) if is_by_head else len(positions)
    if window_of(cache) or cache.keys.shape[2] - used > _SPARE_ROWS:
        keep(cache, positions, length)
    elif is_by_head:
        cache.positions, cache.offset = cache.positions[:, :used], length
    else:
        fill(cache, cache.keys, cache.values, positions, length)


def begin_reread(cache: Cache, start: int, stop: int) -> None:
    """Spoil `cache` for all but one more run of the tokens at these positions."""
    positions = held_positions(cache, stop - 1)
    keep(cache, positions, stop - 1)
    if positions.ndim == 1:
        cache.max_size, cache.positions, cache.__class__ = window_of(cache), positions, PrunedCache
    cache.offset, cache.rereading = start, True


def make_room(cache: Cache, tokens: int) -> None:
    """Grow a full cache to whole blocks. mlx-lm would add a block to however many rows it has."""
    kind = type(cache)
    grows = kind is KVCache or (kind is RotatingKVCache and tokens == 1 and cache.offset < cache.max_size)
    if grows and cache.keys is not None and cache.offset + tokens > cache.keys.shape[2]:
        capacity = padded(cache.offset + tokens)
        capacity = min(capacity, window_of(cache) or capacity)
        cache.keys = resized(cache.keys, cache.offset, capacity)
        cache.values = resized(cache.values, cache.offset, capacity)
