"""The prefix cache: finished requests' KV caches, kept for later prompts that begin alike. Pure."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.rank.llm.kv_cache.allocator import CacheAllocator

MAX_PREFIXES = 64
_SHARE = 4  # all but the newest keep within this part of a rank's room, which other programs may want too
_SHORTEST = 4  # tokens: fewer are not worth a copy


@dataclass(frozen=True, eq=False)
class Prefix:
    sequence: int
    tokens: NDArray[np.int64]  # those that it ran just as a cold run would
    length: int  # of the sequence, which may have run more
    can_rewind: bool


class Match(NamedTuple):
    prefix: Prefix | None
    usable: int  # tokens
    shared: int  # the most that any prefix has in common with the prompt, usable or not


class PrefixCache:
    """Keeps prefixes in the memory that the allocator has left, and evicts the least recently used."""

    def __init__(self, allocator: CacheAllocator, free: Callable[[int], None]) -> None:
        self._allocator = allocator
        self._free = free
        self._kept: OrderedDict[int, tuple[Prefix, list[int]]] = OrderedDict()  # with its bytes on each rank

    def __iter__(self) -> Iterator[Prefix]:
        return (prefix for prefix, _ in self._kept.values())

    def __contains__(self, prefix: Prefix) -> bool:
        return prefix.sequence in self._kept and self._kept[prefix.sequence][0] is prefix

    def match(self, prompt: Sequence[int], lent: Iterable[Prefix] = ()) -> Match:
        """Find the longest usable prefix. The prompt's last token has to run in any case, for its logits."""
        tokens = np.array(prompt[:-1], np.int64)
        best, usable, shared = None, _SHORTEST - 1, 0
        for prefix in [*reversed([*self]), *lent]:
            common = common_length(prefix.tokens, tokens)
            shared = max(shared, common)
            if common > usable and (prefix.can_rewind or common == prefix.length):
                best, usable = prefix, common
        if best and best in self:
            self._kept.move_to_end(best.sequence)
        return Match(best, usable if best else 0, shared)

    def add(self, prefix: Prefix) -> None:
        if len(prefix.tokens) < _SHORTEST or not (prefix.can_rewind or len(prefix.tokens) == prefix.length):
            self._free(prefix.sequence)
            return
        for old in [old for old in self if _covers(prefix, old)]:
            self.drop(old)
        if cover := next((old for old in self if _covers(old, prefix)), None):
            self._kept.move_to_end(cover.sequence)
            self._free(prefix.sequence)
        else:
            self._kept[prefix.sequence] = prefix, self._allocator.cost(prefix.length)
        self.trim()

    def take(self, prefix: Prefix) -> None:
        """Remove a prefix, whose sequence becomes the caller's."""
        del self._kept[prefix.sequence]

    def drop(self, prefix: Prefix) -> None:
        if prefix in self:
            self.take(prefix)
            self._free(prefix.sequence)

    def make_room(self, rows: int) -> bool:
        """Evict enough for one more prefix, and return whether it fits at all."""
        extra = self._allocator.cost(rows)
        if fits := self._within([extra], self._allocator.left):
            self.trim(extra)
        return fits

    def can_stay(self, prefix: Prefix) -> bool:
        return self._within([self._kept[prefix.sequence][1]], self._allocator.left)

    def trim(self, *extra: list[int]) -> None:
        share = [room // _SHARE for room in self._allocator.rooms]
        while self._kept:
            costs = [cost for _, cost in self._kept.values()]
            modest = len(costs) <= MAX_PREFIXES and self._within(costs[:-1], share)
            if modest and self._within([*costs, *extra], self._allocator.left):
                return
            self.drop(next(iter(self)))

    @staticmethod
    def _within(costs: list[list[int]], bounds: Sequence[int]) -> bool:
        return not costs or all(sum(each) <= bound for bound, *each in zip(bounds, *costs, strict=True))


def common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    count = min(len(first), len(second))
    differing = np.flatnonzero(first[:count] != second[:count])
    return int(differing[0]) if len(differing) else count


def _covers(prefix: Prefix, other: Prefix) -> bool:
    """Whether `prefix` can serve every prompt that `other` can."""
    count = len(other.tokens)
    serves = prefix.can_rewind or (prefix.length == count and not other.can_rewind)
    return serves and common_length(prefix.tokens, other.tokens) == count
