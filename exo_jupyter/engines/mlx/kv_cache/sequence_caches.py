"""One sequence's caches on one shard.

The list has its full length on every shard, since a model's loop takes masks and positions from the
caches of particular layers, whichever rank holds them. Those few are kept in step as *shadows*: they
get one byte for each token in place of keys and values.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache

from exo_jupyter.engines.mlx.kv_cache import rows
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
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


class SequenceCaches:
    """The KV cache of one sequence, as the list of cache objects that mlx-lm's code takes.

    Attributes:
        full: The list that the model is called with.
        single: The same caches, in the order of `flatten`.
        length: How many tokens have run.
    """

    def __init__(self, full: list[Cache], held: Sequence[int], shadowed: Sequence[int]) -> None:
        self.full = full
        self.single = list(flatten(full))
        self.length = 0
        self._nbytes: int | None = None
        self._indices = held, shadowed
        self._held = [self.single[index] for index in held]
        self._shadows = [self.single[index] for index in shadowed if not is_recurrent(self.single[index])]

    @property
    def nbytes(self) -> int:
        """The memory held. It is remembered, since every step asks it of every sequence, idle ones too."""
        if self._nbytes is None:
            self._nbytes = sum(array.nbytes for array in arrays_of(self._held))
        return self._nbytes

    def changed(self) -> None:
        """To be called by whatever writes into the caches."""
        self._nbytes = None

    def arrays(self) -> list[mx.array]:
        return arrays_of(self._held + self._shadows)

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
        twin = SequenceCaches(copy.deepcopy(self.full, copies), *self._indices)
        twin.length = self.length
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
        self.changed()
        for cache in filter(rows.has_rows, self._used()):
            if tight:
                rows.keep(cache, rows.held_positions(cache, length), length)
            elif cache.offset != length:
                rows.rewind(cache, length)
        self.length = length

    def evict(self, positions: Sequence[int]) -> None:
        if not all(rows.has_rows(cache) and not isinstance(cache, ChunkedKVCache) for cache in self._used()):
            raise ValueError("Rows can be evicted only from full and sliding caches.")
        self.changed()
        for cache in self._used():
            rows.keep(cache, np.setdiff1d(rows.held_positions(cache, self.length), positions), self.length)
            mx.eval(cache.keys, cache.values)  # one by one, so that the sequence is never held twice

    def outline(self, length: int, positions: Sequence[int], layouts: Sequence[CacheLayout]) -> None:
        """Make new caches hold blanks for these positions. That completes the shadows."""
        self.length = length
        self.changed()
        for index in chain(*self._indices):
            if layouts[index].kind == "rows" and layouts[index].fields:
                held = rows.within_window(self.single[index], np.array(positions, np.int64), length)
                rows.fill(self.single[index], _blank(len(held)), _blank(len(held)), held, length)

    def _used(self) -> list[Cache]:
        """A layer without attention may still be given a cache."""
        return [cache for cache in self._held + self._shadows if getattr(cache, "keys", True) is not None]


def _blank(tokens: int) -> mx.array:
    return mx.zeros((1, 1, tokens, 1), mx.uint8)
