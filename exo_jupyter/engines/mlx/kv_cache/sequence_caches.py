"""One sequence's caches on one shard.

The list has its full length on every shard, since a model's loop takes masks and positions from the
caches of particular layers, whichever rank holds them. Those few are kept in step as *shadows*: they
get one byte for each token in place of keys and values.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache
from numpy.typing import NDArray

from exo_jupyter.engines.cache_format import padded
from exo_jupyter.engines.mlx.kv_cache import rows, swap
from exo_jupyter.engines.mlx.kv_cache.encoding import Formats, RowFormat
from exo_jupyter.engines.mlx.kv_cache.pruned import selected
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.views import CacheView, replaced
from exo_jupyter.engines.swap_file import SwapFile
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import HeadMask, HeldRows, Positions
from exo_jupyter.protocol.model_spec import CacheCost


def flatten(caches: Any) -> Iterator[Cache]:
    """The single caches in a model's list. Their order numbers them, the same for every sequence."""
    if isinstance(caches, CacheList):
        caches = caches.caches
    if isinstance(caches, list | tuple):
        for cache in caches:
            yield from flatten(cache)
    elif caches is not None:
        yield caches


def named_arrays(cache: Cache) -> dict[str, mx.array]:
    # Not `state`, which some classes compute and others refuse while they are empty.
    return {name: value for name, value in tree_flatten(vars(cache)) if isinstance(value, mx.array)}


def arrays_of(caches: Iterable[Cache]) -> list[mx.array]:
    return [array for cache in caches for array in named_arrays(cache).values()]


def is_recurrent(cache: Cache) -> bool:
    """A recurrent state knows no position, so its shadow needs no upkeep."""
    return isinstance(cache, ArraysCache)


def can_shadow(cache: Cache) -> bool:
    return is_recurrent(cache) or hasattr(cache, "update_and_fetch")


