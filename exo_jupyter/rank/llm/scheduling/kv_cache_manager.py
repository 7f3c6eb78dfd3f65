"""The KV cache manager: it accounts for all sequences' memory on every rank, and says what to free. Pure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from exo_jupyter.protocol.llm.held_rows import HeldRows
from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.messages.step import CacheOperation, Fork, Free, SwapIn, SwapOut
from exo_jupyter.protocol.model_spec import LayerFacts
from exo_jupyter.rank.llm.scheduling.cache_costs import Bytes, CacheCosts
from exo_jupyter.rank.llm.scheduling.prefix_cache import Prefix, PrefixCache

MAX_PREFIXES = 64
_PREFIX_SHARE = 4  # all but the newest keep within this part of a rank's room, which other programs may want
_ALL = 2**62


@dataclass(frozen=True)
class Claim:
    """The memory that a sequence is to have."""

    rows: HeldRows = field(default_factory=HeldRows)
    length: int = 0
    source: int | None = None  # the sequence that it is to be forked from, at `shared`
    shared: int = _ALL  # the position from which its rows differ from the source's, or from what they were
    reserve: int = 0  # rows that it must have to itself, since evictions will end its sharing


@dataclass(eq=False)
class _Extent:
    """Whole blocks that sequences may share: those before `stop` that the parent lacks."""

    parent: "_Extent | None"
    stop: int
    with_parents: Bytes
    users: int = 0  # sequences and extents that follow it directly


class _Allocation(NamedTuple):
    rows: HeldRows
    length: int
    extent: _Extent | None
    own: Bytes
    is_swapped: bool = False


class KVCacheManager:
    """Owns the memory of running requests, held caches and prefixes alike.

    The engines share blocks by counting their users. This counts the same, or more, but by whole runs of
    blocks, so that no request's cost here grows with the number of caches.
    """

    def __init__(
        self, limits: Limits, layers: Sequence[LayerFacts], issue: Callable[[CacheOperation], None]
    ) -> None:
        self._costs = CacheCosts(limits, layers)
        self._issue = issue
        self._rooms = np.array([budget.room for budget in limits.budgets], np.int64)
        self.used = 0 * self._rooms
        self._allocations: dict[int, _Allocation] = {}
        self.prefixes = PrefixCache()
        self.can_swap = not any("swap" in facts.unable for facts in layers)
        self._spare_rows: int | None = None

    @property
    def spare_rows(self) -> int:
        """How many rows would fit in the memory that nobody has claimed."""
        if self._spare_rows is None:
            self._spare_rows = max(
                0, int(((self._rooms - self.used) / np.maximum(self._costs.per_row, 1)).min())
            )
        return self._spare_rows

    def is_swapped(self, sequence: int) -> bool:
        return sequence in self._allocations and self._allocations[sequence].is_swapped

    def set_rooms(self, rooms: Sequence[int]) -> None:
        """Change the budgets. Sequences keep their claims."""
        self._rooms, self._spare_rows = np.array(rooms, np.int64), None
        self._trim_prefixes()

    def fits(
        self, sequence: int, claim: Claim, without: Iterable[int] = (), spare: Iterable[int] = ()
    ) -> bool:
        """Whether a claim would fit if those others were gone, beside caches of the `spare` lengths."""
        new, before = self._allocation(sequence, claim), self.used
        old = self._allocations.get(sequence)
        self._exchange(old, new)
        grown, rooms = (
            self.used > before,
            self._rooms - sum(self._costs.total(HeldRows(), rows) for rows in spare),
        )
        gone = [self._allocations[other] for other in without] if (self.used > rooms).any() else []
        for allocation in gone:
            self._exchange(allocation, None)
        is_short = (grown & (self.used > rooms)).any()
        for allocation in gone:
            self._exchange(None, allocation)
        self._exchange(new, old)
        return not is_short

    def grows(self, sequence: int, claim: Claim) -> bool:
        """Whether a claim takes more memory on some rank, as one does that ends some sharing."""
        new, old, before = self._allocation(sequence, claim), self._allocations.get(sequence), self.used
        self._exchange(old, new)
        grows = (self.used > before).any()
        self._exchange(new, old)
        return bool(grows)

    def grant(self, sequence: int, claim: Claim, victims: Sequence[int] = ()) -> list[int]:
        """Meet a claim that fits without the prefixes and `victims`. Returns those that it swaps out."""
        before, was_swapped = self.used, self.is_swapped(sequence)
        self.settle(sequence, claim)
        grown = self.used > before
        if claim.source is not None:  # first, since the source may be what has to go
            self._issue(Fork(sequence, claim.source, claim.shared))

        def is_short() -> bool:
            return bool((grown & (self.used > self._rooms)).any())

        while is_short() and self.prefixes.sequences:
            self.free(self.prefixes.sequences[0])
        resident = [victim for victim in victims if not self.is_swapped(victim)]
        for whole in (False, True):  # shared rows go only if all who share them must
            for victim in victims:
                if is_short():
                    self._swap_out(victim, whole=whole)
        if was_swapped:
            self._issue(SwapIn(sequence))
        return list(filter(self.is_swapped, resident))

    def settle(self, sequence: int, claim: Claim) -> None:
        """Record what a sequence has, without asking whether it fits."""
        self._put(sequence, self._allocation(sequence, claim))

    def free(self, sequence: int) -> None:
        self.prefixes.withdraw(sequence)
        self._exchange(self._allocations.pop(sequence, None), None)
        self._issue(Free(sequence))

    def keep(self, prefix: Prefix) -> None:
        """Keep a finished sequence as a prefix, or free it. No edit or eviction has touched it."""
        self.prefixes.withdraw(prefix.sequence)
        self.settle(prefix.sequence, Claim(length=len(prefix.tokens), shared=len(prefix.tokens)))
        for sequence in self.prefixes.keep(prefix):
            self.free(sequence)
        self._trim_prefixes()

    def _allocation(self, sequence: int, claim: Claim) -> _Allocation:
        if claim.source is not None:
            extent = self._extent_at(claim.source, claim.shared)
        elif extent := self._shared_extent(sequence):
            position = min(claim.shared, claim.length)
            extent = extent if extent.stop <= position else self._extent_at(sequence, position)
        own = self._costs.total(claim.rows, claim.length) - (extent.with_parents if extent else 0)
        if claim.reserve:
            own = np.maximum(own, self._costs.total(HeldRows(), claim.reserve))
        return _Allocation(claim.rows, claim.length, extent, own)

    def _shared_extent(self, sequence: int) -> _Extent | None:
        """The last of a sequence's extents that another uses too."""
        extent = self._allocations[sequence].extent if sequence in self._allocations else None
        while extent and extent.users == 1:
            extent = extent.parent
        return extent

    def _extent_at(self, sequence: int, position: int) -> _Extent | None:
        """The extent that ends with a sequence's whole blocks before `position`. It is made if need be."""
        allocation = self._allocations[sequence]
        child, extent = None, allocation.extent
        while extent and extent.stop > position:
            child, extent = extent, extent.parent
        shared = self._costs.shared(allocation.rows, position)
        if not (added := shared - (extent.with_parents if extent else 0)).any():
            return extent
        middle = _Extent(extent, position, shared)
        if child:
            child.parent, middle.users = middle, 1
        else:
            self._put(sequence, allocation._replace(extent=middle, own=allocation.own - added))
        return middle

    def _swap_out(self, sequence: int, *, whole: bool) -> None:
        allocation, kept = self._allocations[sequence], None if whole else self._shared_extent(sequence)
        if not allocation.is_swapped or kept is not allocation.extent:
            self.prefixes.withdraw(sequence)
            self._put(sequence, allocation._replace(extent=kept, own=0 * allocation.own, is_swapped=True))
            self._issue(SwapOut(sequence, kept.stop if kept else 0))

    def _trim_prefixes(self) -> None:
        while kept := self.prefixes.sequences:
            earlier = (self._allocations[sequence] for sequence in kept[:-1])
            size = sum((each.own + (each.extent.with_parents if each.extent else 0) for each in earlier), 0)
            is_modest = len(kept) <= MAX_PREFIXES and np.all(size <= self._rooms // _PREFIX_SHARE)
            if is_modest and (self.used <= self._rooms).all():
                return
            self.free(kept[0])

    def _put(self, sequence: int, allocation: _Allocation) -> None:
        self._exchange(self._allocations.get(sequence), allocation)
        self._allocations[sequence] = allocation

    def _exchange(self, old: _Allocation | None, new: _Allocation | None) -> None:
        """Count `new` in the place of `old`. An extent counts while it has users."""
        self._spare_rows = None
        for allocation, sign in ((new, 1), (old, -1)):
            if allocation:
                change, extent = allocation.own, allocation.extent
                while extent:
                    extent.users += sign
                    if extent.users != (sign > 0):
                        break
                    change = (
                        change + extent.with_parents - (extent.parent.with_parents if extent.parent else 0)
                    )
                    extent = extent.parent
                self.used = self.used + sign * change
