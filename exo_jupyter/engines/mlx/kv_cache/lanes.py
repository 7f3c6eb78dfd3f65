"""The caches of a decode batch: padded arrays in which each sequence has a lane.

A sequence's rows are moved into its lane, and out again when anything but a decode step is asked of it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.mlx.kv_cache import rows
from exo_jupyter.engines.mlx.kv_cache.pruned import resized, take_rows
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import CachePlan, SequenceCaches, arrays_of, flatten
from exo_jupyter.engines.mlx.kv_cache.views import CacheView, replaced


class Columns:
    """Which position lies in each column, in all caches that have one size of window.

    A new row takes the first column that is empty or has left the window, so a lane has no gaps.

    Attributes:
        positions: [lanes, capacity], -1 where a column is empty.
        masks: Those of the step in progress, by the window that the model asked for.
    """

    offsets: mx.array  # [lanes]: the position of each new token
    new: mx.array  # [lanes, 1, 1, 1]: its column
    used: int  # columns, in the fullest lane

    def __init__(self, window: int) -> None:
        self.window = window
        self.positions = np.zeros((0, 0), np.int32)
        self.masks: dict[int, mx.array] = {}

    def begin_step(self, offsets: NDArray[np.int32]) -> None:
        self._offsets, self.masks = offsets, {}
        new = self._in_sight(self.positions, self.window).argmin(axis=1)
        self.positions[np.arange(len(new)), new] = offsets
        self.offsets, self.new = mx.array(offsets), mx.array(new.astype(np.int32).reshape(-1, 1, 1, 1))
        self.used = int(np.count_nonzero(self.positions.max(axis=0) >= 0))

    def mask(self, window: int) -> mx.array:
        """[lanes, 1, 1, used]"""
        if window not in self.masks:
            self.masks[window] = mx.array(
                self._in_sight(self.positions[:, : self.used], window)[:, None, None]
            )
        return self.masks[window]

    def _in_sight(self, positions: NDArray[np.int32], window: int) -> NDArray[np.bool_]:
        return positions > (np.maximum(self._offsets - window, -1)[:, None] if window else -1)


class LaneCache:
    """One of the model's caches, for a whole batch. That of another shard's layer never has arrays."""

    keys: mx.array  # [lanes, kv_heads, capacity, head_dim]
    values: mx.array

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    @property
    def offset(self) -> mx.array:
        return self.columns.offsets

    def make_mask(self, tokens: int, window_size: int | None = None, return_array: bool = False) -> mx.array:
        return self.columns.mask(window_size or self.columns.window)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.keys = mx.put_along_axis(self.keys, self.columns.new, keys, axis=2)
        self.values = mx.put_along_axis(self.values, self.columns.new, values, axis=2)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self.keys[:, :, : self.columns.used], self.values[:, :, : self.columns.used]


class Lanes:
    """The caches of several sequences, which go through the model in one call. All its methods are lazy.

    Attributes:
        members: The sequences, in the order of their lanes. Their own caches hold nothing meanwhile.
        single: Its caches, in the order of `flatten`.
        columns: By window.
        steps: How many it has run.
    """

    def __init__(self, full: list[Cache], plan: CachePlan) -> None:
        """`full` is a new list of the model's caches."""
        self.members: dict[int, SequenceCaches] = {}
        self.columns = {window: Columns(window) for window in plan.windows}
        self.single = list(flatten(full))
        self.steps = 0
        self._plan = plan
        self._lanes: list[int | None] = []  # the sequence in each, or None since it has left
        given: dict[int, Cache] = {}
        for index, (cache, layout) in enumerate(zip(flatten(full), plan.layouts, strict=True)):
            if layout.has_rows:
                self.single[index] = given[id(cache)] = LaneCache(self.columns[layout.window])
                if plan.bits and index in plan.formats:
                    given[id(cache)] = CacheView(self.single[index], plan.formats[index])
        self._full: list[Cache] = replaced(full, lambda cache: given.get(id(cache), cache))

    @property
    def capacities(self) -> tuple[int, ...]:
        return tuple(columns.positions.shape[1] for columns in self.columns.values())

    @property
    def vacant(self) -> int:
        return len(self._lanes) - len(self.members)

    @property
    def lane_bytes(self) -> int:
        return sum(array.nbytes for array in arrays_of(self.single)) // len(self._lanes)

    @contextmanager
    def extended(self) -> Iterator[list[Cache]]:
        """The list for one call of the model, with one token for each member. No lane may be vacant."""
        offsets = np.array([caches.length for caches in self.members.values()], np.int32)
        for columns in self.columns.values():
            columns.begin_step(offsets)
        yield self._full
        self.steps += 1
        for caches in self.members.values():
            caches.length += 1

    def rebuild(self, joining: Mapping[int, SequenceCaches], capacities: tuple[int, ...]) -> None:
        """Drop the vacant lanes, give the others these capacities, and add a lane for each of `joining`."""
        kept = [lane for lane, sequence in enumerate(self._lanes) if sequence is not None]
        for columns, capacity in zip(self.columns.values(), capacities, strict=True):
            held = [caches.uniform_positions(columns.window) for caches in joining.values()]
            positions = np.full((len(kept) + len(joining), capacity), -1, np.int32)
            for lane, own in zip(positions, [*columns.positions[kept, :capacity], *held], strict=True):
                lane[: len(own)] = own
            columns.positions = positions
            for index in self._plan.formats:
                if self.single[index].columns is columns:
                    sources = [caches.single[index] for caches in joining.values()]
                    self._move_in(self.single[index], kept, list(map(rows.gather, sources, held)))
        for caches in joining.values():
            for index in self._plan.with_rows:
                caches.single[index].keys = caches.single[index].values = None
        self.members |= joining
        self._lanes = list(self.members)

    def take_out(self, sequence: int) -> None:
        """Give a member its rows back."""
        lane, caches = self._lanes.index(sequence), self.members[sequence]
        for index in self._plan.with_rows:
            if index not in self._plan.formats:
                caches.fill_with_blanks(index)
                continue
            cache = self.single[index]
            stored = cache.columns.positions[lane].astype(np.int64)
            held = rows.within_window(cache.columns.window, np.sort(stored), caches.length)
            places = rows.places_in(stored, held)
            keys, values = (take_rows(array[lane : lane + 1], places) for array in (cache.keys, cache.values))
            rows.fill(caches.single[index], keys, values, held, caches.length)
        self.drop(sequence)

    def drop(self, sequence: int) -> None:
        """Leave a member's lane vacant. Its memory is released by the next `rebuild`."""
        self._lanes[self._lanes.index(sequence)] = None
        del self.members[sequence]

    def _move_in(self, cache: LaneCache, kept: list[int], joining: list[tuple[mx.array, mx.array]]) -> None:
        capacity = cache.columns.positions.shape[1]
        for place, name in enumerate(("keys", "values")):
            parts = [pair[place] for pair in joining]
            if kept:
                old = getattr(cache, name)
                parts.insert(0, mx.take(old, mx.array(kept), axis=0) if self.vacant else old)
            fitted = [
                part if part.shape[2] == capacity else resized(part, min(part.shape[2], capacity), capacity)
                for part in parts
            ]
            setattr(cache, name, mx.concatenate(fitted))