def cost_of(cache: Cache) -> CacheCost:
    """What a cache takes in memory, judged from one that has run some tokens."""
    pair = [array for name, array in named_arrays(cache).items() if name in ("keys", "values")]
    if not pair:
        return CacheCost(fixed=sum(array.nbytes for array in arrays_of([cache])))
    return CacheCost(sum(array.nbytes // array.shape[-2] for array in pair), rows.window_of(cache))


@dataclass(frozen=True)
class CacheLayout:
    """How one cache keeps what it holds."""

    kind: Literal["rows", "state", "own"] = "own"
    fields: dict[str, tuple[tuple[int, ...], mx.Dtype]] = field(default_factory=dict)  # none if it is unused
    window: int = 0
    chunked: bool = False

    @classmethod
    def of(cls, cache: Cache) -> Self:
        """From a cache that has run some tokens."""
        fields = {name: (tuple(array.shape), array.dtype) for name, array in named_arrays(cache).items()}
        if rows.has_rows(cache):
            return cls("rows", fields, rows.window_of(cache), isinstance(cache, ChunkedKVCache))
        return cls("state" if type(cache) is ArraysCache else "own", fields)

    @property
    def kv_heads(self) -> int:
        return self.fields["keys"][0][1]

    @property
    def has_rows(self) -> bool:
        return self.kind == "rows" and bool(self.fields)

    def formats(self, bits: int | None) -> Formats:
        keys, values = (self.fields[name] for name in ("keys", "values"))
        return RowFormat(keys[0][-1], keys[1], bits), RowFormat(values[0][-1], values[1], bits)


@dataclass(frozen=True)
class HeadPlace:
    """Where a cache's heads lie in a HeadMask."""

    layer: int
    heads: Sequence[int]
    kv_heads: int  # of the whole layer, of which a tensor split holds only some


@dataclass(frozen=True)
class CachePlan:
    """What a shard does with each of a model's caches, which are numbered in the order of `flatten`."""

    layouts: Sequence[CacheLayout]
    held: Sequence[int]
    shadowed: Sequence[int]
    bits: int | None = None
    places: Mapping[int, HeadPlace] = field(default_factory=dict)  # of those that can hold rows by head

    @cached_property
    def formats(self) -> dict[int, Formats]:
        """Of each held cache that has rows."""
        return {i: self.layouts[i].formats(self.bits) for i in self.held if self.layouts[i].has_rows}

    @cached_property
    def windows(self) -> list[int]:
        """The sizes that the model's caches have, 0 for none."""
        return sorted({layout.window for layout in self.layouts if layout.has_rows})

    @cached_property
    def with_rows(self) -> list[int]:
        """Those and the shadows that have rows."""
        return [index for index in (*self.held, *self.shadowed) if self.layouts[index].has_rows]


class SequenceCaches:
    """The KV cache of one sequence, as the list of cache objects that mlx-lm's code takes.

    Attributes:
        single: The caches, in the order of `flatten`.
        length: How many tokens have run.
        held_rows: What evictions have left, in the whole model.
    """

    def __init__(self, full: list[Cache], plan: CachePlan) -> None:
        self._full, self.plan = full, plan
        self.single = list(flatten(full))
        self.length = 0
        self.held_rows = HeldRows()
        self._held = [self.single[index] for index in plan.held]
        self._shadows = [self.single[i] for i in plan.shadowed if not is_recurrent(self.single[i])]
        self._swapped: SwapFile | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in arrays_of(self._held))

    @property
    def is_by_head(self) -> bool:
        """Whether any two heads of the model hold different rows. All caches are then HeadCaches."""
        return self.held_rows.heads is not None

    def arrays(self) -> list[mx.array]:
        return arrays_of(self._held + self._shadows)

    @contextmanager
    def extended(self, tokens: int) -> Iterator[list[Cache]]:
        """The list for one call of the model with this many tokens."""
        for index in self.plan.formats:
            rows.make_room(self.single[index], tokens)
        views = {}
        if self.plan.bits or self.is_by_head:
            views = {id(self.single[i]): CacheView(self.single[i], f) for i, f in self.plan.formats.items()}
        yield replaced(self._full, lambda cache: views.get(id(cache), cache)) if views else self._full
        if any(view.awaits_attention for view in views.values()):
            raise RequestError(
                "This model's attention took a path on which its heads cannot hold different rows. "
                "Evict the same positions from all heads."
            )
        self.advance(tokens)

    def advance(self, tokens: int) -> None:
        """Follow a call of the model with this many tokens."""
        self.length += tokens
        for shadow in self._shadows:
            shadow.update_and_fetch(_blank(tokens), _blank(tokens))

    def copy(self, *, own_states: bool = False) -> "SequenceCaches":
        """Fork it. Each array gets a new handle, since `a[i] = ...` re-points the one it is used on.
        Buffers are shared until one side writes: MLX updates one in place only for its sole owner.

        A state may be a view of a whole chunk's activations. With `own_states` it is really copied.
        """
        states = arrays_of(cache for cache in self._held if own_states and not rows.has_rows(cache))
        copies = {id(array): mx.array(array) for array in states}
        twin = SequenceCaches(copy.deepcopy(self._full, copies), self.plan)
        twin.length, twin.held_rows = self.length, self.held_rows
        return twin

    def for_reread(self, start: int, stop: int) -> "SequenceCaches":
        """Caches to throw away, in which each of these positions sees the stored rows before it."""
        twin = self.copy()
        for index in self.plan.with_rows:
            rows.begin_reread(twin.single[index], start, stop)
        twin.length = start
        return twin

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Undo a pass that fails. Windows and states, which are small, are backed up; the rest shortened."""
        length = self.length
        bounded = [c for c in self._held + self._shadows if rows.window_of(c) or not rows.has_rows(c)]
        backups = copy.deepcopy(bounded)
        try:
            yield
        except Exception:
            for cache, backup in zip(bounded, backups, strict=True):
                cache.__dict__ = vars(backup)
            self.length = length
            self.rewind(length)
            raise

    def rewind(self, length: int, *, tight: bool = False) -> None:
        """Rewind, lazily. With `tight`, no unused row stays. After a failure some are ahead of `length`."""
        if not 0 <= length <= self.length:
            raise ValueError(f"A sequence of {self.length} tokens cannot be shortened to {length}.")
        if length < self.length and not all(map(rows.has_rows, self._used())):
            raise ValueError("A recurrent state cannot be shortened.")
        is_recut = self.is_by_head and length < self.held_rows.unbroken
        self.length, self.held_rows = length, self.held_rows.cut(length)
        for index in self.plan.with_rows:
            cache = self.single[index]
            if cache.keys is None:
                continue
            if is_recut:
                rows.keep(cache, self.positions(index), length)
            elif tight:
                rows.keep(cache, rows.held_positions(cache, length), length)
            elif cache.offset != length:
                rows.rewind(cache, length)

    def evict(self, positions: Sequence[int], heads: HeadMask | None) -> None:
        if not all(rows.has_rows(cache) and not isinstance(cache, ChunkedKVCache) for cache in self._used()):
            raise ValueError("Rows can be evicted only from full and sliding caches.")
        self._set_held_rows(self.held_rows.without(positions, heads, self.length))
        for index in self.plan.with_rows:
            rows.keep(self.single[index], self.positions(index), self.length)
            mx.eval(arrays_of([self.single[index]]))  # one by one, so that the sequence is never held twice

    def outline(self, length: int, positions: Sequence[int], heads: HeadMask | None) -> None:
        """Make new caches hold blanks for these positions. That completes the shadows."""
        self.length = length
        self._set_held_rows(HeldRows.of(positions, length, heads))
        for index in self.plan.with_rows:
            self.fill_with_blanks(index)

    def fill_with_blanks(self, index: int) -> None:
        held = self.positions(index)
        shape = (1, len(np.atleast_2d(held)), held.shape[-1], 1)
        rows.fill(self.single[index], mx.zeros(shape, mx.uint8), mx.zeros(shape, mx.uint8), held, self.length)

    def positions(self, index: int) -> Positions:
        """Those that a cache should hold. A shadow has all that any head has."""
        window, place = self.plan.layouts[index].window, self.plan.places.get(index)
        if not (self.is_by_head and place):
            return self.uniform_positions(window)
        by_head = selected(self.held_rows.positions(self.length), self._by_head(place)[list(place.heads)])
        return rows.within_window(window, by_head, self.length)

    def uniform_positions(self, window: int) -> Positions:
        """Those that caches with this window hold, unless the sequence `is_by_head`."""
        return rows.within_window(window, self.held_rows.positions(self.length), self.length)

    def capacities(self) -> tuple[int, ...]:
        """The rows that it is due for its next decode step, for each of the plan's `windows`."""
        end, before = self.length + 1, self.held_rows.before
        return tuple(
            min(window, padded(before(end) - before(max(0, end - window)))) if window else padded(before(end))
            for window in self.plan.windows
        )

    def fullest(self, index: int) -> int:
        """The most rows that a head of a cache's layer holds, even if another rank has that head."""
        if not self.is_by_head:
            return len(rows.held_positions(self.single[index], self.length))
        first = self.held_rows.before(max(0, self.length - (self.plan.layouts[index].window or self.length)))
        return int(np.count_nonzero(self._by_head(self.plan.places[index])[:, first:], axis=1).max())

    def swap_out(self) -> None:
        self._swapped = self._swapped or swap.swap_out(self._held)

    def swap_in(self) -> None:
        if self._swapped:
            swap.swap_in(self._held, self._swapped)
            self._swapped = None

    def _by_head(self, place: HeadPlace) -> NDArray[np.bool_]:
        """Which of a layer's heads hold each of `held_rows.positions`."""
        assert self.held_rows.heads is not None
        later = (0, self.length - self.held_rows.unbroken)
        return np.pad(
            self.held_rows.heads[place.layer, : place.kv_heads], ((0, 0), later), constant_values=True
        )

    def _set_held_rows(self, held_rows: HeldRows) -> None:
        if held_rows.heads is not None and self.plan.formats.keys() - self.plan.places.keys():
            raise ValueError("The heads of this model cannot hold different rows.")
        self.held_rows = held_rows

    def _used(self) -> list[Cache]:
        """A layer without attention may still be given a cache."""
        return [cache for cache in self._held + self._shadows if getattr(cache, "keys", True) is not None]


def _blank(tokens: int) -> mx.array:
    return mx.zeros((1, 1, tokens, 1), mx.uint8)
